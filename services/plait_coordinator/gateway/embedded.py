"""Runs the gateway on the coordinator's own port, but in a thread with an event loop of its own.

The coordinator's loop runs SQL, so a tunnel's bytes must neither wait for it nor hold it up. When a
request asks for a WebSocket, uvicorn passes its connection to `take_over`, which moves the socket
to the gateway's loop. If the coordinator itself serves TLS, the TLS session moves too.
"""

import asyncio
import socket
import ssl
import threading
from contextlib import suppress
from typing import Any

from fastapi import HTTPException
from starlette.datastructures import Headers

from plait.api.errors import ApiError
from plait.transport import urls
from plait.transport.tunnel.multiplexer import BLOCK_BYTES
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.gateway.tunnels import Gateway, Holder
from plait_coordinator.routes.dependencies import authenticate


class EmbeddedGateway:
    """Make it on the coordinator's loop. Its thread lasts as long as the process."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._coordinator_loop = coordinator, asyncio.get_running_loop()
        url = urls.trusting(coordinator.settings.redis_url, coordinator.settings.ca)
        self._gateway = Gateway(url, self._identify)
        self._loop = asyncio.new_event_loop()
        self._serving: set[object] = set()
        threading.Thread(target=self._loop.run_forever, name="gateway", daemon=True).start()

    def take_over(self, transport: asyncio.Transport, head: bytes) -> None:
        """Serve the request `head`. Its client sends nothing more until it has an answer."""
        client, session = (transport.get_extra_info(name) for name in ("socket", "ssl_object"))
        if transport.is_closing():
            return
        client = client.dup()
        client.setblocking(False)
        transport.abort()  # The duplicate keeps the connection open.
        serving = asyncio.run_coroutine_threadsafe(self._serve(client, session, head), self._loop)
        self._serving.add(serving)
        serving.add_done_callback(self._serving.discard)

    async def _serve(self, client: socket.socket, session: Any, head: bytes) -> None:
        if session is None:
            await self._gateway.serve(client, head)
            return
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(False)
        await asyncio.gather(
            _continue_tls(client, session, ours), self._gateway.serve(theirs, head)
        )

    async def _identify(self, authorization: str) -> Holder:
        async def look_up() -> Holder:
            headers = Headers(raw=[(b"authorization", authorization.encode(errors="replace"))])
            coordinator = self._coordinator
            try:
                caller = authenticate(coordinator, headers)
                limit = caller.max_requests or coordinator.settings.max_requests
                coordinator.requests.count((caller.name, None), limit)
            except HTTPException as error:
                after = (error.headers or {}).get("Retry-After")
                raise ApiError(
                    error.detail, error.status_code, int(after) if after else None
                ) from None
            return Holder(caller.name, caller.role, coordinator.redis.has_task_users)

        looking = asyncio.run_coroutine_threadsafe(look_up(), self._coordinator_loop)
        return await asyncio.wrap_future(looking)


async def _continue_tls(client: socket.socket, session: Any, plain: socket.socket) -> None:
    """Decrypt from `client` to `plain` and encrypt the other way, until either closes."""
    loop = asyncio.get_running_loop()
    incoming, outgoing = session.buffers

    async def decrypt() -> None:
        while data := await loop.sock_recv(client, BLOCK_BYTES):
            incoming.write(data)
            records = []
            with suppress(ssl.SSLWantReadError):
                while record := session.read(BLOCK_BYTES):
                    records.append(record)
            await loop.sock_sendall(plain, b"".join(records))

    async def encrypt() -> None:
        while data := await loop.sock_recv(plain, BLOCK_BYTES):
            session.write(data)
            await loop.sock_sendall(client, outgoing.read())

    with client, plain:
        copies = [asyncio.create_task(decrypt()), asyncio.create_task(encrypt())]
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
        for copy in copies:
            copy.cancel()
        await asyncio.gather(*copies, return_exceptions=True)
