"""The servers behind a Redis URL, and how long to bear with them.

A single server is one shard. On a cluster each primary is a shard with a tag that hashes to it,
taken from the slot map, so that lanes spread evenly. A shard is reached directly and no redirect is
followed: a cluster that changes shape ends the attempt, and the next one reads the new map.
"""

import ipaddress
import itertools
import socket
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import redis
from redis.crc import key_slot

from plait.errors import RedisFullError, TransportError
from plait.transport.connections import SocketConnection, connection_options

T = TypeVar("T")

PATIENCE_SECONDS = 10.0
KEY_TTL_SECONDS = 3600
_FIRST_CONTACT_SECONDS = 2.0
_NEAR_SECONDS, _NEAR_TRIES = 0.001, 5
# Parts of Redis's error replies, and what each means for the user.
_EXPLANATIONS = {
    "read only replica": "it is a read-only replica; promote it, or give the primary's URL",
    "Invalid stream ID": "it seems to be too old; Plait needs Redis 7.0 or newer",
    "unknown command": "Plait needs Redis 7.0 or newer, with its stream commands enabled",
}


def _is_local(sock: socket.socket) -> bool:
    """Whether a connection ends on this machine."""
    return sock.family == socket.AF_UNIX or ipaddress.ip_address(sock.getpeername()[0]).is_loopback


class Patience:
    """A bounded series of pauses between tries."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._pause = 0.0

    def wait(self) -> bool:
        """Pause before another try, or say that there is none left."""
        if time.monotonic() >= self._deadline:
            return False
        time.sleep(self._pause)
        self._pause = min(2 * self._pause + 0.005, 0.2)
        return True


class Shard:
    """One Redis server, and the streams that this process has made on it."""

    def __init__(self, options: dict[str, Any], patience: float, tag: str = "0") -> None:
        self.tag = tag
        self.patience = patience
        host, port = options.get("host", "localhost"), options.get("port", 6379)
        self.address: str = options.get("path") or f"{host}:{port}"
        self._pool = redis.ConnectionPool(**options)
        self._client = redis.Redis(connection_pool=self._pool)
        self._own_keys: set[str] = set()
        self._lock = threading.Lock()

    def call(self, commands: Callable[[Any], T], patience: float | None = None) -> T:
        """Run commands that are safe to repeat on a redis-py client, through brief trouble."""
        tries = Patience(self.patience if patience is None else patience)
        while True:
            try:
                return commands(self._client)
            except redis.exceptions.OutOfMemoryError as error:
                if not tries.wait():
                    raise self.full() from error
            except (redis.AuthenticationError, redis.ResponseError) as error:
                raise self.refused(str(error)) from error
            except (redis.RedisError, OSError) as error:
                if not tries.wait():
                    raise self.unreachable(error) from error

    def connect(self) -> SocketConnection:
        """A connection of the caller's own, authenticated and with TLS if the URL asks for it."""

        def dial(_: object) -> SocketConnection:
            connection: SocketConnection
            connection = self._pool.connection_class(**self._pool.connection_kwargs)
            connection.connect()  # type: ignore[no-untyped-call]
            return connection

        return self.call(dial)

    def is_near(self) -> bool:
        """Whether the server is on this machine. A tunnel's near end is too, but answers slowly."""

        def ping(connection: Any) -> float:
            began = time.perf_counter()
            connection.send_command("PING")
            connection.read_response()
            return time.perf_counter() - began

        def probe(_: object) -> bool:
            connection: Any = self._pool.get_connection()
            try:
                pings = (ping(connection) for _ in range(_NEAR_TRIES))
                return _is_local(connection.socket) and any(took < _NEAR_SECONDS for took in pings)
            finally:
                self._pool.release(connection)

        return self.call(probe)

    def own(self, key: str) -> None:
        with self._lock:
            self._own_keys.add(key)

    def delete(self, key: str) -> None:
        with self._lock:
            self._own_keys.discard(key)
        self.call(lambda client: client.unlink(key))

    def _owned(self) -> list[str]:
        with self._lock:
            return list(self._own_keys)

    def check(self) -> None:
        """Raise if a stream of ours is gone. A reader that is blocked on it would never learn."""
        while (keys := self._owned()) and self.call(lambda c: c.exists(*keys)) < len(keys):
            if set(keys) <= set(self._owned()):
                raise self.emptied()

    def refresh(self) -> None:
        """Put off the expiry of our streams, which writing to them does not do."""

        def expire(client: Any) -> None:
            batch = client.pipeline(transaction=False)
            for key in self._owned():
                batch.expire(key, KEY_TTL_SECONDS)
            batch.execute()

        self.call(expire)

    def delete_matching(self, pattern: str) -> None:
        def delete(client: Any) -> None:
            batch = client.pipeline(transaction=False)
            for key in client.scan_iter(match=pattern, count=2000):
                batch.unlink(key)
            batch.execute()

        self.call(delete)

    def unreachable(self, error: BaseException) -> TransportError:
        return TransportError(f"cannot reach Redis at {self.address}: {error}")

    def refused(self, reason: str) -> TransportError:
        hint = next((f" ({why})" for sign, why in _EXPLANATIONS.items() if sign in reason), "")
        return TransportError(f"Redis at {self.address} refused a command: {reason}{hint}")

    def emptied(self) -> TransportError:
        return TransportError(
            f"Redis at {self.address} lost the group's streams: "
            "it was restarted or flushed, or it evicts keys"
        )

    def full(self) -> RedisFullError:
        return RedisFullError(
            f"Redis at {self.address} is full and stayed so for {self.patience:g} s; "
            "raise its maxmemory or run fewer jobs at once"
        )

    def close(self) -> None:
        self._pool.disconnect()


def _slot_map(client: Any) -> list[Any]:
    try:
        return sorted(client.execute_command("CLUSTER", "SLOTS"), key=lambda span: span[0])
    except redis.ResponseError:  # not a cluster, or a service that hides the command
        return []


def _tag_within(spans: list[range]) -> str:
    tags = map(str, itertools.count())
    return next(tag for tag in tags if any(key_slot(tag.encode()) in span for span in spans))


def find_shards(url: str, group: str = "", patience: float = PATIENCE_SECONDS) -> list[Shard]:
    """The shards in lane order. Each group starts at a shard of its own, to spread small calls."""
    options = connection_options(url, patience)
    seed = Shard(options, patience)
    try:
        slots = seed.call(_slot_map, min(patience, _FIRST_CONTACT_SECONDS))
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
        Shard(options | {"host": host, "port": port}, patience, _tag_within(owned))
        for (host, port), owned in spans.items()
    ]
    start = zlib.crc32(group.encode()) % len(shards)
    return shards[start:] + shards[:start]
