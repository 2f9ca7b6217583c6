"""The two shapes that every collective call is made of: an opening, then a pipeline of rounds.

In the opening each rank posts what it is calling, with its data if that is small, and reads the
others'. All ranks see the same openings, so all of them spot a mismatch before any data is used.

Larger data then moves in rounds. At each tick a rank writes one round and reads the round that the
others wrote `lag` ticks before, so no rank gets further ahead than that. Reading from everyone also
shows how far everyone has read, which is what lets a writer trim with no acknowledgements.

Over a network the lag keeps a link busy both ways. On one machine it is 0: there the cost is in
copying, which is quickest when so few chunks are under way that they stay in the processor's cache.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from plait.collective.rendezvous import name_ranks
from plait.errors import MismatchError, TransportError
from plait.transport.frames import Frame, encode_front
from plait.transport.keys import Stream
from plait.transport.reader import StreamReader
from plait.transport.wire import Buffer
from plait.transport.writer import StreamWriter

Read = tuple[int, int | None, memoryview]
"""An entry's writer, the reader that it is meant for or None, and where its data goes."""

EMPTY = memoryview(bytearray())
_ROUND_BYTES = 2 << 20
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 32 << 10, 512 << 10
# Redis allocates an entry by size class, so chunk and head together stay under a power of two.
_HEAD_ROOM_BYTES = 512
_PLANNED_CHUNKS = 16


def chunk_bytes(per_round: int) -> int:
    """The size of a chunk when a rank writes `per_round` of them a round."""
    size = _ROUND_BYTES >> (per_round - 1).bit_length()
    return min(max(size, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES) - _HEAD_ROOM_BYTES


def longest_chunk(size: int, per_round: int) -> int:
    """`chunk_bytes`, with the head's room too if one round then moves all `size` bytes."""
    chunk = chunk_bytes(per_round)
    return chunk + _HEAD_ROOM_BYTES if size <= (chunk + _HEAD_ROOM_BYTES) * per_round else chunk


def _lane(writer: int, reader: int | None, turn: int) -> int:
    return turn + writer + (reader or 0)


class Stage(NamedTuple):
    """A step of each round. It `reads` entries that the stage before wrote."""

    act: Callable[[int], None]
    reads: Callable[[int], Iterable[Read]] = lambda _: ()


class Rounds:
    """One rank's side of a group's collective calls. The ranks must agree on the `lag`."""

    def __init__(self, rank: int, size: int, writer: StreamWriter, reader: StreamReader) -> None:
        self.rank, self.size = rank, size
        self.others = [other for other in range(size) if other != rank]
        self.call, self.may_guess = 0, True
        self.lag = max(_ROUND_BYTES // (size * _MAX_CHUNK_BYTES), 1)  # a full round's bytes ahead
        self._writer, self._reader = writer, reader
        self._fronts: dict[int, bytes] = {}
        # A moment counts stages and ticks alike. What is written is read `_delay` moments later.
        self._moment = self._delay = self._untaken = 0
        self._held: deque[tuple[int, int | None, int, int]] = deque()

    def open(self, what: str, head: dict[str, Any], data: Buffer = b"") -> list[Frame]:
        """Every rank's opening, in rank order. `what` must be the same on all of them."""
        head = head | {"call": self.call, "what": what}
        openings = {self.rank: Frame(head, memoryview(data))}
        if self.others:
            earlier = self._post(encode_front(head, len(data)), data)
            while len(openings) < self.size:
                late = [Stream(other) for other in self.others if other not in openings]
                for stream, frame in self._reader.receive(late):
                    openings[stream.writer] = frame
            self._writer.settle()
            self._release(earlier, math.inf)
        return self._matched(what, [openings[rank] for rank in range(self.size)])

    def guess(
        self, what: str, head: dict[str, Any], readers: int, rounds: int, stages: Sequence[Stage]
    ) -> list[Frame]:
        """`open` and `run` at once, on the guess that every rank's opening is this one.

        That spares a trip through Redis. The first step must send one entry to each other rank
        below `readers`. If the guess was wrong, it stops there and gives the openings, as `open`
        does; else it gives none.
        """
        head = head | {"call": self.call, "what": what, "guess": readers}
        front, own = encode_front(head, 0), Frame(head, EMPTY)
        self._writer.hold()
        earlier = self._post(front, b"")
        for other in self.others:
            self._reader.request((other, None, 0), front, EMPTY)
        steps = self._steps(rounds, stages)
        next(steps)
        openings = [own if r == self.rank else self._reader.take() or own for r in range(self.size)]
        self._release(earlier, math.inf)
        if all(opening is own for opening in openings):
            deque(steps, maxlen=0)
            return []
        self._reader.withdraw()
        self._writer.settle()
        return self._matched(what, openings)

    def _post(self, front: bytes, data: Buffer) -> deque[tuple[int, int | None, int, int]]:
        """Send the opening. Gives what is held of earlier calls: the others' openings free that."""
        number = self._writer.append(None, 0, front, data)
        earlier, self._held = self._held, deque([(0, None, number, 0)])
        return earlier

    def _matched(self, what: str, openings: list[Frame]) -> list[Frame]:
        for rank, (head, _) in enumerate(openings):
            if "guess" in head:
                # A wrong guess costs a connection, and a rank that passed None may well go on so.
                self.may_guess = False
                if rank != self.rank and self.rank < head["guess"]:
                    self._reader.skip(Stream(rank, self.rank, _lane(rank, self.rank, 0)))
        if any(head.get("what") != what for head, _ in openings):
            raise mismatch({r: f"called {f.head.get('what')}" for r, f in enumerate(openings)})
        if any(head.get("call") != self.call for head, _ in openings):
            raise mismatch({r: f"made call {f.head.get('call')}" for r, f in enumerate(openings)})
        return openings

    def _release(self, held: deque[tuple[int, int | None, int, int]], written_by: float) -> None:
        while held and held[0][0] <= written_by:
            _, reader, number, lane = held.popleft()
            self._writer.release(reader, number, lane)

    def _front(self, size: int) -> bytes:
        if size not in self._fronts:
            self._fronts[size] = encode_front({"call": self.call}, size)
        return self._fronts[size]

    def send(self, reader: int | None, turn: int, data: Buffer) -> None:
        lane = _lane(self.rank, reader, turn)
        number = self._writer.append(reader, lane, self._front(len(data)), data)
        self._held.append((self._moment, reader, number, lane))

    def take(self) -> None:
        """Wait for the next of this stage's reads."""
        if stray := self._reader.take():
            raise TransportError(
                f"a chunk of {len(stray.data)} bytes with the head {stray.head} is not the one "
                f"that was due in call {self.call}"
            )
        self._untaken -= 1
        if not self._untaken:
            # All wrote these a delay ago, having read what was written a delay before that.
            self._release(self._held, self._moment - 2 * self._delay)

    def run(self, rounds: int, stages: Sequence[Stage]) -> None:
        """Run each stage on every round, `lag` ticks behind the stage before.

        The first stage only writes. Each later one takes an entry from every other rank, which the
        stage before wrote, and only then may it write. In the last round it may take fewer.
        """
        deque(self._steps(rounds, stages), maxlen=0)

    def _steps(self, rounds: int, stages: Sequence[Stage]) -> Iterator[None]:
        """Does the work of `run`, pausing now and then, first after its first step."""
        depth, lag = len(stages), self.lag
        ticks, stride = rounds + (depth - 1) * lag, max(_PLANNED_CHUNKS // self.size, lag, 1)
        self._fronts, self._delay = {}, lag * depth + 1

        def plan(first: int) -> list[tuple[int, Stage, int]]:
            return [
                (tick * depth + at, stage, turn)
                for tick in range(first, min(first + stride, ticks))
                for at, stage in enumerate(stages)
                if 0 <= (turn := tick - at * lag) < rounds
            ]

        upcoming = plan(0)
        for first in range(0, ticks, stride):
            steps, upcoming, sent_before = upcoming, plan(first + stride), self._writer.sent
            for at, (self._moment, stage, turn) in enumerate(steps):
                self._untaken = self.size - 1
                stage.act(turn)
                if not at:  # while Redis is busy with what was just sent
                    self._writer.flush()
                    self._ask(upcoming if first else steps + upcoming)
                    self._writer.settle(sent_before if first else 0)
                    yield
        self._writer.settle()

    def _ask(self, steps: list[tuple[int, Stage, int]]) -> None:
        """Request many steps' reads at once: chunks empty the cache, so Python between is slow."""
        for _, stage, turn in steps:
            for writer, reader, into in stage.reads(turn):
                stream = (writer, reader, _lane(writer, reader, turn))
                self._reader.request(stream, self._front(len(into)), into)
        self._reader.flush()


def mismatch(sides: dict[int, str]) -> MismatchError:
    """An error that says which ranks did what."""
    ranks_by_side: dict[str, list[int]] = {}
    for rank, side in sides.items():
        ranks_by_side.setdefault(side, []).append(rank)
    told = "; ".join(f"{name_ranks(ranks)} {side}" for side, ranks in ranks_by_side.items())
    return MismatchError(f"the ranks' calls do not match: {told}")
