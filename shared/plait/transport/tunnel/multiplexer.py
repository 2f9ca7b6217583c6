"""Carries many connections, here called *pipes*, over one WebSocket. Both ends run this code.

Each message is a kind, a pipe's number and a body. A pipe may have `WINDOW` bytes on their way in
each direction, and the receiver grants *credit* for more as it passes them on. So a slow reader
stops only its own pipe, and what it has not read stays in Redis.
"""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from enum import IntEnum
from typing import Any

from websockets.asyncio.connection import Connection
from websockets.exceptions import ConnectionClosed

WINDOW = 8 << 20
BLOCK_BYTES = 128 << 10
MAX_MESSAGE_BYTES = 2 * BLOCK_BYTES
KEEPALIVE_SECONDS = 2.5
_HEADER, _CREDIT = struct.Struct("!BI"), struct.Struct("!I")
_BYTES_PER_MESSAGE = 256  # roughly what Python spends on holding one


class Kind(IntEnum):
    SHARDS = 0
    """From the gateway, at first and after any change: a JSON list of the shards' hash tags."""
    OPEN = 1
    """From the relay: a JSON list of a shard's number, a Redis user and its password."""
    DATA = 2
    CREDIT = 3
    CLOSE = 4
    KEEPALIVE = 5


class ProtocolError(Exception):
    """The other end broke the rules of the tunnel."""


class Pipe:
    """One connection's place in the tunnel."""

    def __init__(self, tunnel: "Multiplexer", number: int) -> None:
        self.number = number
        self.unread = 0
        self._tunnel = tunnel
        self._inbox: asyncio.Queue[memoryview | None] = asyncio.Queue()
        self._credit, self._owed = WINDOW, 0
        self._has_credit = asyncio.Event()

    def receive(self, kind: int, body: memoryview) -> None:
        if kind == Kind.DATA:
            self._hold(len(body) + _BYTES_PER_MESSAGE)
            self._inbox.put_nowait(body)
        elif kind == Kind.CREDIT:
            self._credit += _CREDIT.unpack(body)[0]
            self._has_credit.set()
        else:
            del self._tunnel.pipes[self.number]
            self._inbox.put_nowait(None)

    def _hold(self, size: int) -> None:
        self.unread += size
        self._tunnel.hold(size)

    async def splice(
        self, read: Callable[[], Awaitable[bytes]], write: Callable[[memoryview], Awaitable[object]]
    ) -> None:
        """Copy both ways, until `read` returns nothing or the other end closes."""
        copies = [asyncio.create_task(self._send(read)), asyncio.create_task(self._deliver(write))]
        try:
            done, _ = await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
            for copy in done:
                copy.result()
        finally:
            for copy in copies:
                copy.cancel()
            await asyncio.gather(*copies, return_exceptions=True)

    async def _send(self, read: Callable[[], Awaitable[bytes]]) -> None:
        while data := await read():
            while self._credit < len(data):
                self._has_credit.clear()
                await self._has_credit.wait()
            self._credit -= len(data)
            await self._tunnel.send(Kind.DATA, self.number, data)

    async def _deliver(self, write: Callable[[memoryview], Awaitable[object]]) -> None:
        while (data := await self._inbox.get()) is not None:
            # A socket that takes no more may still hold bytes that `read` has to pass on.
            with suppress(OSError):
                await write(data)
            self._hold(-len(data) - _BYTES_PER_MESSAGE)
            self._owed += len(data)
            if self._owed >= WINDOW // 16:
                credit, self._owed = _CREDIT.pack(self._owed), 0
                await self._tunnel.send(Kind.CREDIT, self.number, credit)

    async def close(self) -> None:
        self._hold(-self.unread)
        if self._tunnel.pipes.pop(self.number, None):
            await self._tunnel.send(Kind.CLOSE, self.number)


class Multiplexer:
    """One end of a tunnel.

    It gives up after `silence` seconds without a message, and stops reading while its pipes
    together hold more than `max_unread` bytes.
    """

    def __init__(self, websocket: Connection, silence: float, max_unread: float) -> None:
        self.pipes: dict[int, Pipe] = {}
        self.tasks: set[asyncio.Task[None]] = set()
        self._websocket, self._silence, self._max_unread = websocket, silence, max_unread
        self._silent, self._unread = 0.0, 0
        self._has_room = asyncio.Event()
        # Without this, small messages would wait behind megabytes in the kernel's send buffer.
        with suppress(AttributeError, OSError):
            raw = websocket.transport.get_extra_info("socket")
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, BLOCK_BYTES)

    async def send(self, kind: Kind, number: int = 0, body: bytes = b"") -> None:
        with suppress(ConnectionClosed):  # `run` notices, and ends every pipe.
            await self._websocket.send(_HEADER.pack(kind, number) + body)

    def add_pipe(self, number: int, use: Callable[[Pipe], Awaitable[None]]) -> asyncio.Task[None]:
        """Run `use` with a new pipe, and close the pipe afterwards."""
        pipe = self.pipes[number] = Pipe(self, number)

        async def run() -> None:
            with suppress(OSError, ProtocolError):
                await use(pipe)
            await pipe.close()

        return self.start(run())

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` for as long as the tunnel lasts, at most."""
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task

    def hold(self, size: int) -> None:
        self._unread += size
        if self._unread <= self._max_unread:
            self._has_room.set()
        else:
            self._has_room.clear()

    async def run(self, on_message: Callable[[int, int, bytes], None]) -> None:
        """Serve until the tunnel ends. `on_message` gets the messages that are not for a pipe."""
        self.start(self._send_keepalives())
        self.start(self._watch_for_silence())
        self._has_room.set()
        try:
            with suppress(ConnectionClosed, ProtocolError, struct.error):
                while True:
                    await self._has_room.wait()
                    message = memoryview(await self._websocket.recv(decode=False))
                    self._silent = 0.0
                    (kind, number), body = _HEADER.unpack_from(message), message[_HEADER.size :]
                    if kind not in (Kind.DATA, Kind.CREDIT, Kind.CLOSE):
                        on_message(kind, number, bytes(body))
                    elif pipe := self.pipes.get(number):
                        pipe.receive(kind, body)
        finally:
            self.abort()
            await asyncio.gather(*self.tasks, return_exceptions=True)

    def abort(self) -> None:
        """End the tunnel and every pipe at once."""
        self._websocket.transport.abort()
        self._has_room.set()
        for task in self.tasks:
            task.cancel()

    async def _send_keepalives(self) -> None:
        """These stand in for WebSocket pings, whose answers would come late on a full link."""
        while True:
            await asyncio.sleep(KEEPALIVE_SECONDS)
            await self.send(Kind.KEEPALIVE)

    async def _watch_for_silence(self) -> None:
        # Counting pauses, not reading the clock, keeps a stall of this process from counting.
        while self._silent <= self._silence:
            await asyncio.sleep(KEEPALIVE_SECONDS)
            self._silent += KEEPALIVE_SECONDS
        self.abort()
