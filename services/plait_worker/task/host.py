"""A task's way out to the coordinator.

Files pass through a spool, on disk once they are large. So none is ever whole in memory, one whose
writer fails is never sent, and a transfer that is cut can be made again.
"""

import errno
import logging
import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any
from urllib.parse import quote

from pydantic import RootModel

from plait.api.connection import Connection
from plait.api.errors import ApiError, UnreachableError
from plait.api.work import Start
from plait.errors import PlaitError
from plait_worker.messages import Order
from plait_worker.task.reporter import Reporter

log = logging.getLogger(__name__)

_IN_MEMORY = 4 << 20
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_INSUFFICIENT_STORAGE = 507


class DiskFullError(PlaitError):
    """The worker's or the coordinator's disk has no room for a file."""


class WorkerHost:
    """The `Host` under a worker. It waits for a coordinator that is away, for as long as it is."""

    def __init__(self, order: Order, reporter: Reporter) -> None:
        self.stopping = False
        self._route = order.assignment.task.route
        self._has_checkpoint = order.assignment.checkpoint_step is not None
        self._checkpoint: IO[bytes] | None = None
        self._lease = order.lease
        self._reporter = reporter
        self._is_skipping = False
        self._connection = Connection(
            order.url, order.token, order.ca, patience=math.inf, timeout=max(60, order.lease)
        )

    def start(self, start: Start) -> None:
        self._connection.call("PUT", f"{self._route}/start", start)

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        self._reporter.report(step, metrics)

    def is_stopping(self) -> bool:
        return self.stopping

    def record(self, kind: str, name: str, document: Mapping[str, Any]) -> None:
        route = f"{self._route}/records/{quote(kind, safe='')}/{quote(name, safe='')}"
        body = RootModel[dict[str, Any]](dict(document))
        self._reporter.uploaded["records"] += len(body.model_dump_json())
        self._connection.call("PUT", route, body)

    def write_result(self, document: bytes) -> None:
        with self._write("result") as file:
            file.write(document)

    def write_artifact(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return self._write(f"artifacts/{quote(name, safe='')}")

    @contextmanager
    def write_checkpoint(self, step: int) -> Iterator[IO[bytes]]:
        """A checkpoint that cannot be delivered is skipped, so that computing goes on.

        It then does not count for any rank, and the one before it stays.
        """
        self._checkpoint = None
        try:
            with self._write(f"checkpoints/{step}", self._lease * self.stopping) as file:
                yield file
            self._is_skipping = False
        except UnreachableError as error:
            if not self._is_skipping:
                log.warning("going on without the checkpoint at step %d: %s", step, error)
            self._is_skipping = True

    def read_checkpoint(self) -> AbstractContextManager[IO[bytes]] | None:
        return self._reread_checkpoint() if self._has_checkpoint else None

    @contextmanager
    def read_input(self, name: str, job: str | None) -> Iterator[IO[bytes]]:
        query = None if job is None else {"source": job}
        with self._fetch(f"inputs/{quote(name, safe='')}", query) as file:
            yield file

    @contextmanager
    def _reread_checkpoint(self) -> Iterator[IO[bytes]]:
        self._checkpoint = self._checkpoint or self._fetch("checkpoint", None)
        self._checkpoint.seek(0)
        yield self._checkpoint

    def _fetch(self, what: str, query: dict[str, str] | None) -> IO[bytes]:
        file = _Spool(_IN_MEMORY)
        with _naming_a_full_spool():
            self._connection.download(f"{self._route}/{what}", file, query)
        self._reporter.activity += 1
        return file

    @contextmanager
    def _write(self, what: str, patience: float | None = None) -> Iterator[IO[bytes]]:
        with _naming_a_full_spool(), _Spool(_IN_MEMORY) as file:
            yield file
            self._reporter.uploaded[what.partition("/")[0]] += file.seek(0, os.SEEK_END)
            deadline = time.monotonic() + self._lease
            while not self._deliver(what, file, patience, is_last=time.monotonic() > deadline):
                time.sleep(self._lease / 10)

    def _deliver(self, what: str, file: IO[bytes], patience: float | None, is_last: bool) -> bool:
        self._reporter.activity += 1
        try:
            self._connection.upload(f"{self._route}/{what}", file, patience=patience)
        except ApiError as error:
            if error.status != _INSUFFICIENT_STORAGE:
                raise
            if is_last:
                raise DiskFullError(f"cannot store {what}: {error}") from None
            return False
        return True


class _Spool(tempfile.SpooledTemporaryFile[bytes]):
    def close(self) -> None:
        """Stay open for sending, though a wrapper such as `io.TextIOWrapper` closes its file."""

    def __exit__(self, *_: object) -> None:
        super().close()

    __del__ = __exit__


@contextmanager
def _naming_a_full_spool() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _FULL:
            raise
        raise DiskFullError(
            f"the worker's disk is full at {tempfile.gettempdir()} ({error.strerror}); "
            "set its TMPDIR to a folder with room for a checkpoint"
        ) from None
