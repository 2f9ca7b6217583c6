"""The site's end of the tunnel: a Unix socket whose connections it carries to the gateway.

A local connection begins with one line. An empty line asks for the shards' hash tags and the time
of a round trip, which the relay answers itself. Any other line is the body of the tunnel's `OPEN`
message, and Redis's protocol follows. When the tunnel is cut the relay closes the local
connections, so their owners reconnect and resend just as they do after losing a direct connection.
"""

import asyncio
import itertools
import json
import logging
import math
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from websockets.exceptions import ConnectionClosed

from plait.transport import urls
from plait.transport.tunnel.dialer import OPEN_SECONDS, Dialer, TunnelError
from plait.transport.tunnel.multiplexer import BLOCK_BYTES, Kind, Multiplexer, Pipe

log = logging.getLogger(__name__)

T = TypeVar("T")

# Less than the 10 s after which a silent connection to Redis is replaced.
_SILENCE_SECONDS = 7.5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_MAX_FOLDER_LENGTH = 70  # A Unix socket's path has about 100 bytes at most.


class Relay:
    """Runs in a thread of its own. It opens the tunnel on demand, and again after a cut.

    `on_cut` is called from that thread whenever an open tunnel ends.
    """

    def __init__(self, dialer: Dialer, on_cut: Callable[[], object] = lambda: None) -> None:
        self._dialer, self._on_cut = dialer, on_cut
        is_short = len(tempfile.gettempdir().encode()) <= _MAX_FOLDER_LENGTH
        self._folder = tempfile.mkdtemp(prefix="plait-relay-", dir=None if is_short else "/tmp")
        self._path = f"{self._folder}/socket"
        self._listener = socket.create_server(self._path, family=socket.AF_UNIX, backlog=1024)
        self._listener.setblocking(False)
        self._tunnel: asyncio.Task[Multiplexer] | None = None
        self._tags: list[str] = []
        self._round_trip = self._pause = 0.0
        self._numbers = itertools.count(1)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._loop, self._is_closed = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="plait-relay", daemon=True)
        self._thread.start()

    def url_for(self, redis_url: str) -> str:
        """The URL by which a process on this machine uses the login of `redis_url`."""
        return urls.through_relay(redis_url, self._path, self._dialer.url)

    def connect(self) -> None:
        """Open the tunnel unless it is open. Raises `TunnelError`."""
        asyncio.run_coroutine_threadsafe(self._open_tunnel(), self._loop).result()

    def close(self) -> None:
        with suppress(RuntimeError):  # It was closed before.
            self._loop.call_soon_threadsafe(self._is_closed.set)
        self._thread.join()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _run(self) -> None:
        with self._listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._accept_until_closed())

    async def _accept_until_closed(self) -> None:
        self._start(self._accept())
        await self._is_closed.wait()

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _accept(self) -> None:
        while True:
            try:
                local, _ = await self._loop.sock_accept(self._listener)
            except OSError as error:
                log.warning("the relay cannot accept a connection: %s", error)
                await asyncio.sleep(_LONGEST_PAUSE)
            else:
                self._start(self._serve(local))

    async def _serve(self, local: socket.socket) -> None:
        read = partial(self._loop.sock_recv, local, BLOCK_BYTES)
        write = partial(self._loop.sock_sendall, local)
        with local, suppress(OSError, TunnelError):
            received = b""
            while b"\n" not in received:
                if not (data := await read()):
                    return
                received += data
            request, _, early = received.partition(b"\n")
            tunnel = await self._open_tunnel()
            if not request:
                answer = {"tags": self._tags, "round_trip": self._round_trip}
                await write(json.dumps(answer).encode() + b"\n")
                return
            pending = [early] if early else []

            async def read_early_first() -> bytes:
                return pending.pop() if pending else await read()

            async def use(pipe: Pipe) -> None:
                await tunnel.send(Kind.OPEN, pipe.number, request)
                await pipe.splice(read_early_first, write)

            await asyncio.wait([tunnel.add_pipe(next(self._numbers), use)])

    async def _open_tunnel(self) -> Multiplexer:
        """The open tunnel. Callers that come while it opens share that one try."""
        while True:
            opening = self._tunnel = self._tunnel or self._start(self._dial())
            tunnel = await asyncio.shield(opening)
            if opening is self._tunnel:
                return tunnel

    async def _dial(self) -> Multiplexer:
        try:
            await asyncio.sleep(self._pause)
            self._pause = min(2 * self._pause + _FIRST_PAUSE, _LONGEST_PAUSE)
            websocket = await self._dialer.open()
            tunnel = Multiplexer(websocket, _SILENCE_SECONDS, math.inf)
            greeted: asyncio.Future[None] = self._loop.create_future()
            running = self._start(tunnel.run(partial(self._on_message, greeted)))
            if not self._round_trip:
                with suppress(ConnectionClosed, TimeoutError):
                    self._round_trip = await asyncio.wait_for(await websocket.ping(), OPEN_SECONDS)
            await asyncio.wait(
                [greeted, running], timeout=OPEN_SECONDS, return_when="FIRST_COMPLETED"
            )
            if running.done() or not greeted.done():
                tunnel.abort()
                raise TunnelError(
                    "websocket",
                    f"the tunnel to {self._dialer.url} opens, but nothing comes through it",
                    "ask the network's owner to allow WebSockets to that host",
                )
        except BaseException:
            self._tunnel = None
            raise
        self._pause = 0.0
        running.add_done_callback(self._forget_tunnel)
        return tunnel

    def _on_message(self, greeted: "asyncio.Future[None]", kind: int, _: int, body: bytes) -> None:
        if kind == Kind.SHARDS:
            self._tags = json.loads(body)
            if not greeted.done():
                greeted.set_result(None)

    def _forget_tunnel(self, _: object) -> None:
        self._tunnel = None
        if not self._is_closed.is_set():
            log.info("the tunnel to %s was cut", self._dialer.url)
            self._on_cut()
