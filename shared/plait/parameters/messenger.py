"""Ordered messages of any size between each pair of ranks, each delivered once.

A message is cut into chunks, and reassembled before delivery. For flow control, each chunk says how
far its writer has read the opposite stream, which lets the other side trim that stream and send
more. Redis holds at most one window of bytes for each pair, and the rest waits in the sender's
memory. One thread reads all of a rank's incoming streams, which share the lane of its rank number.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, cast

from plait.collective.channels import Channels
from plait.transport import values
from plait.transport.frames import Frame
from plait.transport.keys import Stream
from plait.transport.reader import StreamReader
from plait.transport.resp import Buffer

Message = dict[str, Any]

_CHUNK_BYTES = (512 << 10) - 512
_WINDOWS_BYTES = 8 << 20
_ENTRY_BYTES = 4 << 10  # overhead charged to the window for each entry, however small
_ENTRIES_PER_READ = 16


class _BufferQueue:
    """A file-like queue of buffers, which are never copied."""

    def __init__(self) -> None:
        self.pieces: deque[memoryview] = deque()

    def write(self, piece: Buffer) -> None:
        if len(piece):
            self.pieces.append(memoryview(piece))

    def read(self, size: int) -> Buffer:
        if not self.pieces:
            return b""
        piece = self.pieces.popleft()
        if len(piece) > size:
            self.pieces.appendleft(piece[size:])
        return piece[:size]

    def chunk(self) -> list[Buffer]:
        taken, room = [], _CHUNK_BYTES
        while room and self.pieces:
            taken.append(self.read(room))
            room -= len(taken[-1])
        return taken


class _Written(NamedTuple):
    number: int
    serial: int
    cost: int
    ends_message: bool


@dataclass
class _Peer:
    rank: int
    outbox: deque[tuple[_BufferQueue, bool]] = field(default_factory=deque)
    unread: deque[_Written] = field(default_factory=deque)
    unread_bytes: int = 0
    written: int = 0
    sent: int = 0
    delivered: int = 0
    inbox: _BufferQueue = field(default_factory=_BufferQueue)
    read: int = 0
    unreported_bytes: int = 0
    wants_receipt: bool = False


class _Stopped(Exception):
    pass


class Messenger:
    """One rank's endpoint. `deliver` gets each sender and message; `wake` runs after each read."""

    def __init__(
        self,
        channels: Channels,
        channel: str,
        deliver: Callable[[int, Message], None],
        wake: Callable[[], None],
    ) -> None:
        member = channels.membership
        self._channels, self._rank, self._deliver, self._wake = channels, member.rank, deliver, wake
        self._peers = {rank: _Peer(rank) for rank in member.others}
        self._window = max(_WINDOWS_BYTES // member.size, 2 * _CHUNK_BYTES)
        self._writer = channels.writer(channel)
        # This reader has no timeout, because a host may get no request for hours.
        self._reader = StreamReader(member.shards, member.keys, channel, self._idle)
        self._reader.sealer = member.sealer
        self._lock = threading.Lock()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._serve, name=f"plait-{channel}", daemon=True)

    def start(self) -> None:
        self._channels.on_close(self.stop)
        self._thread.start()

    def send(self, rank: int, message: Message, *, receipt: bool = False) -> int:
        """Queue a message, whose arrays must not change, and return its number.

        With `receipt`, the peer acknowledges it as soon as it is delivered.
        """
        if rank == self._rank:
            self._deliver(rank, message)
            return 0
        content, peer = _BufferQueue(), self._peers[rank]
        values.dump(message, cast(IO[bytes], content))
        with self._lock:
            peer.outbox.append((content, receipt))
            peer.sent += 1
            self._send_queued(peer)
            return peer.sent

    def has_delivered(self, rank: int, number: int) -> bool:
        return rank == self._rank or self._peers[rank].delivered >= number

    def heard_from(self, rank: int) -> int:
        """A count that grows whenever the rank writes to this one."""
        return 0 if rank == self._rank else self._peers[rank].read

    def _write(self, peer: _Peer, head: Message, data: list[Buffer]) -> None:
        head["read"] = peer.read
        peer.written = self._writer.send(peer.rank, head, *data, lane=peer.rank)
        peer.unreported_bytes, peer.wants_receipt = 0, False

    def _send_queued(self, peer: _Peer) -> None:
        while peer.outbox and peer.unread_bytes < self._window:
            content, receipt = peer.outbox[0]
            data = content.chunk()
            if is_last := not content.pieces:
                peer.outbox.popleft()
            self._write(peer, {"last": is_last, "receipt": is_last and receipt}, data)
            cost = sum(map(len, data)) + _ENTRY_BYTES
            peer.unread.append(_Written(peer.written, self._writer.sent, cost, is_last))
            peer.unread_bytes += cost
        if peer.wants_receipt or peer.unreported_bytes >= self._window // 2:
            self._write(peer, {}, [])

    def _receive(self, peer: _Peer, frame: Frame) -> None:
        peer.inbox.write(frame.data)
        if frame.head.get("last"):
            self._deliver(peer.rank, values.load(cast(IO[bytes], peer.inbox)))
        with self._lock:
            peer.read += 1
            if frame.data:
                peer.unreported_bytes += len(frame.data) + _ENTRY_BYTES
                peer.wants_receipt |= frame.head["receipt"]
            while peer.unread and peer.unread[0].number <= frame.head["read"]:
                written = peer.unread.popleft()
                peer.unread_bytes -= written.cost
                peer.delivered += written.ends_message
                self._writer.wait_for_acks(written.serial)
            self._writer.release(peer.rank, frame.head["read"], lane=peer.rank)
            self._send_queued(peer)

    def _serve(self) -> None:
        streams = [Stream(rank, self._rank, self._rank) for rank in self._peers]
        try:
            while streams and not self._is_stopped:
                for stream, frame in self._reader.receive(streams, count=_ENTRIES_PER_READ):
                    self._receive(self._peers[stream.writer], frame)
                self._wake()
        except Exception as error:
            if not self._is_stopped:
                self._channels.fail(error)
                self._wake()

    def _idle(self, *_: object) -> None:
        if self._is_stopped:
            raise _Stopped
        self.wait_for_acks()

    def wait_for_acks(self) -> None:
        """Wait until Redis has every write, repeating any that a lost connection dropped."""
        with self._lock:
            self._writer.wait_for_acks()

    def stop(self) -> None:
        self._is_stopped = True
        self._reader.close()
        self._thread.join()
        self._reader.close()  # the thread may have connected in between

    def close(self) -> None:
        """Stop, once no rank needs another message, and empty the streams."""
        self.stop()
        self._writer.wait_for_acks()
        for peer in self._peers.values():
            self._writer.release(peer.rank, peer.written, lane=peer.rank)
        self._writer.trim()
        self._writer.close()
