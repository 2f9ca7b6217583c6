"""Which ranks are still in a group, and why the others have gone.

A rank that leaves or fails posts a *status* that names the rank where the trouble began, so the
first cause passes along a chain of waiting ranks. A status has an error's type but never its text,
which may hold a site's data. The exception is a `SecurityError`, which holds none and which every
rank raises in turn. A rank that dies posts nothing, but its `Presence` ends. The last rank to leave
deletes the group's keys.
"""

import contextlib
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from plait.background import in_background
from plait.collective import rendezvous
from plait.errors import GroupTimeoutError, PeerError, SecurityError, TransportError
from plait.secure.session import SessionKeys
from plait.transport import frames
from plait.transport.keys import Keys, Stream
from plait.transport.sealing import SEALED_HEAD, Sealer
from plait.transport.shards import KEY_TTL_SECONDS, RETRY_SECONDS, Shard, open_shards
from plait.transport.urls import USER_PREFIX

_MIN_RETRY_SECONDS = 2.0
# A live rank that lost its connection subscribes again well within this time.
_DEATH_SECONDS = 2.0
MAX_GAP_SECONDS = 1.5
_REFRESH_SECONDS, _RESUBSCRIBE_SECONDS = KEY_TTL_SECONDS / 60, 0.05


class Presence:
    """Shows that this process is alive by a pub/sub subscription, and renews its keys' expiry.

    The kernel closes the subscription when the process dies. Unlike a heartbeat from a thread, it
    also lasts while the process is busy and holds the GIL.
    """

    def __init__(self, shards: Sequence[Shard], channel: str) -> None:
        self._shards, self._channel = shards, channel
        self.subscribed = in_background(lambda: shards[0].call(self._subscribe))
        self._woken, self._waker = socket.socketpair()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="plait-presence", daemon=True)
        self._thread.start()

    def _subscribe(self, _: object) -> Any:
        connection: Any = self._shards[0].try_connect()
        try:
            connection.send_command("SUBSCRIBE", self._channel)
            connection.read_response()
        except BaseException:
            connection.disconnect()
            raise
        return connection

    def _run(self) -> None:
        if self.subscribed.exception() is not None:
            return
        self._hold(self.subscribed.result())
        while not self._is_closed.wait(_RESUBSCRIBE_SECONDS):
            with contextlib.suppress(TransportError):
                self._hold(self._shards[0].call(self._subscribe, 0))

    def _hold(self, subscription: Any) -> None:
        """Wait until closed or disconnected. Nothing is published, so readable means the latter."""
        with selectors.DefaultSelector() as selector:
            selector.register(subscription.socket, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while not selector.select(_REFRESH_SECONDS):
                with contextlib.suppress(TransportError):  # the next read or write reports it
                    for shard in self._shards:
                        shard.refresh()
        subscription.disconnect()

    def close(self) -> None:
        self._is_closed.set()
        with self._waker, self._woken:
            self._waker.send(b"x")
            self._thread.join()


class Membership:
    """One rank's place in a group. `gone` and `announce` are safe from any thread."""

    def __init__(
        self,
        url: str,
        keys: Keys,
        rank: int,
        size: int,
        timeout: float | None,
        offer: dict[str, Any],
    ) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.session: SessionKeys | None = None
        self.sealer: Sealer | None = None
        self.others = [other for other in range(size) if other != rank]
        retry_seconds = min(max(timeout or RETRY_SECONDS, _MIN_RETRY_SECONDS), RETRY_SECONDS)
        self._absent: dict[int, tuple[float, float]] = {}
        self._status: dict[str, Any] | None = None
        self._lock = threading.Lock()
        # A task's Redis user may not list keys, so the coordinator deletes them.
        self._may_delete = not (urlsplit(url).username or "").startswith(USER_PREFIX)
        nonce = secrets.token_hex(8)
        with contextlib.ExitStack() as undo:
            spares = 3 if self.others else 1  # for the presence, and the collectives' two
            self.shards = undo.enter_context(open_shards(url, retry_seconds, keys.group, spares))
            self._shard = self.shards[0]
            undo.callback((presence := Presence(self.shards, keys.presence(rank, nonce))).close)
            if not self._shard.is_far:
                presence.subscribed.result()
            self._hello = rendezvous.hello_key(self._shard, keys, rank)
            offer = offer | {"round_trip": self._shard.round_trip if self._shard.is_far else 0.0}
            try:
                self._nonces, self.offers = rendezvous.meet(
                    self._shard, keys, rank, size, nonce, offer, timeout
                )
            except GroupTimeoutError:
                self._shard.delete(self._hello)
                raise
            presence.subscribed.result()
            # A slower rank may still be waiting for this hello, so notice if Redis loses it.
            self._shard.track(self._hello)
            self.keys = replace(keys, run=rendezvous.run_id(self._nonces))
            self._writes = [self._overlap(self._create_status)]
            self._release = undo.pop_all()

    @property
    def longest_round_trip(self) -> float:
        """In seconds, and the same on all ranks. It is 0 unless all gave theirs and one is far."""
        times = [offer.get("round_trip") for offer in self.offers]
        known = [each for each in times if isinstance(each, float)]
        return max(known) if len(known) == len(times) else 0.0

    def _overlap(self, write: Callable[[], None]) -> Future[None]:
        """Start a write. Wait for it only if Redis is near."""
        future = in_background(write)
        if not self._shard.is_far:
            future.result()
        return future

    def _create_status(self) -> None:
        key, frame = self._status_key(self.rank), rendezvous.EMPTY_FRAME
        self._shard.batch(partial(rendezvous.queue_post, key=key, frame=frame, create=True))
        self._shard.track(key)

    def finish_joining(self) -> None:
        """Raise if this rank's status could not be created."""
        self._writes[0].result()

    def forget_hello(self) -> None:
        self._writes.append(self._overlap(partial(self._shard.delete, self._hello)))

    def use_keys(self, session: SessionKeys) -> Sealer:
        """Seal this rank's status, and the frames of every channel opened from now on."""
        self.session, self.sealer = session, Sealer(session)
        return self.sealer

    def _status_key(self, rank: int) -> str:
        return self.keys.key(Stream(rank), "status", self._shard.tag)

    def _statuses(
        self,
        ranks: list[int],
        first: Callable[[Any], object] = lambda batch: None,
        retry: float | None = None,
    ) -> dict[int, dict[str, Any]]:
        keys = [self._status_key(rank) for rank in ranks]
        entries = rendezvous.last_entries(self._shard, keys, first, retry)
        return {
            rank: status
            for rank, (_, entry) in zip(ranks, entries, strict=True)
            if (status := self._read_status(rank, entry))
        }

    def _read_status(self, rank: int, entry: bytes) -> dict[str, Any]:
        """A rank that failed before it had keys cannot seal its status, so that is not required."""
        if (status := frames.decode(entry).head) != SEALED_HEAD:
            return status
        if self.sealer is None:
            return {"cause": rank, "why": "stopped while the group was joining"}
        try:
            return self.sealer.open("status", Stream(rank), 1, entry).head
        except SecurityError as error:
            return self._status_for(error)

    def _unsubscribed(self, ranks: list[int]) -> list[int]:
        channels = [self.keys.presence(rank, self._nonces[rank]) for rank in ranks]
        counts = self._shard.call(lambda client: client.pubsub_numsub(*channels))
        return [rank for rank, (_, count) in zip(ranks, counts, strict=True) if not count]

    def _has_died(self, rank: int, is_absent: bool) -> bool:
        """Whether frequent checks have all found the rank absent, for `_DEATH_SECONDS`."""
        now = time.monotonic()
        with self._lock:
            first, last = self._absent.pop(rank, (now, now))
            if not is_absent:
                return False
            check_seconds = (len(self.shards) + 2) * self._shard.round_trip
            first = first if now - last <= MAX_GAP_SECONDS + check_seconds else now
            self._absent[rank] = (first, now)
            return now - first >= _DEATH_SECONDS

    def check_redis(self, silent: float) -> None:
        """Called while a write is blocked. Raises if Redis has lost our keys or takes too long."""
        for shard in self.shards:
            shard.check()
        if self.timeout is not None and silent > max(self.timeout, self._shard.retry_seconds):
            raise TransportError(f"Redis took no write for {silent:.0f} s")

    def gone(self, ranks: Collection[int]) -> dict[int, PeerError | SecurityError]:
        """Those of `ranks` that have left, failed or died, each with the error that says so."""
        others = [rank for rank in ranks if rank != self.rank]
        if not others:
            return {}
        absent = self._unsubscribed(others)
        statuses = self._statuses(others)
        for rank in others:
            if self._has_died(rank, rank in absent):
                statuses.setdefault(rank, {"cause": rank, "why": "died"})
        return {rank: self._error_for(status) for rank, status in statuses.items()}

    def _error_for(self, status: dict[str, Any]) -> PeerError | SecurityError:
        if "security" in status:
            return SecurityError(status["security"])
        return PeerError(self.keys.group, status["cause"], status["why"])

    def _status_for(self, error: BaseException | None) -> dict[str, Any]:
        match error:
            case None:
                return {"cause": self.rank, "why": "left"}
            case PeerError(group=self.keys.group):
                return {"cause": error.rank, "why": error.why}
            case SecurityError():
                return {"cause": self.rank, "why": "raised SecurityError", "security": str(error)}
            case GroupTimeoutError(ranks=[first, *_]):
                return {"cause": first, "why": "did not answer in time"}
        return {"cause": self.rank, "why": f"raised {type(error).__name__}"}

    def announce(self, error: BaseException | None) -> dict[int, dict[str, Any]] | None:
        """Tell the others, once, that this rank sends no more. That call returns their statuses."""
        with self._lock:
            if self._status is not None:
                return None
            self._status = self._status_for(error)
        retry = 0 if isinstance(error, TransportError) else None
        frame = frames.encode_preamble(self._status, 0)
        if self.sealer is not None:
            frame = b"".join(self.sealer.seal("status", Stream(self.rank), 1, frame))
        key = self._status_key(self.rank)
        post = partial(rendezvous.queue_post, key=key, frame=frame, create=False)
        wait(self._writes)
        with contextlib.suppress(TransportError):  # they see the presence end instead
            return self._statuses(self.others, post, retry)
        return None

    def close(self, error: BaseException | None) -> None:
        statuses = self.announce(error)
        wait(self._writes)
        assert self._status is not None
        if isinstance(error, TransportError):
            for shard in self.shards:
                shard.retry_seconds = 0
        # What cannot be deleted now expires, or is deleted by the coordinator.
        with self._release, contextlib.suppress(TransportError):
            statuses = self._statuses(self.others) if statuses is None else statuses
            dead = {n["cause"] for n in [self._status, *statuses.values()] if n["why"] == "died"}
            if self._may_delete and all(rank in statuses or rank in dead for rank in self.others):
                for shard in self.shards:
                    shard.delete_matching(self.keys.run_pattern())
