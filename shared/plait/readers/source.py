"""Where a part's rows come from: files in a data folder, or a table in memory."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import ValidationError
from scipy.sparse import issparse

from plait.errors import DataError, InputError
from plait.readers.contents import Contents
from plait.readers.data_file import DataFile, data_changed
from plait.readers.formats.delimited import DelimitedTable
from plait.readers.formats.sparse import from_scipy, looks_like_libsvm, read_libsvm
from plait.readers.formats.table import Table
from plait.readers.formats.text import read_text
from plait.readers.formats.typed import ArrayTable, FrameTable, open_npy, open_parquet
from plait.readers.paths import find_files, locate
from plait.spec.part import Part
from plait.spec.read import Format, ReadOptions
from plait.spec.strict import explain


class Source(ABC):
    """One part, not yet read."""

    def __init__(self, site: str, path: str) -> None:
        self.site = site
        self.path = path
        self.files_read: list[str] = []
        self._contents: Contents | None = None

    @property
    def where(self) -> str:
        """The start of a message about the part."""
        return locate(self.site, self.path)

    @property
    def columns_read(self) -> list[str]:
        """The columns whose cells have been looked at so far."""
        return list(self._contents.columns_read) if self._contents else []

    def file_names(self) -> list[str]:
        """The files that `open` would read, relative to the data folder."""
        return []

    def open(self) -> Contents:
        """The part's contents. The first call reads them."""
        if self._contents is None:
            self._contents = self._open()
        return self._contents

    @abstractmethod
    def _open(self) -> Contents: ...


class FileSource(Source):
    """A part in a site's data folder. Nothing outside that folder is read."""

    def __init__(self, folder: Path, part: Part) -> None:
        super().__init__(part.site, part.path)
        self.folder = Path(folder)
        self.part = part

    @cached_property
    def files(self) -> list[DataFile]:
        """Found once, so that the files which a policy has passed are the ones that are read."""
        return find_files(self.folder, self.part)

    def file_names(self) -> list[str]:
        return [file.name for file in self.files]

    def fingerprint(self) -> str:
        """A digest of the part and of its files' names and bytes, so equal for equal copies."""
        stamps = [(file.name, file.digest()) for file in self.files]
        described = json.dumps([self.part.model_dump(exclude_none=True), stamps], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    def check_unchanged(self) -> None:
        """Raise `DataChanged` unless the part still has the files and bytes of its fingerprint."""
        for file in self.files:
            with file.reading():
                pass
        if [file.name for file in find_files(self.folder, self.part)] != self.file_names():
            raise data_changed(self.where)

    def _open(self) -> Contents:
        tables = []
        for file in self.files:
            self.files_read.append(file.name)
            with file.reading():
                table = _open_file(file.path, self.part.read, file.where)
            if isinstance(table, FrameTable | ArrayTable):
                _check_later_reads(table, file, self.part.read)
            table.detected = {"file": file.name, **table.detected}
            tables.append(table)
        return Contents(tables, self.part.read, self.part.share, self.part.shares)


class MemorySource(Source):
    """A Polars or pandas frame, a dict of columns, a list of rows, an array or a sparse matrix."""

    def __init__(self, table: Any, site: str, read: ReadOptions | None = None) -> None:
        super().__init__(site, "table in memory")
        self._table = table
        self._options = read or ReadOptions()

    def _open(self) -> Contents:
        return Contents([self._as_table()], self._options)

    def _as_table(self) -> Table:
        table, names = self._table, self._options.names
        if issparse(table):
            return from_scipy(table, self.where)
        if isinstance(table, np.ndarray):
            return ArrayTable(table, names, self.where)
        if isinstance(table, list) and all(isinstance(row, Mapping) for row in table):
            keys = dict.fromkeys(key for row in table for key in row)
            table = {key: [row.get(key) for row in table] for key in keys}
        if not isinstance(table, pl.DataFrame):
            if not hasattr(table, "items"):
                raise InputError(f"{self.where}: a {type(table).__name__} is not a table")
            columns = [_series(str(name), column) for name, column in table.items()]
            if len({len(column) for column in columns}) > 1:
                raise DataError(f"{self.where}: the columns differ in length")
            table = pl.DataFrame(columns)
        return FrameTable(table.lazy(), names, self.where, "memory")


def as_source(
    rows: Any, read: ReadOptions | Mapping[str, Any] | None = None, site: str = ""
) -> Source:
    """The source of a file's path or of a table in memory. A source is given back as it is."""
    if isinstance(rows, Source):
        return rows
    try:
        options = ReadOptions.model_validate(read or {})
    except ValidationError as error:
        raise InputError(f"read: {explain(error)}") from None
    if not isinstance(rows, str | os.PathLike):
        return MemorySource(rows, site, options)
    path = Path(rows).resolve()
    return FileSource(path.parent, Part(site=site, path=path.name, read=options))


def _series(name: str, column: Iterable[Any]) -> pl.Series:
    if isinstance(column, pl.Series):
        return column.alias(name)
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biufM":
        return pl.Series(name, np.asarray(column))
    if hasattr(column, "notna"):
        column = column.astype(object).where(column.notna(), None)  # type: ignore[attr-defined]
    values = [value.item() if isinstance(value, np.generic) else value for value in column]
    values = [None if value != value else value for value in values]
    types = {type(value) for value in values if value is not None}
    if types <= {bool} or types == {int} or types <= {int, float}:
        try:
            return pl.Series(name, values, dtype=pl.Float64 if float in types else None)
        except (OverflowError, TypeError):
            pass  # Integers too long for Polars are codes, and go as text.
    return pl.Series(name, [None if value is None else str(value) for value in values], pl.String)


def _check_later_reads(table: Table, file: DataFile, options: ReadOptions) -> None:
    """Guard a table that goes back to its file for each column."""
    opened, read = file.version, table.read

    def checked_read(names: Sequence[str]) -> list[pl.Series]:
        with file.reading():
            if file.version == opened:
                return read(names)
            # The path has the same bytes as before, but the table may hold on to a replaced file.
            reopened = _open_file(file.path, options, file.where)
            reopened.narrow(table.rows)
            return reopened.read(names)

    table.read = checked_read  # type: ignore[method-assign]


def _open_file(path: Path, options: ReadOptions, where: str) -> Table:
    format = options.format or binary_format(path)
    if format == "parquet":
        return open_parquet(path, options.names, where)
    if format == "npy":
        return open_npy(path, options.names, where)
    if format == "edges":
        raise DataError(f"{where}: an edge list is not a table; leave `format` out to read columns")
    data, encoding = read_text(path, options.encoding, where)
    is_described = options.names or options.separator or options.header is not None
    table: Table
    if format == "libsvm" or (format is None and not is_described and looks_like_libsvm(data)):
        table = read_libsvm(data, where)
    else:
        table = DelimitedTable(data, options, where)
    table.detected["encoding"] = encoding
    return table


def binary_format(path: Path) -> Format | None:
    """A file is known by its first bytes, whatever its name."""
    with path.open("rb") as file:
        head = file.read(6)
    if head.startswith(b"PAR1") or (head and path.suffix.lower() == ".parquet"):
        return "parquet"
    return "npy" if head == b"\x93NUMPY" else None
