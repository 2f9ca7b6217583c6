"""`Task`: all that an algorithm sees of its job."""

import itertools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from plait.collective import Group
from plait.errors import InputError, UsageError
from plait.task.checkpoint_schedule import CheckpointSchedule
from plait.task.host import Host
from plait.task.state import State, StateSaver

if TYPE_CHECKING:
    from plait.federation import FederatedTable

_ARTIFACT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


class HandOver(BaseException):
    """The ranks have checkpointed and stop, because a worker is shutting down.

    It does not derive from `Exception`, so an algorithm's own handlers let it through.
    """


class Task:
    """One rank of a job.

    Everything before `steps` is set-up, and runs again on each attempt. Only the state outlives a
    step; whatever else a step changes is lost in a failure.
    """

    def __init__(
        self,
        group: Group,
        host: Host,
        data: "FederatedTable | None",
        seed: int,
        checkpoint_seconds: float,
    ) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self.seed = seed % 2**128  # NumPy takes no negative one
        self._host, self._data, self._checkpoint_seconds = host, data, checkpoint_seconds
        self._saver: StateSaver | None = None
        self._has_steps = False
        self._step = 0
        self.model: Mapping[str, Any] | None = None
        """If rank 0 sets it, what `model.json` holds in place of the result."""
        self.rng = np.random.Generator(self._bits())
        """Random numbers, seeded afresh by (seed, rank, step) for set-up and for each step."""

    @property
    def data(self) -> "FederatedTable":
        """The job's dataset. Nothing is read until it is used."""
        if self._data is None:
            raise InputError("this algorithm reads data, so the job needs a `dataset`")
        return self._data

    def _bits(self) -> np.random.PCG64:
        entropy = np.random.SeedSequence(self.seed, spawn_key=(self.rank, self._step))
        return np.random.PCG64(entropy)

    def state(self, **fields: Any) -> State:
        """The values that survive a failure, with what they are at the start.

        After a failure, plain values come back here. Objects with `state_dict` and
        `load_state_dict` come back when the steps begin, and so does anything changed in between.
        """
        if self._saver is not None:
            raise UsageError("task.state() is called once; make phases fields of the one state")
        if self._has_steps:
            raise UsageError("task.state() must come before task.steps()")
        self._saver = StateSaver(fields)
        self._restore(self._saver)
        return self._saver.state

    def _restore(self, saver: StateSaver) -> int:
        if (checkpoint := self._host.read_checkpoint()) is None:
            return 0
        with checkpoint as source:
            return saver.restore(source)

    def steps(self, count: int | None = None) -> Iterator[int]:
        """Count from 0 up to `count`, or until all ranks break off, with checkpoints between steps.

        After a failure it goes on from the last checkpoint.
        """
        if self._has_steps:
            raise UsageError("task.steps() is called once; make phases fields of the state")
        self._has_steps = True
        return self._loop(self._saver or StateSaver({}), count and operator.index(count))

    def _loop(self, saver: StateSaver, count: int | None) -> Iterator[int]:
        saver.mark_loop_start()

        def save(step: int) -> None:
            snapshot = saver.snapshot()
            with self._host.write_checkpoint(step) as sink:
                saver.save(sink, step, snapshot)

        yield from self._count(self._restore(saver), count, save)

    def _count(self, start: int, count: int | None, save: Callable[[int], None]) -> Iterator[int]:
        schedule = CheckpointSchedule(self.group, self._checkpoint_seconds, start)
        # No checkpoint follows the last step, so what comes after the loop may use its variables.
        for step in itertools.count(start) if count is None else range(start, count):
            if step == schedule.next_vote:
                decision = schedule.vote(step, self._host.is_stopping())
                if decision.checkpoint:
                    save(step)
                    schedule.note_saved()
                if decision.stop:
                    self.group.meet("a handover")
                    raise HandOver
            self._step = step + 1
            # In place, for an algorithm that took hold of the generator during set-up.
            self.rng.bit_generator.state = self._bits().state
            yield step
            self._host.report(self._step, {})

    def report(self, **metrics: float) -> None:
        """Show numbers, such as a loss, with the job's progress."""
        try:
            numbers = {name: float(value) for name, value in metrics.items()}
        except (TypeError, ValueError):
            raise UsageError(f"task.report() takes single numbers: {', '.join(metrics)}") from None
        self._host.report(self._step, numbers)

    def artifact(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A binary writer for a file that is kept with the job, whole or not at all."""
        if not _ARTIFACT_NAME.fullmatch(name):
            raise UsageError(f"{name!r} is no artifact name; use letters, digits, '.', '_' and '-'")
        return self._host.write_artifact(name)

    def input(self, name: str, job: str | None = None) -> AbstractContextManager[IO[bytes]]:
        """A reader for an uploaded file or, with `job`, for an artifact of that job."""
        return self._host.read_input(name, job)
