"""Speaks RESP, Redis's protocol, on a raw socket, so that array memory is never copied.

redis-py opens the connection. After that, commands go out as lists of buffers and replies are read
straight into their destination. A blocked call invokes the `idle` callback every tick. If the
socket fails, or stays silent for so long that a firewall may have dropped it, `ConnectionLostError`
is raised. The caller then reconnects and repeats the commands that had no reply.
"""

import contextlib
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from plait.errors import TransportError, UsageError
from plait.transport.connections import SocketConnection
from plait.transport.shards import Backoff, Shard

Buffer = bytes | memoryview
BULK = b"$%d\r\n%b\r\n"

_TICK_SECONDS = 0.1
_TICK_TIMEVAL = struct.pack("ll", 0, round(_TICK_SECONDS * 1e6))
_READ_AHEAD_BYTES = 16 << 10
_TLS_BATCH_BYTES = 64 << 10
_MAX_BUFFERS = 512
_MAX_SILENCE_SECONDS = 300.0


class ConnectionLostError(Exception):
    """Always handled inside this package, by reconnecting."""


def bulk(word: bytes) -> bytes:
    return BULK % (len(word), word)


def command(*words: bytes) -> bytes:
    return b"*%d\r\n%b" % (len(words), b"".join(map(bulk, words)))


def _advance(buffers: list[Any], count: int) -> None:
    """Drop the first `count` bytes, and any buffers that are then empty."""
    while buffers and count >= len(buffers[0]):
        count -= len(buffers.pop(0))
    if count:
        buffers[0] = memoryview(buffers[0])[count:]


class RespConnection:
    """One connection. `idle` gets the seconds since a byte last moved, and may raise."""

    def __init__(self, shard: Shard, idle: Callable[[float], None]) -> None:
        self.shard = shard
        self._idle = idle
        self._connection: SocketConnection | None = None
        self._is_closed = False
        self._silence_limit = shard.retry_seconds
        self._silent = 0.0
        self._scratch = bytearray(_READ_AHEAD_BYTES)
        self._read_ahead, self._line_end = memoryview(self._scratch), memoryview(bytearray(2))
        self._backoff: Backoff | None = None
        self._open()

    def _open(self) -> None:
        self._connection = self.shard.connect()
        self._socket = self._connection.socket
        self._is_tls = isinstance(self._socket, ssl.SSLSocket)
        # A plain socket waits in the kernel, so that a whole chunk moves in one system call.
        self._socket.setblocking(not self._is_tls)
        for limit in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, limit, _TICK_TIMEVAL)
        self._buffer, self._at = b"", 0
        self._silent_at_open = self._silent

    def reopen(self, cause: ConnectionLostError) -> None:
        """Connect again, unless connections have kept failing with no reply in between."""
        self._drop()
        if self._is_closed:
            raise UsageError("the group is closed")
        if not isinstance(cause.__cause__, TimeoutError):
            self._backoff = self._backoff or Backoff(self.shard.retry_seconds)
            if not self._backoff.wait():
                raise self.shard.unreachable(cause.__cause__ or cause)
        self._open()

    def reset_backoff(self) -> None:
        """Reset the backoff, because a whole reply has arrived."""
        self._backoff = None

    def _wait(self, error: OSError) -> None:
        """Handle a send or receive that moved nothing. Without TLS it has already waited a tick."""
        if isinstance(error, ssl.SSLWantReadError | ssl.SSLWantWriteError):
            if self._is_ready(isinstance(error, ssl.SSLWantReadError)):
                return
        elif not isinstance(error, BlockingIOError):
            raise ConnectionLostError(str(error))
        began = time.monotonic()
        # `idle` may send commands of its own, so first give a reply the time to arrive.
        if self._silent + _TICK_SECONDS > 2 * self.shard.round_trip:
            self._idle(self._silent + _TICK_SECONDS)
        self._silent += _TICK_SECONDS + time.monotonic() - began
        if self._silent - self._silent_at_open > self._silence_limit:
            # Doubling keeps a link that is merely slow from being reconnected again and again.
            self._silence_limit = min(2 * self._silence_limit, _MAX_SILENCE_SECONDS)
            raise ConnectionLostError from TimeoutError()

    def _is_ready(self, to_read: bool) -> bool:
        poll = select.poll()
        try:
            poll.register(self._socket, select.POLLIN if to_read else select.POLLOUT)
            return bool(poll.poll(1000 * _TICK_SECONDS))
        except (OSError, ValueError) as closed:
            raise ConnectionLostError(str(closed)) from None

    def send(self, buffers: Sequence[Buffer]) -> None:
        left, size = list(buffers), sum(map(len, buffers))
        if self._is_tls:
            left = [b"".join(left)] if size <= _TLS_BATCH_BYTES else [b for b in left if len(b)]
        while size:
            try:
                if self._is_tls:
                    sent = self._socket.send(left[0][:_TLS_BATCH_BYTES])
                else:
                    sent = self._socket.sendmsg(left[:_MAX_BUFFERS])
            except OSError as error:
                self._wait(error)
                continue
            if size := size - sent:
                _advance(left, sent)
                self._silent = self._silent_at_open = 0.0

    def _receive(self, targets: list[memoryview], flags: int) -> int:
        while True:
            try:
                if self._is_tls:
                    count = self._socket.recv_into(targets[0])
                else:
                    count = self._socket.recvmsg_into(targets, 0, flags)[0]
            except OSError as error:
                self._wait(error)
                continue
            if not count:
                raise ConnectionLostError("the connection was closed")
            self._silent = self._silent_at_open = 0.0
            return count

    def _fill(self) -> None:
        count = self._receive([self._read_ahead], 0)
        self._buffer, self._at = self._buffer[self._at :] + self._read_ahead[:count], 0

    def line(self) -> bytes:
        while (end := self._buffer.find(b"\r\n", self._at)) < 0:
            self._fill()
        start, self._at = self._at, end + 2
        return self._buffer[start:end]

    def count(self, kind: bytes) -> int:
        """The number on a line that starts an array (`*`) or a string (`$`)."""
        line = self.line()
        if line[:1] == kind:
            return int(line[1:])
        if line[:1] == b"-":
            raise self.shard.refused(line[1:].decode(errors="replace"))
        raise TransportError(f"Redis at {self.shard.address} sent a reply of an unknown shape")

    def read(self, size: int) -> bytes:
        while len(self._buffer) - self._at < size:
            self._fill()
        self._at += size
        return self._buffer[self._at - size : self._at]

    def string(self) -> bytes:
        return self.read(self.count(b"$") + 2)[:-2]

    def read_into(self, target: memoryview) -> None:
        """Read the rest of a bulk string, which has the length of `target`."""
        left = [target, self._line_end]
        while left and self._at < len(self._buffer):
            piece = self._buffer[self._at : self._at + len(left[0])]
            left[0][: len(piece)] = piece
            self._at += len(piece)
            _advance(left, len(piece))
        _advance(left, 0)
        while left:
            _advance(left, self._receive(left, socket.MSG_WAITALL))

    def read_expected(self, preamble: bytes, target: memoryview) -> bool:
        """Read a reply that is `preamble` and then `target`'s bytes, mostly in one system call.

        Returns False if the reply starts differently. It is then left unread, and `target` is junk.
        """
        if self._at < len(self._buffer) or len(preamble) > _READ_AHEAD_BYTES:
            return False
        parts = [self._read_ahead[: len(preamble)], target, self._line_end]
        left, done, size = parts.copy(), 0, len(preamble) + len(target) + 2
        while True:
            count = self._receive(left, socket.MSG_WAITALL if target else 0)
            is_unchecked, done = done < len(preamble), done + count
            if is_unchecked and not self._scratch.startswith(preamble[:done]):
                self._buffer, self._at = b"".join(parts)[:done], 0
                return False
            if done == size:
                return True
            _advance(left, count)

    def _drop(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(OSError):
                connection.disconnect()  # type: ignore[no-untyped-call]

    def close(self) -> None:
        """Safe from any thread; a thread that is blocked on this connection then raises."""
        self._is_closed = True
        self._drop()
