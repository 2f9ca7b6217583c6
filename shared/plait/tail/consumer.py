"""A rank's side of a tail as a consumer: it waits, claims, reads, and posts its cursors.

A rank's clock is the number of its puts, and one that has finished is infinitely far ahead.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from plait.collective.channels import Channels
from plait.collective.rendezvous import name_ranks
from plait.errors import TransportError, UsageError
from plait.tail.chunks import Streams
from plait.tail.codecs import Floats
from plait.tail.feed import Arrival, Feed
from plait.tail.notices import Board, View, check_alive, is_purged
from plait.tail.settings import Settings
from plait.tail.update import Update

_TICK_MILLISECONDS = 100


class MissedUpdatesError(UsageError):
    """A rank that was no consumer asks for updates that are gone."""


class Consumer:
    """Hold `lock` to call any method but `lag`."""

    def __init__(
        self, settings: Settings, channels: Channels, board: Board, streams: Streams
    ) -> None:
        self.lock = threading.Lock()
        member = channels.membership
        self.feeds = [Feed(rank, streams, settings.size) for rank in range(member.size)]
        self._settings, self._rank = settings, member.rank
        self._board, self._streams, self._watch = board, streams, channels.watch()
        self._claims = 0

    @property
    def cursors(self) -> list[int]:
        return [feed.cursor for feed in self.feeds]

    def lag(self, view: View, limit: float = math.inf) -> int:
        """How many puts, with numbers up to `limit`, are still to be drained."""
        pairs = zip(view, self.feeds, strict=True)
        return int(sum(max(min(notice.puts, limit) - feed.applied, 0) for notice, feed in pairs))

    def _limit(self, view: View) -> float:
        """In lock-step, a step is due once every producer that goes on has made it."""
        if self._settings.staleness != 0:
            return math.inf
        return min((notice.puts for notice in view if not notice.is_finished), default=math.inf)

    def _await(self, awaited: Callable[[View], list[int]]) -> View:
        """Look at the notices until they show no rank to wait for."""
        view = self._board.look()
        progress, began, watched = None, 0.0, 0.0
        while ranks := awaited(view):
            now = time.monotonic()
            if progress != (progress := [(rank, view[rank].puts) for rank in ranks]):
                began = now
            if now - max(watched, began) >= _TICK_MILLISECONDS / 1000:
                self._board.wait_for_acks()
                self._watch(ranks, now - began)
                watched = now
            view = self._board.look(block_ms=_TICK_MILLISECONDS)
        return view

    def _too_far_behind(self, view: View) -> list[int]:
        own, staleness = view[self._rank], self._settings.staleness
        if staleness is None or own.is_finished:
            return []
        due = own.puts - staleness
        late = [r for r, notice in enumerate(view) if notice.puts < due and not notice.is_finished]
        if late:
            check_alive(view, self._settings.name)
        return late

    def wait(self) -> bool:
        def is_due(view: View) -> bool:
            return not is_purged(view) and self.lag(view, self._limit(view)) > 0

        def awaited(view: View) -> list[int]:
            if is_due(view) or any(notice.is_dead for notice in view):
                return []
            going = [rank for rank, notice in enumerate(view) if not notice.is_finished]
            if self._settings.staleness == 0:
                going = [rank for rank in going if view[rank].puts == self._limit(view)]
                return [] if self._rank in going else going
            return [rank for rank in going if rank != self._rank]

        return is_due(self._await(awaited))

    def _claim(self, *, is_joining: bool = False) -> None:
        self._claims += 1
        self._board.post(cursors=self.cursors, claim=self._claims, is_joining=is_joining)

    @contextmanager
    def _reading(self, view: View) -> Iterator[None]:
        """Within this, the feeds can take all that `view` shows, and perhaps more."""
        if self._settings.collapses:
            self._claim()
            view = self._board.look()
        for feed, notice in zip(self.feeds, view, strict=True):
            answer = notice.answer(self._rank, self._claims) if self._settings.collapses else None
            feed.plan(notice, notice.end if answer is None else answer.end)
        try:
            fetched = self._streams.fetch([s for feed in self.feeds for s in feed.next_page()])
            for feed in self.feeds:
                feed.receive(fetched)
            yield
        except TransportError:
            if is_purged(view := self._board.look(retry_seconds=0)):
                check_alive(view, self._settings.name)
            raise
        self._board.post(cursors=self.cursors, claim=0, settle=False)

    def drain_into(self, target: Floats) -> int:
        view = self._await(self._too_far_behind)
        limit = self._limit(view)
        if is_purged(view):
            if self.lag(view) and not self._board.own.is_purged:
                check_alive(view, self._settings.name)
            return 0
        if not self.lag(view, limit):
            return 0
        before = sum(feed.applied for feed in self.feeds)
        with self._reading(view):
            # One from each feed in turn, the least advanced first, is (step, rank) order.
            going = list(self.feeds)
            while going and (feed := min(going, key=lambda f: f.applied)).applied < limit:
                if (arrival := feed.pop()) is None:
                    going.remove(feed)
                else:
                    arrival.update.add_into(target)
                    feed.applied = arrival.last_put
        return sum(feed.applied for feed in self.feeds) - before

    def hold_all(self) -> None:
        """Move all that is unread from Redis into memory, for later drains."""
        if is_purged(view := self._board.look()):
            return
        with self._reading(view):
            for feed in self.feeds:
                feed.held.extend(iter(feed.take, None))
                if self._settings.collapses and len(feed.held) > 1:
                    total = Update.sum((held.update for held in feed.held), self._settings.size)
                    feed.held.clear()
                    feed.held.append(Arrival(feed.taken, total))

    def join(self, from_now: bool) -> None:
        """Become a consumer, once each producer's answer shows that it keeps entries for us."""

        def silent(view: View) -> list[int]:
            check_alive(view, self._settings.name)
            producers = self._settings.producers
            return [rank for rank in producers if not view[rank].answer(self._rank, self._claims)]

        self._claim(is_joining=True)
        try:
            view = self._await(silent)
            lost = [rank for rank, feed in enumerate(self.feeds) if not feed.can_go_on(view[rank])]
            if lost and not from_now:
                raise MissedUpdatesError(
                    f"tail {self._settings.name!r} no longer has all of the updates from "
                    f"{name_ranks(lost)} that rank {self._rank} has not drained; "
                    "join(from_now=True) goes on without them"
                )
            for feed, notice in zip(self.feeds, view, strict=True):
                if from_now and (answer := notice.answer(self._rank, self._claims)):
                    feed.skip(answer.end, answer.puts)
        except UsageError:
            self._board.post(cursors=(), claim=0, is_joining=False)
            raise
        self._board.post(cursors=self.cursors, claim=0, is_joining=False)
