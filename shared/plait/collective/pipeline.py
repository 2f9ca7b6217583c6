"""Runs a call's schedule on a rank's streams.

Reads are requested many steps at a time, and a batch ahead of their use: chunks empty the
processor's cache, so any Python that runs between them is slow.
"""

from collections.abc import Sequence
from itertools import islice

from plait.collective import schedule
from plait.collective.schedule import Stage, Step
from plait.errors import TransportError
from plait.transport.frames import encode_front
from plait.transport.keys import Stream
from plait.transport.reader import StreamReader
from plait.transport.wire import Buffer
from plait.transport.writer import StreamWriter

_BATCH_CHUNKS = 16


def _lane(writer: int, reader: int | None, turn: int) -> int:
    return turn + writer + (reader or 0)


class Pipeline:
    """One rank's chunks, a call at a time: `start`, then `finish` or `abandon`.

    The ranks must agree on the `lag`. A stage acts through `take` and `send`.
    """

    def __init__(self, rank: int, size: int, writer: StreamWriter, reader: StreamReader) -> None:
        self.rank, self.size = rank, size
        self.others = [other for other in range(size) if other != rank]
        self.lag = schedule.network_lag(size)
        self._writer, self._reader = writer, reader
        self._call = self._window = self._batch_steps = 0
        self._fronts: dict[int, bytes] = {}
        self._steps = schedule.steps(0, (), 0)
        self._batch: list[Step] = []

    def start(self, call: int, rounds: int, stages: Sequence[Stage]) -> None:
        """Run the first step, which only writes, and ask for the first reads."""
        self._call, self._fronts = call, {}
        self._window = schedule.window(len(stages), self.lag)
        self._batch_steps = max(_BATCH_CHUNKS // self.size, self.lag, 1) * len(stages)
        self._steps = schedule.steps(rounds, stages, self.lag)
        self._run([next(self._steps)])
        self._writer.flush()
        self._batch = self._request()

    def finish(self) -> None:
        batch, self._batch = self._batch, []
        while upcoming := self._request():
            self._writer.settle(self._writer.sent - len(self.others))
            self._run(batch)
            batch = upcoming
        self._run(batch)
        self._writer.settle()

    def abandon(self) -> None:
        """Stop after the first step. Its readers must `skip` what it wrote."""
        self._steps, self._batch = schedule.steps(0, (), 0), []
        self._reader.withdraw()
        self._writer.settle()

    def skip(self, writer: int) -> None:
        """Pass over the entry that another rank's first step wrote for this one."""
        self._reader.skip(Stream(writer, self.rank, _lane(writer, self.rank, 0)))

    def send(self, reader: int | None, turn: int, data: Buffer) -> None:
        # A stage's rounds take the lanes in turn, so each stream has its share of the window.
        keep = -(-self._window // self._writer.lanes) if turn >= self._window else None
        lane = _lane(self.rank, reader, turn)
        self._writer.append(reader, lane, self._front(len(data)), data, keep=keep)

    def take(self) -> None:
        """Wait for the next of this stage's reads."""
        if stray := self._reader.take():
            raise TransportError(
                f"a chunk of {len(stray.data)} bytes with the head {stray.head} is not the one "
                f"that was due in call {self._call}"
            )

    @staticmethod
    def _run(steps: list[Step]) -> None:
        for stage, turn in steps:
            stage.act(turn)

    def _request(self) -> list[Step]:
        """The next batch of steps, with their reads on the way."""
        steps = list(islice(self._steps, self._batch_steps))
        for stage, turn in steps:
            for writer, reader, into in stage.reads(turn):
                stream = (writer, reader, _lane(writer, reader, turn))
                self._reader.request(stream, self._front(len(into)), into)
        self._reader.flush()
        return steps

    def _front(self, size: int) -> bytes:
        if size not in self._fronts:
            self._fronts[size] = encode_front({"call": self._call}, size)
        return self._fronts[size]
