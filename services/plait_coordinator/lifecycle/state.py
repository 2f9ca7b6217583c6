"""All that the lifecycle knows of a job.

The state is stored as JSON, so a field that is added here needs a default.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple

from plait.api.schemas import FINAL_STATES, Failure, State, SumsUsed, TaskPhase
from plait.api.work import Progress


class Checkpoint(NamedTuple):
    """The step that an attempt stored. Attempt 0 stands for the job that this one resumes."""

    attempt: int
    step: int


@dataclass(frozen=True)
class TaskState:
    """A rank. `stored` holds the steps that it has stored and some other rank has not."""

    site: str | None = None
    path: str | None = None
    worker: str | None = None
    phase: TaskPhase = "waiting"
    progress: Progress = field(default_factory=Progress)
    heard_at: float = 0.0
    stored: tuple[int, ...] = ()
    fingerprint: str | None = None
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def live(self) -> bool:
        return self.phase in ("starting", "running")


@dataclass(frozen=True)
class Attempt:
    """One run of all the tasks. `workers` is in rank order."""

    workers: tuple[str, ...]
    from_step: int
    started_at: float
    ended_at: float | None = None
    ending: str | None = None


@dataclass(frozen=True)
class Interruption:
    """A rank has lost contact with a peer. The peer has until `deadline` to report the cause."""

    deadline: float
    rank: int
    message: str


@dataclass(frozen=True)
class JobState:
    """A job. Its fields are stored by name, so they cannot be renamed.

    `fruitless` counts the attempts that were rolled back since the last checkpoint. `moved_at` is
    the time of the last progress, and `earlier_bytes` is what earlier attempts sent. `model` is the
    name of the model's file, if the checkpoints are of a model that all ranks share.
    """

    tasks: tuple[TaskState, ...]
    max_failures: int
    stall_seconds: float
    state: State = "queued"
    attempts: tuple[Attempt, ...] = ()
    checkpoint: Checkpoint | None = None
    failures: int = 0
    fruitless: int = 0
    earlier_bytes: int = 0
    moved_at: float = 0.0
    not_before: float = 0.0
    interruption: Interruption | None = None
    error: Failure | None = None
    warnings: tuple[str, ...] = ()
    ended_at: float | None = None
    approved_at: tuple[str, ...] = ()
    model: str | None = None

    @property
    def attempt(self) -> int:
        """The number of the latest attempt, or 0 before the first."""
        return len(self.attempts)

    @property
    def ended(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def needs_workers(self) -> bool:
        return self.state in ("queued", "recovering")

    @property
    def bytes_sent(self) -> int:
        return self.earlier_bytes + sum(task.progress.bytes_sent for task in self.tasks)

    @property
    def sums(self) -> SumsUsed | None:
        """How the latest attempt's sums travel, once its tasks have said so."""
        told = {task.progress.sums for task in self.tasks}
        return "plain" if "plain" in told else "secure" if told == {"secure"} else None

    def is_live(self, attempt: int, rank: int) -> bool:
        """Whether what this task sends still counts."""
        return attempt == self.attempt and 0 <= rank < len(self.tasks) and self.tasks[rank].live

    def was_given(self, worker: str, attempt: int, rank: int) -> bool:
        """Whether this task, live or not, was placed on `worker`."""
        exists = 1 <= attempt <= self.attempt and 0 <= rank < len(self.tasks)
        return exists and self.attempts[attempt - 1].workers[rank] == worker

    def awaited(self) -> list[int]:
        """The ranks that others wait for, leaving out those that are themselves waiting."""
        starting = [rank for rank, task in enumerate(self.tasks) if task.phase == "starting"]
        if 0 < len(starting) < len(self.tasks):
            return starting
        waiting = {
            rank: task.progress.waiting_for
            for rank, task in enumerate(self.tasks)
            if task.live and task.progress.waiting_for
        }
        named = {rank for ranks in waiting.values() for rank in ranks}
        named &= set(range(len(self.tasks)))
        return sorted(named - set(waiting) or named)

    def describe(self, rank: int) -> str:
        return f"rank {rank} at site {self.tasks[rank].site!r}"

    def with_task(self, rank: int, **changes: Any) -> "JobState":
        task = replace(self.tasks[rank], **changes)
        return replace(self, tasks=(*self.tasks[:rank], task, *self.tasks[rank + 1 :]))

    def resumed(self, fresh: "JobState", kept: Sequence[int] | None = None) -> "JobState":
        """`fresh` with this job's checkpoint, and the fingerprints of the data it was made from.

        The ranks that are `kept`, by default all, are the first of `fresh`.
        """
        if self.checkpoint is None:
            return fresh
        step = self.checkpoint.step
        earlier = list(self.tasks) if kept is None else [self.tasks[rank] for rank in kept]
        tasks = tuple(
            replace(
                new,
                fingerprint=old.fingerprint,
                environment=old.environment,
                progress=Progress(step=step),
            )
            for new, old in zip_longest(fresh.tasks, earlier, fillvalue=TaskState())
        )
        return replace(fresh, tasks=tasks, checkpoint=Checkpoint(0, step), model=self.model)
