"""The handshake that starts every collective call.

Each rank posts which call it is making, with its data if that is small, and reads the others'
posts. All ranks see the same posts, so all of them detect a mismatch before any data is used. A
post also proves that its rank is done with earlier calls. Larger data follows in the `pipeline`.
"""

from collections.abc import Sequence
from typing import Any

from plait.collective.pipeline import EMPTY, Pipeline, Stage
from plait.collective.rendezvous import name_ranks
from plait.errors import MismatchError
from plait.transport.frames import Frame, encode_preamble
from plait.transport.keys import Stream
from plait.transport.reader import StreamReader
from plait.transport.resp import Buffer
from plait.transport.sealing import Sealer
from plait.transport.writer import StreamWriter


class Communicator:
    """One rank's side of a group's collective calls. `number` counts the calls."""

    def __init__(self, rank: int, size: int, writer: StreamWriter, reader: StreamReader) -> None:
        self.pipeline = Pipeline(rank, size, writer, reader)
        self.rank, self.size, self.others = rank, size, self.pipeline.others
        self.number, self.is_optimistic = 0, True
        self.assumption: bytes | None = None
        """A digest for the next post. The call is a mismatch unless all ranks give the same."""
        self._writer, self._reader = writer, reader

    def seal_with(self, sealer: Sealer) -> None:
        """Seal every later frame, and accept no other."""
        self._writer.sealer = self._reader.sealer = sealer

    def handshake(self, what: str, head: dict[str, Any], data: Buffer = b"") -> list[Frame]:
        """Returns every rank's post, in rank order. `what` must be the same on all of them."""
        head = self._head(what, head)
        posts = {self.rank: Frame(head, memoryview(data))}
        if self.others:
            earlier = self._writer.mark()
            self._writer.send(None, head, data)
            if self.pipeline.lag:  # Over a network, every read would cost a round trip.
                frames = self._reader.receive_each([Stream(other) for other in self.others])
                posts.update(zip(self.others, frames, strict=True))
            while len(posts) < self.size:
                late = [Stream(other) for other in self.others if other not in posts]
                for stream, frame in self._reader.receive(late):
                    posts[stream.writer] = frame
            self._writer.wait_for_acks()
            self._writer.release_to(earlier)
        return self._check_match(what, [posts[rank] for rank in range(self.size)])

    def run(self, rounds: int, stages: Sequence[Stage]) -> None:
        """Move the chunks of a call, after its handshake."""
        self.pipeline.start(self.number, rounds, stages)
        self.pipeline.finish()

    def run_optimistically(
        self, what: str, head: dict[str, Any], readers: int, rounds: int, stages: Sequence[Stage]
    ) -> list[Frame]:
        """`handshake` and `run` together, assuming that all posts match. That saves a round trip.

        The first step must send one entry to each other rank below `readers`. Returns [] if the
        posts did match. Otherwise it stops after that step and returns them, as `handshake` does.
        """
        head = self._head(what, head) | {"guess": readers}
        preamble, earlier = encode_preamble(head, 0), self._writer.mark()
        self._writer.start_batch()
        self._writer.append(None, 0, preamble)
        for other in self.others:
            self._reader.request((other, None, 0), preamble, EMPTY)
        self.pipeline.start(self.number, rounds, stages)
        unexpected = self._reader.take_each(len(self.others))
        self._writer.release_to(earlier)
        if not any(unexpected):
            self.pipeline.finish()
            return []
        self.pipeline.abandon()
        unexpected.insert(self.rank, None)
        return self._check_match(what, [post or Frame(head, EMPTY) for post in unexpected])

    def _head(self, what: str, head: dict[str, Any]) -> dict[str, Any]:
        assumption, self.assumption = self.assumption, None
        head = head | {"call": self.number, "what": what}
        return head if assumption is None else head | {"assumes": assumption}

    def _check_match(self, what: str, posts: list[Frame]) -> list[Frame]:
        for rank, (head, _) in enumerate(posts):
            if "guess" in head:
                # A wrong guess costs a reconnect, and a rank that passed None may well do so again.
                self.is_optimistic = False
                if rank != self.rank and self.rank < head["guess"]:
                    self.pipeline.skip(rank)
        if any(head.get("what") != what for head, _ in posts):
            raise mismatch({r: f"called {f.head.get('what')}" for r, f in enumerate(posts)})
        if any(head.get("call") != self.number for head, _ in posts):
            raise mismatch({r: f"made call {f.head.get('call')}" for r, f in enumerate(posts)})
        assumed = [head.get("assumes", b"").hex() for head, _ in posts]
        if len(set(assumed)) > 1:
            raise mismatch({r: f"assumed {a[:8] or 'nothing'}" for r, a in enumerate(assumed)})
        return posts


def mismatch(sides: dict[int, str]) -> MismatchError:
    """An error that says which ranks did what."""
    ranks_by_side: dict[str, list[int]] = {}
    for rank, side in sides.items():
        ranks_by_side.setdefault(side, []).append(rank)
    summary = "; ".join(f"{name_ranks(ranks)} {side}" for side, ranks in ranks_by_side.items())
    return MismatchError(f"the ranks' calls do not match: {summary}")
