"""The documents that pass between users and the coordinator.

Unknown fields of an answer are ignored, so an older client can talk to a newer coordinator.
"""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from plait.spec.job import MAX_TASKS, Name, PartSpec
from plait.spec.strict import FailFastModel, StrictModel

State = Literal["queued", "running", "recovering", "succeeded", "failed", "cancelled"]
FINAL_STATES: tuple[State, ...] = ("succeeded", "failed", "cancelled")
TaskPhase = Literal["waiting", "starting", "running", "succeeded", "failed", "stopped"]
SumsUsed = Literal["secure", "plain"]
WorkerState = Literal["online", "draining", "lost", "no_route"]
Route = Literal["direct", "tunnel", "none"]

Item = TypeVar("Item")


class Document(FailFastModel):
    """An immutable JSON document of the API."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class Page(Document, Generic[Item]):
    """One page of a list. Pass `next` as `cursor` to get the next page."""

    items: list[Item]
    next: str | None = None


class Problem(Document):
    """An error, in the form of RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str


class Failure(Document):
    """The first cause of a job's failure. `kind` is usually the name of an exception."""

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
    """Something that a job is waiting for."""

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
    """A job's state. A metric that is not a finite number is null."""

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
    sums: SumsUsed | None = None
    checkpoint_model: str | None = None
    """The name of the model's file, if the checkpoint holds a model that is trained in rounds."""

    @property
    def ended(self) -> bool:
        return self.state in FINAL_STATES


class Event(Document):
    """Something that happened to a job."""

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


class ResumeRequest(StrictModel):
    """What a resume changes in a job that trains a model in rounds."""

    params: dict[str, Any] = Field(default_factory=dict, description="Params with new values.")
    add: list[PartSpec] = Field(
        default_factory=list, max_length=MAX_TASKS, description="The parts of sites that join."
    )
    drop: list[Name] = Field(
        default_factory=list, max_length=MAX_TASKS, description="The sites that leave."
    )


class Change(Document):
    """What the resume that made `job` changed, after `step` rounds."""

    job: str
    step: int
    params: dict[str, Any]
    added: list[str]
    dropped: list[str]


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
    sums: SumsUsed | None = None
    changes: list[Change] = Field(default_factory=list)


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
    comparison: Any = None
    flow: Any = None


class Worker(Document):
    """A worker that has registered. `busy` of its `slots` hold a task. `route` leads to Redis."""

    id: str
    site: str
    host: str
    state: WorkerState
    slots: int
    busy: int
    version: str
    policy: str
    algorithms: list[str]
    route: Route = "direct"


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


Role = Literal["admin", "analyst", "reader", "site"]


Days = Annotated[
    float | None, Field(gt=0, le=36_500, description="Without it, the token never expires.")
]
OwnLimit = Annotated[
    int | None, Field(ge=1, le=10**9, description="Without it, the coordinator's limit applies.")
]
_EXPIRY_NOTICE = timedelta(days=14)


def expiry_warning(expires_at: datetime | None) -> str | None:
    """Words for a token that has expired or soon will, such as "expires in 3 days"."""
    if expires_at is None or (left := expires_at - datetime.now(UTC)) > _EXPIRY_NOTICE:
        return None
    if left <= timedelta(0):
        return "has expired"
    days = round(left / timedelta(days=1))
    return f"expires in {days} days" if days > 1 else "expires within 2 days"


class TokenRequest(StrictModel):
    """A token to be made. Its `name` identifies the user in jobs and in the sites' audit logs."""

    name: Name
    role: Role
    site: Name | None = Field(default=None, description="The site that a site's token acts for.")
    expires_in_days: Days = None
    max_requests: OwnLimit = None
    max_queued_jobs: OwnLimit = None

    @model_validator(mode="after")
    def _check_site(self) -> Self:
        if (self.role == "site") != (self.site is not None):
            raise ValueError("'site' goes with the role 'site', which needs it")
        return self


class Token(Document):
    """A token's name and role, without its secret."""

    name: str
    role: Role
    site: str | None
    created_at: datetime
    expires_at: datetime | None = None
    max_requests: int | None = None
    max_queued_jobs: int | None = None

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= datetime.now(UTC)


class NewToken(Token):
    """A token with its secret, which is shown only once."""

    token: str = Field(repr=False)


class SiteRequest(StrictModel):
    """A site to be enrolled."""

    name: Name
    expires_in_days: Days = None


class Site(Document):
    """A site that has a token or has had a worker. `workers` counts those that are online."""

    name: str
    tokens: list[str]
    workers: int


class Enrolment(Document):
    """A new site's token, shown once, and the coordinator's address for sites if one is set."""

    name: str
    token: str = Field(repr=False)
    url: str | None


class RedisStatus(Document):
    """Redis as the coordinator finds it. `url` is the one for sites, without any credential."""

    url: str
    shards: list[str]
    problem: str | None
    warnings: list[str]
    task_users: bool


class Status(Document):
    """The coordinator's version, and whose token the caller holds. Analysts are shown no Redis."""

    version: str
    protocol: int
    name: str
    role: Role
    site: str | None
    redis: RedisStatus | None
    expires_at: datetime | None = None
    task_users: bool = Field(default=False, description="Whether tasks get Redis users.")


class Vector(BaseModel):
    node: str
    vector: list[float]


class Neighbor(BaseModel):
    node: str
    similarity: float
    """The cosine of the angle between the two vectors."""


MAX_ROWS = 10_000

Cell = bool | int | float | str | None


class PredictRequest(StrictModel):
    """Rows by column name, or as lists in the order in which the model uses its columns."""

    rows: list[dict[str, Cell] | list[Cell]] = Field(max_length=MAX_ROWS)
    unknown: Literal["error", "ignore"] = Field(
        "error", description="What to do with a level that the model has not seen."
    )
