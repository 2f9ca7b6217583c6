"""Tables in which each cell has a type of its own: sheets, JSON Lines and the rows of a database.

Cells arrive as Python values, a batch at a time, and are kept in Polars columns. A number keeps its
value whatever the read options say. Text is typed later, as it is in a CSV file.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.errors import DataError
from plait.readers.formats.decimals import notation_of_columns
from plait.readers.formats.table import Table, join_cells
from plait.readers.names import fold
from plait.readers.types.cells import DECIMAL_OR_THOUSANDS, Notation
from plait.spec.read import ReadOptions

BATCH_CELLS = 200_000

_MAX_EXACT_INTEGER = 2**53
_WRITTEN_TYPES = (str, bool, int, float, Decimal, date, time, timedelta, UUID)


def spell(value: Any) -> str:
    """A value as a CSV file would have it. A time with a zone is given in UTC."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):
        return str(int(value))
    if isinstance(value, datetime):
        moment = value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
        text = moment.isoformat(" ")
        return text.rstrip("0") if moment.microsecond else text.removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def is_usable(value: Any) -> bool:
    """False for a list, a binary value and the like."""
    return value is None or isinstance(value, _WRITTEN_TYPES)


def _is_number(value: Any) -> bool:
    """False for an integer that a float would round, since it may be a code."""
    if type(value) is Decimal and not (value.is_finite() and value == int(value)):
        return True
    return type(value) is float or (
        type(value) in (int, Decimal) and abs(value) < _MAX_EXACT_INTEGER
    )


@dataclass
class Column:
    """Cells that are either `numbers` or `text`. Where no cell is of a kind, that series is None.

    `types` are those of the Python values. `unusable` is the first row with a list or the like.
    """

    numbers: pl.Series | None = None
    text: pl.Series | None = None
    length: int = 0
    types: frozenset[type] = frozenset()
    unusable: int | None = None

    def extend(self, values: Sequence[Any]) -> None:
        """Add a batch of cells."""
        types = set(map(type, values)) - {type(None)}
        numbers: Sequence[Any] | None = None
        text: Sequence[Any] | None = None
        if types == {float}:
            numbers = values
        elif types == {str}:
            text = values
        elif types:
            numbers = [float(value) if _is_number(value) else None for value in values]
            text = [
                spell(value) if number is None and isinstance(value, _WRITTEN_TYPES) else None
                for value, number in zip(values, numbers, strict=True)
            ]
        if self.unusable is None and not all(issubclass(t, _WRITTEN_TYPES) for t in types):
            self.unusable = self.length + [*map(is_usable, values)].index(False)
        self.numbers = self._append(self.numbers, numbers, len(values), pl.Float64())
        self.text = self._append(self.text, text, len(values), pl.String())
        self.length += len(values)
        self.types |= types

    def take(self, rows: NDArray[np.intp]) -> None:
        """Put the rows in this order."""
        if self.unusable is not None:
            self.unusable = int((rows == self.unusable).argmax())
        self.numbers = None if self.numbers is None else self.numbers[rows]
        self.text = None if self.text is None else self.text[rows]

    def _append(
        self, series: pl.Series | None, values: Sequence[Any] | None, count: int, dtype: pl.DataType
    ) -> pl.Series | None:
        added = (
            pl.Series(dtype=dtype).clear(count)
            if values is None
            else pl.Series(values, dtype=dtype)
        )
        if series is None and added.null_count() == count:
            return None
        return (added.clear(self.length) if series is None else series).append(added)


class ValueTable(Table):
    """All of `columns` identify a row, and those in `positions` have a name.

    A message calls row i by `unit` and `numbers[i]`, as in "line 7".
    """

    is_typed = False

    def __init__(
        self,
        columns: Sequence[Column],
        positions: Mapping[str, int],
        numbers: Sequence[int] | NDArray[np.intp],
        options: ReadOptions,
        where: str,
        detected: dict[str, Any],
        unit: str = "row",
    ) -> None:
        super().__init__(where, list(positions), len(numbers), detected)
        self._all, self._numbers, self._unit = columns, numbers, unit
        self._columns = {name: columns[at] for name, at in positions.items()}
        self.notation = Notation(options.decimal)
        if options.decimal is None:
            codes = {fold(name) for name, type in (options.types or {}).items() if type == "text"}
            text = {
                name: column.text
                for name, column in self._columns.items()
                if column.text is not None and fold(name) not in codes
            }
            self.notation, lists = notation_of_columns(text)
            self.types = dict.fromkeys(lists, "text")

    def read(self, names: Sequence[str]) -> list[pl.Series]:
        for name in names:
            if (row := self._columns[name].unusable) is not None:
                raise DataError(
                    f"{self.where}, {self._unit} {self._numbers[row]}, column {name!r}: a list or "
                    "binary value cannot be used; store numbers, booleans, dates or text"
                )
        return [self._cells(self._columns[name], self.notation) for name in names]

    def row_texts(self) -> Iterator[pl.Series]:
        yield join_cells((self._cells(column, Notation()) for column in self._all), len(self.rows))

    def place(self, position: int) -> str:
        return f"{self.where}, {self._unit} {self._numbers[self.rows[position]]}"

    def _cells(self, column: Column, notation: Notation) -> pl.Series:
        rows = slice(self.rows.start, self.rows.stop)
        if column.numbers is None:
            return (
                pl.Series(dtype=pl.String).clear(len(self.rows))
                if column.text is None
                else column.text[rows]
            )
        if column.text is None:
            return column.numbers[rows]
        # Among text, a number is written so that the file's notation reads it back unchanged.
        written = column.numbers[rows].cast(pl.String).str.strip_suffix(".0")
        if notation.decimal == ",":
            written = written.str.replace(".", ",", literal=True)
        elif notation.point_may_group:
            written = written.str.replace(f"^({DECIMAL_OR_THOUSANDS})$", "${1}0")
        return written.fill_null(column.text[rows])
