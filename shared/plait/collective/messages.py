"""Messages from one rank to one other, which are independent of the collectives.

A message is a run of chunks on a stream that only its receiver reads. Each receiver has a channel
of its own, so a slow one holds up no other. It writes *receipts* for what it has read. They let the
sender trim the stream, and the sender stays at most a window ahead of them.

While any receive waits, a rank reads all that is sent to it. So messages may be received in any
order of senders and tags, and those that come early wait in memory.
"""

import threading
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.collective.channels import Channels
from plait.collective.group import Group
from plait.errors import PeerError, UsageError
from plait.transport.frames import Frame, encode_preamble
from plait.transport.keys import Stream
from plait.transport.reader import StreamReader

# With its head, a chunk stays under a power of two, to which Redis rounds up.
_CHUNK_BYTES = (512 << 10) - 512
_ENTRY_BYTES = 1 << 10  # what an entry counts for beyond its data
_WINDOW_BYTES, _RECEIPT_BYTES = 8 << 20, 2 << 20
# No more receipts than this can be unread, since the sender would then be past its window.
_KEPT_RECEIPTS = 2 * _WINDOW_BYTES // _RECEIPT_BYTES
_CHUNKS_PER_READ = 16


class Message(NamedTuple):
    sender: int
    tag: int
    label: str
    """The sender's description of the data."""
    data: NDArray[np.uint8]


class _Receive(NamedTuple):
    sender: int | None
    tag: int
    future: Future[Message]

    def matches(self, message: Message) -> bool:
        return self.tag == message.tag and self.sender in (None, message.sender)


class _Outbox:
    """What this rank sends to one receiver."""

    def __init__(self, channels: Channels, receiver: int) -> None:
        self._receiver = receiver
        self._writer = channels.writer(f"messages-to-{receiver}")
        self._reader = channels.reader(f"receipts-from-{receiver}", self._writer)
        self._receipts = Stream(receiver, channels.membership.rank)
        self._sent = self._received = 0
        self._lock = threading.Lock()

    def send(self, head: dict[str, Any], data: memoryview) -> None:
        with self._lock:
            for start in range(0, max(len(data), 1), _CHUNK_BYTES):
                while self._sent - self._received > _WINDOW_BYTES:
                    *_, (_, receipt) = self._reader.receive([self._receipts], count=_KEPT_RECEIPTS)
                    self._received = receipt.head["bytes"]
                    self._writer.release(self._receiver, receipt.head["entries"])
                chunk = data[start : start + _CHUNK_BYTES]
                self._writer.send(self._receiver, {} if start else head, chunk)
                self._sent += len(chunk) + _ENTRY_BYTES
            self._writer.wait_for_acks()


class _Assembler:
    """Joins one sender's chunks into messages, and counts them for the receipts."""

    def __init__(self, sender: int) -> None:
        self._sender, self._filled = sender, 0
        self._message: Message | None = None
        self._entries = self._bytes = self._receipted = 0

    def add(self, frame: Frame) -> Message | None:
        """Returns the message that this chunk completes, if any."""
        head, chunk = frame
        if (message := self._message) is None:
            data = np.empty(head["size"], np.uint8)
            message, self._filled = Message(self._sender, head["tag"], head["label"], data), 0
        message.data.data[self._filled : self._filled + len(chunk)] = chunk
        self._filled += len(chunk)
        self._entries += 1
        self._bytes += len(chunk) + _ENTRY_BYTES
        self._message = message if self._filled < len(message.data) else None
        return message if self._message is None else None

    def due_receipt(self) -> dict[str, int] | None:
        if self._bytes - self._receipted < _RECEIPT_BYTES:
            return None
        self._receipted = self._bytes
        return {"entries": self._entries, "bytes": self._bytes}


class Mailbox:
    """One rank's messages in one group. Get it from `mailbox_of`. Any thread may use it."""

    def __init__(self, group: Group) -> None:
        self._group, channels = group, group.channels
        member, me = channels.membership, group.rank
        self._outboxes: dict[int, _Outbox] = {}
        self._receipts = channels.writer(f"receipts-from-{me}")
        self._reader = StreamReader(member.shards, member.keys, f"messages-to-{me}", self._idle)
        self._reader.sealer = member.sealer
        channels.on_close(self._reader.close)
        self._watch = channels.watch()
        self._assemblers = {Stream(rank, me): _Assembler(rank) for rank in range(group.size)}
        self._still_here = set(member.others)
        self._early: list[Message] = []
        self._waiting: list[_Receive] = []
        self._is_cancelled = False
        self._lock, self._reading = threading.Lock(), threading.Lock()

    def send(self, receiver: int, tag: int, label: str, data: memoryview) -> None:
        """Return once Redis has the message. Past the window, that waits for the receiver."""
        self._group.check_plain_send("send")
        with self._group.channels.fail_on_error():
            with self._lock:
                if receiver not in self._outboxes:
                    self._outboxes[receiver] = _Outbox(self._group.channels, receiver)
            self._outboxes[receiver].send({"tag": tag, "label": label, "size": len(data)}, data)

    def expect(self, sender: int | None, tag: int) -> Future[Message]:
        """The next message with this tag, from `sender` or from anyone. `read_until` fetches it."""
        self._group.channels.check()
        receive = _Receive(sender, tag, Future())
        with self._lock:
            if self._is_cancelled:
                raise UsageError("an earlier receive of this group never got its message")
            for position, message in enumerate(self._early):
                if receive.matches(message):
                    receive.future.set_result(self._early.pop(position))
                    break
            else:
                self._waiting.append(receive)
        return receive.future

    def read_until(self, expected: Future[Message]) -> None:
        """Read and deliver messages until `expected` is done. An error ends every receive."""
        try:
            with self._reading, self._group.channels.fail_on_error(CancelledError):
                while not expected.done():
                    streams = list(self._assemblers)
                    for stream, frame in self._reader.receive(streams, count=_CHUNKS_PER_READ):
                        self._take(stream, frame)
        except Exception as error:
            self._end_receives(error)

    def _take(self, stream: Stream, frame: Frame) -> None:
        assembler = self._assemblers[stream]
        message = assembler.add(frame)
        if receipt := assembler.due_receipt():
            self._receipts.append(
                stream.writer, 0, encode_preamble(receipt, 0), keep=_KEPT_RECEIPTS
            )
        if message is None:
            return
        with self._lock:
            receive = next((each for each in self._waiting if each.matches(message)), None)
            if receive is None:
                self._early.append(message)
                return
            self._waiting.remove(receive)
        receive.future.set_result(message)

    def _idle(self, _: object, silent: float) -> None:
        self._receipts.wait_for_acks()
        with self._lock:
            senders = {receive.sender for receive in self._waiting}
        if self._is_cancelled:
            raise CancelledError
        named = {sender for sender in senders if sender is not None}
        try:
            self._watch(named | self._still_here if None in senders else named, silent)
        except PeerError as error:
            # A receive from anyone goes on while some rank that could send is left.
            self._group.channels.check()
            if error.why != "left" or error.rank not in self._still_here - named:
                raise
            if len(self._still_here) == 1:
                raise
            self._still_here.remove(error.rank)

    def cancel(self) -> None:
        """Give up the receives that still wait. If there are any, no later one can be made."""
        with self._lock:
            self._is_cancelled |= bool(self._waiting)
        self._end_receives(UsageError("the receive was given up before its message came"))

    def _end_receives(self, error: Exception) -> None:
        with self._lock:
            ended, self._waiting = self._waiting, []
        for receive in ended:
            receive.future.set_exception(error)


_mailboxes: dict[Group, Mailbox] = {}
_mailboxes_lock = threading.Lock()


def mailbox_of(group: Group) -> Mailbox:
    """The group's mailbox, made on first use, so that other groups open no connections for it."""
    with _mailboxes_lock:
        if group not in _mailboxes:
            group.channels.check()
            _mailboxes[group] = Mailbox(group)
            group.channels.on_close(lambda: _mailboxes.pop(group))
        return _mailboxes[group]
