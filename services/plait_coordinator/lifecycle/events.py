"""What can happen to a job, and what the lifecycle can ask for in return."""

from dataclasses import dataclass

from plait.api.work import Outcome, Progress, Start
from plait_coordinator.lifecycle.state import Checkpoint


@dataclass(frozen=True)
class Placed:
    """Every rank has a slot: a (worker, site) for each, in rank order."""

    seats: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class FromTask:
    """News from a task, which counts only while that task is live."""

    attempt: int
    rank: int


@dataclass(frozen=True)
class Started(FromTask):
    start: Start


@dataclass(frozen=True)
class Progressed(FromTask):
    progress: Progress


@dataclass(frozen=True)
class Stored(FromTask):
    """The rank's state after `step` steps is safely on disk."""

    step: int


@dataclass(frozen=True)
class Ended(FromTask):
    outcome: Outcome


@dataclass(frozen=True)
class WorkerGone:
    """A worker said goodbye (`left`), or its lease ran out."""

    worker: str
    left: bool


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
class Woke:
    """The coordinator was away, so the silence until now is nobody else's fault."""


Event = (
    Placed | Started | Progressed | Stored | Ended | WorkerGone | Warned | Cancelled | Ticked | Woke
)


@dataclass(frozen=True)
class Note:
    """Add a line to the job's events."""

    kind: str
    message: str
    rank: int | None = None


@dataclass(frozen=True)
class ClearGroup:
    """Delete an attempt's keys from Redis."""

    attempt: int


@dataclass(frozen=True)
class KeepCheckpoints:
    """Delete every stored checkpoint but these."""

    keep: frozenset[Checkpoint]


Command = Note | ClearGroup | KeepCheckpoints
