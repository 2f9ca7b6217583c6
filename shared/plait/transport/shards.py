"""The servers behind a Redis URL, and retrying commands on them.

A single server is one shard. On a cluster each primary is a shard, and gets a hash tag that maps to
one of its slots. Shards are reached directly and redirects are not followed: if the cluster changes
shape the attempt ends, and the next one reads the new slot map.
"""

import ipaddress
import itertools
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeVar

import redis
from redis.crc import key_slot

from plait.background import in_background
from plait.errors import RedisFullError, TransportError
from plait.transport.connections import SocketConnection, connection_options
from plait.transport.urls import TUNNEL_SCHEMES

T = TypeVar("T")

RETRY_SECONDS = 10.0
KEY_TTL_SECONDS = 3600
_FIRST_CONTACT_SECONDS = 2.0
_NEAR_SECONDS, _NEAR_TRIES = 0.001, 5
_FAR_SECONDS, LONGEST_ROUND_TRIP = 0.03, 0.5
# Parts of Redis's error replies, and what each means for the user.
_EXPLANATIONS = {
    "read only replica": "it is a read-only replica; promote it, or give the primary's URL",
    "Invalid stream ID": "it seems to be too old; Plait needs Redis 7.0 or newer",
    "unknown command": "Plait needs Redis 7.0 or newer, with its stream commands enabled",
}


def _is_local(sock: socket.socket) -> bool:
    """Whether a connection ends on this machine."""
    return sock.family == socket.AF_UNIX or ipaddress.ip_address(sock.getpeername()[0]).is_loopback


def _time_ping(connection: Any) -> float:
    began = time.perf_counter()
    connection.send_command("PING")
    connection.read_response()
    return time.perf_counter() - began


def _discard(spare: Future[Any]) -> None:
    if spare.exception() is None:
        spare.result().disconnect()


class Backoff:
    """Growing pauses between retries, for up to `seconds` in all."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._pause = 0.0

    def wait(self) -> bool:
        """Pause before another try. Returns False once the time is up."""
        if time.monotonic() >= self._deadline:
            return False
        time.sleep(self._pause)
        self._pause = min(2 * self._pause + 0.005, 0.2)
        return True


class Shard:
    """One Redis server, and the keys that this process has created on it."""

    def __init__(self, options: dict[str, Any], retry_seconds: float, tag: str = "0") -> None:
        self.tag = tag
        self.retry_seconds = retry_seconds
        host, port = options.get("host", "localhost"), options.get("port", 6379)
        self.address: str = options.get("path") or f"{host}:{port}"
        self.round_trip = 0.0
        """Roughly the seconds that a reply takes, from the first command."""
        self._spares: list[Future[SocketConnection]] = []
        self._pool = redis.ConnectionPool(**options)
        self._client = redis.Redis(connection_pool=self._pool)
        self._tracked: set[str] = set()
        self._lock = threading.Lock()

    def call(self, commands: Callable[[Any], T], retry_seconds: float | None = None) -> T:
        """Call `commands` with a redis-py client, retrying while Redis is unreachable or full."""
        backoff = Backoff(self.retry_seconds if retry_seconds is None else retry_seconds)
        while True:
            try:
                return commands(self._client)
            except redis.exceptions.OutOfMemoryError as error:
                if not backoff.wait():
                    raise self.full() from error
            except (redis.AuthenticationError, redis.ResponseError) as error:
                raise self.refused(str(error)) from error
            except (redis.RedisError, OSError) as error:
                if not backoff.wait():
                    raise self.unreachable(error) from error

    def batch(
        self, queue: Callable[[Any], object], retry_seconds: float | None = None
    ) -> list[Any]:
        """Like `call`, for the commands that `queue` adds to a pipeline. Returns their replies."""

        def run(client: Any) -> list[Any]:
            queue(pipeline := client.pipeline(transaction=False))
            return list(pipeline.execute())

        return self.call(run, retry_seconds)

    def open_ahead(self, count: int) -> None:
        """Start to open connections for `connect` to hand out. Each takes several round trips."""
        self._spares += [in_background(self._open) for _ in range(count)]

    def _open(self) -> SocketConnection:
        connection: SocketConnection = self._pool.connection_class(**self._pool.connection_kwargs)
        connection.connect()  # type: ignore[no-untyped-call]
        return connection

    def try_connect(self) -> SocketConnection:
        """One try of `connect`, which raises redis-py's errors."""
        with suppress(IndexError, redis.RedisError, OSError):
            return self._spares.pop().result()
        return self._open()

    def connect(self) -> SocketConnection:
        """A new, logged-in connection outside the pool. The caller closes it."""
        return self.call(lambda _: self.try_connect())

    @property
    def is_far(self) -> bool:
        """Whether replies take so long that a needless round trip would be noticed."""
        return self.round_trip > _FAR_SECONDS

    def is_near(self) -> bool:
        """Whether the server is on this machine. A tunnel also looks local, but answers slowly."""

        def probe(_: object) -> bool:
            connection: Any = self._pool.get_connection()
            try:
                pings = (_time_ping(connection) for _ in range(_NEAR_TRIES))
                return _is_local(connection.socket) and any(took < _NEAR_SECONDS for took in pings)
            finally:
                self._pool.release(connection)

        return not self.is_far and self.call(probe)

    def track(self, key: str) -> None:
        """Include a key that this process created in `check` and `refresh`."""
        with self._lock:
            self._tracked.add(key)

    def delete(self, key: str) -> None:
        with self._lock:
            self._tracked.discard(key)
        self.call(lambda client: client.unlink(key))

    def _tracked_keys(self) -> list[str]:
        with self._lock:
            return list(self._tracked)

    def check(self) -> None:
        """Raise if a tracked key is gone. Redis does not tell a reader that is blocked on it."""
        while (keys := self._tracked_keys()) and self.call(lambda c: c.exists(*keys)) < len(keys):
            if set(keys) <= set(self._tracked_keys()):
                raise self.streams_lost()

    def refresh(self) -> None:
        """Renew the expiry of the tracked keys. Writing to a key does not."""
        self.batch(
            lambda batch: [batch.expire(key, KEY_TTL_SECONDS) for key in self._tracked_keys()]
        )

    def delete_matching(self, pattern: str) -> None:
        keys = self.call(lambda client: list(client.scan_iter(match=pattern, count=2000)))
        self.batch(lambda batch: [batch.unlink(key) for key in keys])

    def unreachable(self, error: BaseException) -> TransportError:
        return TransportError(f"cannot reach Redis at {self.address}: {error}")

    def refused(self, reason: str) -> TransportError:
        hint = next((f" ({why})" for sign, why in _EXPLANATIONS.items() if sign in reason), "")
        return TransportError(f"Redis at {self.address} refused a command: {reason}{hint}")

    def streams_lost(self) -> TransportError:
        return TransportError(
            f"Redis at {self.address} lost the group's streams: "
            "it was restarted or flushed, or it evicts keys"
        )

    def full(self) -> RedisFullError:
        return RedisFullError(
            f"Redis at {self.address} is full and stayed so for {self.retry_seconds:g} s; "
            "raise its maxmemory or run fewer jobs at once"
        )

    def close(self) -> None:
        self._pool.disconnect()
        while self._spares:
            self._spares.pop().add_done_callback(_discard)


def _slot_map(client: Any) -> tuple[list[Any], float]:
    """The cluster's slots, and the seconds that the command took once connected."""
    client.connection_pool.release(client.connection_pool.get_connection())
    began = time.monotonic()
    try:
        slots = sorted(client.execute_command("CLUSTER", "SLOTS"), key=lambda span: span[0])
    except redis.ResponseError:  # not a cluster, or a service that hides the command
        slots = []
    return slots, min(time.monotonic() - began, LONGEST_ROUND_TRIP)


def _tag_within(spans: list[range]) -> str:
    tags = map(str, itertools.count())
    return next(tag for tag in tags if any(key_slot(tag.encode()) in span for span in spans))


def find_shards(
    url: str, group: str = "", retry_seconds: float = RETRY_SECONDS, spares: int = 0
) -> list[Shard]:
    """The shards in lane order. The first depends on `group`, to spread groups' small messages.

    It also starts to open `spares` connections to the first.
    """
    if url.startswith(TUNNEL_SCHEMES):
        from plait.transport.tunnel.shards import find_relayed_shards  # It imports this module.

        return _in_lane_order(find_relayed_shards(url, retry_seconds), group, spares)
    options = connection_options(url, retry_seconds)
    seed = Shard(options, retry_seconds)
    seed.open_ahead(spares)
    try:
        slots, seed.round_trip = seed.call(_slot_map, min(retry_seconds, _FIRST_CONTACT_SECONDS))
    except BaseException:
        seed.close()
        raise
    if not slots:
        return [seed]
    seed.close()
    spans: dict[tuple[str, int], list[range]] = {}
    for first, last, (host, port, *_), *_ in slots:
        address = (
            host.decode() if host and host != b"?" else options.get("host", "localhost"),
            port,
        )
        spans.setdefault(address, []).append(range(first, last + 1))
    shards = [
        Shard(options | {"host": host, "port": port}, retry_seconds, _tag_within(owned))
        for (host, port), owned in spans.items()
    ]
    for shard in shards:
        shard.round_trip = seed.round_trip
    return _in_lane_order(shards, group, spares)


def _in_lane_order(shards: list[Shard], group: str, spares: int) -> list[Shard]:
    start = zlib.crc32(group.encode()) % len(shards)
    shards[start].open_ahead(spares)
    return shards[start:] + shards[:start]


@contextmanager
def open_shards(
    url: str, retry_seconds: float, group: str = "", spares: int = 0
) -> Iterator[list[Shard]]:
    """`find_shards`, closing them afterwards."""
    with ExitStack() as stack:
        shards = find_shards(url, group, retry_seconds, spares)
        yield [stack.enter_context(closing(shard)) for shard in shards]
