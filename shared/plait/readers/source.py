"""Where a part's rows come from: files in a data folder, or a table in memory."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import ValidationError
from scipy.sparse import issparse

from plait.background import in_background
from plait.errors import DataError, InputError
from plait.readers.contents import Contents
from plait.readers.formats import open_table
from plait.readers.formats.sparse import from_scipy
from plait.readers.formats.table import Table
from plait.readers.formats.typed import ArrayTable, FrameTable
from plait.readers.limits import LARGE_FILE_BYTES
from plait.readers.paths import DataFile, data_changed, find_files, locate
from plait.spec.part import Part
from plait.spec.read import ReadOptions
from plait.spec.strict import explain


class Source(ABC):
    """One part's data, not yet read. `where` is the start of a message about it."""

    is_edge_list = False
    folder: Path | None = None
    """The site's data folder."""

    def __init__(self, site: str, path: str) -> None:
        self.site, self.path, self.where = site, path, locate(site, path)
        self.files_read: list[str] = []
        self._contents: Contents | None = None

    @property
    def columns_read(self) -> list[str]:
        """The columns whose cells have been looked at so far."""
        return list(self._contents.columns_read) if self._contents else []

    def file_names(self) -> list[str]:
        """The files that `open` would read, relative to the data folder."""
        return []

    def fingerprint(self) -> str | None:
        """A digest of the data, if it can be read again. Other data then raises `DataChanged`."""
        return None

    def check_shares(self) -> None:  # noqa: B027
        """Once all shares have their fingerprints, raise `DataChanged` if their data may differ."""

    def open(self) -> Contents:
        """The part's contents. The first call reads them."""
        if self._contents is None:
            self._contents = self._open()
        return self._contents

    @abstractmethod
    def _open(self) -> Contents: ...


class FileSource(Source):
    """A part in a site's data folder. Nothing outside that folder is read."""

    folder: Path

    @staticmethod
    def of(folder: Path, part: Part) -> "FileSource":
        from plait.readers.folder import FolderSource  # It builds on this class.

        return (FolderSource if part.read.format == "files" else FileSource)(folder, part)

    def __init__(self, folder: Path, part: Part) -> None:
        super().__init__(part.site, part.location)
        self.folder, self.part = Path(folder), part
        self.is_edge_list = part.read.format == "edges"

    @cached_property
    def files(self) -> list[DataFile]:
        """Listed once, so that the policy, the fingerprint and the reads see the same files."""
        return find_files(self.folder, self.part)

    def file_names(self) -> list[str]:
        return [file.name for file in self.files]

    def fingerprint(self) -> str:
        # Stored jobs resume against this digest, so what goes into it must not change.
        hashing = in_background(lambda: [(file.name, file.digest()) for file in self.files])
        if self.part.read.format in (None, "csv") and all(map(_is_large_csv, self.files)):
            with suppress(DataError):  # Whatever reads the part meets the same error.
                self.open()
        digests = hashing.result()
        described = json.dumps([self.part.model_dump(exclude_none=True), digests], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    def check_shares(self) -> None:
        if self.part.shares > 1:
            for file in self.files:
                with file.reading():
                    pass
            if [file.name for file in find_files(self.folder, self.part)] != self.file_names():
                raise data_changed(self.where)

    def _open(self) -> Contents:
        tables = []
        for file in self.files:
            self.files_read.append(file.name)
            tables.append(open_table(file, self.part.read))
        return Contents(tables, self.part.read, self.part.share, self.part.shares)


class MemorySource(Source):
    """A Polars or pandas frame, a dict of columns, a list of rows, an array or a sparse matrix."""

    def __init__(self, table: Any, site: str, read: ReadOptions | None = None) -> None:
        super().__init__(site, "table in memory")
        self._table, self._options = table, read or ReadOptions()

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
    return FileSource.of(path.parent, Part(site=site, path=path.name, read=options))


def _is_large_csv(file: DataFile) -> bool:
    """Finding such a file's rows takes as long as hashing it, so both are done at once."""
    with suppress(OSError):
        is_csv = file.path.suffix.lower() in (".csv", ".tsv")
        return is_csv and file.path.stat().st_size >= LARGE_FILE_BYTES
    return False


def _series(name: str, column: Iterable[Any]) -> pl.Series:
    if isinstance(column, pl.Series):
        return column.alias(name)
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biufM":
        return pl.Series(name, np.asarray(column))
    if str(dtype) == "Float32":  # pandas' kind with missing values
        return pl.Series(name, np.asarray(column, np.float32))
    if hasattr(column, "notna"):
        column = column.astype(object).where(column.notna(), None)  # type: ignore[attr-defined]
    values = [float(str(v)) if isinstance(v, np.float32 | np.float16) else v for v in column]
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    values = [None if value != value else value for value in values]
    types = {type(value) for value in values if value is not None}
    if types <= {bool} or types in ({int}, {Decimal}) or types <= {int, float}:
        try:
            return pl.Series(name, values, dtype=pl.Float64 if float in types else None)
        except (OverflowError, TypeError, RuntimeError):
            pass  # Integers too long for Polars are codes, and go as text.
    return pl.Series(name, [None if value is None else str(value) for value in values], pl.String)
