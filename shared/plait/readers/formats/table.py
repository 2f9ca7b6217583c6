"""The interface that every format implements."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import polars as pl

from plait.errors import DataError
from plait.readers.limits import MAX_COLUMNS
from plait.readers.names import fold, tidy
from plait.readers.types.cells import Notation, PartlyParsed
from plait.spec.read import ColumnType
from plait.spec.strict import listed

Batch = Sequence[pl.Series | PartlyParsed]


class Table(ABC):
    """One file's named columns. `rows` are those in use, and positions count from the first."""

    notation = Notation()
    is_typed = True
    is_large = False
    has_forced_names = False
    """Whether read options turned a line that may be data into column names."""

    def __init__(self, where: str, names: list[str], rows: int, detected: dict[str, Any]) -> None:
        self.where, self.names, self.rows, self.detected = where, names, range(rows), detected
        self.types: dict[str, ColumnType] = {}
        """The types that the file itself shows. The option `types` overrides them."""
        self.constants: dict[str, str | None] = {}
        """Further columns, which the names of the file's folders give."""
        self.reading: Callable[[], AbstractContextManager[None]] = nullcontext
        """Wraps a later read of the file, and raises `DataChanged` if the file has changed."""

    @abstractmethod
    def read(self, names: Sequence[str]) -> list[pl.Series]:
        """The cells of some columns, as the file holds them."""

    def read_batches(self, names: Sequence[str]) -> Iterator[Batch]:
        """The same, for one run of rows after another. Some cells may be parsed already."""
        yield self.read(names)

    def row_texts(self) -> Iterator[pl.Series]:
        """Each row as one text, in batches. Read options must change it as little as possible."""
        texts = pl.repeat("", len(self.rows), dtype=pl.String, eager=True)
        for name in self.names:
            with suppress(DataError):  # No job can use such a column.
                texts = texts + " " + self.read([name])[0].cast(pl.String).fill_null("")
        yield texts

    def is_numeric(self, name: str) -> bool:
        """Whether the format alone shows that a column holds numbers."""
        return False

    def stores_text(self, name: str) -> bool:
        """Whether the format says that a column's strings are text, even if they are digits."""
        return self.is_typed

    def narrow(self, rows: range) -> None:
        """Keep only these rows. It is called once at most."""
        self.rows = rows

    def place(self, position: int) -> str:
        """Where a row is, for a message."""
        return f"{self.where}, row {self.rows[position] + 1}"


def join_cells(columns: Iterable[pl.Series], rows: int) -> pl.Series:
    """Each row as one text, with whole numbers written as a text file has them."""
    texts = pl.repeat("", rows, dtype=pl.String, eager=True)
    for column in columns:
        cells = column.cast(pl.String).fill_null("")
        texts = texts + " " + (cells.str.strip_suffix(".0") if column.dtype.is_float() else cells)
    return texts


def choose_name(what: str, wanted: str, names: Sequence[str], where: str) -> str:
    """The sheet or table that an option names, whatever its letter case and padding."""
    matches = [wanted] if wanted in names else [n for n in names if fold(n) == fold(wanted)]
    if len(matches) != 1:
        raise DataError(f"{where}: no {what} {wanted!r}; known: {listed(names) or 'none'}")
    return matches[0]


def name_columns(found: Sequence[str], given: list[str] | None, where: str) -> dict[str, int]:
    """Each column's position by its name. One without a name, such as a row index, is left out."""
    if len(found) > MAX_COLUMNS:
        raise DataError(f"{where}: {len(found):,} columns, and the limit is {MAX_COLUMNS:,}")
    if given is not None and len(given) != len(found):
        raise DataError(f"{where}: `names` has {len(given)} names for {len(found)} columns")
    names = [tidy(name) for name in given or found]
    for name, count in Counter(names).items():
        if name and count > 1:
            first = names.index(name)
            raise DataError(
                f"{where}: columns {first + 1} and {names.index(name, first + 1) + 1} have the "
                "same name; rename one, or set `names` or `header`"
            )
    return {name: position for position, name in enumerate(names) if name}
