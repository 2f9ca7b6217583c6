"""What passes between a worker, its fork server and its tasks: lines of JSON on socket pairs."""

from pathlib import Path

from pydantic import Field

from plait.api.schemas import AlgorithmInfo, Document
from plait.api.work import Assignment, Logged, Outcome, Progress
from plait.policy import Policy


class Catalogue(Document):
    """The fork server's first line, once it has imported everything."""

    algorithms: list[AlgorithmInfo]


class Order(Document):
    """The first line on a task's socket: its assignment, and what the site adds to it."""

    assignment: Assignment
    site: str
    data: Path
    policy: Policy
    url: str
    token: str = Field(repr=False)
    ca: str | None
    lease: float


class Usage(Document):
    """What a task has read and sent so far. It is for the audit log, and stays at the site."""

    files: list[str] = Field(default_factory=list)
    columns: list[str] = Field(default_factory=list)
    bytes_to_redis: int = 0
    bytes_to_coordinator: dict[str, int] = Field(default_factory=dict)


class News(Document):
    """A line from a task. The fork server adds the last, with the process's `exit_code`."""

    progress: Progress | None = None
    usage: Usage | None = None
    logged: Logged | None = None
    outcome: Outcome | None = None
    exit_code: int | None = None


def line(message: Document) -> bytes:
    return message.model_dump_json().encode() + b"\n"
