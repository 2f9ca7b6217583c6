"""One file of a part, and the check that its bytes stay the same while a task uses it.

A file is hashed once, for the job's fingerprint, and may be read much later and many times. So
every read lies between two looks at the file's inode, size and change times, which a write or a
replacement alters. If they differ before a read, the file is hashed again, since it may only have
been touched. If they differ after one, the read is void.
"""

import errno
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plait.errors import DataChanged, DataError

_Version = tuple[int, int, int, int]


class DataFile:
    """A file's real `path`, its `name` in the data folder, and `where` it is, for messages."""

    def __init__(self, path: Path, name: str, where: str) -> None:
        self.path, self.name, self.where = path, name, where
        self.version: _Version | None = None
        self._digest: str | None = None

    def digest(self) -> str:
        """The SHA-256 of the bytes that every later read will see."""
        if self._digest is None:
            with self.reading():
                self._digest = self._hash()
        return self._digest

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap a read. It fails with `DataChanged` unless it saw the same bytes as all others."""
        version = None
        try:
            version = self._current_version()
            if self.version not in (None, version) and self._hash() != self._digest:
                raise data_changed(self.where)
            self.version = version
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise out_of_memory(self.where) from MemoryError()
            if isinstance(error, OSError):
                raise DataError(f"{self.where}: {error.strerror}") from None
            raise
        finally:  # A half-written file may well have failed to parse, and that is not the cause.
            if version is not None and version != self._current_version():
                raise data_changed(self.where) from None

    def _current_version(self) -> _Version:
        try:
            with self.path.open("rb") as file:  # NFS refreshes a file's times only on opening it.
                status = os.fstat(file.fileno())
        except FileNotFoundError:
            raise data_changed(self.where) from None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _hash(self) -> str:
        # Two writes within one tick of the file system's clock get the same time, so wait it out.
        changed = self.path.stat().st_ctime_ns
        tick = 0.02 if changed % 10**9 else 2.0
        if 0 <= (age := time.time() - changed / 1e9) < tick:
            time.sleep(tick - age)
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def data_changed(where: str) -> DataChanged:
    """The error for a file or folder that is no longer as it was."""
    return DataChanged(
        f"{where}: the data changed while the job was using it; "
        "put the old data back and resume the job, or submit it again"
    )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error, or one that led to it, is a lack of memory."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return error is not None and is_out_of_memory(error.__cause__ or error.__context__)


def out_of_memory(where: str) -> DataError:
    """The error for data that does not fit in memory."""
    return DataError(
        f"{where}: ran out of memory while reading it; give the worker more memory, use fewer "
        "columns, split it into parts for several workers, or save text as Parquet"
    )
