"""A TCP relay on loopback that adds the delay of a long link, and can limit its bandwidth.

    with DelayingRelay(redis.port, round_trip=0.15) as relay:
        group = plait.join(relay.reroute(redis.url), ...)

Bytes take half the round trip in each direction. A new connection costs one more round trip, as
TCP's handshake does. Packet loss and TCP's slow start are not simulated.
"""

import asyncio
import threading
import time
from contextlib import suppress
from typing import Self

_READ_BYTES = 64 << 10
_MAX_QUEUED_SECONDS = 0.05  # what a router buffers before the sender has to wait


class _Direction:
    """One direction of the link. All connections share its bandwidth."""

    def __init__(self, delay: float, bits_per_second: float | None) -> None:
        self._delay, self._bits_per_second = delay, bits_per_second
        self._free_at = 0.0

    async def carry(
        self, source: asyncio.StreamReader, sink: asyncio.StreamWriter, not_before: float
    ) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(1024)

        async def deliver() -> None:
            while True:
                due, data = await in_flight.get()
                await asyncio.sleep(due - time.monotonic())
                if not data:
                    return
                with suppress(OSError):
                    sink.write(data)
                    await sink.drain()

        delivery = asyncio.create_task(deliver())
        try:
            data = b"start"
            while data:
                try:
                    data = await source.read(_READ_BYTES)
                except OSError:
                    data = b""
                sent = self._sent_at(len(data))
                await in_flight.put((max(sent, not_before) + self._delay, data))
                await asyncio.sleep(sent - _MAX_QUEUED_SECONDS - time.monotonic())
            await delivery
        finally:
            delivery.cancel()
            sink.close()

    def _sent_at(self, size: int) -> float:
        if self._bits_per_second is None:
            return time.monotonic()
        self._free_at = max(self._free_at, time.monotonic()) + 8 * size / self._bits_per_second
        return self._free_at


class DelayingRelay:
    """Forwards its own `port` to `target`, a port on loopback. `round_trip` is in seconds."""

    def __init__(
        self, target: int, round_trip: float, bits_per_second: float | None = None
    ) -> None:
        self._target, self._round_trip = target, round_trip
        self._up = _Direction(round_trip / 2, bits_per_second)
        self._down = _Direction(round_trip / 2, bits_per_second)
        self.port = self.connections = 0

    def reroute(self, url: str) -> str:
        """The target's URL, changed to go through the relay."""
        return url.replace(f":{self._target}", f":{self.port}")

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        connected_at = time.monotonic() + self._round_trip
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            await asyncio.gather(
                self._up.carry(reader, far_writer, connected_at),
                self._down.carry(far_reader, writer, connected_at),
            )
        except (OSError, asyncio.CancelledError):
            writer.close()

    async def _serve(self, started: threading.Event) -> None:
        server = await asyncio.start_server(self._forward, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        self._loop, self._stopped = asyncio.get_running_loop(), asyncio.Event()
        started.set()
        await self._stopped.wait()
        server.close()

    def __enter__(self) -> Self:
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(started)))
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()
