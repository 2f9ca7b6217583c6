"""The hooks by which uvicorn gives up a WebSocket's connection to the embedded gateway.

The gateway is imported and started by the first such request, so a cluster that has no tunnel pays
nothing for it.
"""

import asyncio
import ssl
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from plait_coordinator.coordinator import Coordinator

if TYPE_CHECKING:
    from plait_coordinator.gateway.embedded import EmbeddedGateway


def websocket_protocol(coordinator: Coordinator) -> type[asyncio.Protocol]:
    """A class for uvicorn's `ws` setting. uvicorn feeds it the request that asked to upgrade."""

    @cache
    def gateway() -> "EmbeddedGateway":
        from plait_coordinator.gateway.embedded import EmbeddedGateway

        return EmbeddedGateway(coordinator)

    class Handover(asyncio.Protocol):
        def __init__(self, **_: object) -> None:
            pass

        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            self._transport = cast(asyncio.Transport, transport)

        def data_received(self, data: bytes) -> None:
            self._transport.pause_reading()
            # Not at once, since asyncio is still in the middle of reading from this connection.
            asyncio.get_running_loop().call_soon(gateway().take_over, self._transport, data)

    return Handover


def keep_tls_buffers(context: ssl.SSLContext) -> None:
    """Give each TLS session an attribute `buffers`, without which no other loop can continue it."""
    wrap = context.wrap_bio

    def wrap_bio(incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, **options: Any) -> Any:
        session: Any = wrap(incoming, outgoing, **options)
        session.buffers = incoming, outgoing
        return session

    context.wrap_bio = wrap_bio  # type: ignore[assignment, method-assign]
