"""Tries each way to Redis without a login. That Redis asks for one proves that it was reached."""

import queue
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import redis

from plait.api.schemas import RedisStatus
from plait.errors import TransportError
from plait.transport import urls
from plait.transport.connections import connection_options
from plait.transport.shards import open_shards
from plait.transport.tunnel.dialer import OPEN_SECONDS, TunnelError
from plait.transport.tunnel.relay import Relay

_REFUSALS = (redis.AuthenticationError, redis.exceptions.NoPermissionError)


class Reply(NamedTuple):
    """What one Redis server did when it was dialled. Without an `error` it was reached."""

    address: str
    error: Exception | None = None
    asks_for_login: bool = True


def probe_directly(
    status: RedisStatus, own_url: str | None, ca: str | Path | None, seconds: float
) -> list[Reply]:
    """Dial the URL's server and every shard at once. Even a hung DNS costs only `seconds`."""
    options = connection_options(urls.trusting(own_url or status.url, ca), seconds)
    options = {name: options[name] for name in options.keys() - {"username", "password", "db"}}
    host, port = options.get("host", "localhost"), options.get("port", 6379)
    servers = {options.get("path") or f"{host}:{port}": options}
    for shard in status.shards if len(status.shards) > 1 else ():
        host, _, port = shard.rpartition(":")
        servers[shard] = options | {"host": host, "port": int(port)}
    answers: queue.SimpleQueue[Reply] = queue.SimpleQueue()
    for server in servers.items():
        threading.Thread(target=_ping, args=(*server, answers), daemon=True).start()
    silence = TimeoutError(f"no answer within {seconds:g} s")
    replies = {address: Reply(address, silence) for address in servers}
    deadline = time.monotonic() + seconds
    with suppress(queue.Empty):
        for _ in servers:
            reply = answers.get(timeout=max(deadline - time.monotonic(), 0))
            replies[reply.address] = reply
    return list(replies.values())


def _ping(address: str, options: dict[str, Any], answers: "queue.SimpleQueue[Reply]") -> None:
    pool = redis.ConnectionPool(**options)
    try:
        redis.Redis(connection_pool=pool).ping()
        answers.put(Reply(address, asks_for_login=False))
    except _REFUSALS:
        answers.put(Reply(address))
    except (redis.RedisError, OSError) as error:
        answers.put(Reply(address, error))
    finally:
        pool.disconnect()


def probe_tunnel(relay: Relay) -> int:
    """Reach every shard through the tunnel, and return their number. Raises `TunnelError`."""
    relay.connect()

    def ping(client: Any) -> None:
        with suppress(*_REFUSALS):
            client.ping()

    try:
        with open_shards(relay.url_for(""), OPEN_SECONDS) as shards:
            for shard in shards:
                shard.call(ping, 0)
    except TransportError as error:
        remedy = "ask the hub's operator whether the gateway can reach Redis"
        raise TunnelError("gateway", str(error), remedy) from None
    return len(shards)
