"""What the coordinator does in Redis: clear up after groups, and look at the settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis

from plait.transport.keys import group_pattern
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


def check_server(url: str) -> list[str]:
    """Warnings about settings that would hurt jobs. Raises if Redis cannot be reached."""
    warnings = []
    with _shards(url) as shards:
        for shard in shards:
            info = shard.call(_info)
            version = str(info.get("redis_version", "7"))
            if int(version.split(".")[0]) < 7:
                warnings.append(f"Redis at {shard.address} is version {version}; Plait needs 7.0")
            policy = info.get("maxmemory_policy", "noeviction")
            if policy != "noeviction":
                warnings.append(
                    f"Redis at {shard.address} evicts keys (maxmemory-policy {policy}), so jobs "
                    "restart whenever it fills up; set maxmemory-policy to noeviction"
                )
    return warnings
