"""Tables whose columns come with types: Parquet, NumPy arrays and frames in memory."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.errors import DataError
from plait.readers.formats.table import Table, name_columns
from plait.readers.names import numbered
from plait.spec.read import ReadOptions

_T = TypeVar("_T")
_MAX_EXACT_DIGITS = 15
_SMALL_UNSIGNED = (pl.UInt8, pl.UInt16, pl.UInt32)
_CLIPPED = 2**63 - 1


class FrameTable(Table):
    """A lazy frame, of which only the columns and rows in use are ever loaded."""

    def __init__(
        self,
        frame: pl.LazyFrame,
        names: list[str] | None,
        where: str,
        format: str,
        path: Path | None = None,
    ) -> None:
        self.where = where
        self._frame, self._path = frame, path
        schema = self._or_data_error(frame.collect_schema)
        self._positions = {name: at for at, name in enumerate(schema)}
        stored = [name for name in schema if not name.startswith("__index_level_")]
        self._stored = {name: stored[at] for name, at in name_columns(stored, names, where).items()}
        self.dtypes = {name: schema[own] for name, own in self._stored.items()}
        rows = self._or_data_error(frame.select(pl.len()).collect).item()
        super().__init__(where, list(self._stored), rows, {"format": format})

    def is_numeric(self, name: str) -> bool:
        # The widest integers may be codes that a float cannot hold, so their values decide.
        dtype = self.dtypes[name]
        if isinstance(dtype, pl.Decimal):
            return (dtype.precision or 38) - dtype.scale <= _MAX_EXACT_DIGITS
        return dtype.is_float() or dtype in (pl.Int8, pl.Int16, pl.Int32, *_SMALL_UNSIGNED)

    def read(self, names: Sequence[str]) -> list[pl.Series]:
        chosen = self._frame.select(self._select(name) for name in dict.fromkeys(names))
        try:
            frame = self._collect(chosen)
        except DataError:
            for name in names:  # Find the column that is to blame.
                self._collect(self._frame.select(self._select(name)), name)
            raise
        return [self._convert(name, frame[self._stored[name]]) for name in names]

    def _select(self, name: str) -> pl.Expr:
        """A column as numbers, booleans or text. A timestamp is a count of its units in UTC."""
        dtype = self.dtypes[name]
        column = pl.nth(self._positions[self._stored[name]])
        if dtype.is_numeric() or dtype == pl.Boolean:
            return column
        if dtype.is_nested() or dtype in (pl.Object, pl.Duration):
            raise DataError(
                f"{self.where}, column {name!r}: a column of type {dtype.base_type()} cannot be "
                "used; store numbers, booleans, dates or text"
            )
        return column.to_physical() if dtype == pl.Datetime else column.cast(pl.String)

    def _convert(self, name: str, column: pl.Series) -> pl.Series:
        dtype = self.dtypes[name]
        if str(dtype) == "Float16":
            return pl.Series(_widen_halves(column.to_numpy()))
        if not isinstance(dtype, pl.Datetime):
            return column
        times = column.cast(pl.Datetime(dtype.time_unit))
        if self._path and dtype.time_unit == "ns" and (column == _CLIPPED).any():
            # Spark's and Impala's timestamps reach beyond the years that nanoseconds can count.
            schema = {column.name: pl.Datetime("us")}
            times = self._collect(_scan(self._path, schema), name).to_series()
        return times.dt.to_string("%F %T%.f").str.strip_suffix(" 00:00:00")

    def _collect(self, frame: pl.LazyFrame, name: str | None = None) -> pl.DataFrame:
        return self._or_data_error(frame.slice(self.rows.start, len(self.rows)).collect, name)

    def _or_data_error(self, load: Callable[[], _T], name: str | None = None) -> _T:
        """Replace Polars' errors, whose messages may quote cells."""
        try:
            return load()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            if name is None:
                problem = ": not a readable Parquet file, or cut short"
            else:
                problem = f", column {name!r}: cannot be read; leave it out, or store it anew"
            raise DataError(self.where + problem) from None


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
        return [pl.Series(_native(column)) for column in columns]


def _native(column: NDArray[Any]) -> NDArray[Any]:
    """A copy in a type that Polars has."""
    dtype = column.dtype.newbyteorder("=")
    if dtype == np.float16:
        return _widen_halves(column)
    return np.array(column, np.float64 if dtype == np.longdouble else dtype)


def _widen_halves(column: NDArray[Any]) -> NDArray[np.float64]:
    """Each 16-bit float as the shortest decimal that rounds to it."""
    return _half_values()[column.astype(np.float16).view(np.uint16)]


@cache
def _half_values() -> NDArray[np.float64]:
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        shortest = halves.astype(str).astype(np.float64)
        return np.where(halves == np.rint(halves), halves, shortest)  # 4096 is not 4.1e3


def open_parquet(path: Path, options: ReadOptions, where: str) -> FrameTable:
    """A Parquet file, of which this reads the footer alone."""
    # Otherwise one column with a zone such as +05:30 keeps Polars from opening the file at all.
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")
    return FrameTable(_scan(path), options.names, where, "parquet", path)


def _scan(path: Path, schema: Mapping[str, pl.DataType] | None = None) -> pl.LazyFrame:
    options: Any = {"schema": schema, "extra_columns": "ignore"} if schema else {}
    return pl.scan_parquet(path, glob=False, hive_partitioning=False, **options)


def open_npy(path: Path, options: ReadOptions, where: str) -> ArrayTable:
    """A .npy file, mapped into memory. One that holds pickled objects is refused."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OSError, EOFError, SyntaxError, TokenError):
        raise DataError(f"{where}: not a .npy file of numbers, or cut short") from None
    return ArrayTable(np.asarray(array), options.names, where)
