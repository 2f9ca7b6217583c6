"""Runs a gateway alone in this process. It asks the coordinator about each token."""

import asyncio
import logging
import signal
import socket
from contextlib import closing, suppress
from pathlib import Path

from plait.api.connection import Connection
from plait.api.schemas import Status
from plait.transport import urls
from plait_coordinator.gateway.tunnels import Gateway, Holder
from plait_coordinator.listener import listen, url_of

log = logging.getLogger(__name__)

_HEAD_SECONDS, _MAX_HEAD_BYTES = 10.0, 64 << 10
_HEALTHY = b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n"


def serve(url: str, redis_url: str, host: str, port: int, ca: Path | None = None) -> None:
    """Serve plain HTTP until SIGTERM or SIGINT. `url` is the coordinator's."""
    logging.getLogger("httpx").setLevel(logging.WARNING)
    urls.check_url(redis_url)
    coordinator = Connection(url, None, ca, patience=0, timeout=5)
    coordinator.min_patience_with_limits = 0  # Waiting would hold up other tokens' tunnels.

    def look_up(authorization: str) -> Holder:
        is_text = authorization.isascii() and authorization.isprintable()
        headers = {"Authorization": authorization.strip() if is_text else ""}
        status = Status.model_validate_json(coordinator.call("GET", "/v1/status", headers=headers))
        return Holder(status.name, status.role, status.task_users)

    gateway = Gateway(urls.trusting(redis_url, ca), lambda text: asyncio.to_thread(look_up, text))
    with closing(coordinator), listen(host, port) as listener:
        log.info("the gateway listens at %s", url_of(listener, tls=False))
        with suppress(asyncio.CancelledError):
            asyncio.run(_accept(gateway, listener))


async def _accept(gateway: Gateway, listener: socket.socket) -> None:
    loop, serving, accepting = asyncio.get_running_loop(), set(), asyncio.current_task()
    assert accepting is not None
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, accepting.cancel)
    listener.setblocking(False)
    while True:
        try:
            client, _ = await loop.sock_accept(listener)
        except OSError as error:
            log.warning("the gateway cannot accept a connection: %s", error)
            await asyncio.sleep(1)
            continue
        serving.add(task := asyncio.create_task(_answer(gateway, client)))
        task.add_done_callback(serving.discard)


async def _answer(gateway: Gateway, client: socket.socket) -> None:
    loop, head = asyncio.get_running_loop(), b""
    with client, suppress(OSError):
        async with asyncio.timeout(_HEAD_SECONDS):
            while b"\r\n\r\n" not in head:
                if not (data := await loop.sock_recv(client, 4096)) or len(head) > _MAX_HEAD_BYTES:
                    return
                head += data
        if head.startswith(b"GET /healthz "):
            await loop.sock_sendall(client, _HEALTHY)
        else:
            await gateway.serve(client, head)
