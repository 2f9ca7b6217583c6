"""torch's key-value store, as one Redis hash.

The hash is one of the group's keys, so it starts empty in every run and is deleted with them. Each
change writes a *receipt* (the rank's change number and result) in the same transaction. If the
reply is lost, the retry finds the receipt and does not apply the change twice.
"""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any

import msgpack
from torch._C._distributed_c10d import Store

from plait.collective import Group
from plait.errors import GroupTimeoutError, InputError
from plait.transport.keys import Stream
from plait.transport.shards import KEY_TTL_SECONDS

_VALUE = "value:"
_LONGEST_PAUSE_SECONDS = 0.1

Change = Callable[[bytes | None], tuple[bytes | None, Any]]
"""Maps a key's value to its new value and the call's result. None means that it is not set."""


def _encoded(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class RedisStore(Store):
    """The store of the ranks in `group`, which joined on the Redis at `url`."""

    def __init__(self, url: str, group: Group) -> None:
        super().__init__()
        self.url, self.group = url, group
        self._membership = group.channels.membership
        self._shard = self._membership.shards[0]
        self._hash = self._membership.keys.key(Stream(0), "store", self._shard.tag)
        self._receipt = f"receipt:{group.rank}"
        self._change_number = 0
        self._lock = threading.Lock()

        def create(client: Any) -> None:
            batch = client.pipeline()
            batch.hset(self._hash, self._receipt, msgpack.packb([0, None]))
            batch.expire(self._hash, KEY_TTL_SECONDS)
            batch.execute()

        self._shard.call(create)
        self._shard.track(self._hash)

    def _read(self, client: Any, keys: Sequence[str]) -> tuple[list[Any], list[bytes | None]]:
        self.group.channels.check()
        receipt, *found = client.hmget(self._hash, self._receipt, *(_VALUE + key for key in keys))
        if receipt is None:
            raise self._shard.streams_lost()
        return msgpack.unpackb(receipt), found

    def _values(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._shard.call(lambda client: self._read(client, keys)[1])

    def _change(self, key: str, change: Change) -> Any:
        def transact(batch: Any) -> Any:
            (number, answer), [old] = self._read(batch, [key])
            if number != self._change_number:
                new, answer = change(old)
                batch.multi()
                batch.hset(self._hash, self._receipt, msgpack.packb([self._change_number, answer]))
                if new is None:
                    batch.hdel(self._hash, _VALUE + key)
                else:
                    batch.hset(self._hash, _VALUE + key, new)
            return answer

        with self._lock:
            self._change_number += 1
            return self._shard.call(
                lambda client: client.transaction(transact, self._hash, value_from_callable=True)
            )

    def wait_for(
        self, keys: Sequence[str], timeout: timedelta, setters: Collection[int] = ()
    ) -> list[bytes]:
        """The keys' values. It gives up once a rank fails, or none that may set them is left."""
        others = self._membership.others
        began, seconds, pause = time.monotonic(), timeout.total_seconds(), 0.001
        gone: dict[int, Any] = {}
        while None in (found := self._values(keys)):
            # These were gone before the read, so all that they ever set has been seen.
            for rank, error in gone.items():
                if error.why != "left" or rank in setters or len(gone) == len(others):
                    raise error
            if 0 < seconds < time.monotonic() - began:
                unset = ", ".join(k for k, value in zip(keys, found, strict=True) if value is None)
                message = f"no rank of group {self.group.name!r} set {unset} within {seconds:g} s"
                raise GroupTimeoutError(message, sorted(setters or others))
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            gone = self._membership.gone(others)
        return [value for value in found if value is not None]

    def set(self, key: str, value: str | bytes) -> None:
        self._change(key, lambda _: (_encoded(value), None))

    def get(self, key: str) -> bytes:
        return self.wait_for([key], self.timeout)[0]  # type: ignore[attr-defined]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self.wait_for(keys, self.timeout if timeout is None else timeout)  # type: ignore[attr-defined]

    def check(self, keys: list[str]) -> bool:
        return None not in self._values(keys)

    def add(self, key: str, value: int) -> int:
        def add(old: bytes | None) -> tuple[bytes, int]:
            try:
                total = int(old or 0) + value
            except ValueError:
                raise InputError(f"cannot add to {key}, which does not hold a number") from None
            return b"%d" % total, total

        return int(self._change(key, add))

    def append(self, key: str, value: str | bytes) -> None:
        self._change(key, lambda old: ((old or b"") + _encoded(value), None))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        def swap(old: bytes | None) -> tuple[bytes | None, bytes]:
            new = _encoded(desired) if (old or b"") == _encoded(expected) else old
            return new, _encoded(expected) if new is None else new

        return bytes(self._change(key, swap))

    def delete_key(self, key: str) -> bool:
        return bool(self._change(key, lambda old: (None, old is not None)))

    def list_keys(self) -> list[str]:
        fields = [field.decode() for field in self._shard.call(lambda c: c.hkeys(self._hash))]
        return [field.removeprefix(_VALUE) for field in fields if field.startswith(_VALUE)]

    def num_keys(self) -> int:
        return len(self.list_keys())

    def clone(self) -> "RedisStore":
        """This one, since any thread may use it."""
        return self

    # The names that torch's C++ side calls.
    deleteKey, getNumKeys = delete_key, num_keys
