"""The route that always works: the ranks write to and read from each other's Redis streams.

A post proves that its rank is done with earlier calls, so their entries can be trimmed. For the
same reason a rank with nothing to send in a `move` still writes an empty chunk each round.
"""

from collections.abc import Iterator

from plait.collective.channels import Channels
from plait.collective.reduction import Array, Reduction
from plait.collective.routes.chunk_plan import ChunkPlan
from plait.collective.routes.pipeline import EMPTY, Pipeline, Read, Stage, chunk_bytes
from plait.collective.routes.route import Head
from plait.transport.frames import Frame, encode_preamble
from plait.transport.keys import Stream
from plait.transport.resp import Buffer
from plait.transport.sealing import Sealer

CHANNEL = "collective"


class StreamRoute:
    """A `Route`. `wrong_guesses` counts the calls whose first chunks were sent in vain."""

    name = "redis"

    def __init__(self, channels: Channels) -> None:
        self.rank, self.size = channels.membership.rank, channels.membership.size
        self._writer = channels.writer(CHANNEL)
        self._reader = channels.reader(CHANNEL, self._writer)
        self.pipeline = Pipeline(self.rank, self.size, self._writer, self._reader)
        self._others = self.pipeline.others
        self.wrong_guesses = 0
        self._earlier = self._writer.mark()
        self._last_plan: tuple[Reduction, int, ChunkPlan] | None = None

    def seal_with(self, sealer: Sealer) -> None:
        """Seal every later frame, and accept no other."""
        self._writer.sealer = self._reader.sealer = sealer

    def post(self, head: Head, data: Buffer) -> list[Frame]:
        posts = {self.rank: Frame(head, memoryview(data))}
        if self._others:
            earlier = self._writer.mark()
            self._writer.send(None, head, data)
            if self.pipeline.lag:  # Over a network, every read would cost a round trip.
                frames = self._reader.receive_each([Stream(other) for other in self._others])
                posts.update(zip(self._others, frames, strict=True))
            while len(posts) < self.size:
                late = [Stream(other) for other in self._others if other not in posts]
                for stream, frame in self._reader.receive(late):
                    posts[stream.writer] = frame
            self._writer.wait_for_acks()
            self._writer.release_to(earlier)
        return self._skip_guesses([posts[rank] for rank in range(self.size)])

    def move(
        self,
        call: int,
        outgoing: dict[int | None, memoryview],
        incoming: dict[Stream, memoryview],
        longest: int,
        pieces: int,
    ) -> None:
        size = chunk_bytes(pieces)

        def chunk(data: memoryview, round_no: int) -> memoryview:
            return data[round_no * size : (round_no + 1) * size]

        def send(round_no: int) -> None:
            for reader, data in outgoing.items():
                self.pipeline.send(reader, round_no, chunk(data, round_no))

        def reads(round_no: int) -> Iterator[Read]:
            for stream, data in incoming.items():
                yield stream.writer, stream.reader, chunk(data, round_no)

        def take(_: int) -> None:
            for _stream in incoming:
                self.pipeline.take()

        self.pipeline.start(call, -(-longest // size), [Stage(send), Stage(take, reads)])
        self.pipeline.finish()

    def prefers_chunks(self, call: int, reduction: Reduction, length: int) -> bool:
        return False

    def reduce(self, call: int, reduction: Reduction, x: Array, out: Array) -> None:
        plan = self._plan(reduction, len(out))
        try:
            self.pipeline.start(call, plan.rounds, plan.stages(x, out))
            self.pipeline.finish()
        finally:
            plan.release_arrays()

    def post_and_reduce(
        self, head: Head, reduction: Reduction, x: Array, out: Array
    ) -> list[Frame]:
        # A wrong guess costs a reconnect, and a rank that passed None may well do so again.
        if self.wrong_guesses:
            return self.post(head, b"")
        plan = self._plan(reduction, len(out))
        try:
            head = self.start_guess(head, plan.first_owners)
            self.pipeline.start(head["call"], plan.rounds, plan.stages(x, out))
            if not (posts := self.check_guess(head)):
                self.pipeline.finish()
            return posts
        finally:
            plan.release_arrays()

    def start_guess(self, head: Head, readers: int) -> Head:
        """Queue a post, and the reads of posts just like it. Returns the head as posted.

        Before `check_guess`, the caller sends one chunk to each other rank below `readers`.
        """
        head = head | {"guess": readers}
        preamble, self._earlier = encode_preamble(head, 0), self._writer.mark()
        self._writer.start_batch()
        self._writer.append(None, 0, preamble)
        for other in self._others:
            self._reader.request((other, None, 0), preamble, EMPTY)
        if not readers:
            self._writer.flush()
            self._reader.flush()
        return head

    def check_guess(self, head: Head) -> list[Frame]:
        """Returns [] if all posts are the same. Otherwise it drops the chunks and returns them."""
        unexpected = self._reader.take_each(len(self._others))
        self._writer.release_to(self._earlier)
        if not any(unexpected):
            if not head["guess"]:
                self._writer.wait_for_acks()
            return []
        self.pipeline.abandon()
        unexpected.insert(self.rank, None)
        return self._skip_guesses([post or Frame(head, EMPTY) for post in unexpected])

    def _skip_guesses(self, posts: list[Frame]) -> list[Frame]:
        guesses = {rank: head["guess"] for rank, (head, _) in enumerate(posts) if "guess" in head}
        self.wrong_guesses += bool(guesses)
        for rank, readers in guesses.items():
            if rank != self.rank and self.rank < readers:
                self.pipeline.skip(rank)
        return posts

    def _plan(self, reduction: Reduction, length: int) -> ChunkPlan:
        if self._last_plan is None or self._last_plan[:2] != (reduction, length):
            self._last_plan = (reduction, length, ChunkPlan(self.pipeline, reduction, length))
        return self._last_plan[2]
