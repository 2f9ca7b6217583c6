"""What can happen to a job, and what the lifecycle can ask for in return."""

from dataclasses import dataclass

from plait.api.work import Outcome, Progress, Start
from plait_coordinator.lifecycle.state import Checkpoint


@dataclass(frozen=True)
class Placed:
    """Every rank has a slot: a (worker, site) for each, in rank order."""

    slots: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class TaskEvent:
    """A report from a task. It is ignored unless that task is live."""

    attempt: int
    rank: int


@dataclass(frozen=True)
class Started(TaskEvent):
    start: Start


@dataclass(frozen=True)
class Progressed(TaskEvent):
    progress: Progress


@dataclass(frozen=True)
class CheckpointStored(TaskEvent):
    """The rank's state after `step` steps is safely on disk.

    `model` names the file of a shared model, if the rank has stored one with it.
    """

    step: int
    model: str | None = None


@dataclass(frozen=True)
class Ended(TaskEvent):
    outcome: Outcome


@dataclass(frozen=True)
class WorkerGone:
    """A worker shut down (`left`), or its lease ran out."""

    worker: str
    left: bool


@dataclass(frozen=True)
class Reviewed:
    """A site has approved of a waiting job, unless it gives a `refusal`."""

    site: str
    refusal: str | None


@dataclass(frozen=True)
class Warned:
    message: str


@dataclass(frozen=True)
class Cancelled:
    """A user wants the job ended."""


@dataclass(frozen=True)
class Ticked:
    """Time has passed."""


@dataclass(frozen=True)
class CoordinatorBack:
    """The coordinator was down or stalled, so the time since then must not count as a timeout."""


Event = (
    Placed
    | Started
    | Progressed
    | CheckpointStored
    | Ended
    | WorkerGone
    | Reviewed
    | Warned
    | Cancelled
    | Ticked
    | CoordinatorBack
)


@dataclass(frozen=True)
class RecordEvent:
    """Add a line to the job's events."""

    kind: str
    message: str
    rank: int | None = None


@dataclass(frozen=True)
class DeleteRedisKeys:
    """Delete an attempt's keys from Redis."""

    attempt: int


@dataclass(frozen=True)
class KeepCheckpoints:
    """Delete every stored checkpoint but these."""

    keep: frozenset[Checkpoint]


Command = RecordEvent | DeleteRedisKeys | KeepCheckpoints
