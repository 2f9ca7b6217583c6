"""Reads frames from other ranks' streams, each once and in order.

The reader keeps a cursor in each stream and checks that every entry is the next one. Since it
knows the ids beforehand it can `request` entries well before it needs to `take` them, which keeps
the link busy while the caller computes. After a cut it asks again from its cursors.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from plait.errors import TransportError, UsageError
from plait.transport import frames
from plait.transport.frames import Frame
from plait.transport.keys import Keys, Stream
from plait.transport.shards import Shard
from plait.transport.wire import CutError, Wire, bulk, command

_READ_ONE = b"*8" + command(b"XREAD", b"COUNT", b"1", b"BLOCK", b"0", b"STREAMS")[2:] + b"%b%b"
_ONE_ENTRY = b"*1\r\n*2\r\n%b*1\r\n*2\r\n%b*2\r\n" + bulk(frames.FIELD) + b"$%d\r\n%b"

Watch = Callable[[Collection[int], float], None]
"""Called while a read waits, with the ranks awaited and the seconds of silence. It may raise."""


@dataclass
class _Cursor:
    stream: Stream
    key: bytes
    lane: int
    read: int = 0
    requested: int = 0


class _Request(NamedTuple):
    cursor: _Cursor
    command: bytes


class StreamReader:
    """One rank's reads on one channel, for one thread at a time."""

    def __init__(self, shards: Sequence[Shard], keys: Keys, channel: str, watch: Watch) -> None:
        self.bytes_read = 0
        self._shards, self._keys, self._channel, self._watch = shards, keys, channel, watch
        self._wires: dict[int, Wire] = {}
        self._cursors: dict[Stream, _Cursor] = {}
        self._requests: deque[_Request] = deque()
        self._unsent: dict[int, list[bytes]] = {}
        self._awaited: Collection[int] = ()

    def _cursor(self, stream: Stream) -> _Cursor:
        lane = stream.lane % len(self._shards)
        if lane != stream.lane:
            stream = Stream(stream.writer, stream.reader, lane)
        if stream not in self._cursors:
            key = self._keys.key(stream, self._channel, self._shards[lane].tag)
            self._cursors[stream] = _Cursor(stream, key.encode(), lane)
            if lane not in self._wires:
                self._wires[lane] = Wire(self._shards[lane], self._idle)
        return self._cursors[stream]

    def _idle(self, silent: float) -> None:
        self._watch(self._awaited, silent)

    def request(self, stream: Stream) -> None:
        """Ask for the stream's next entry. Entries are taken in the order of the requests."""
        cursor = self._cursor(stream)
        read = _READ_ONE % (bulk(cursor.key), bulk(b"%d" % cursor.requested))
        cursor.requested += 1
        self._requests.append(_Request(cursor, read))
        self._unsent.setdefault(cursor.lane, []).append(read)

    def flush(self) -> None:
        """Send the requests made so far."""
        while self._unsent:
            lane, reads = self._unsent.popitem()
            try:
                self._wires[lane].send([b"".join(reads)])
            except CutError as cut:
                self._ask_again(lane, cut)

    def _ask_again(self, lane: int, cut: CutError) -> None:
        self._wires[lane].reopen(cut)
        self._unsent[lane] = [read for cursor, read in self._requests if cursor.lane == lane]

    def take(self, head: Mapping[str, Any], into: memoryview) -> None:
        """Read the entry of the oldest request, which must have this head and fill `into`.

        Every byte of the reply but the data is thus known beforehand, and one comparison checks it.
        """
        cursor = self._requests[0].cursor
        wire, writer = self._wires[cursor.lane], cursor.stream.writer
        self._awaited = (writer,)
        front, number = frames.encode_front(head, len(into)), b"%d-0" % (cursor.read + 1)
        reply = _ONE_ENTRY % (bulk(cursor.key), bulk(number), len(front) + len(into), front)
        while True:
            self.flush()
            try:
                if wire.read_after(reply, into):
                    wire.answered()
                    cursor.read += 1
                    self.bytes_read += len(into)
                    break
                [(_, frame)] = self._reply(wire, [cursor])
                if (frame.head, len(frame.data)) != (head, len(into)):
                    raise TransportError(
                        f"rank {writer} sent {frame.head} with {len(frame.data)} bytes, "
                        f"where {head} with {len(into)} was due"
                    )
                into[:] = frame.data
                break
            except CutError as cut:
                self._ask_again(cursor.lane, cut)
        self._requests.popleft()

    def receive(
        self, streams: Sequence[Stream], *, wait: bool = True, count: int = 1
    ) -> list[tuple[Stream, Frame]]:
        """Up to `count` new entries from each of a lane's `streams`; with `wait`, at least one."""
        cursors = [self._cursor(stream) for stream in streams]
        if self._requests or len({cursor.lane for cursor in cursors}) != 1:
            raise UsageError("receive reads one lane, and only when every request is taken")
        self._awaited = [stream.writer for stream in streams]
        wire = self._wires[cursors[0].lane]
        read = command(
            *(b"XREAD", b"COUNT", b"%d" % count),
            *((b"BLOCK", b"0") if wait else ()),
            b"STREAMS",
            *(cursor.key for cursor in cursors),
            *(b"%d" % cursor.read for cursor in cursors),
        )
        while True:
            try:
                wire.send([read])
                return self._reply(wire, cursors)
            except CutError as cut:
                wire.reopen(cut)

    def _reply(self, wire: Wire, cursors: Sequence[_Cursor]) -> list[tuple[Stream, Frame]]:
        """Read one XREAD reply. Cursors move only once all of it has come."""
        by_key = {cursor.key: cursor for cursor in cursors}
        entries: list[tuple[_Cursor, Frame]] = []
        for _ in range(wire.count(b"*")):
            wire.count(b"*")
            cursor = by_key[wire.string()]
            for offset in range(wire.count(b"*")):
                entries.append((cursor, self._entry(wire, cursor, cursor.read + offset + 1)))
        wire.answered()
        for cursor, frame in entries:
            cursor.read += 1
            cursor.requested = max(cursor.requested, cursor.read)
            self.bytes_read += len(frame.data)
        return [(cursor.stream, frame) for cursor, frame in entries]

    @staticmethod
    def _entry(wire: Wire, cursor: _Cursor, number: int) -> Frame:
        writer = cursor.stream.writer
        wire.count(b"*")
        if wire.string() != b"%d-0" % number:
            raise TransportError(f"entry {number} from rank {writer} is missing in Redis")
        if wire.count(b"*") != 2 or wire.string() != frames.FIELD:
            raise TransportError(f"entry {number} from rank {writer} is not a Plait frame")
        total = wire.count(b"$")
        size = frames.data_size(wire.read(min(total, frames.PREFIX_BYTES)), total)
        head = frames.decode_head(wire.read(total - frames.PREFIX_BYTES - size), size)
        data = memoryview(bytearray(size))
        wire.read_into(data)
        return Frame(head, data)

    def close(self) -> None:
        for wire in list(self._wires.values()):
            wire.close()
