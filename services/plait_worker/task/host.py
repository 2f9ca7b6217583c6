"""A task's calls to the coordinator: checkpoints, artifacts, inputs and the result.

Each file passes through a temporary file, which moves to disk once it is large. So a large file is
never held in memory, a half-written one is never sent, and a broken transfer can be repeated.
"""

import errno
import hashlib
import logging
import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any, Literal
from urllib.parse import quote

from pydantic import RootModel

from plait.api.connection import Connection
from plait.api.errors import ApiError, UnreachableError
from plait.api.work import Start
from plait.errors import PlaitError, SecurityError
from plait.task.host import RoundCheckpoint, RoundFile
from plait_worker.messages import TaskSetup
from plait_worker.task.checkpoints import CheckpointSeal, OwnStateSeal
from plait_worker.task.reporter import Reporter

log = logging.getLogger(__name__)

_MAX_BYTES_IN_MEMORY = 4 << 20
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_FOUND, _TOO_MANY_REQUESTS, _INSUFFICIENT_STORAGE = 404, 429, 507


class DiskFullError(PlaitError):
    """The worker's or the coordinator's disk has no room for a file."""


class WorkerHost:
    """Implements `Host` for a worker's task. While the coordinator is down, calls wait for it."""

    def __init__(self, setup: TaskSetup, reporter: Reporter) -> None:
        self.stopping = False
        self._route = setup.assignment.task.route
        self.seal = CheckpointSeal(setup.assignment, setup.assignment.terms, None, None)
        self.own_seal = OwnStateSeal(setup.assignment, None, None, setup.state)
        self._rank, self._was_in_checkpoint = setup.assignment.task.rank, False
        self._checkpoint_step = setup.assignment.checkpoint_step
        self._uploads = setup.assignment.files
        self._checkpoint: IO[bytes] | None = None
        self._lease = setup.lease
        self._reporter = reporter
        self._is_skipping = False
        self._connection = Connection(
            setup.url, setup.token, setup.ca, patience=math.inf, timeout=max(60, setup.lease)
        )

    def start(self, start: Start) -> None:
        self._connection.call("PUT", f"{self._route}/start", start)

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        self._reporter.report(step, metrics)

    def report_sums(self, sums: Literal["secure", "plain"]) -> None:
        self._reporter.sums = sums

    def is_stopping(self) -> bool:
        return self.stopping

    def record(self, kind: str, name: str, document: Mapping[str, Any]) -> None:
        route = f"{self._route}/records/{quote(kind, safe='')}/{quote(name, safe='')}"
        body = RootModel[dict[str, Any]](dict(document))
        self._reporter.uploaded["records"] += len(body.model_dump_json())
        self._connection.call("PUT", route, body)

    def write_result(self, document: bytes) -> None:
        with self._upload("result") as file:
            file.write(document)

    def write_artifact(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return self._upload(f"artifacts/{quote(name, safe='')}")

    @contextmanager
    def write_checkpoint(self, step: int) -> Iterator[IO[bytes]]:
        self._checkpoint = None
        with (
            self._skipping_if_undelivered(step),
            self._upload(f"checkpoints/{step}", self._lease * self.stopping) as file,
            self.seal.writer(file, step) as sink,
        ):
            yield sink

    def write_round(self, step: int, files: RoundCheckpoint, *, is_last: bool) -> None:
        patience = None if is_last else self._lease * self.stopping
        route = f"checkpoints/{step}"
        if files.is_secret:
            self.own_seal.require_key()
        with self._skipping_if_undelivered(step):
            if self._rank == 0:
                for name, write in (("model", files.model), ("shared", files.shared)):
                    with self._upload(f"{route}/{name}", patience) as file:
                        write(file)
                route += f"?model={quote(files.model_name, safe='')}"
            with self._upload(route, patience) as file, self.own_seal.writer(file, step) as sink:
                files.own(sink)

    def read_round(self, file: RoundFile) -> AbstractContextManager[IO[bytes]] | None:
        if (step := self._checkpoint_step) is None:
            return None
        if file != "own":
            return self._download("checkpoint", {"file": file})
        try:
            stored = self._download("checkpoint", None)
        except ApiError as error:
            if error.status != _NOT_FOUND:
                raise
            return None
        self._was_in_checkpoint = True
        with _explain_full_disk():
            content = self.own_seal.try_open(stored, step, _SpoolFile(_MAX_BYTES_IN_MEMORY))
        if content is not None:
            content.seek(0)
        return content

    def was_in_checkpoint(self) -> bool:
        return self._was_in_checkpoint

    def has_site_key(self) -> bool:
        return self.own_seal.has_site_key

    @contextmanager
    def _skipping_if_undelivered(self, step: int) -> Iterator[None]:
        """A checkpoint that cannot be delivered is skipped, so that computing goes on.

        The other ranks' files for that step then go unused, and the previous checkpoint stays.
        """
        try:
            yield
            self._is_skipping = False
        except (UnreachableError, ApiError) as error:
            if isinstance(error, ApiError) and error.status != _TOO_MANY_REQUESTS:
                raise
            if not self._is_skipping:
                log.warning("going on without the checkpoint at step %d: %s", step, error)
            self._is_skipping = True

    def read_checkpoint(self) -> AbstractContextManager[IO[bytes]] | None:
        step = self._checkpoint_step
        return None if step is None else self._reread_checkpoint(step)

    @contextmanager
    def read_input(self, name: str, job: str | None) -> Iterator[IO[bytes]]:
        query = None if job is None else {"source": job}
        with self._download(f"inputs/{quote(name, safe='')}", query) as file:
            if job is None and name in self._uploads:
                file.seek(0)
                digest = hashlib.sha256()
                while block := file.read(_MAX_BYTES_IN_MEMORY):
                    digest.update(block)
                if digest.hexdigest() != self._uploads[name]:
                    raise SecurityError(f"the file {name!r} is not the one that the job came with")
                file.seek(0)
            yield file

    @contextmanager
    def _reread_checkpoint(self, step: int) -> Iterator[IO[bytes]]:
        if self._checkpoint is None:
            stored = self._download("checkpoint", None)
            with _explain_full_disk():
                self._checkpoint = self.seal.open(stored, step, _SpoolFile(_MAX_BYTES_IN_MEMORY))
        self._checkpoint.seek(0)
        yield self._checkpoint

    def _download(self, what: str, query: dict[str, str] | None) -> IO[bytes]:
        file = _SpoolFile(_MAX_BYTES_IN_MEMORY)
        with _explain_full_disk():
            self._connection.download(f"{self._route}/{what}", file, query)
        self._reporter.activity += 1
        return file

    @contextmanager
    def _upload(self, what: str, patience: float | None = None) -> Iterator[IO[bytes]]:
        with _explain_full_disk(), _SpoolFile(_MAX_BYTES_IN_MEMORY) as file:
            yield file
            self._reporter.uploaded[what.partition("/")[0]] += file.seek(0, os.SEEK_END)
            deadline = time.monotonic() + self._lease
            while not self._try_upload(
                what, file, patience, is_last_try=time.monotonic() > deadline
            ):
                time.sleep(self._lease / 10)

    def _try_upload(
        self, what: str, file: IO[bytes], patience: float | None, is_last_try: bool
    ) -> bool:
        self._reporter.activity += 1
        try:
            self._connection.upload(f"{self._route}/{what}", file, patience=patience)
        except ApiError as error:
            if error.status != _INSUFFICIENT_STORAGE:
                raise
            if is_last_try:
                raise DiskFullError(f"cannot store {what}: {error}") from None
            return False
        return True


class _SpoolFile(tempfile.SpooledTemporaryFile[bytes]):
    def close(self) -> None:
        """Do nothing: wrappers such as `io.TextIOWrapper` call this before the file is sent."""

    def __exit__(self, *_: object) -> None:
        super().close()

    __del__ = __exit__


@contextmanager
def _explain_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise DiskFullError(
            f"the worker's disk is full at {tempfile.gettempdir()} ({error.strerror}); "
            "set its TMPDIR to a folder with room for a checkpoint"
        ) from None
