"""A part with `format: files`: a table with a row for each file, whose bytes are read on demand.

So conditions, shares, the policy's counts and the ledger treat files as they treat rows.
"""

import io
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import polars as pl

from plait.arrays import Mask
from plait.errors import DataError
from plait.readers.contents import Contents
from plait.readers.formats.table import Table
from plait.readers.limits import MAX_FILES_AS_ROWS
from plait.readers.paths import DataFile, data_changed, locate, share_range
from plait.readers.source import FileSource

CONTENT = "content"
"""What the policy's `columns` and the audit log call a file's bytes."""

_MAX_NAMES_IN_AUDIT = 1000
_HIDDEN = (".", "__MACOSX")


class File(os.PathLike[str]):
    """A file at this site, with some of `pathlib.Path`'s members. `path` is in the data folder.

    `where` names it in a message. A read fails if the file has changed since the job began.
    """

    def __init__(self, stored: DataFile, path: str) -> None:
        self._stored, self.path, self.where = stored, PurePosixPath(path), stored.where

    def __repr__(self) -> str:
        return f"File({str(self.path)!r})"

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def suffix(self) -> str:
        return self.path.suffix

    @property
    def parent(self) -> PurePosixPath:
        return self.path.parent

    def read_bytes(self) -> bytes:
        with self._stored.reading():
            return self._stored.path.read_bytes()

    def read_text(self, encoding: str = "utf-8") -> str:
        try:
            return self.read_bytes().decode(encoding)
        except UnicodeError:
            raise DataError(f"{self.where}: not text in {encoding}") from None

    def open(self, mode: str = "rb", encoding: str = "utf-8") -> IO[Any]:
        """A reader of the whole file, which it holds in memory."""
        if "b" in mode:
            return io.BytesIO(self.read_bytes())
        return io.StringIO(self.read_text(encoding), newline=None)

    def digest(self) -> str:
        """The SHA-256 of its bytes."""
        return self._stored.digest()

    def __fspath__(self) -> str:
        """For a library that opens files by itself. The check for changes comes before that."""
        with self._stored.reading():
            return str(self._stored.path)


def list_files(folder: Path, site: str, pattern: str) -> list[File]:
    """All that is not hidden at a path or a glob, by name. A link goes by its own name."""
    root, found = Path(os.path.realpath(folder)), dict[str, File]()
    pattern = os.path.relpath(root / pattern, root)

    def visit(path: Path, real: Path, above: frozenset[Path]) -> None:
        if not real.is_relative_to(root):
            raise DataError("the path leads outside the data folder")
        name = path.relative_to(root).as_posix()
        if not name.isprintable():
            raise DataError(f"the name {name!a} holds a character that cannot be printed")
        if real.is_file():
            stored = DataFile(real, real.relative_to(root).as_posix(), locate(site, name))
            found[name] = File(stored, name)
            if len(found) > MAX_FILES_AS_ROWS:
                raise DataError(f"it has more than the limit of {MAX_FILES_AS_ROWS:,} files")
        elif not real.is_dir():
            raise DataError(f"{name} is not a regular file")
        elif real not in above:
            with os.scandir(real) as entries:
                shown = [each for each in entries if not each.name.startswith(_HIDDEN)]
            for entry in shown:
                target = os.path.realpath(entry) if entry.is_symlink() else entry.path
                visit(path / entry.name, Path(target), above | {real})

    try:
        if ".." in Path(pattern).parts:
            raise DataError("the path leads outside the data folder")
        for path in [root / pattern] if (root / pattern).exists() else root.glob(pattern):
            by_wildcard = set(path.relative_to(root).parts) - set(Path(pattern).parts)
            if not any(step.startswith(_HIDDEN) for step in by_wildcard):
                visit(path, Path(os.path.realpath(path)), frozenset())
        if not found:
            raise DataError("no file is in that folder or matches that pattern")
    except (OSError, ValueError) as error:
        raise DataError(f"{locate(site, pattern)}: {getattr(error, 'strerror', error)}") from None
    return [found[name] for name in sorted(found)]


def real_names(files: Sequence[File]) -> list[str]:
    """The names that a policy judges, which are those that links lead to."""
    return [file._stored.name for file in files]


class FolderSource(FileSource):
    """The files of a folder or a glob, as the rows of a table."""

    @cached_property
    def listed(self) -> list[File]:
        return list_files(self.folder, self.site, self.path)

    @cached_property
    def files(self) -> list[DataFile]:
        return [file._stored for file in self.listed]

    @property
    def own(self) -> list[File]:
        """The files of this share."""
        rows = share_range(len(self.listed), self.part.share, self.part.shares)
        return self.listed[rows.start : rows.stop]

    def fingerprint(self) -> str:
        # A link's name may be a label, so it counts too.
        names = "\n".join(str(file.path) for file in self.listed)
        return sha256(f"{super().fingerprint()}\n{names}".encode()).hexdigest()

    def check_shares(self) -> None:
        if self.part.shares > 1:
            for file in self.files:
                with file.reading():
                    pass
            if real_names(list_files(self.folder, self.site, self.path)) != self.file_names():
                raise data_changed(self.where)

    def matches(self, patterns: Sequence[str]) -> Mask:
        """Which of this share's paths end as some pattern does, whatever their letter case."""
        steps = [PurePosixPath("**", pattern.lower()).parts for pattern in patterns]
        paths = (PurePosixPath(str(file.path).lower()).parts for file in self.own)
        return np.array([any(_matches(path, each) for each in steps) for path in paths], bool)

    def hand_out(self, kept: Mask) -> list[File]:
        """Some of this share's files. The audit log names them, or the folders of many."""
        files = [file for file, is_kept in zip(self.own, kept, strict=True) if is_kept]
        names = real_names(files)
        if len(names) > _MAX_NAMES_IN_AUDIT:
            folders = Counter(str(PurePosixPath(name).parent) for name in names)
            if len(folders) > _MAX_NAMES_IN_AUDIT:
                folders = Counter({self.path: len(names)})
            names = [f"{folder}/ ({count} files)" for folder, count in folders.items()]
        self.files_read[:] = dict.fromkeys([*self.files_read, *names])
        self.open().columns_read[CONTENT] = None
        return files

    def _open(self) -> Contents:
        table = _FileTable(self.listed, bool(self.part.read.folder_columns), self.where)
        return Contents([table], self.part.read, self.part.share, self.part.shares)


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(_matches(path[skipped:], pattern[1:]) for skipped in range(len(path) + 1))
    return bool(path) and fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


class _FileTable(Table):
    """The columns are `path`, the name of the file's `folder`, and those of folders like `a=1`."""

    def __init__(self, files: Sequence[File], folder_columns: bool, where: str) -> None:
        self._files = files
        named = [
            dict(re.findall(r"([^/=]+)=([^/]*)/", str(file.path))) if folder_columns else {}
            for file in files
        ]
        self._columns: dict[str, list[str | None]] = {
            "path": [str(file.path) for file in files],
            "folder": [file.parent.name or None for file in files],
        }
        for name in dict.fromkeys(name for own in named for name in own):
            self._columns.setdefault(name, [own.get(name) for own in named])
        super().__init__(where, list(self._columns), len(files), {"format": "files"})

    def read(self, names: Sequence[str]) -> list[pl.Series]:
        rows = slice(self.rows.start, self.rows.stop)
        return [pl.Series(name, self._columns[name][rows], pl.String) for name in names]

    def stores_text(self, name: str) -> bool:
        return name in ("path", "folder")

    def row_texts(self) -> Iterator[pl.Series]:
        """A file is recognised by its bytes, under any name."""
        yield pl.Series([self._files[row].digest() for row in self.rows], dtype=pl.String)

    def place(self, position: int) -> str:
        return self._files[self.rows[position]].where
