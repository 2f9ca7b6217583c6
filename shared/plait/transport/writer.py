"""Writes frames to a rank's own streams, each exactly once.

Entries are numbered from 1 in each stream, and the number is the entry's id. Writes are sent at
once and their replies read later; after a cut, those without a reply are sent again, and Redis
turns down the ones that it already has. Only a stream's first entry may create it, so a write to a
stream that was flushed or evicted fails instead of starting a new one.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plait.transport import frames
from plait.transport.keys import Keys, Stream
from plait.transport.shards import KEY_TTL_SECONDS, Patience, Shard
from plait.transport.wire import BULK, Buffer, CutError, Wire, bulk, command

_MAX_UNSETTLED = 256
_CREATE = b"*5\r\n" + bulk(b"XADD") + b"%b" + bulk(b"1-0") + bulk(frames.FIELD) + b"$%d\r\n%b"
_APPEND = b"*8\r\n" + bulk(b"XADD") + b"%b" + bulk(b"NOMKSTREAM") + bulk(b"MINID")
_APPEND += BULK + BULK + bulk(frames.FIELD) + b"$%d\r\n%b"
_DUPLICATE = b"equal or smaller"


@dataclass
class _Log:
    """What the writer knows of one stream."""

    key: str
    word: bytes
    lane: int
    written: int = 0
    released: int = 0
    trimmed: int = 0


@dataclass(slots=True)
class _Write:
    log: _Log
    number: int
    serial: int
    buffers: list[Buffer]


Mark = list[tuple[_Log, int]]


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
        self.sent = 0
        self.bytes_sent = 0
        self.lanes = len(shards)
        self._shards, self._keys, self._channel, self._rank = shards, keys, channel, rank
        self._idle = idle
        self._wires: dict[int, Wire] = {}
        self._logs: dict[tuple[int | None, int], _Log] = {}
        self._unsettled: deque[_Write] = deque()
        self._batch: dict[int, list[Buffer]] | None = None

    def _log(self, reader: int | None, lane: int) -> _Log:
        lane %= self.lanes
        if (reader, lane) not in self._logs:
            stream = Stream(self._rank, reader, lane)
            key = self._keys.key(stream, self._channel, self._shards[lane].tag)
            self._logs[reader, lane] = _Log(key, bulk(key.encode()), lane)
            if lane not in self._wires:
                self._wires[lane] = Wire(self._shards[lane], self._idle)
        return self._logs[reader, lane]

    def send(
        self, reader: int | None, head: Mapping[str, Any], *data: Buffer, lane: int = 0
    ) -> int:
        """Append a frame and return its number. `data` must not change until it is settled."""
        return self.append(reader, lane, frames.encode_front(head, sum(map(len, data))), *data)

    def append(
        self, reader: int | None, lane: int, front: bytes, *data: Buffer, keep: int | None = None
    ) -> int:
        """`send`, for a frame whose front is encoded already.

        `keep` releases all but that many of the stream's entries, counting this one.
        """
        size, log = len(front) + sum(map(len, data)), self._log(reader, lane)
        log.written += 1
        if keep is not None:
            log.released = max(log.released, log.written - keep)
        if log.written == 1:
            start = _CREATE % (log.word, size, front)
            end = b"\r\n" + command(b"EXPIRE", log.key.encode(), b"%d" % KEY_TTL_SECONDS)
        else:
            kept, id = b"%d" % (log.released + 1), b"%d-0" % log.written
            start, end = _APPEND % (log.word, len(kept), kept, len(id), id, size, front), b"\r\n"
            log.trimmed = log.released
        self.sent += 1
        write = _Write(log, log.written, self.sent, [start, *data, end])
        self._unsettled.append(write)
        self.bytes_sent += size
        if self._batch is None:
            self._transmit(log.lane, write.buffers)
            if len(self._unsettled) > _MAX_UNSETTLED:
                self.settle(self.sent - _MAX_UNSETTLED // 2)
        else:
            self._batch.setdefault(log.lane, []).extend(write.buffers)
        return log.written

    def _transmit(self, lane: int, buffers: list[Buffer]) -> None:
        try:
            self._wires[lane].send(buffers)
        except CutError as cut:
            self._repeat(lane, cut)

    def hold(self) -> None:
        """Keep frames back until `flush`, which sends each lane's in one system call."""
        self._batch = {}

    def flush(self) -> None:
        batch, self._batch = self._batch or {}, None
        for lane, buffers in batch.items():
            self._transmit(lane, buffers)

    def settle(self, through: int | None = None) -> None:
        """Wait until Redis holds every frame, or as many as `sent` once counted."""
        through = self.sent if through is None else through
        while self._unsettled and self._unsettled[0].serial <= through:
            write = self._unsettled[0]
            try:
                if not self._is_stored(write):
                    self._wait_for_room(write.log.lane)
                    continue
            except CutError as cut:
                self._repeat(write.log.lane, cut)
                continue
            self._unsettled.popleft()

    def _is_stored(self, write: _Write) -> bool:
        """Read a write's reply. False means that Redis is full."""
        wire = self._wires[write.log.lane]
        reply = wire.line()
        if reply == b"$-1":
            raise wire.shard.emptied()
        if reply.startswith(b"$"):
            wire.line()
        elif not reply.startswith(b"-OOM") and _DUPLICATE not in reply:
            raise wire.shard.refused(reply[1:].decode(errors="replace"))
        if write.number == 1:
            wire.line()
        wire.answered()
        if reply.startswith(b"-OOM"):
            return False
        if write.number == 1:
            wire.shard.own(write.log.key)
        return True

    def _on(self, lane: int) -> list[_Write]:
        return [write for write in self._unsettled if write.log.lane == lane]

    def _repeat(self, lane: int, cut: CutError) -> None:
        wire = self._wires[lane]
        # No reader needs what was released. A first entry goes again, for its expiry's sake.
        self._unsettled = deque(
            write
            for write in self._unsettled
            if write.log.lane != lane or not 1 < write.number <= write.log.released
        )
        while True:
            wire.reopen(cut)
            try:
                for write in self._on(lane):
                    wire.send(write.buffers)
            except CutError as again:
                cut = again
            else:
                return

    def _wait_for_room(self, lane: int) -> None:
        """The oldest write found Redis full. Store the lane's writes one by one as room appears."""
        wire, writes = self._wires[lane], self._on(lane)
        refused = {writes[0].log.key}
        for write in writes[1:]:
            if write.log.key in refused:
                reply = wire.line()
                if reply.startswith(b"$") and reply != b"$-1":
                    raise wire.shard.full()  # it went in past a gap, which cannot be filled now
                if write.number == 1:
                    wire.line()
            elif not self._is_stored(write):
                refused.add(write.log.key)
        self.trim(everything=True)
        for write in writes:
            tries = Patience(wire.shard.patience)
            while write.log.key in refused:
                if not tries.wait():
                    raise wire.shard.full()
                wire.send(write.buffers)
                if self._is_stored(write):
                    break
        self._unsettled = deque(write for write in self._unsettled if write.log.lane != lane)

    def release(self, reader: int | None, through: int, lane: int = 0) -> None:
        """All readers are past entry `through`, so the stream's next write may trim up to it."""
        log = self._log(reader, lane)
        log.released = max(log.released, through)

    def mark(self) -> Mark:
        """Where every stream ends now."""
        return [(log, log.written) for log in self._logs.values()]

    def release_to(self, mark: Mark) -> None:
        """`release` all that was written before a mark."""
        for log, through in mark:
            log.released = max(log.released, through)

    def trim(self, everything: bool = False) -> None:
        """Trim what was released now. `everything` also covers trims that rode on a write."""
        for log in self._logs.values():
            if log.released > (0 if everything else log.trimmed):
                arguments = ("XTRIM", log.key, "MINID", log.released + 1)
                self._shards[log.lane].call(lambda c, a=arguments: c.execute_command(*a))  # type: ignore[misc]
                log.trimmed = log.released

    def close(self) -> None:
        for wire in list(self._wires.values()):
            wire.close()
