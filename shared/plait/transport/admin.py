"""What the coordinator does in Redis: clear up after groups, and look at the settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import redis

from plait.errors import TransportError
from plait.transport.keys import group_pattern
from plait.transport.server import OLDEST_SUPPORTED, OLDEST_USABLE, parse_version
from plait.transport.shards import Shard, find_shards

_PATIENCE_SECONDS = 2.0


@contextmanager
def _shards(url: str) -> Iterator[list[Shard]]:
    shards = find_shards(url, patience=_PATIENCE_SECONDS)
    try:
        yield shards
    finally:
        for shard in shards:
            shard.close()


def delete_group(url: str, name: str, attempt: int | None = None) -> None:
    """Delete the keys of a group, or of one of its attempts."""
    with _shards(url) as shards:
        for shard in shards:
            shard.delete_matching(group_pattern(name, attempt))


def _info(client: Any) -> dict[str, Any]:
    try:
        return dict(client.info())
    except redis.ResponseError:  # a service that hides INFO
        return {}


def _try_write(key: str, tasks_share_login: bool, client: Any) -> None:
    """Send a write that stores nothing. Redis refuses it whenever it would refuse a task's."""
    try:
        client.xadd(key, {"f": ""}, nomkstream=True)
    except redis.exceptions.NoPermissionError:
        if tasks_share_login:
            raise
        client.unlink(key)  # the one write that a coordinator's own login must have


def check_server(url: str, *, tasks_share_login: bool = True) -> list[str]:
    """Warnings about settings that would hurt jobs.

    Raises `TransportError` if Redis cannot be reached, is too old or refuses writes.
    """
    warnings = []
    with _shards(url) as shards:
        for shard in shards:
            info = shard.call(_info)
            version = str(info.get("redis_version", "7.0"))
            too_old = f"Redis at {shard.address} is version {version}; Plait needs 7.0 or newer"
            if parse_version(version) < OLDEST_USABLE:
                raise TransportError(too_old)
            if parse_version(version) < OLDEST_SUPPORTED:
                warnings.append(too_old)
            shard.call(partial(_try_write, f"plait::probe:{{{shard.tag}}}", tasks_share_login))
            policy = info.get("maxmemory_policy", "noeviction")
            if policy != "noeviction":
                warnings.append(
                    f"Redis at {shard.address} evicts keys (maxmemory-policy {policy}), so jobs "
                    "restart whenever it fills up; set maxmemory-policy to noeviction"
                )
    return warnings
