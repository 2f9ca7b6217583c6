"""Who is still in a group, and why those who are not have gone.

A rank that leaves or fails posts a notice that names the rank where the trouble began, so the cause
travels along a chain of waiting ranks. A notice gives an error's type and never its text, which may
hold a site's data. A rank that dies is known by its missing presence. The last to go clears up.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from plait.collective import rendezvous
from plait.collective.presence import Presence
from plait.collective.rendezvous import name_ranks
from plait.errors import GroupTimeoutError, PeerError, TransportError
from plait.transport.keys import Keys, Stream
from plait.transport.shards import PATIENCE_SECONDS, find_shards

_MIN_PATIENCE_SECONDS = 2.0
# A live rank whose connection was cut subscribes again well within this.
_DEATH_SECONDS = 2.0
_MAX_GAP_SECONDS = 1.5


class Membership:
    """One rank's place in a group. `watch` is safe from any thread."""

    def __init__(self, url: str, keys: Keys, rank: int, size: int, timeout: float | None) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        patience = min(max(timeout or PATIENCE_SECONDS, _MIN_PATIENCE_SECONDS), PATIENCE_SECONDS)
        self.shards = find_shards(url, keys.group, patience)
        self._home = self.shards[0]
        self._absent: dict[int, tuple[float, float]] = {}
        self._notice: dict[str, Any] | None = None
        self._lock = threading.Lock()
        nonce = secrets.token_hex(8)
        with contextlib.ExitStack() as undo:
            for shard in self.shards:
                undo.callback(shard.close)
            self._presence = Presence(self.shards, keys.presence(rank, nonce))
            undo.callback(self._presence.close)
            self._hello = rendezvous.hello_key(self._home, keys, rank)
            try:
                self._nonces = rendezvous.meet(self._home, keys, rank, size, nonce, timeout)
            except GroupTimeoutError:
                self.forget_hello()
                raise
            # A rank that has not read the hello yet waits for it, so its loss must be noticed.
            self._home.own(self._hello)
            self.keys = replace(keys, run=rendezvous.run_id(self._nonces))
            rendezvous.post(self._home, self._status(rank), {}, create=True)
            self._home.own(self._status(rank))
            self._release = undo.pop_all()

    def forget_hello(self) -> None:
        self._home.delete(self._hello)

    def _status(self, rank: int) -> str:
        return self.keys.key(Stream(rank), "status", self._home.tag)

    def _notices(self, ranks: list[int]) -> dict[int, dict[str, Any]]:
        heads = rendezvous.last_heads(self._home, [self._status(rank) for rank in ranks])
        return {rank: head for rank, (_, head) in zip(ranks, heads, strict=True) if head}

    def _unsubscribed(self, ranks: list[int]) -> list[int]:
        channels = [self.keys.presence(rank, self._nonces[rank]) for rank in ranks]
        counts = self._home.call(lambda client: client.pubsub_numsub(*channels))
        return [rank for rank, (_, count) in zip(ranks, counts, strict=True) if not count]

    def _has_died(self, rank: int, is_absent: bool) -> bool:
        """Whether an unbroken series of looks has found the rank absent for long enough."""
        now = time.monotonic()
        with self._lock:
            first, last = self._absent.pop(rank, (now, now))
            if not is_absent:
                return False
            first = first if now - last <= _MAX_GAP_SECONDS else now
            self._absent[rank] = (first, now)
            return now - first >= _DEATH_SECONDS

    def check_redis(self, silent: float) -> None:
        """Called while a write waits."""
        for shard in self.shards:
            shard.check()
        if self.timeout is not None and silent > max(self.timeout, self._home.patience):
            raise TransportError(f"Redis took no write for {silent:.0f} s")

    def gone(self, ranks: Collection[int]) -> dict[int, PeerError]:
        """Those of `ranks` that have left, failed or died, each with the error that says so."""
        others = [rank for rank in ranks if rank != self.rank]
        if not others:
            return {}
        absent = self._unsubscribed(others)
        notices = self._notices(others)
        for rank in others:
            if self._has_died(rank, rank in absent):
                notices.setdefault(rank, {"cause": rank, "why": "died"})
        return {r: PeerError(self.keys.group, n["cause"], n["why"]) for r, n in notices.items()}

    def _notice_of(self, error: BaseException | None) -> dict[str, Any]:
        match error:
            case None:
                return {"cause": self.rank, "why": "left"}
            case PeerError(group=self.keys.group):
                return {"cause": error.rank, "why": error.why}
            case GroupTimeoutError(ranks=[first, *_]):
                return {"cause": first, "why": "did not answer in time"}
        return {"cause": self.rank, "why": f"raised {type(error).__name__}"}

    def announce(self, error: BaseException | None) -> None:
        """Tell the others, once, that this rank sends no more."""
        with self._lock:
            if self._notice is not None:
                return
            self._notice = self._notice_of(error)
        patience = 0 if isinstance(error, TransportError) else None
        with contextlib.suppress(TransportError):  # they see the presence end instead
            status = self._status(self.rank)
            rendezvous.post(self._home, status, self._notice, create=False, patience=patience)

    def close(self, error: BaseException | None) -> None:
        self.announce(error)
        assert self._notice is not None
        if isinstance(error, TransportError):
            for shard in self.shards:
                shard.patience = 0
        # What cannot be deleted now expires, or is deleted by the coordinator.
        with self._release, contextlib.suppress(TransportError):
            others = [rank for rank in range(self.size) if rank != self.rank]
            notices = self._notices(others)
            dead = {n["cause"] for n in [self._notice, *notices.values()] if n["why"] == "died"}
            if all(rank in notices or rank in dead for rank in others):
                for shard in self.shards:
                    shard.delete_matching(self.keys.run_pattern())


class Watch:
    """What one reader does while it waits: raise once waiting is of no more use."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._gone: dict[int, PeerError] = {}
        self._silent = 0.0
        self._last: tuple[float, Collection[int]] = (0.0, ())

    @property
    def waiting_for(self) -> Collection[int]:
        when, awaited = self._last
        return awaited if time.monotonic() - when < _MAX_GAP_SECONDS else ()

    def __call__(self, awaited: Collection[int], silent: float) -> None:
        membership = self._membership
        self._last = (time.monotonic(), awaited)
        # A rank's last entries may still have been on their way when its notice was seen, so it
        # counts as gone only after a further stretch of silence.
        if silent > self._silent and (
            errors := [self._gone[r] for r in awaited if r in self._gone]
        ):
            raise min(errors, key=lambda error: error.why == "left")
        self._silent = silent
        for shard in membership.shards:
            shard.check()
        self._gone = membership.gone(awaited)
        if membership.timeout is not None and silent > membership.timeout and not self._gone:
            raise GroupTimeoutError(
                f"rank {membership.rank} of group {membership.keys.group!r} heard nothing from "
                f"{name_ranks(awaited)} for {membership.timeout:g} s",
                sorted(awaited),
            )
