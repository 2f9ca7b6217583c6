"""Moves the data of a collective call that is too large to go with the handshake.

The data is cut into chunks, which move in numbered *rounds*. Each round passes through the call's
*stages*. The first stage only writes. A later stage first takes the entry that the stage before it
wrote on every other rank (in the last round perhaps fewer), and may then write. No two stages write
to the same stream. Because every rank hears from all the others, it knows how far they have read,
and can trim its streams without acknowledgements.

Each stage runs `lag` rounds behind the one before it. Over a network that keeps the link busy in
both directions. On one machine the lag is 0, so that the few chunks in flight stay in CPU cache.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from math import ceil
from typing import NamedTuple

from plait.errors import TransportError
from plait.transport.frames import encode_preamble
from plait.transport.keys import Stream
from plait.transport.reader import StreamReader
from plait.transport.resp import Buffer
from plait.transport.writer import StreamWriter

Read = tuple[int, int | None, memoryview]
"""An entry's writer, its reader (None for all), and the buffer for its data."""

EMPTY = memoryview(bytearray())
_BATCH_CHUNKS = 16
_ROUND_BYTES = 2 << 20
# A long link gets enough chunks in flight to carry this speed, up to a limit on Redis's memory.
_BYTES_PER_SECOND, _MAX_BYTES_IN_FLIGHT = 128 << 20, 16 << 20
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 32 << 10, 512 << 10
# Redis rounds allocations up to a size class, so a chunk with its head stays under a power of two.
_HEAD_ROOM_BYTES = 512


class Stage(NamedTuple):
    """`act` processes the round with a given number, and `reads` lists what it will `take`."""

    act: Callable[[int], None]
    reads: Callable[[int], Iterable[Read]] = lambda _: ()


Step = tuple[Stage, int]


def chunk_bytes(per_round: int) -> int:
    """The size of a chunk when a rank writes `per_round` of them a round."""
    size = _ROUND_BYTES >> (per_round - 1).bit_length()
    return min(max(size, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES) - _HEAD_ROOM_BYTES


def longest_chunk(size: int, per_round: int) -> int:
    """`chunk_bytes`, or slightly more if a single round can then move all `size` bytes."""
    chunk = chunk_bytes(per_round)
    return chunk + _HEAD_ROOM_BYTES if size <= (chunk + _HEAD_ROOM_BYTES) * per_round else chunk


def network_lag(ranks: int, round_trip: float = 0.0) -> int:
    """The lag that keeps `_ROUND_BYTES` in flight, or more if a `round_trip` takes long."""
    in_flight = min(max(_ROUND_BYTES, round_trip * _BYTES_PER_SECOND), _MAX_BYTES_IN_FLIGHT)
    return int(in_flight) // min(ranks * _MAX_CHUNK_BYTES, _ROUND_BYTES)


def steps(rounds: int, stages: Sequence[Stage], lag: int) -> Iterator[Step]:
    for tick in range(rounds + (len(stages) - 1) * lag):
        for at, stage in enumerate(stages):
            if 0 <= (round_no := tick - at * lag) < rounds:
                yield stage, round_no


def window(stages: int, lag: int) -> int:
    """How many rounds a writer must keep in Redis. All ranks have read the older ones.

    An entry is read `lag * stages + 1` steps after it is written. The reader's next write, which
    proves that, takes as long to come back. The first stage reads nothing, so it needs one more.
    """
    return ceil((2 * (lag * stages + 1) + 1) / stages)


def _lane(writer: int, reader: int | None, round_no: int) -> int:
    return round_no + writer + (reader or 0)


class Pipeline:
    """Moves one rank's chunks, one call at a time: `start`, then `finish` or `abandon`.

    The ranks must agree on the `lag`. A stage acts through `take` and `send`.
    """

    def __init__(self, rank: int, size: int, writer: StreamWriter, reader: StreamReader) -> None:
        self.rank, self.size = rank, size
        self.others = [other for other in range(size) if other != rank]
        self.lag = network_lag(size)
        self._writer, self._reader = writer, reader
        self._call = self._window = self._batch_steps = 0
        self._preambles: dict[int, bytes] = {}
        self._steps = steps(0, (), 0)
        self._batch: list[Step] = []

    def start(self, call: int, rounds: int, stages: Sequence[Stage]) -> None:
        """Run the first step, which only writes, and ask for the first reads."""
        self._call, self._preambles = call, {}
        self._window = window(len(stages), self.lag)
        self._batch_steps = max(_BATCH_CHUNKS // self.size, self.lag, 1) * len(stages)
        self._steps = steps(rounds, stages, self.lag)
        self._run([next(self._steps)])
        self._writer.flush()
        self._batch = self._request()

    def finish(self) -> None:
        batch, self._batch = self._batch, []
        # On a long link, waiting for the acks of the rounds in flight would leave it idle.
        unacked = len(self.others) + self.size * self.lag * (self.lag > network_lag(self.size))
        while upcoming := self._request():
            self._writer.wait_for_acks(self._writer.sent - unacked)
            self._run(batch)
            batch = upcoming
        self._run(batch)
        self._writer.wait_for_acks()

    def abandon(self) -> None:
        """Stop after the first step. Its readers must `skip` what it wrote."""
        self._steps, self._batch = steps(0, (), 0), []
        self._reader.withdraw()
        self._writer.wait_for_acks()

    def skip(self, writer: int) -> None:
        """Skip the entry that another rank's first step wrote for this one."""
        self._reader.skip(Stream(writer, self.rank, _lane(writer, self.rank, 0)))

    def send(self, reader: int | None, round_no: int, data: Buffer) -> None:
        # Rounds rotate over the lanes, so each stream keeps only its share of the window.
        is_past_window = round_no >= self._window
        keep = ceil(self._window / self._writer.lanes) if is_past_window else None
        lane = _lane(self.rank, reader, round_no)
        self._writer.append(reader, lane, self._preamble(len(data)), data, keep=keep)

    def take(self) -> None:
        """Wait for the next of this stage's reads."""
        if unexpected := self._reader.take():
            raise TransportError(
                f"a chunk of {len(unexpected.data)} bytes with the head {unexpected.head} "
                f"is not the one that was due in call {self._call}"
            )

    @staticmethod
    def _run(batch: list[Step]) -> None:
        for stage, round_no in batch:
            stage.act(round_no)

    def _request(self) -> list[Step]:
        """Request the reads of the next batch of steps, and return those steps.

        Batching pays because chunks flush the CPU's cache, which slows any Python run between them.
        """
        batch = list(islice(self._steps, self._batch_steps))
        for stage, round_no in batch:
            for writer, reader, into in stage.reads(round_no):
                stream = (writer, reader, _lane(writer, reader, round_no))
                self._reader.request(stream, self._preamble(len(into)), into)
        self._reader.flush()
        return batch

    def _preamble(self, size: int) -> bytes:
        if size not in self._preambles:
            self._preambles[size] = encode_preamble({"call": self._call}, size)
        return self._preambles[size]
