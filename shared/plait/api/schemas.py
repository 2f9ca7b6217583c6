"""The documents that the coordinator gives to users.

Readers ignore fields that they do not know, so an older client can talk to a newer coordinator.
"""

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from pydantic import ConfigDict, Field

from plait.spec.strict import FailFastModel

State = Literal["queued", "running", "recovering", "succeeded", "failed", "cancelled"]
FINAL_STATES: tuple[State, ...] = ("succeeded", "failed", "cancelled")
TaskPhase = Literal["waiting", "starting", "running", "succeeded", "failed", "stopped"]
WorkerState = Literal["online", "draining", "lost"]

Item = TypeVar("Item")


class Document(FailFastModel):
    """An immutable value on the wire."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class Page(Document, Generic[Item]):
    """A piece of a list. Pass `next` as `cursor` to get the piece after it."""

    items: list[Item]
    next: str | None = None


class Problem(Document):
    """An error, in the form of RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str


class Failure(Document):
    """The first cause of a job's failure. `kind` is an exception's class or the like."""

    kind: str
    message: str
    site: str | None = None
    rank: int | None = None
    traceback: str | None = None

    def __str__(self) -> str:
        if self.site is None or f"site {self.site!r}" in self.message:
            return self.message
        return f"{self.message} (rank {self.rank} at site {self.site!r})"


class Awaited(Document):
    """Something that holds a job up."""

    site: str | None = None
    rank: int | None = None
    reason: str


class TaskStatus(Document):
    """One rank in a job's latest attempt."""

    rank: int
    site: str | None
    path: str | None
    worker: str | None
    state: TaskPhase
    step: int
    bytes_sent: int


class Job(Document):
    """Where a job stands. A metric that is not a finite number is null."""

    id: str
    name: str | None
    algorithm: str
    state: State
    attempt: int
    step: int
    checkpoint_step: int | None
    waiting_for: list[Awaited]
    metrics: dict[str, int | float | None]
    warnings: list[str]
    error: Failure | None
    tasks: list[TaskStatus]
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    resumed_from: str | None
    spec: dict[str, Any]

    @property
    def ended(self) -> bool:
        return self.state in FINAL_STATES


class Event(Document):
    """A turn in a job's life."""

    id: int
    time: datetime
    kind: str
    message: str
    attempt: int | None
    rank: int | None
    site: str | None


class Curve(Document):
    """One metric's values at some of a job's steps."""

    name: str
    steps: list[int]
    values: list[float]


class LogLine(Document):
    """A line that a task logged."""

    id: int
    time: datetime
    level: str
    message: str
    attempt: int
    rank: int
    site: str


class Artifact(Document):
    """A file that a job wrote or a user uploaded."""

    name: str
    size: int
    sha256: str


class ManifestAttempt(Document):
    """One run of a job's tasks. `workers` is in rank order."""

    number: int
    from_step: int
    workers: list[str]
    started_at: datetime
    ended_at: datetime | None
    ending: str | None


class ManifestTask(Document):
    """What a rank read, and the software and CPU that it last ran on."""

    rank: int
    site: str | None
    path: str | None
    fingerprint: str | None
    environment: dict[str, str]


class Manifest(Document):
    """What it takes to repeat a job, and to tell whether the repeat gave the same result."""

    job: str
    spec: dict[str, Any]
    seed: int
    versions: dict[str, str]
    tasks: list[ManifestTask]
    attempts: list[ManifestAttempt]
    resumed_from: str | None
    warnings: list[str]
    result_sha256: str | None
    artifacts: list[Artifact]


class Dataset(Document):
    """A registered dataset, and what the job that inspected it found."""

    name: str
    state: Literal["inspecting", "ready", "failed"]
    spec: dict[str, Any]
    job: str
    error: Failure | None = None
    schema_: Any = Field(default=None, alias="schema")
    map: Any = None
    parts: Any = None


class Worker(Document):
    """A worker that has registered. `busy` of its `slots` hold a task."""

    id: str
    site: str
    host: str
    state: WorkerState
    slots: int
    busy: int
    version: str
    policy: str
    algorithms: list[str]


class AlgorithmInfo(Document):
    """An algorithm that is installed at `sites`. `params` is a JSON Schema."""

    name: str
    version: str
    summary: str
    params: dict[str, Any]
    builtin: bool
    sites: list[str] = Field(default_factory=list)


class Health(Document):
    """A probe's answer."""

    status: Literal["ok"] = "ok"
