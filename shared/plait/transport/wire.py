"""A socket to Redis that moves array memory without copying it.

redis-py opens the connection; from then on commands go out as lists of buffers and replies are read
straight into their targets. No call blocks for longer than a tick without telling `idle`. A socket
that fails raises `CutError`, as does one that is silent for long, since a middlebox may have
dropped it; the owner then reopens it and repeats what was outstanding.
"""

import contextlib
import socket
import ssl
import time
from collections.abc import Callable, Sequence

from redis.connection import AbstractConnection

from plait.errors import TransportError, UsageError
from plait.transport.shards import Patience, Shard

Buffer = bytes | memoryview

_TICK_SECONDS = 0.1
_READ_AHEAD_BYTES = 16 << 10
_TLS_BATCH_BYTES = 64 << 10
_MAX_BUFFERS = 512
_MAX_SILENCE_SECONDS = 300.0


class CutError(Exception):
    """The connection is lost. It never leaves the transport."""


def bulk(word: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(word), word)


def command(*words: bytes) -> bytes:
    return b"*%d\r\n%b" % (len(words), b"".join(map(bulk, words)))


class Wire:
    """One connection. `idle` is told for how many seconds nothing has moved, and may raise."""

    def __init__(self, shard: Shard, idle: Callable[[float], None]) -> None:
        self.shard = shard
        self._idle = idle
        self._connection: AbstractConnection | None = None
        self._is_closed = False
        self._silence_limit = shard.patience
        self._silent = 0.0
        self._cuts: Patience | None = None
        self._open()

    def _open(self) -> None:
        self._connection = self.shard.connect()
        self._socket: socket.socket = self._connection._sock  # type: ignore[assignment]
        self._socket.settimeout(_TICK_SECONDS)
        self._buffer, self._at = b"", 0
        self._silent_at_open = self._silent

    def reopen(self, cause: CutError) -> None:
        """Connect again, unless connections have kept failing with no reply in between."""
        self._drop()
        if self._is_closed:
            raise UsageError("the group is closed")
        if not isinstance(cause.__cause__, TimeoutError):
            self._cuts = self._cuts or Patience(self.shard.patience)
            if not self._cuts.wait():
                raise self.shard.unreachable(cause.__cause__ or cause)
        self._open()

    def answered(self) -> None:
        """Note that a whole reply came, so the connection works."""
        self._cuts = None

    def _wait(self, error: OSError) -> None:
        if not isinstance(error, TimeoutError) or error.errno is not None:
            raise CutError(str(error))
        began = time.monotonic()
        self._silent += _TICK_SECONDS
        self._idle(self._silent)
        self._silent += time.monotonic() - began
        if self._silent - self._silent_at_open > self._silence_limit:
            # Doubling keeps a link that is merely slow from being cut over and over.
            self._silence_limit = min(2 * self._silence_limit, _MAX_SILENCE_SECONDS)
            raise CutError from error

    def send(self, buffers: Sequence[Buffer]) -> None:
        left = [buffer for buffer in buffers if len(buffer)]
        is_tls = isinstance(self._socket, ssl.SSLSocket)
        if is_tls and sum(map(len, left)) <= _TLS_BATCH_BYTES:
            left = [b"".join(left)]
        while left:
            try:
                if is_tls:
                    sent = self._socket.send(left[0][:_TLS_BATCH_BYTES])
                else:
                    sent = self._socket.sendmsg(left[:_MAX_BUFFERS])
            except OSError as error:
                self._wait(error)
                continue
            while left and sent >= len(left[0]):
                sent -= len(left.pop(0))
            if sent:
                left[0] = memoryview(left[0])[sent:]
                self._silent = self._silent_at_open = 0.0

    def _receive(self, target: memoryview | None) -> bytes | int:
        while True:
            try:
                if target is None:
                    got: bytes | int = self._socket.recv(_READ_AHEAD_BYTES)
                else:
                    got = self._socket.recv_into(target)
            except OSError as error:
                self._wait(error)
                continue
            if not got:
                raise CutError("the connection was closed")
            self._silent = self._silent_at_open = 0.0
            return got

    def _fill(self) -> None:
        more = self._receive(None)
        assert isinstance(more, bytes)
        self._buffer, self._at = self._buffer[self._at :] + more, 0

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
        done = min(len(target), len(self._buffer) - self._at)
        target[:done] = memoryview(self._buffer)[self._at : self._at + done]
        self._at += done
        while done < len(target):
            got = self._receive(target[done:])
            assert isinstance(got, int)
            done += got

    def _drop(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(OSError):
                connection.disconnect()  # type: ignore[no-untyped-call]

    def close(self) -> None:
        """Safe from any thread; one that is blocked on this wire raises."""
        self._is_closed = True
        self._drop()
