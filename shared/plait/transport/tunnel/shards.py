"""The shards behind a tunnel's URL. There are two kinds of URL.

plait+https://TOKEN@hub.example.org/plait    a bare group's; this process then runs a relay
relay://USER:PASSWORD@/PATH?to=...           a task's; its worker runs the relay at PATH
"""

import json
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from plait.errors import InputError, TransportError
from plait.transport.connections import relay_options
from plait.transport.shards import LONGEST_ROUND_TRIP, Backoff, Shard


class RelayedShard(Shard):
    """Its socket is on this machine, though the server is not."""

    on_close: Callable[["RelayedShard"], object] | None = None

    def is_near(self) -> bool:
        return False

    def close(self) -> None:
        super().close()
        if self.on_close is not None:
            self.on_close(self)


def find_relayed_shards(url: str, retry_seconds: float) -> list[Shard]:
    """The shards, in the order of their slots."""
    if url.startswith("relay://"):
        return list(_ask_relay(url, retry_seconds))
    # A task never gets here, and so need not import a WebSocket client.
    from plait.transport.tunnel.dialer import Dialer
    from plait.transport.tunnel.relay import Relay

    parts = urlsplit(url.removeprefix("plait+"))
    options = dict(parse_qsl(parts.query))
    if not (token := unquote(parts.password or parts.username or "") or os.getenv("PLAIT_TOKEN")):
        raise InputError(
            "the tunnel needs a token: set PLAIT_TOKEN, or use plait+https://TOKEN@HOST"
        )
    ca = options.pop("ca", None) or os.getenv("PLAIT_CA") or None
    if options:
        raise InputError(f"the tunnel's URL takes only the option `ca`, not {min(options)!r}")
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
    with ExitStack() as on_error:
        relay = on_error.enter_context(closing(Relay(Dialer(address, token, ca, for_groups=True))))
        relay.connect()
        shards = _ask_relay(relay.url_for(""), retry_seconds)
        on_error.pop_all()
    still_open = set(shards)

    def close_with_the_last(shard: RelayedShard) -> None:
        still_open.discard(shard)
        if not still_open:
            relay.close()

    for shard in shards:
        shard.on_close = close_with_the_last
    return list(shards)


def _ask_relay(url: str, retry_seconds: float) -> list[RelayedShard]:
    parts = urlsplit(url)
    path, hub = unquote(parts.path), dict(parse_qsl(parts.query))["to"]
    login = unquote(parts.username or ""), unquote(parts.password or "")
    backoff = Backoff(retry_seconds)
    while "tags" not in (tunnel := _describe_tunnel(path, retry_seconds)):
        if not backoff.wait():
            raise TransportError(f"cannot open the tunnel to {hub}")
    shards = []
    for number, tag in enumerate(tunnel["tags"]):
        request = json.dumps([number, *login]).encode()
        shard = RelayedShard(relay_options(path, request, retry_seconds), retry_seconds, tag)
        shard.address = f"{hub} (shard {number}, through the tunnel)"
        shard.round_trip = min(tunnel["round_trip"], LONGEST_ROUND_TRIP)
        shards.append(shard)
    return shards


def _describe_tunnel(path: str, timeout: float) -> dict[str, Any]:
    """Empty while the tunnel is down."""
    try:
        with socket.socket(socket.AF_UNIX) as relay, relay.makefile("rb") as answer:
            relay.settimeout(timeout)
            relay.connect(path)
            relay.sendall(b"\n")
            return dict(json.loads(answer.readline()))
    except (OSError, ValueError):
        return {}
