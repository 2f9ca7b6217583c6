"""Tables whose columns come with types: Parquet, NumPy arrays and frames in memory."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.errors import DataError
from plait.readers.formats.table import Table, name_columns
from plait.readers.names import numbered

_T = TypeVar("_T")


class FrameTable(Table):
    """A lazy frame, of which only the columns and rows in use are ever loaded."""

    def __init__(
        self, frame: pl.LazyFrame, names: list[str] | None, where: str, format: str
    ) -> None:
        self.where = where
        self._frame = frame
        schema = self._guarded(frame.collect_schema)
        self._positions = {name: at for at, name in enumerate(schema)}
        stored = [name for name in schema if not name.startswith("__index_level_")]
        self._stored = {name: stored[at] for name, at in name_columns(stored, names, where).items()}
        self._dtypes = {name: schema[own] for name, own in self._stored.items()}
        rows = self._guarded(frame.select(pl.len()).collect).item()
        super().__init__(where, list(self._stored), rows, {"format": format})

    def is_numeric(self, name: str) -> bool:
        # The widest integers may be codes that a float cannot hold, so their values decide.
        dtype = self._dtypes[name]
        return dtype.is_numeric() and dtype not in (pl.Int64, pl.UInt64, pl.Int128)

    def read(self, names: Sequence[str]) -> list[pl.Series]:
        chosen = self._frame.select(self._plain(name) for name in dict.fromkeys(names))
        frame = self._guarded(chosen.slice(self.rows.start, len(self.rows)).collect)
        return [frame[self._stored[name]] for name in names]

    def _plain(self, name: str) -> pl.Expr:
        """A column as numbers, booleans or text."""
        dtype = self._dtypes[name]
        column = pl.nth(self._positions[self._stored[name]])
        if dtype.is_numeric() or dtype == pl.Boolean:
            return column
        if dtype.is_nested() or dtype in (pl.Object, pl.Duration):
            raise DataError(
                f"{self.where}, column {name!r}: a column of type {dtype.base_type()} cannot be "
                "used; store numbers, booleans, dates or text"
            )
        if dtype == pl.Datetime:
            return column.dt.to_string("%F %T%.f").str.strip_suffix(" 00:00:00")
        return column.cast(pl.String)

    def _guarded(self, load: Callable[[], _T]) -> _T:
        """Polars' own messages may quote cells, so none is passed on."""
        try:
            return load()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            raise DataError(f"{self.where}: not a readable Parquet file, or cut short") from None


class ArrayTable(Table):
    """A vector or a matrix of numbers, or an array of records."""

    def __init__(self, array: NDArray[Any], names: list[str] | None, where: str) -> None:
        if array.dtype.names and array.ndim == 1:
            found, columns = list(array.dtype.names), [array[name] for name in array.dtype.names]
        elif array.ndim in (1, 2):
            matrix = array[:, None] if array.ndim == 1 else array
            found, columns = numbered(matrix.shape[1]), list(matrix.T)
        else:
            raise DataError(f"{where}: an array must have 1 or 2 dimensions, not {array.ndim}")
        self._columns = {
            name: columns[at] for name, at in name_columns(found, names, where).items()
        }
        if any(column.dtype.kind not in "biufU" or column.ndim > 1 for column in columns):
            raise DataError(f"{where}: an array must hold real numbers, booleans or text")
        super().__init__(where, list(self._columns), len(array), {"format": "npy"})

    def is_numeric(self, name: str) -> bool:
        dtype = self._columns[name].dtype
        return bool(dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize < 8))

    def read(self, names: Sequence[str]) -> list[pl.Series]:
        columns = (self._columns[name][self.rows.start : self.rows.stop] for name in names)
        return [
            pl.Series(np.array(c, np.float64 if c.dtype.kind == "f" else c.dtype.newbyteorder("=")))
            for c in columns
        ]


def open_parquet(path: Path, names: list[str] | None, where: str) -> FrameTable:
    """A Parquet file, of which this reads the footer alone."""
    frame = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    return FrameTable(frame, names, where, "parquet")


def open_npy(path: Path, names: list[str] | None, where: str) -> ArrayTable:
    """A .npy file, mapped into memory. One that holds pickled objects is refused."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OSError, EOFError, SyntaxError, TokenError):
        raise DataError(f"{where}: not a .npy file of numbers, or cut short") from None
    return ArrayTable(np.asarray(array), names, where)
