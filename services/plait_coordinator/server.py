"""Runs a coordinator in this process."""

import fcntl
import logging
import signal
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn

from plait.errors import InputError
from plait_coordinator.app import create_app
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.gateway.handover import keep_tls_buffers, websocket_protocol
from plait_coordinator.listener import listen, url_of
from plait_coordinator.settings import Settings

log = logging.getLogger(__name__)


def serve(
    settings: Settings,
    on_ready: Callable[[str], None] | None = None,
    listener: socket.socket | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT, on `listener` if it is given.

    Once it accepts connections, it writes its URL to the state folder and calls `on_ready`.
    """
    for noisy in ("alembic", "uvicorn.error"):
        logging.getLogger(noisy).setLevel(logging.WARNING)
    _check_tls(settings)
    with _lock(settings.state), listener or listen(settings.host, settings.port) as listening:
        # Accepted sockets inherit this. Without it each reply's body would wait for a delayed ACK.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = url_of(listening, tls=settings.tls_cert is not None)
        coordinator = Coordinator(settings)

        class Server(uvicorn.Server):
            async def startup(self, sockets: list[socket.socket] | None = None) -> None:
                await super().startup(sockets)
                draft = settings.state / ".url"
                draft.write_text(f"{url}\n")
                draft.replace(settings.state / "url")
                log.info("the coordinator listens at %s", url)
                if on_ready is not None:
                    on_ready(url)

            async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
                coordinator.notifier.close()
                await super().shutdown(sockets)

        config = uvicorn.Config(
            create_app(coordinator),
            log_config=None,
            access_log=False,
            server_header=False,
            ws=websocket_protocol(coordinator),
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        config.load()
        if config.ssl is not None:
            keep_tls_buffers(config.ssl)
        server = Server(config)
        # uvicorn raises a signal again once it has stopped, for the handler that it found.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        server.run([listening])


@contextmanager
def _lock(state: Path) -> Iterator[None]:
    """Lock the state folder. Two coordinators would delete each other's files as orphans."""
    try:
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (state / "lock").open("a")
    except OSError as error:
        raise InputError(f"cannot use {state} as the state folder: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another coordinator is using the state folder {state}") from None
        (state / "url").unlink(missing_ok=True)
        yield


def _check_tls(settings: Settings) -> None:
    if settings.tls_cert is None:
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        files = f"{settings.tls_cert} with the key {settings.tls_key}"
        raise InputError(f"cannot load the certificate {files}: {error}") from None
