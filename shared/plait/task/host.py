"""What a task needs from the place where it runs: a worker, or a unit test."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import IO, Any, Literal, NamedTuple, Protocol

RoundFile = Literal["model", "shared", "own"]


class RoundCheckpoint(NamedTuple):
    """Writers for the files that `plait.task.rounds` describes. Only rank 0 stores all three."""

    own: Callable[[IO[bytes]], None]
    is_secret: bool
    model: Callable[[IO[bytes]], None]
    model_name: str
    shared: Callable[[IO[bytes]], None]


class Host(Protocol):
    """A writer's content is kept only if its `with` block ends without an error."""

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        """Note that `step` steps are done. It is called at every step, so it must not block."""

    def report_sums(self, sums: Literal["secure", "plain"]) -> None:
        """Note how the job's sums travel. They may turn plain later, and never the other way."""

    def record(self, kind: str, name: str, document: Mapping[str, Any]) -> None:
        """Keep a small JSON document with the job, such as a matrix's partition keys."""

    def write_artifact(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A writer for one of the job's artifacts."""

    def write_checkpoint(self, step: int) -> AbstractContextManager[IO[bytes]]:
        """A writer for this rank's state after `step` steps."""

    def read_checkpoint(self) -> AbstractContextManager[IO[bytes]] | None:
        """This rank's state at the last checkpoint that every rank stored, if there is one."""

    def write_round(self, step: int, files: RoundCheckpoint, *, is_last: bool) -> None:
        """Store the checkpoint of a shared model. The last one is never skipped."""

    def read_round(self, file: RoundFile) -> AbstractContextManager[IO[bytes]] | None:
        """A file of the last such checkpoint. A new site, or one that lost its key, has no own."""

    def was_in_checkpoint(self) -> bool:
        """Whether `read_round` has found an own file, even one that could not be opened."""

    def has_site_key(self) -> bool:
        """Whether the site has a lasting key, and so does not take the hub's word."""

    def read_input(self, name: str, job: str | None) -> AbstractContextManager[IO[bytes]]:
        """An uploaded file, or with `job` an artifact of that job, as a seekable reader."""

    def is_stopping(self) -> bool:
        """Whether the task has been asked to checkpoint and hand over."""
