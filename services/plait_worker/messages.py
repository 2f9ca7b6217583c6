"""The messages between a worker, its fork server and its tasks: JSON lines on Unix sockets."""

from pathlib import Path

from pydantic import Field

from plait.api.schemas import AlgorithmInfo, Document
from plait.api.work import Assignment, Logged, Outcome, Progress
from plait.policy import Policy


class InstalledAlgorithms(Document):
    """The fork server's first message, once it has imported everything."""

    algorithms: list[AlgorithmInfo]


class TaskSetup(Document):
    """The worker's message to a new task: its assignment, and the site's settings."""

    assignment: Assignment
    site: str
    data: Path
    policy: Policy
    url: str
    token: str = Field(repr=False)
    ca: str | None
    lease: float
    key: Path | None
    state: Path
    sources: Path | None = None


class Usage(Document):
    """What a task has read and sent so far. It is for the audit log, and stays at the site."""

    files: list[str] = Field(default_factory=list)
    columns: list[str] = Field(default_factory=list)
    sums: str | None = None
    revealed: list[str] = Field(default_factory=list)
    bytes_to_redis: int = 0
    bytes_to_coordinator: dict[str, int] = Field(default_factory=dict)


class TaskUpdate(Document):
    """A message from a task to its worker. The fork server sends the last, with `exit_code`."""

    progress: Progress | None = None
    usage: Usage | None = None
    logged: Logged | None = None
    outcome: Outcome | None = None
    exit_code: int | None = None


def to_line(message: Document) -> bytes:
    return message.model_dump_json().encode() + b"\n"
