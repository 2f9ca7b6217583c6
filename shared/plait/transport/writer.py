"""Writes frames to a rank's own streams, each exactly once.

Entries are numbered from 1 in each stream, and the number is the entry's id. Writes are sent at
once, and Redis's replies (acks) are read later. After a lost connection the unacked writes are sent
again, and Redis rejects the ids that it already has. Only a stream's first entry may create it, so
a write to a flushed or evicted stream fails instead of starting a new one.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from plait.transport import frames
from plait.transport.keys import Keys, Stream
from plait.transport.resp import BULK, Buffer, ConnectionLostError, RespConnection, bulk, command
from plait.transport.sealing import Sealer
from plait.transport.shards import KEY_TTL_SECONDS, Backoff, Shard

_MAX_UNACKED = 256
_CREATE = b"*5\r\n" + bulk(b"XADD") + b"%b" + bulk(b"1-0") + bulk(frames.FIELD) + b"$%d\r\n%b"
_APPEND = b"*8\r\n" + bulk(b"XADD") + b"%b" + bulk(b"NOMKSTREAM") + bulk(b"MINID")
_APPEND += BULK + BULK + bulk(frames.FIELD) + b"$%d\r\n%b"
_DUPLICATE = b"equal or smaller"


@dataclass
class _StreamState:
    """What the writer knows of one stream."""

    key: str
    bulk_key: bytes
    lane: int
    written: int = 0
    released: int = 0
    trimmed: int = 0


@dataclass(slots=True)
class _Write:
    state: _StreamState
    number: int
    serial: int
    buffers: list[Buffer]


Mark = list[tuple[_StreamState, int]]


class StreamWriter:
    """One rank's writes on one channel, for one thread at a time."""

    def __init__(
        self,
        shards: Sequence[Shard],
        keys: Keys,
        channel: str,
        rank: int,
        idle: Callable[[float], None],
    ) -> None:
        self.sent = self.bytes_sent = 0
        self.lanes = len(shards)
        self.sealer: Sealer | None = None
        self._shards, self._keys, self._channel, self._rank = shards, keys, channel, rank
        self._idle = idle
        self._connections: dict[int, RespConnection] = {}
        self._streams: dict[tuple[int | None, int], _StreamState] = {}
        self._unacked: deque[_Write] = deque()
        self._batch: dict[int, list[Buffer]] | None = None

    def _state(self, reader: int | None, lane: int) -> _StreamState:
        lane %= self.lanes
        if (reader, lane) not in self._streams:
            stream = Stream(self._rank, reader, lane)
            key = self._keys.key(stream, self._channel, self._shards[lane].tag)
            self._streams[reader, lane] = _StreamState(key, bulk(key.encode()), lane)
            if lane not in self._connections:
                self._connections[lane] = RespConnection(self._shards[lane], self._idle)
        return self._streams[reader, lane]

    def send(
        self, reader: int | None, head: Mapping[str, Any], *data: Buffer, lane: int = 0
    ) -> int:
        """Append a frame and return its number. `data` must not change until it is acked."""
        return self.append(reader, lane, frames.encode_preamble(head, sum(map(len, data))), *data)

    def append(
        self, reader: int | None, lane: int, preamble: bytes, *data: Buffer, keep: int | None = None
    ) -> int:
        """Like `send`, with the preamble already encoded.

        `keep` releases all but that many of the stream's newest entries, counting this one.
        """
        state = self._state(reader, lane)
        state.written += 1
        if self.sealer is not None:
            stream = Stream(self._rank, reader, state.lane)
            preamble, sealed = self.sealer.seal(
                self._channel, stream, state.written, preamble, *data
            )
            data = (sealed,)
        size = len(preamble) + sum(map(len, data))
        if keep is not None:
            state.released = max(state.released, state.written - keep)
        if state.written == 1:
            start = _CREATE % (state.bulk_key, size, preamble)
            end = b"\r\n" + command(b"EXPIRE", state.key.encode(), b"%d" % KEY_TTL_SECONDS)
        else:
            kept, id = b"%d" % (state.released + 1), b"%d-0" % state.written
            start = _APPEND % (state.bulk_key, len(kept), kept, len(id), id, size, preamble)
            end = b"\r\n"
            state.trimmed = state.released
        self.sent += 1
        write = _Write(state, state.written, self.sent, [start, *data, end])
        self._unacked.append(write)
        self.bytes_sent += size
        if self._batch is None:
            self._transmit(state.lane, write.buffers)
            if len(self._unacked) > _MAX_UNACKED:
                self.wait_for_acks(self.sent - _MAX_UNACKED // 2)
        else:
            self._batch.setdefault(state.lane, []).extend(write.buffers)
        return state.written

    def _transmit(self, lane: int, buffers: list[Buffer]) -> None:
        try:
            self._connections[lane].send(buffers)
        except ConnectionLostError as lost:
            self._resend(lane, lost)

    def start_batch(self) -> None:
        """Buffer frames until `flush`, which sends each lane's in one system call."""
        self._batch = {}

    def flush(self) -> None:
        batch, self._batch = self._batch or {}, None
        for lane, buffers in batch.items():
            self._transmit(lane, buffers)

    def wait_for_acks(self, through: int | None = None) -> None:
        """Wait until Redis has stored every frame, or only the first `through` of those `sent`."""
        through = self.sent if through is None else through
        while self._unacked and self._unacked[0].serial <= through:
            write = self._unacked[0]
            try:
                if not self._is_stored(write):
                    self._wait_for_room(write.state.lane)
                    continue
            except ConnectionLostError as lost:
                self._resend(write.state.lane, lost)
                continue
            self._unacked.popleft()

    def _is_stored(self, write: _Write) -> bool:
        """Read a write's reply. False means that Redis is full."""
        connection = self._connections[write.state.lane]
        reply = connection.line()
        if reply == b"$-1":
            raise connection.shard.streams_lost()
        if reply.startswith(b"$"):
            connection.line()
        elif not reply.startswith(b"-OOM") and _DUPLICATE not in reply:
            raise connection.shard.refused(reply[1:].decode(errors="replace"))
        if write.number == 1:
            connection.line()
        connection.reset_backoff()
        if reply.startswith(b"-OOM"):
            return False
        if write.number == 1:
            connection.shard.track(write.state.key)
        return True

    def _unacked_on(self, lane: int) -> list[_Write]:
        return [write for write in self._unacked if write.state.lane == lane]

    def _resend(self, lane: int, lost: ConnectionLostError) -> None:
        connection = self._connections[lane]
        # Released entries need no repeat, except a stream's first, which also sets the expiry.
        self._unacked = deque(
            write
            for write in self._unacked
            if write.state.lane != lane or not 1 < write.number <= write.state.released
        )
        while True:
            connection.reopen(lost)
            try:
                for write in self._unacked_on(lane):
                    connection.send(write.buffers)
            except ConnectionLostError as again:
                lost = again
            else:
                return

    def _wait_for_room(self, lane: int) -> None:
        """The oldest write found Redis full. Store the lane's writes one by one as room appears."""
        connection, writes = self._connections[lane], self._unacked_on(lane)
        refused = {writes[0].state.key}
        for write in writes[1:]:
            if write.state.key in refused:
                reply = connection.line()
                if reply.startswith(b"$") and reply != b"$-1":
                    raise connection.shard.full()  # its id is past the rejected one
                if write.number == 1:
                    connection.line()
            elif not self._is_stored(write):
                refused.add(write.state.key)
        self.trim(everything=True)
        for write in writes:
            backoff = Backoff(connection.shard.retry_seconds)
            while write.state.key in refused:
                if not backoff.wait():
                    raise connection.shard.full()
                connection.send(write.buffers)
                if self._is_stored(write):
                    break
        self._unacked = deque(write for write in self._unacked if write.state.lane != lane)

    def release(self, reader: int | None, through: int, lane: int = 0) -> None:
        """Note that all readers are past entry `through`, so the next write may trim up to it."""
        state = self._state(reader, lane)
        state.released = max(state.released, through)

    def mark(self) -> Mark:
        """Where every stream ends now."""
        return [(state, state.written) for state in self._streams.values()]

    def release_to(self, mark: Mark) -> None:
        """`release` all that was written before a mark."""
        for state, through in mark:
            state.released = max(state.released, through)

    def trim(self, everything: bool = False) -> None:
        """Trim released entries now. `everything` also repeats trims that were part of a write."""
        for state in self._streams.values():
            if state.released > (0 if everything else state.trimmed):
                words = ("XTRIM", state.key, "MINID", state.released + 1)
                self._shards[state.lane].call(methodcaller("execute_command", *words))
                state.trimmed = state.released

    def close(self) -> None:
        for connection in list(self._connections.values()):
            connection.close()
