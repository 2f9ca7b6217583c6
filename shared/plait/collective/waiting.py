"""Notices, while a rank waits for others, that they have gone or that the time is up."""

import time
from collections.abc import Collection
from concurrent.futures import Future
from functools import partial

from plait.background import in_background
from plait.collective.membership import MAX_GAP_SECONDS, Membership
from plait.collective.rendezvous import name_ranks
from plait.errors import GroupTimeoutError, PeerError, SecurityError


def _relevance(error: PeerError | SecurityError) -> int:
    """Lowest for the error that best explains why a wait cannot end."""
    return 0 if isinstance(error, SecurityError) else 2 if error.why == "left" else 1


class WaitMonitor:
    """Called while one thread waits for other ranks. Raises if they have gone or timed out."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._gone: dict[int, PeerError | SecurityError] = {}
        self._silent = 0.0
        self._check: Future[dict[int, PeerError | SecurityError]] | None = None
        self._check_began = 0.0
        self._last: tuple[float, Collection[int]] = (0.0, ())

    @property
    def waiting_for(self) -> Collection[int]:
        when, awaited = self._last
        return awaited if time.monotonic() - when < MAX_GAP_SECONDS else ()

    def __call__(self, awaited: Collection[int], silent: float) -> None:
        membership = self._membership
        self._last = (time.monotonic(), awaited)
        # A rank's last entries may still have been on their way when its status was seen, so it
        # counts as gone only if nothing has arrived by the next call.
        errors = [self._gone[rank] for rank in awaited if rank in self._gone]
        if errors and silent > self._silent:
            raise min(errors, key=_relevance)
        self._silent = silent
        if membership.shards[0].is_far:
            self._gone = self._gone_without_waiting(awaited, silent)
        else:
            self._gone = self._find_gone(awaited)
        if membership.timeout is not None and silent > membership.timeout and not self._gone:
            raise GroupTimeoutError(
                f"rank {membership.rank} of group {membership.keys.group!r} heard nothing from "
                f"{name_ranks(awaited)} for {membership.timeout:g} s",
                sorted(awaited),
            )

    def _find_gone(self, awaited: Collection[int]) -> dict[int, PeerError | SecurityError]:
        for shard in self._membership.shards:
            shard.check()
        return self._membership.gone(awaited)

    def _gone_without_waiting(
        self, awaited: Collection[int], silent: float
    ) -> dict[int, PeerError | SecurityError]:
        """Check in the background, so that a reply is read as soon as it arrives.

        A check that began before this silence does not count: the entry may be on its way.
        """
        gone, now = {}, time.monotonic()
        if self._check is not None and self._check.done():
            found, self._check = self._check.result(), None
            gone = found if self._check_began >= now - silent else {}
        if self._check is None and not gone:
            self._check = in_background(partial(self._find_gone, list(awaited)))
            self._check_began = now
        return gone
