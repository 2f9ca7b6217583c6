"""Reading one table by itself, outside any job."""

from collections.abc import Mapping, Sequence

import polars as pl
from scipy.sparse import csr_array

from plait.errors import DataError
from plait.readers.contents import Contents
from plait.readers.formats.sparse import is_feature
from plait.readers.names import Names
from plait.readers.source import Source
from plait.readers.types.tally import decide
from plait.spec.read import ColumnType
from plait.spec.strict import suggest


def read_table(source: Source, types: Mapping[str, ColumnType] | None = None) -> pl.DataFrame:
    """The columns, as a job would read them. With `types`, just those, as those types."""
    contents = source.open()
    if types is None:
        names = [*contents.names, *(f"x{index}" for index in contents.features or [])]
        tallies = contents.tallies(names)
        return contents.frame({name: (name, decide(name, tallies[name])) for name in names})
    own = dict(zip(types, _find(source, list(types)), strict=True))
    _check_numbers(contents, [own[name] for name, type in types.items() if type != "text"])
    return contents.frame({name: (own[name], type) for name, type in types.items()})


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
    for name, tallies in contents.tallies(names).items():
        for tally in tallies:
            tally["declared"] = "number"
        decide(name, tallies)
