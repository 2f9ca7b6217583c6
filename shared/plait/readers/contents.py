"""One part's rows, from one file or many, as columns of a given type."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack, vstack

from plait.errors import DataError
from plait.readers.formats.sparse import SparseTable, is_feature
from plait.readers.formats.table import Table
from plait.readers.names import Names, fold
from plait.readers.paths import share_range
from plait.readers.types import cells
from plait.readers.types.cells import DEFAULT_MISSING, Cells, Kind
from plait.readers.types.tally import INFINITE, Tally
from plait.spec.read import ColumnType, ReadOptions

_BATCH_CELLS = 2 << 20


class Contents:
    """The tables of a part, end to end and cut to its share. Columns go by the part's own names.

    Typed columns are read anew for each use, so a large part is never held twice. What was parsed
    from text is kept.
    """

    def __init__(
        self, tables: Sequence[Table], options: ReadOptions, share: int = 0, shares: int = 1
    ) -> None:
        self.detected = [table.detected for table in tables]
        self.has_forced_names = any(table.has_forced_names for table in tables)
        self.is_renamed = options.names is not None
        self.columns_read: dict[str, None] = {}
        names = Names(table.names for table in tables)
        self.names = names.union
        self._spellings = dict(zip(tables, names.spellings, strict=True))
        spans = [table.features for table in tables if isinstance(table, SparseTable)]
        self.features = widest(spans)
        wanted = share_range(sum(len(table.rows) for table in tables), share, shares)
        self.rows = len(wanted)
        self._tables = _cut(tables, wanted)
        self._parsed: dict[tuple[Table, str], Cells] = {}

        missing = options.missing if isinstance(options.missing, dict) else {"*": options.missing}
        common = missing.get("*")
        self._common = DEFAULT_MISSING if common is None else frozenset(map(str.strip, common))
        self._missing = {
            names.find(name) or fold(name): self._common | {*map(str.strip, markers or [])}
            for name, markers in missing.items()
            if name != "*"
        }
        types = {n: t for table in tables for n, t in table.types.items()} | (options.types or {})
        self._declared = {names.find(n) or fold(n): t for n, t in types.items()}
        self.named_in_options = [name for name in [*missing, *(options.types or {})] if name != "*"]

    def is_numeric(self, name: str) -> bool:
        """Whether a column is known to hold numbers without a look at its cells."""
        return self._declared.get(name, "number") == "number" and all(
            name in self._spellings[table] and table.is_numeric(self._spellings[table][name])
            for table in self._tables
        )

    def tallies(self, names: Sequence[str]) -> dict[str, list[Tally]]:
        """Each column's tallies, one for each file."""
        result: dict[str, list[Tally]] = {name: [] for name in names}
        for batch in self.batches(names):
            for table in self._tables:
                for name, (parsed, is_text) in zip(batch, self._parse(table, batch), strict=True):
                    result[name].append(_tally(table, parsed, self._declared.get(name), is_text))
        return result

    def batches(self, names: Sequence[str]) -> Iterator[Sequence[str]]:
        """The names, as many at a time as make a small load."""
        step = max(1, _BATCH_CELLS // max(self.rows, 1))
        if not all(table.is_typed for table in self._tables):
            step = max(step, len(names) // 8)  # Every batch is one more pass over the text.
        return (names[start : start + step] for start in range(0, len(names), step))

    def numbers(self, names: Sequence[str]) -> list[NDArray[np.float64]]:
        """Columns whose type is number or boolean, with NaN for what is missing."""
        pieces = [self._numbers(table, names) for table in self._tables] if names else []
        if len(pieces) == 1:
            return pieces[0]
        return [np.concatenate([[], *(piece[at] for piece in pieces)]) for at in range(len(names))]

    def frame(self, columns: Mapping[str, tuple[str, ColumnType]]) -> pl.DataFrame:
        """A frame with a column for each label, which maps to a name and its type."""
        numeric = {label: name for label, (name, type) in columns.items() if type != "text"}
        text = {label: name for label, (name, type) in columns.items() if type == "text"}
        loaded = dict(zip(text, self._text(list(text.values())), strict=True))
        for label, values in zip(numeric, self.numbers(list(numeric.values())), strict=True):
            loaded[label] = pl.Series(values, nan_to_null=bool(np.isnan(values).any()))
        return pl.DataFrame({label: loaded[label] for label in columns})

    def sparse(self, names: Sequence[str]) -> csr_array:
        """Columns whose type is number or boolean, without their zeros."""
        if not (self._tables and names):
            return csr_array((self.rows, len(names)))
        pieces = [self._sparse(table, names) for table in self._tables]
        return pieces[0] if len(pieces) == 1 else csr_array(vstack(pieces))

    def place(self, row: int) -> str:
        """The site, file and line of a row."""
        for table in self._tables:
            if row < len(table.rows):
                return table.place(row)
            row -= len(table.rows)
        raise IndexError("the part has no such row")

    def _own(self, table: Table, names: Sequence[str]) -> list[str]:
        """A file's spellings of the names, which count as read from here on."""
        spelling, is_sparse = self._spellings[table], isinstance(table, SparseTable)
        for name in names:
            if name not in spelling and not (is_sparse and is_feature(name)):
                raise DataError(f"{table.where}: no column {name!r}, which other files have")
        self.columns_read.update(dict.fromkeys(names))
        return [spelling.get(name, name) for name in names]

    def _markers(self, name: str) -> frozenset[str]:
        return self._missing.get(name, self._common)

    def _parse(self, table: Table, names: Sequence[str]) -> list[tuple[Cells, bool]]:
        """Each column's cells, and whether a typed format stores them as text."""
        found = {name: self._parsed[table, name] for name in names if (table, name) in self._parsed}
        new = [name for name in dict.fromkeys(names) if name not in found]
        columns = dict(zip(new, table.read(self._own(table, new)) if new else [], strict=True))
        text = {name: column for name, column in columns.items() if column.dtype == pl.String}
        if text:
            markers = [self._markers(name) for name in text]
            parsed = cells.parse_text(list(text.values()), markers, table.notation)
            found.update(zip(text, parsed, strict=True))
        for name in columns.keys() - text.keys():
            found[name] = cells.parse_typed(columns[name], self._markers(name))
        if not table.is_typed:
            self._parsed.update({(table, name): found[name] for name in new})
        return [(found[name], table.is_typed and name in text) for name in names]

    def _numbers(self, table: Table, names: Sequence[str]) -> list[NDArray[np.float64]]:
        is_plain = all(
            table.is_numeric(own) and not cells.marked_numbers(self._markers(name))
            for name, own in zip(names, self._own(table, names), strict=True)
        )
        if is_plain:
            columns = [c.cast(pl.Float64).to_numpy() for c in table.read(self._own(table, names))]
        else:
            columns = [parsed.values for parsed, _ in self._parse(table, names)]
        for name, values in zip(names, columns, strict=True):
            if (is_infinite := np.isinf(values)).any():
                place = table.place(int(is_infinite.argmax()))
                raise DataError(f"{place}, column {name!r}: {INFINITE}")
        return columns

    def _text(self, names: Sequence[str]) -> list[pl.Series]:
        pieces: list[list[pl.Series]] = [[pl.Series(dtype=pl.String)] for _ in names]
        for table in self._tables if names else []:
            columns = table.read(self._own(table, names))
            for piece, name, column in zip(pieces, names, columns, strict=True):
                piece.append(cells.as_text(column, self._markers(name)))
        return [pl.concat(piece) for piece in pieces]

    def _sparse(self, table: Table, names: Sequence[str]) -> csr_array:
        if not isinstance(table, SparseTable):
            batches = (np.column_stack(self._numbers(table, b)) for b in self.batches(names))
            return csr_array(hstack([csr_array(batch) for batch in batches]))
        matrix = table.select(self._own(table, names))
        own = {name: at for at, name in enumerate(names) if name in self._missing}
        for name, at in [("*", None), *own.items()]:
            if marked := cells.marked_numbers(self._markers(name)):
                if 0 in marked:
                    raise DataError(f"{table.where}: `missing` cannot list 0 for sparse data")
                is_own = True if at is None else matrix.indices == at
                matrix.data[is_own & np.isin(matrix.data, marked)] = np.nan
        if (is_infinite := np.isinf(matrix.data)).any():
            row = int(np.searchsorted(matrix.indptr, is_infinite.argmax(), side="right")) - 1
            raise DataError(f"{table.place(row)}: {INFINITE}")
        return matrix


def widest(spans: Sequence[range]) -> range | None:
    """The features of several sparse tables together, or None without any such table."""
    if not spans:
        return None
    return range(min(span.start for span in spans), max(span.stop for span in spans))


def _cut(tables: Sequence[Table], wanted: range) -> list[Table]:
    """The tables that hold some of the wanted rows, each narrowed to those."""
    kept, start = [], 0
    for table in tables:
        size = len(table.rows)
        rows = range(max(wanted.start - start, 0), min(wanted.stop - start, size))
        start += size
        if rows:
            kept.append(table)
            if len(rows) < size:
                table.narrow(rows)
    return kept


def _tally(table: Table, parsed: Cells, declared: ColumnType | None, is_text: bool) -> Tally:
    counts: list[Any] = np.bincount(parsed.kinds, minlength=len(Kind)).tolist()
    counts[Kind.MISSING] = 0
    first = [
        table.place(int((parsed.kinds == kind).argmax())) if count else None
        for kind, count in enumerate(counts)
    ]
    return Tally(
        counts=counts,
        first=first,
        narrowest=list(parsed.narrowest),
        declared=declared,
        stored_as_text=is_text,
    )
