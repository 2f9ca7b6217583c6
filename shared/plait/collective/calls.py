"""The opening of a collective call.

Each rank posts what it is calling, with its data if that is small, and reads the others'. All ranks
see the same openings, so all of them spot a mismatch before any data is used. An opening also shows
that its rank has read all it needs of earlier calls. Larger data follows in the `pipeline`.
"""

from collections.abc import Sequence
from typing import Any

from plait.collective.pipeline import Pipeline
from plait.collective.rendezvous import name_ranks
from plait.collective.schedule import EMPTY, Stage
from plait.errors import MismatchError
from plait.transport.frames import Frame, encode_front
from plait.transport.keys import Stream
from plait.transport.reader import StreamReader
from plait.transport.wire import Buffer
from plait.transport.writer import StreamWriter


class Calls:
    """One rank's side of a group's collective calls. `number` is the current one's."""

    def __init__(self, rank: int, size: int, writer: StreamWriter, reader: StreamReader) -> None:
        self.pipeline = Pipeline(rank, size, writer, reader)
        self.rank, self.size, self.others = rank, size, self.pipeline.others
        self.number, self.may_guess = 0, True
        self._writer, self._reader = writer, reader

    def open(self, what: str, head: dict[str, Any], data: Buffer = b"") -> list[Frame]:
        """Every rank's opening, in rank order. `what` must be the same on all of them."""
        head = head | {"call": self.number, "what": what}
        openings = {self.rank: Frame(head, memoryview(data))}
        if self.others:
            earlier = self._writer.mark()
            self._writer.send(None, head, data)
            while len(openings) < self.size:
                late = [Stream(other) for other in self.others if other not in openings]
                for stream, frame in self._reader.receive(late):
                    openings[stream.writer] = frame
            self._writer.settle()
            self._writer.release_to(earlier)
        return self._matched(what, [openings[rank] for rank in range(self.size)])

    def run(self, rounds: int, stages: Sequence[Stage]) -> None:
        """Move the chunks of a call that is open."""
        self.pipeline.start(self.number, rounds, stages)
        self.pipeline.finish()

    def guess(
        self, what: str, head: dict[str, Any], readers: int, rounds: int, stages: Sequence[Stage]
    ) -> list[Frame]:
        """`open` and `run` at once, on the guess that every rank's opening is this one.

        That spares a trip through Redis. The first step must send one entry to each other rank
        below `readers`. If the guess was wrong, it stops there and gives the openings, as `open`
        does; else it gives none.
        """
        head = head | {"call": self.number, "what": what, "guess": readers}
        front, earlier = encode_front(head, 0), self._writer.mark()
        self._writer.hold()
        self._writer.append(None, 0, front)
        for other in self.others:
            self._reader.request((other, None, 0), front, EMPTY)
        self.pipeline.start(self.number, rounds, stages)
        strays = self._reader.take_each(len(self.others))
        self._writer.release_to(earlier)
        if not any(strays):
            self.pipeline.finish()
            return []
        self.pipeline.abandon()
        strays.insert(self.rank, None)
        return self._matched(what, [stray or Frame(head, EMPTY) for stray in strays])

    def _matched(self, what: str, openings: list[Frame]) -> list[Frame]:
        for rank, (head, _) in enumerate(openings):
            if "guess" in head:
                # A wrong guess costs a connection, and a rank that passed None may well go on so.
                self.may_guess = False
                if rank != self.rank and self.rank < head["guess"]:
                    self.pipeline.skip(rank)
        if any(head.get("what") != what for head, _ in openings):
            raise mismatch({r: f"called {f.head.get('what')}" for r, f in enumerate(openings)})
        if any(head.get("call") != self.number for head, _ in openings):
            raise mismatch({r: f"made call {f.head.get('call')}" for r, f in enumerate(openings)})
        return openings


def mismatch(sides: dict[int, str]) -> MismatchError:
    """An error that says which ranks did what."""
    ranks_by_side: dict[str, list[int]] = {}
    for rank, side in sides.items():
        ranks_by_side.setdefault(side, []).append(rank)
    told = "; ".join(f"{name_ranks(ranks)} {side}" for side, ranks in ranks_by_side.items())
    return MismatchError(f"the ranks' calls do not match: {told}")
