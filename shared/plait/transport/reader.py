"""Reads frames from other ranks' streams, each once and in order.

The reader keeps a cursor in each stream and checks that every entry is the next one. Ids are known
in advance, so it can `request` entries long before it must `take` them, which keeps the link
busy while the caller computes. After a lost connection it repeats its requests from the cursors.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice

from plait.errors import TransportError, UsageError
from plait.transport import frames
from plait.transport.frames import Frame
from plait.transport.keys import Keys, Stream
from plait.transport.resp import BULK, ConnectionLostError, RespConnection, bulk, command
from plait.transport.sealing import MAX_ENTRY_BYTES, Sealer, rejected
from plait.transport.shards import Shard

_READ_ONE = b"*8" + command(b"XREAD", b"COUNT", b"1", b"BLOCK", b"0", b"STREAMS")[2:] + b"%b" + BULK
_ONE_ENTRY = b"*1\r\n*2\r\n%b*1\r\n*2\r\n" + BULK + b"*2\r\n" + bulk(frames.FIELD) + b"$%d\r\n%b"

_Name = tuple[int, int | None, int]
"""A `Stream`, or its fields in a plain tuple, which is quicker to make."""

OnIdle = Callable[[Collection[int], float], None]
"""Called while a read waits, with the ranks awaited and the seconds of silence. It may raise."""


@dataclass(slots=True)
class _Cursor:
    stream: Stream
    key: bytes
    bulk_key: bytes
    lane: int
    read: int = 0
    requested: int = 0


@dataclass(slots=True)
class _Request:
    cursor: _Cursor
    command: bytes
    preamble: bytes
    reply: bytes
    into: memoryview


def _writable(frame: Frame) -> Frame:
    """Callers make arrays of the data, which must be writable and aligned."""
    return Frame(frame.head, memoryview(bytearray(frame.data))) if frame.data.readonly else frame


class StreamReader:
    """One rank's reads on one channel, for one thread at a time."""

    def __init__(self, shards: Sequence[Shard], keys: Keys, channel: str, on_idle: OnIdle) -> None:
        self._shards, self._keys, self._channel, self._on_idle = shards, keys, channel, on_idle
        self.sealer: Sealer | None = None
        self._connections: dict[int, RespConnection] = {}
        self._cursors: dict[_Name, _Cursor] = {}
        self._requests: deque[_Request] = deque()
        self._unsent: dict[int, list[bytes]] = {}
        self._awaited: Collection[int] = ()
        self._also_due: list[_Cursor] = []
        self._sealed = memoryview(bytearray())

    def _cursor(self, stream: _Name) -> _Cursor:
        writer, reader, lane = stream
        name = (writer, reader, lane := lane % len(self._shards))
        if name not in self._cursors:
            key = self._keys.key(Stream(*name), self._channel, self._shards[lane].tag).encode()
            self._cursors[name] = _Cursor(Stream(*name), key, bulk(key), lane)
            if lane not in self._connections:
                self._connections[lane] = RespConnection(self._shards[lane], self._idle)
        return self._cursors[name]

    def _idle(self, silent: float) -> None:
        if self._also_due:
            self._also_due = self._without_next(self._also_due)
        self._on_idle(
            [*self._awaited, *(cursor.stream.writer for cursor in self._also_due)], silent
        )

    def _without_next(self, cursors: list[_Cursor]) -> list[_Cursor]:
        """Those of a lane's cursors whose next entry is not in Redis yet."""
        ids = [(cursor.key, f"{cursor.read + 1}-0") for cursor in cursors]
        shard = self._shards[cursors[0].lane]
        found = shard.batch(lambda batch: [batch.xrange(key, id, id) for key, id in ids])
        return [cursor for cursor, entries in zip(cursors, found, strict=True) if not entries]

    def request(self, stream: _Name, preamble: bytes, into: memoryview) -> None:
        """Ask for the stream's next entry, expecting this preamble and data that fills `into`.

        All of the reply except the data is then known in advance, so one comparison checks it.
        """
        cursor = self._cursor(stream)
        last, cursor.requested = b"%d" % cursor.requested, cursor.requested + 1
        id = b"%d-0" % cursor.requested
        read = _READ_ONE % (cursor.bulk_key, len(last), last)
        reply = _ONE_ENTRY % (cursor.bulk_key, len(id), id, len(preamble) + len(into), preamble)
        self._requests.append(_Request(cursor, read, preamble, reply, into))
        self._unsent.setdefault(cursor.lane, []).append(read)

    def flush(self) -> None:
        """Send the requests made so far."""
        while self._unsent:
            lane, reads = self._unsent.popitem()
            try:
                self._connections[lane].send([b"".join(reads)])
            except ConnectionLostError as lost:
                self._resend(lane, lost)

    def _resend(self, lane: int, lost: ConnectionLostError) -> None:
        self._connections[lane].reopen(lost)
        self._unsent[lane] = [r.command for r in self._requests if r.cursor.lane == lane]

    def take(self) -> Frame | None:
        """Read the entry of the oldest request. Returns it only if it is not the expected frame."""
        request = self._requests[0]
        cursor, into = request.cursor, request.into
        connection, unexpected = self._connections[cursor.lane], None
        self._awaited = (cursor.stream.writer,)
        while True:
            if self._unsent:
                self.flush()
            try:
                if self.sealer is None and connection.read_expected(request.reply, into):
                    connection.reset_backoff()
                    cursor.read += 1
                    break
                [(_, frame)] = self._reply(connection, [cursor])
            except ConnectionLostError as lost:
                self._resend(cursor.lane, lost)
                continue
            if frames.encode_preamble(frame.head, len(frame.data)) == request.preamble:
                into[:] = frame.data
            else:
                unexpected = frame
            break
        self._requests.popleft()
        return unexpected

    def take_each(self, count: int) -> list[Frame | None]:
        """`take` one entry from each of `count` writers on a lane. `on_idle` gets all late ones."""
        self._also_due = [request.cursor for request in islice(self._requests, count)]
        results = []
        for _ in range(count):
            if self._also_due and self._also_due[0] is self._requests[0].cursor:
                del self._also_due[0]
            results.append(self.take())
        return results

    def withdraw(self) -> None:
        """Cancel every request. The only way to do that in Redis is to close the connection."""
        for lane in {request.cursor.lane for request in self._requests}:
            self._connections[lane].reopen(ConnectionLostError("withdrawn"))
        for cursor in self._cursors.values():
            cursor.requested = cursor.read
        self._requests.clear()
        self._unsent.clear()

    def skip(self, stream: Stream) -> None:
        """Skip the stream's next entry, whether or not it is there yet."""
        cursor = self._cursor(stream)
        cursor.requested = cursor.read = cursor.read + 1

    def receive(
        self, streams: Sequence[Stream], *, wait: bool = True, count: int = 1
    ) -> list[tuple[Stream, Frame]]:
        """Up to `count` new entries from each of a lane's `streams`; with `wait`, at least one."""
        cursors = [self._cursor(stream) for stream in streams]
        if self._requests or len({cursor.lane for cursor in cursors}) != 1:
            raise UsageError("receive reads one lane, and only when every request is taken")
        self._awaited = [stream.writer for stream in streams]
        connection = self._connections[cursors[0].lane]
        read = command(
            *(b"XREAD", b"COUNT", b"%d" % count),
            *((b"BLOCK", b"0") if wait else ()),
            b"STREAMS",
            *(cursor.key for cursor in cursors),
            *(b"%d" % cursor.read for cursor in cursors),
        )
        while True:
            try:
                connection.send([read])
                return [(s, _writable(frame)) for s, frame in self._reply(connection, cursors)]
            except ConnectionLostError as lost:
                connection.reopen(lost)

    def receive_each(self, streams: Sequence[Stream]) -> list[Frame]:
        """The next entry of each of a lane's `streams`, in one round trip whenever they come."""
        cursors = [self._cursor(stream) for stream in streams]
        if self._requests or len({cursor.lane for cursor in cursors}) != 1:
            raise UsageError("receive_each reads one lane, and only when every request is taken")
        connection = self._connections[cursors[0].lane]
        received: list[Frame] = []
        self._also_due = cursors.copy()
        while left := cursors[len(received) :]:
            lasts = [(cursor.bulk_key, b"%d" % cursor.read) for cursor in left]
            try:
                connection.send([b"".join(_READ_ONE % (key, len(n), n) for key, n in lasts)])
                for cursor in left:
                    self._awaited = (cursor.stream.writer,)
                    if self._also_due and self._also_due[0] is cursor:
                        del self._also_due[0]
                    [(_, frame)] = self._reply(connection, [cursor])
                    received.append(_writable(frame))
            except ConnectionLostError as lost:
                connection.reopen(lost)
        return received

    def _reply(
        self, connection: RespConnection, cursors: Sequence[_Cursor]
    ) -> list[tuple[Stream, Frame]]:
        """Read one XREAD reply. Cursors move only once all of it has come."""
        by_key = {cursor.key: cursor for cursor in cursors}
        entries: list[tuple[_Cursor, Frame]] = []
        for _ in range(connection.count(b"*")):
            connection.count(b"*")
            cursor = by_key[connection.string()]
            for offset in range(connection.count(b"*")):
                entries.append((cursor, self._entry(connection, cursor, cursor.read + offset + 1)))
        connection.reset_backoff()
        for cursor, _ in entries:
            cursor.read += 1
            cursor.requested = max(cursor.requested, cursor.read)
        return [(cursor.stream, frame) for cursor, frame in entries]

    def _entry(self, connection: RespConnection, cursor: _Cursor, number: int) -> Frame:
        writer = cursor.stream.writer
        connection.count(b"*")
        if connection.string() != b"%d-0" % number:
            raise TransportError(f"entry {number} from rank {writer} is missing in Redis")
        is_frame = connection.count(b"*") == 2 and connection.string() == frames.FIELD
        if self.sealer is not None:
            if not is_frame or (total := connection.count(b"$")) > MAX_ENTRY_BYTES:
                raise rejected(self._channel, cursor.stream, number, "it is not a sealed frame")
            if len(self._sealed) < total:
                self._sealed = memoryview(bytearray(total))
            connection.read_into(entry := self._sealed[:total])
            return self.sealer.open(self._channel, cursor.stream, number, entry)
        if not is_frame:
            raise TransportError(f"entry {number} from rank {writer} is not a Plait frame")
        total = connection.count(b"$")
        size = frames.data_size(connection.read(min(total, frames.PREFIX_BYTES)), total)
        head = frames.decode_head(connection.read(total - frames.PREFIX_BYTES - size), size)
        data = memoryview(bytearray(size))
        connection.read_into(data)
        return Frame(head, data)

    def close(self) -> None:
        for connection in list(self._connections.values()):
            connection.close()
