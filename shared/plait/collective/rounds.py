"""The two shapes that every collective call is made of: an opening, then a pipeline of rounds.

In the opening each rank posts what it is calling, with its data if that is small, and reads the
others'. All ranks see the same openings, so all of them spot a mismatch, before any more is sent.

Larger data then moves in rounds. At each tick a rank writes one round and reads the round that the
others wrote a tick before, so no rank gets further ahead than that. Reading from everyone also
shows how far everyone has read, which is what lets a writer trim with no acknowledgements.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from plait.collective.rendezvous import name_ranks
from plait.errors import MismatchError
from plait.transport.frames import Frame
from plait.transport.keys import Stream
from plait.transport.reader import StreamReader
from plait.transport.wire import Buffer
from plait.transport.writer import StreamWriter

_ROUND_BYTES = 2 << 20
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 32 << 10, 1 << 20
# Redis allocates an entry by size class, so chunk and head together stay under a power of two.
_HEAD_ROOM_BYTES = 512


def chunk_bytes(per_round: int) -> int:
    """The size of a chunk when a rank writes `per_round` of them a round."""
    size = _ROUND_BYTES >> (per_round - 1).bit_length()
    return min(max(size, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES) - _HEAD_ROOM_BYTES


class Stage(NamedTuple):
    """A step of each round. It `reads` an entry from each of some streams, in that order."""

    act: Callable[[int], None]
    reads: Callable[[int], Sequence[Stream]] = lambda _: ()


class Rounds:
    """One rank's side of a group's collective calls."""

    def __init__(self, rank: int, size: int, writer: StreamWriter, reader: StreamReader) -> None:
        self.rank, self.size = rank, size
        self.others = [other for other in range(size) if other != rank]
        self.call = 0
        self._writer, self._reader = writer, reader
        self._tick = 0
        self._held: deque[tuple[int, int | None, int, int]] = deque()

    def _write(self, reader: int | None, lane: int, head: dict[str, Any], data: Buffer) -> None:
        number = self._writer.send(reader, head, data, lane=lane)
        self._held.append((self._tick, reader, number, lane))

    def _release(self, before: int) -> None:
        while self._held and self._held[0][0] < before:
            self._writer.release(*self._held.popleft()[1:])

    def open(self, what: str, head: dict[str, Any], data: Buffer = b"") -> list[Frame]:
        """Every rank's opening, in rank order. `what` must be the same on all of them."""
        head |= {"call": self.call, "what": what}
        openings = {self.rank: Frame(head, memoryview(data))}
        if self.others:
            self._tick += 1
            self._write(None, 0, head, data)
            while len(openings) < self.size:
                late = [Stream(other) for other in self.others if other not in openings]
                for stream, frame in self._reader.receive(late):
                    openings[stream.writer] = frame
            self._writer.settle()
            self._release(before=self._tick)
        frames = [openings[rank] for rank in range(self.size)]
        if any(frame.head.get("what") != what for frame in frames):
            raise mismatch({r: f"called {f.head.get('what')}" for r, f in enumerate(frames)})
        if any(frame.head.get("call") != self.call for frame in frames):
            raise mismatch({r: f"made call {f.head.get('call')}" for r, f in enumerate(frames)})
        return frames

    def send(self, reader: int | None, lane: int, index: int, data: Buffer) -> None:
        self._write(reader, lane, {"call": self.call, "chunk": index}, data)

    def release_addressed(self) -> None:
        """What went to single readers two ticks ago has been answered, so it is read."""
        for tick, reader, number, lane in self._held:
            if reader is not None and tick <= self._tick - 2:
                self._writer.release(reader, number, lane)

    def take(self, index: int, into: memoryview) -> None:
        self._reader.take({"call": self.call, "chunk": index}, into)

    def run(self, rounds: int, stages: Sequence[Stage]) -> None:
        """Run each stage on every round, a tick behind the stage before.

        The first stage only writes, and each later one reads from every other rank what the stage
        before wrote. By then this rank's own writes of that stage and round are in Redis.
        """

        def due(tick: int) -> list[tuple[Stage, int]]:
            placed = ((stage, tick - depth) for depth, stage in enumerate(stages))
            return [(stage, index) for stage, index in placed if 0 <= index < rounds]

        for tick in range(rounds + len(stages) - 1):
            self._tick += 1
            # A reader that already waits gets an entry while it is still in Redis's CPU cache.
            for stage, index in due(tick + 1):
                for stream in stage.reads(index):
                    self._reader.request(stream)
            self._reader.flush()
            sent_before = self._writer.sent
            for stage, index in due(tick):
                if stage is not stages[0]:
                    self._writer.settle(sent_before)
                stage.act(index)
            if tick:
                # The others had begun the last tick, so they had read all from two before that.
                self._release(before=self._tick - 2)
        self._writer.settle()


def mismatch(sides: dict[int, str]) -> MismatchError:
    """An error that says which ranks did what."""
    ranks_by_side: dict[str, list[int]] = {}
    for rank, side in sides.items():
        ranks_by_side.setdefault(side, []).append(rank)
    told = "; ".join(f"{name_ranks(ranks)} {side}" for side, ranks in ranks_by_side.items())
    return MismatchError(f"the ranks' calls do not match: {told}")
