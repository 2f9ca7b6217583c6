"""What a task needs from the place where it runs: a worker, or a unit test."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import IO, Any, Literal, Protocol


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

    def read_input(self, name: str, job: str | None) -> AbstractContextManager[IO[bytes]]:
        """An uploaded file, or with `job` an artifact of that job, as a seekable reader."""

    def is_stopping(self) -> bool:
        """Whether the task has been asked to checkpoint and hand over."""
