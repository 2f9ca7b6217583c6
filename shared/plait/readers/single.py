"""Reading one table by itself, outside any job."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl
from scipy.sparse import csr_array

from plait.errors import DataError
from plait.readers.contents import Contents
from plait.readers.formats.sparse import is_feature
from plait.readers.names import Names
from plait.readers.source import Source
from plait.readers.types.inference import CellCounts, Reading, infer_types
from plait.spec.read import ColumnType
from plait.spec.strict import suggest


class _OneSite:
    """The pooling of a table that is all in one place."""

    def any(self, flags: Any) -> Any:
        return flags

    def sum(self, counts: Any) -> Any:
        return counts

    def reveal(self, what: str, value: Any) -> list[Any]:
        return [value]


def read_table(
    source: Source, types: Mapping[str, ColumnType | Reading] | None = None
) -> pl.DataFrame:
    """The columns, as a job would read them. With `types`, just those, as those types."""
    contents = source.open()
    if types is None:
        names = [*contents.names, *(f"x{index}" for index in contents.features or [])]
        inferred = infer_readings(contents.cell_counts(names))
        return contents.frame({name: (name, inferred[name]) for name in names})
    own = dict(zip(types, _find(source, list(types)), strict=True))
    readings = {n: t if isinstance(t, Reading) else Reading.of(t) for n, t in types.items()}
    numeric = [own[name] for name in types if readings[name].type in ("number", "boolean")]
    _check_numbers(contents, numeric)
    return contents.frame({name: (own[name], readings[name]) for name in types})


def holds_dates(source: Source, names: Sequence[str]) -> list[bool]:
    """Whether each column has a cell that looks like a date."""
    return [source.open().holds_dates(name) for name in _find(source, names)]


def read_sparse(source: Source, names: Sequence[str]) -> csr_array:
    """Numeric columns, without their zeros."""
    contents, own = source.open(), _find(source, names)
    if contents.features is None:
        _check_numbers(contents, own)
    return contents.sparse(own)


def _find(source: Source, names: Sequence[str]) -> list[str]:
    contents = source.open()
    known = Names([contents.names])
    found = [known.find(name) for name in names]
    for name, own in zip(names, found, strict=True):
        if own is None and contents.rows and (contents.features is None or not is_feature(name)):
            raise DataError(f"{source.where}: no column {name!r}; {suggest(name, contents.names)}")
    return [own or name for name, own in zip(names, found, strict=True)]


def _check_numbers(contents: Contents, names: Sequence[str]) -> None:
    cell_counts = contents.cell_counts(names)
    infer_readings(
        {name: [replace(t, declared="number") for t in cell_counts[name]] for name in cell_counts}
    )


def infer_readings(cell_counts: Mapping[str, Sequence[CellCounts]]) -> dict[str, Reading]:
    """How to read each column, judged by these cells alone."""
    decided, readings = infer_types(cell_counts, _OneSite()), {}
    for name in cell_counts:
        if isinstance(reading := decided[name], DataError):
            raise reading
        readings[name] = reading
    return readings
