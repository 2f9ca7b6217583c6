"""A rank's side of a tail as a consumer: it claims entries, reads them and posts its cursors.

A rank's clock is the number of its puts. Nobody waits for a rank that has finished. Claims are
explained in `producer`.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from plait.collective.channels import Channels
from plait.collective.rendezvous import name_ranks
from plait.errors import TransportError, UsageError
from plait.tail.chunks import ChunkRange, TailStreams
from plait.tail.codecs import Floats
from plait.tail.status import RankStatus, StatusBoard, TailSettings, View, check_alive, is_purged
from plait.tail.update import Update
from plait.transport.frames import Frame

_TICK_MILLISECONDS = 100


class MissedUpdatesError(UsageError):
    """A rank that was not a consumer has asked for updates that are gone."""


class Received(NamedTuple):
    """An update that brings a consumer up to a producer's put number `last_put`."""

    last_put: int
    update: Update


class ProducerFeed:
    """Reads one producer's updates in order.

    `applied` counts the puts that were drained, and `taken` also those that are `held` in memory.
    `cursor` is the position of the last one taken. Later chunks may already be planned or fetched.
    """

    def __init__(self, producer: int, streams: TailStreams, size: int) -> None:
        self.applied = self.taken = self.cursor = 0
        self.held: deque[Received] = deque()
        self._producer, self._streams, self._size = producer, streams, size
        self._planned = 0
        self._spans: deque[ChunkRange] = deque()
        self._chunks: deque[Frame] = deque()

    def skip(self, position: int, puts: int) -> None:
        """Continue from a position, as if all before it had been drained."""
        self.cursor = self._planned = position
        self.applied = self.taken = puts
        for queue in (self.held, self._spans, self._chunks):
            queue.clear()

    def can_resume(self, status: RankStatus) -> bool:
        """Whether all puts after the cursor still exist, and none is merged with an earlier one."""
        is_merged_over = any(s.start < self.cursor < s.stop for s in status.sums)
        return status.trimmed_puts <= self.taken and not is_merged_over

    def plan(self, status: RankStatus, end: int) -> None:
        """Note which chunks hold the positions up to `end`."""
        for start, stop, first, last in status.sums:
            if self._planned < stop <= end:
                self._plan_puts(start)
                self._spans.append(ChunkRange(self._producer, "sums", range(first, last + 1)))
                self._planned = stop
        self._plan_puts(end)

    def _plan_puts(self, end: int) -> None:
        if end > self._planned:
            chunks = range(self._planned + 1, end + 1)
            self._spans.append(ChunkRange(self._producer, "puts", chunks))
            self._planned = end

    def next_page(self) -> list[ChunkRange]:
        """The spans to fetch and `receive` now, if no chunk is buffered."""
        page: list[ChunkRange] = []
        room = 0 if self._chunks else self._streams.page
        while self._spans and room:
            span = self._spans.popleft()
            page.append(span._replace(chunks=span.chunks[:room]))
            if rest := span.chunks[room:]:
                self._spans.appendleft(span._replace(chunks=rest))
            room -= len(page[-1].chunks)
        return page

    def receive(self, fetched: dict[ChunkRange, list[Frame]]) -> None:
        for span, chunks in fetched.items():
            if span.producer == self._producer:
                self._chunks += chunks

    def _chunk(self) -> Frame:
        if not self._chunks:
            self.receive(self._streams.fetch(self.next_page()))
        return self._chunks.popleft()

    def take(self) -> Received | None:
        """The next planned entry, which must start with the next put."""
        if not (self._chunks or self._spans):
            return None
        try:
            head, data = self._chunk()
            first_put, last_put, stop, nbytes, form = head["entry"]
            whole = bytearray(data)
            while len(whole) < nbytes:
                whole += self._chunk().data
        except (LookupError, TypeError, ValueError):
            raise TransportError(f"an update from rank {self._producer} is damaged") from None
        update = Update.from_form(form, np.frombuffer(whole, np.uint8))
        if (first_put, update.size, update.nbytes) != (self.taken + 1, self._size, nbytes):
            raise TransportError(
                f"rank {self._producer}'s put {self.taken + 1} is missing or damaged in Redis"
            )
        self.taken, self.cursor = last_put, stop
        return Received(last_put, update)

    def pop(self) -> Received | None:
        """The next update to apply."""
        return self.held.popleft() if self.held else self.take()


class Consumer:
    """Hold `lock` to call any method but `lag`."""

    def __init__(
        self, settings: TailSettings, channels: Channels, board: StatusBoard, streams: TailStreams
    ) -> None:
        self.lock = threading.Lock()
        member = channels.membership
        self.feeds = [ProducerFeed(rank, streams, settings.size) for rank in range(member.size)]
        self._settings, self._rank = settings, member.rank
        self._board, self._streams, self._watch = board, streams, channels.watch()
        self._claims = 0

    @property
    def cursors(self) -> list[int]:
        return [feed.cursor for feed in self.feeds]

    def lag(self, view: View, limit: float = math.inf) -> int:
        """How many puts, with numbers up to `limit`, are still to be drained."""
        pairs = zip(view, self.feeds, strict=True)
        return int(sum(max(min(status.puts, limit) - feed.applied, 0) for status, feed in pairs))

    def _limit(self, view: View) -> float:
        """In lock-step, a step can be applied once every unfinished producer has made it."""
        if self._settings.staleness != 0:
            return math.inf
        return min((status.puts for status in view if not status.is_finished), default=math.inf)

    def _await(self, awaited: Callable[[View], list[int]]) -> View:
        """Refresh the statuses until they show no rank to wait for."""
        view = self._board.refresh()
        progress, began, watched = None, 0.0, 0.0
        while ranks := awaited(view):
            now = time.monotonic()
            if progress != (progress := [(rank, view[rank].puts) for rank in ranks]):
                began = now
            if now - max(watched, began) >= _TICK_MILLISECONDS / 1000:
                self._board.wait_for_acks()
                self._watch(ranks, now - began)
                watched = now
            view = self._board.refresh(block_ms=_TICK_MILLISECONDS)
        return view

    def _too_far_behind(self, view: View) -> list[int]:
        own, staleness = view[self._rank], self._settings.staleness
        if staleness is None or own.is_finished:
            return []
        due = own.puts - staleness
        late = [r for r, status in enumerate(view) if status.puts < due and not status.is_finished]
        if late:
            check_alive(view, self._settings.name)
        return late

    def wait(self) -> bool:
        def is_due(view: View) -> bool:
            return not is_purged(view) and self.lag(view, self._limit(view)) > 0

        def awaited(view: View) -> list[int]:
            if is_due(view) or any(status.is_dead for status in view):
                return []
            active = [rank for rank, status in enumerate(view) if not status.is_finished]
            if self._settings.staleness == 0:
                active = [rank for rank in active if view[rank].puts == self._limit(view)]
                return [] if self._rank in active else active
            return [rank for rank in active if rank != self._rank]

        return is_due(self._await(awaited))

    def _claim(self, *, is_joining: bool = False) -> None:
        self._claims += 1
        self._board.post(cursors=self.cursors, claim=self._claims, is_joining=is_joining)

    @contextmanager
    def _reading(self, view: View) -> Iterator[None]:
        """Claim and plan the entries that `view` shows, and afterwards post the new cursors."""
        if self._settings.collapses:
            self._claim()
            view = self._board.refresh()
        for feed, status in zip(self.feeds, view, strict=True):
            grant = status.grant(self._rank, self._claims) if self._settings.collapses else None
            feed.plan(status, status.end if grant is None else grant.end)
        try:
            fetched = self._streams.fetch([s for feed in self.feeds for s in feed.next_page()])
            for feed in self.feeds:
                feed.receive(fetched)
            yield
        except TransportError:
            if is_purged(view := self._board.refresh(retry_seconds=0)):
                check_alive(view, self._settings.name)
            raise
        self._board.post(cursors=self.cursors, claim=0, wait=False)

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
            # Always taking from the least advanced feed gives (step, rank) order.
            active = list(self.feeds)
            while active and (feed := min(active, key=lambda f: f.applied)).applied < limit:
                if (received := feed.pop()) is None:
                    active.remove(feed)
                else:
                    received.update.add_into(target)
                    feed.applied = received.last_put
        return sum(feed.applied for feed in self.feeds) - before

    def hold_all(self) -> None:
        """Move all that is unread from Redis into memory, for later drains."""
        if is_purged(view := self._board.refresh()):
            return
        with self._reading(view):
            for feed in self.feeds:
                feed.held.extend(iter(feed.take, None))
                if self._settings.collapses and len(feed.held) > 1:
                    total = Update.sum((held.update for held in feed.held), self._settings.size)
                    feed.held.clear()
                    feed.held.append(Received(feed.taken, total))

    def join(self, from_now: bool) -> None:
        """Become a consumer, once every producer has granted a claim and so keeps its entries."""

        def not_granted(view: View) -> list[int]:
            check_alive(view, self._settings.name)
            producers = self._settings.producers
            return [rank for rank in producers if not view[rank].grant(self._rank, self._claims)]

        self._claim(is_joining=True)
        try:
            view = self._await(not_granted)
            lost = [rank for rank, feed in enumerate(self.feeds) if not feed.can_resume(view[rank])]
            if lost and not from_now:
                raise MissedUpdatesError(
                    f"tail {self._settings.name!r} no longer has all of the updates from "
                    f"{name_ranks(lost)} that rank {self._rank} has not drained; "
                    "join(from_now=True) goes on without them"
                )
            for feed, status in zip(self.feeds, view, strict=True):
                if from_now and (grant := status.grant(self._rank, self._claims)):
                    feed.skip(grant.end, grant.puts)
        except UsageError:
            self._board.post(cursors=(), claim=0, is_joining=False)
            raise
        self._board.post(cursors=self.cursors, claim=0, is_joining=False)
