"""The files of a part: finding them, and checking that they do not change during a task.

Every path is resolved, links included, before it is compared with the data folder, and only
resolved paths are opened.
"""

import errno
import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from plait.errors import DataChanged, DataError
from plait.readers.limits import MAX_FILES
from plait.spec.part import Part

_NOT_DATA = {".crc", ".html", ".json", ".log", ".md", ".names", ".pdf", ".yaml", ".yml"}
_SQLITE_JOURNALS = ("-wal", "-journal")
_SAS_CATALOG = ".sas7bcat"


class DataFile:
    """A file's real `path`, its `name` in the data folder, and `where` it is, for messages.

    It is hashed once, and may be read much later and many times. So each read compares the file's
    `version` (inode, size and change times) before and after. A new version before a read is hashed
    again, since the file may only have been touched. A new version after it makes the read invalid.
    """

    def __init__(self, path: Path, name: str, where: str) -> None:
        self.path, self.name, self.where = path, name, where
        self.version: tuple[int, ...] | None = None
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

    def _current_version(self) -> tuple[int, ...]:
        try:
            with self.path.open("rb") as file:  # NFS refreshes a file's times only on opening it.
                status = os.fstat(file.fileno())
        except FileNotFoundError:
            raise data_changed(self.where) from None
        # SQLite sets a journal's owner as it reads, which changes the journal's `st_ctime`.
        others = [companion.stat() for companion in companions(self.path)]
        stamps = [number for other in others for number in (other.st_size, other.st_mtime_ns)]
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, *stamps

    def _hash(self) -> str:
        # Two writes within one tick of the file system's clock get the same time, so wait it out.
        changed = self.path.stat().st_ctime_ns
        tick = 0.02 if changed % 10**9 else 2.0
        if 0 <= (age := time.time() - changed / 1e9) < tick:
            time.sleep(tick - age)
        digests = []
        for path in (self.path, *companions(self.path)):
            with path.open("rb") as file:
                digest = hashlib.sha256()
                while block := file.read(1 << 20):  # Each read waits for other threads' turns.
                    digest.update(block)
            digests.append(digest.hexdigest())
        return " ".join(digests)


def companions(path: Path) -> list[Path]:
    """The files beside one that hold some of its data: SQLite's journal, or SAS's value labels."""
    if path.suffix.lower() == ".sas7bdat":
        beside = [path.with_suffix(_SAS_CATALOG), path.with_name(f"formats{_SAS_CATALOG}")]
    else:
        beside = [path.with_name(path.name + ending) for ending in _SQLITE_JOURNALS]
    # Unlike pathlib, os.path accepts a name that is too long. A link may leave the data folder.
    found = (other for other in beside if os.path.isfile(other) and not other.is_symlink())  # noqa: PTH113
    return [other for other in found if other.stat().st_size][:1]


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


def locate(site: str, name: str) -> str:
    """The start of a message about a file. One that is read outside a job has no site."""
    return f"site {site!r}, {name}" if site else name


def share_range(rows: int, share: int, shares: int) -> range:
    """The rows of one share. Shares are consecutive and differ by one row at most."""
    return range(rows * share // shares, rows * (share + 1) // shares)


def find_files(folder: Path, part: Part) -> list[DataFile]:
    """The file that a part names, or those of its folder or glob in the order of their names."""
    root = Path(os.path.realpath(folder))
    found: dict[Path, None] = {}
    try:
        for path in _walk(root, _glob(root, part.location), set()):
            found[path] = None
            if len(found) > MAX_FILES:
                raise DataError(f"it has more than the limit of {MAX_FILES:,} files")
        if not found:
            raise DataError("no data file is in that folder or matches that pattern")
    except (OSError, DataError) as error:
        reason = getattr(error, "strerror", error)
        raise DataError(f"{locate(part.site, part.location)}: {reason}") from None
    except ValueError:
        raise DataError(f"{locate(part.site, repr(part.location))}: not a valid path") from None
    names = {path: path.relative_to(root).as_posix() for path in found}
    return [DataFile(path, name, locate(part.site, name)) for path, name in names.items()]


def _resolve_inside(root: Path, path: Path) -> Path:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        raise DataError("the path leads outside the data folder")
    return real


def _glob(root: Path, pattern: str) -> list[Path]:
    literal = _resolve_inside(root, root / pattern)
    if literal.exists():
        return [literal]
    if not any(mark in pattern for mark in "*?["):
        raise DataError("no such file in the data folder" if root.is_dir() else "no such file")
    if Path(pattern).is_absolute() or ".." in Path(pattern).parts:
        raise DataError("a pattern must be relative and cannot lead outside the data folder")
    # One step at a time, so that no folder is listed before it is known to be inside.
    paths = [root]
    for step in Path(pattern).parts:
        folders = [path for path in paths if path.is_dir()]
        paths = [
            _resolve_inside(root, match)
            for folder in folders
            for match in sorted(folder.glob(step))
            if step[0] in "._" or not any(map(_is_hidden, match.relative_to(folder).parts))
        ]
    return paths


def _walk(root: Path, paths: Iterable[Path], walked: set[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_file():
            yield path
        elif not path.is_dir():
            raise DataError(f"{path.relative_to(root)} is not a regular file")
        elif path not in walked:
            walked.add(path)
            entries = [
                _resolve_inside(root, entry) for entry in sorted(path.iterdir()) if _is_data(entry)
            ]
            yield from _walk(root, entries, walked)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$"))


def _is_data(path: Path) -> bool:
    is_note = path.suffix.lower() in _NOT_DATA or path.stem.lower() in ("readme", "license")
    is_companion = (
        path.suffix.endswith((*_SQLITE_JOURNALS, "-shm", _SAS_CATALOG)) and path.is_file()
    )
    return not (is_note or is_companion or _is_hidden(path.name))
