"""The documents that pass between workers and the coordinator.

Each side sends its whole current state, never a change. The coordinator lists every task that a
worker should be running, and a worker repeats a report until it gets an answer. So it is safe for
any call to be lost or made twice.
"""

import hashlib
import json
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from plait.api.schemas import AlgorithmInfo, Document, Route, SumsUsed
from plait.spec.job import Name
from plait.spec.part import Axis, Part, Sums

PROTOCOL = 2
DIGEST_HEADER = "Plait-SHA256"
MAX_BODY_BYTES = 16 << 20


class TaskId(NamedTuple):
    """One rank in one attempt. The attempt number lets the coordinator reject a stale task."""

    job: str
    attempt: int
    rank: int

    @property
    def route(self) -> str:
        return f"/v1/tasks/{self.job}/{self.attempt}/{self.rank}"


class _FromWorker(Document):
    """What a worker sends is shown to users, so it must be text that can be encoded again."""

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        try:
            self.model_dump_json()
        except ValueError:
            raise ValueError("the document holds text that is not valid Unicode") from None
        return self


class Registration(_FromWorker):
    """Who a worker is. Its policy refuses the installed algorithms that are in `refused`."""

    protocol: int
    site: Name
    host: str
    slots: int = Field(ge=1, lt=2**63)
    version: str
    policy: str
    algorithms: list[AlgorithmInfo] = Field(max_length=1000)
    refused: list[str] = Field(default_factory=list, max_length=1000)
    needs_approval: bool = False
    route: Route = "direct"


class Lease(Document):
    """How long a worker may be silent before its tasks go to another."""

    seconds: float


class JobTerms(Document):
    """What a job computes, as one site sees it. A resumed job has the same terms.

    `sites` is sorted. `parts` has the first share of each of this site's parts, and `files` the
    SHA-256 of each uploaded file that the params name.
    """

    algorithm: str
    params: dict[str, Any]
    seed: int
    sums: Sums
    axis: Axis
    sites: list[str]
    parts: list[Part]
    files: dict[str, str]

    def digest(self) -> str:
        # Sites store this. Leaving out defaults keeps it the same when a part gains an option.
        terms = self.model_dump(mode="json", exclude_defaults=True)
        return hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()


class Review(Document):
    """A job that waits for a site's approval."""

    job: str
    submitted_by: str
    terms: JobTerms


class Verdict(Document):
    """A site's answer to a review. It approves unless it gives a `refusal`."""

    job: str
    refusal: str | None = Field(default=None, max_length=8000)


class Assignment(Document):
    """All that a worker needs to run a task.

    Only a worker that needs approval gets `sites` and `site_parts`. A resumed job descends from
    `first_job`.
    """

    task: TaskId
    size: int
    algorithm: str
    params: dict[str, Any]
    part: Part | None
    axis: Axis
    seed: int
    threads: int
    checkpoint_seconds: float
    checkpoint_step: int | None
    submitted_by: str
    redis_url: str = Field(repr=False)
    count_rows: bool = False
    sums: Sums = "plain"
    sites: list[str] = Field(default_factory=list)
    site_parts: list[Part] = Field(default_factory=list)
    files: dict[str, str] = Field(default_factory=dict)
    first_job: str | None = None

    @property
    def terms(self) -> JobTerms:
        return JobTerms(**vars(self), parts=self.site_parts)


class Assignments(Document):
    """The tasks that a worker should run, and the jobs that wait for its site. `tag` names both."""

    tag: str
    items: list[Assignment]
    reviews: list[Review] = Field(default_factory=list)


class Start(_FromWorker):
    """What a task found before it began to compute."""

    fingerprint: str | None
    environment: dict[str, str] = Field(max_length=1000)
    rows: int | None = Field(default=None, ge=0, lt=2**63, description="If `count_rows` asked.")
    file_ids: list[str] = Field(
        default_factory=list, description="A digest for each file, equal for the same file."
    )


class Progress(Document):
    """How far a task is. `activity` grows whenever it steps, sends or stores anything."""

    step: int = Field(default=0, gt=-(2**63), lt=2**63)
    activity: int = 0
    bytes_sent: int = Field(default=0, gt=-(2**63), lt=2**63)
    metrics: dict[str, int | float | None] = Field(default_factory=dict)
    waiting_for: tuple[int, ...] = ()
    collective_seconds: float = Field(default=0.0, ge=0, lt=1e12)
    tail_lag: int = Field(default=0, ge=0, lt=2**63)
    sums: SumsUsed | None = None


class Outcome(Document):
    """How a task ended.

    `failed` is an error that a retry would repeat, and `crashed` a process that died unannounced.
    `interrupted` is trouble in the group, begun by rank `peer` if that is known. `stopped` is a
    task that was ended because its attempt was over.
    """

    ending: Literal["succeeded", "failed", "crashed", "interrupted", "handed_over", "stopped"]
    kind: str = ""
    message: str = ""
    traceback: str | None = None
    peer: int | None = None


class Logged(Document):
    """A line of a task's log. `number` counts the task's lines from 0."""

    number: int = Field(ge=0, lt=2**31)
    time: float = Field(ge=0, lt=2**37)
    level: str = Field(max_length=32)
    message: str


class TaskReport(Document):
    """A task's progress, new log lines and outcome."""

    task: TaskId
    progress: Progress = Progress()
    logs: list[Logged] = Field(default_factory=list, max_length=1000)
    outcome: Outcome | None = None

    @field_validator("task", mode="before")
    @classmethod
    def _check_length(cls, task: Any) -> Any:
        # pydantic would keep an error for each surplus item.
        if isinstance(task, list | dict) and len(task) != len(TaskId._fields):
            raise ValueError("give the job, the attempt and the rank")
        return task


class Heartbeat(_FromWorker):
    """Renews a worker's lease. A draining worker takes no new tasks."""

    draining: bool = False
    tasks: list[TaskReport] = Field(default_factory=list, max_length=10_000)
    verdicts: list[Verdict] = Field(default_factory=list, max_length=10_000)
