"""One part's rows, from one file or many, as columns of a given type."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack, vstack

from plait.errors import DataError
from plait.readers.formats.jsonl import JsonTable
from plait.readers.formats.sparse import SparseTable, is_feature
from plait.readers.formats.table import Batch, Table
from plait.readers.formats.typed import FrameTable
from plait.readers.names import Names, fold
from plait.readers.paths import share_range
from plait.readers.types import cells, dates
from plait.readers.types.cells import DEFAULT_MISSING, Cells, Kind
from plait.readers.types.inference import INFINITE, CellCounts, Reading, StoredAs
from plait.spec.read import ReadOptions

_BATCH_CELLS = 2 << 20


class Contents:
    """A part's files as one table, cut to the part's share, with the part's own column names.

    Parsed text is cached. Binary formats are read again for each use, to save memory.
    """

    def __init__(
        self, tables: Sequence[Table], options: ReadOptions, share: int = 0, shares: int = 1
    ) -> None:
        self.options = options
        self.detected = [table.detected for table in tables]
        self.has_forced_names = any(table.has_forced_names for table in tables)
        self.is_renamed = options.names is not None
        self.columns_read: dict[str, None] = {}
        names = Names([*table.names, *table.constants] for table in tables)
        self.names = names.union
        self._spellings = dict(zip(tables, names.spellings, strict=True))
        self.features = feature_range([t.features for t in tables if isinstance(t, SparseTable)])
        wanted = share_range(sum(len(table.rows) for table in tables), share, shares)
        self.rows = len(wanted)
        self._tables = _keep_rows(tables, wanted)
        self._parsed: dict[tuple[Table, str], tuple[Cells, StoredAs]] = {}
        self._releasable: set[tuple[Table, str]] = set()

        missing = options.missing if isinstance(options.missing, dict) else {"*": options.missing}
        common = missing.get("*")
        self._common_markers = (
            DEFAULT_MISSING if common is None else frozenset(map(str.strip, common))
        )
        self._missing = {
            names.find(name) or fold(name): self._common_markers | {*map(str.strip, markers or [])}
            for name, markers in missing.items()
            if name != "*"
        }
        types = {n: t for table in tables for n, t in table.types.items()} | (options.types or {})
        self._declared = {names.find(n) or fold(n): t for n, t in types.items()}
        given = options.date_format
        formats = {"*": given} if isinstance(given, str) else given or {}
        self._date_formats = {names.find(name) or fold(name): f for name, f in formats.items()}
        named = [*missing, *(options.types or {}), *formats]
        self.named_in_options = [name for name in named if name != "*"]
        self.date_warnings: dict[str, set[str]] = {}
        """For each column that has been read as dates, the warnings of `dates` that apply."""

    def is_numeric(self, name: str) -> bool:
        """Whether the file formats alone show that a column holds numbers."""
        return self._declared.get(name, "number") == "number" and all(
            (own := self._spellings[table].get(name)) is not None
            and own not in table.constants
            and table.is_numeric(own)
            for table in self._tables
        )

    def cell_counts(self, names: Sequence[str]) -> dict[str, list[CellCounts]]:
        """For each column, the counts of its kinds of cell in each file."""
        result: dict[str, list[CellCounts]] = {name: [] for name in names}
        for table in self._tables:
            # Parsed text is cached anyway, so one pass over it serves all columns.
            for batch in self.batches(names) if table.is_typed else [names]:
                for name, (parsed, stored_as) in zip(batch, self._parse(table, batch), strict=True):
                    result[name].append(self._count_cells(table, name, parsed, stored_as))
        return result

    def holds_dates(self, name: str) -> bool:
        """Whether some cell of a column looks like a date."""
        format = self._date_format(name)
        levels = self._text({name: (name, Reading("text"))})[name].drop_nulls().unique()
        return any(dates.is_date(level, format) for level in levels)

    def batches(self, names: Sequence[str]) -> Iterator[Sequence[str]]:
        """The names in groups that are small enough to load together."""
        step = max(1, _BATCH_CELLS // max(self.rows, 1))
        if not all(table.is_typed for table in self._tables):
            step = max(step, len(names) // 8)  # Every batch is one more pass over the text.
        return (names[start : start + step] for start in range(0, len(names), step))

    def frame(self, columns: Mapping[str, tuple[str, Reading]]) -> pl.DataFrame:
        """A frame with a column for each label, which maps to a name and how to read it."""
        text = {label: use for label, use in columns.items() if use[1].type in ("text", "date")}
        loaded = self._text(text)
        numeric = {label: use for label, use in columns.items() if label not in text}
        names = [name for name, _ in numeric.values()]
        exact = {name for name, reading in numeric.values() if reading.form != "stored"}
        files = [self._numbers(table, names, exact) for table in self._tables] if names else []
        for at, label in enumerate(numeric):
            pieces = [file[at] for file in files]
            values = pieces[0] if len(pieces) == 1 else np.concatenate([[], *pieces])
            loaded[label] = pl.Series(values, nan_to_null=bool(np.isnan(values).any()))
        return pl.DataFrame({label: loaded[label] for label in columns})

    def sparse(self, names: Sequence[str]) -> csr_array:
        """Columns whose type is number or boolean, without their zeros."""
        if not (self._tables and names):
            return csr_array((self.rows, len(names)))
        pieces = [self._sparse(table, names) for table in self._tables]
        return pieces[0] if len(pieces) == 1 else csr_array(vstack(pieces))

    def release(self) -> None:
        """Free the numbers that have been read from large files. A later use parses them again."""
        while self._releasable:
            self._parsed.pop(self._releasable.pop(), None)

    def row_texts(self) -> Iterator[pl.Series]:
        """Each row as one text, in batches, by which to recognise it in another job."""
        for table in self._tables:
            yield from table.row_texts()

    @property
    def holds_json(self) -> bool:
        return all(isinstance(t, JsonTable) and not t.constants for t in self._tables)

    def json_objects(self, names: Mapping[str, str] | None) -> Iterator[dict[str, Any]]:
        """If `holds_json`, each row as it was written, or only some columns under new labels."""
        for table in self._tables:
            assert isinstance(table, JsonTable)
            if names is None:
                yield from table.objects()
            else:
                for values in table.values(self._names_in_file(table, list(names.values()))):
                    yield dict(zip(names, values, strict=True))

    def place(self, row: int) -> str:
        """The site, file and line of a row."""
        for table in self._tables:
            if row < len(table.rows):
                return table.place(row)
            row -= len(table.rows)
        raise IndexError("the part has no such row")

    def _names_in_file(self, table: Table, names: Sequence[str]) -> list[str]:
        """The names as one file spells them. They are recorded as read."""
        spelling, is_sparse = self._spellings[table], isinstance(table, SparseTable)
        for name in names:
            if name not in spelling and not (is_sparse and is_feature(name)):
                raise DataError(f"{table.where}: no column {name!r}, which other files have")
        self.columns_read.update(dict.fromkeys(names))
        return [spelling.get(name, name) for name in names]

    def _read(self, table: Table, names: Sequence[str]) -> list[pl.Series]:
        """Columns of one file, or of the names of its folders."""
        own = self._names_in_file(table, names)
        stored = [name for name in own if name not in table.constants]
        columns = iter(table.read(stored) if stored else [])
        return [
            pl.repeat(table.constants[name], len(table.rows), dtype=pl.String, eager=True)
            if name in table.constants
            else next(columns)
            for name in own
        ]

    def _markers(self, name: str) -> frozenset[str]:
        return self._missing.get(name, self._common_markers)

    def _date_format(self, name: str) -> str | None:
        return self._date_formats.get(name) or self._date_formats.get("*")

    def _count_cells(
        self, table: Table, name: str, parsed: Cells, stored_as: StoredAs
    ) -> CellCounts:
        counts = [int(np.count_nonzero(parsed.kinds == kind.value)) for kind in Kind]
        counts[Kind.MISSING] = 0
        first = [
            table.place(int((parsed.kinds == kind).argmax())) if count else None
            for kind, count in enumerate(counts)
        ]
        return CellCounts(
            counts=counts,
            first=first,
            declared=self._declared.get(name),
            stored_as=stored_as,
            has_date_format=self._date_format(name) is not None,
            min_digits=parsed.min_digits,
            has_point_zero=parsed.has_point_zero,
        )

    def _parse(self, table: Table, names: Sequence[str]) -> list[tuple[Cells, StoredAs]]:
        """Each column's cells, and the type that the format gives them, if it gives one."""
        found = {name: self._parsed[table, name] for name in names if (table, name) in self._parsed}
        new = [name for name in dict.fromkeys(names) if name not in found]
        own = dict(zip(new, self._names_in_file(table, new), strict=True))
        stored = [name for name in new if own[name] not in table.constants]
        if constant := [name for name in new if own[name] in table.constants]:
            found |= self._parse_batches(table, constant, [self._read(table, constant)])
        if stored:
            batches = table.read_batches([own[name] for name in stored])
            found |= self._parse_batches(table, stored, batches)
        if not table.is_typed:
            self._parsed.update({(table, name): found[name] for name in new})
        return [found[name] for name in names]

    def _parse_batches(
        self, table: Table, names: Sequence[str], batches: Iterable[Batch]
    ) -> dict[str, tuple[Cells, StoredAs]]:
        """Only one batch of text is in memory at a time."""
        builders = {name: cells.CellsBuilder(len(table.rows)) for name in names}
        stored_as: dict[str, StoredAs] = dict.fromkeys(names, "number")
        for batch in batches:
            columns = {}
            for name, column in zip(names, batch, strict=True):
                if isinstance(column, cells.PartlyParsed):
                    builders[name].add(column.parse(self._markers(name), table.notation))
                    stored_as[name] = None
                else:
                    columns[name] = column
            text = {name: column for name, column in columns.items() if column.dtype == pl.String}
            markers = [self._markers(name) for name in text]
            parsed = cells.parse_text([*text.values()], markers, table.notation) if text else []
            for name, piece in zip(text, parsed, strict=True):
                builders[name].add(piece)
                own = self._spellings[table].get(name, name)
                is_text = own not in table.constants and table.stores_text(own)
                stored_as[name] = "text" if is_text else None
            for name in columns.keys() - text.keys():
                builders[name].add(cells.parse_typed(columns[name], self._markers(name)))
        return {name: (builders[name].cells, stored_as[name]) for name in names}

    def _numbers(
        self, table: Table, names: Sequence[str], exact: Collection[str] = ()
    ) -> list[NDArray[np.float64]]:
        if table.is_typed:
            columns = [
                cells.parse_text([column], [self._markers(name)], table.notation)[0].values
                if column.dtype == pl.String
                else cells.typed_numbers(column, self._markers(name), name in exact)
                for name, column in zip(names, self._read(table, names), strict=True)
            ]
        else:
            self._names_in_file(table, names)
            columns = [parsed.values for parsed, _ in self._parse(table, names)]
            self._releasable.update((table, name) for name in names if table.is_large)
        for name, values in zip(names, columns, strict=True):
            if (is_infinite := np.isinf(values)).any():
                place = table.place(int(is_infinite.argmax()))
                raise DataError(f"{place}, column {name!r}: {INFINITE}")
        return columns

    def _text(self, columns: Mapping[str, tuple[str, Reading]]) -> dict[str, pl.Series]:
        pieces = {label: [pl.Series(dtype=pl.String)] for label in columns}
        for table in self._tables if columns else []:
            stored = self._read(table, [name for name, _ in columns.values()])
            for (label, (name, reading)), column in zip(columns.items(), stored, strict=True):
                notation = table.notation if reading.form == "numbers" else None
                levels = cells.as_text(column, self._markers(name), notation)
                if reading.form == "dates":
                    levels = self._dates(table, name, levels, keep_words=reading.type != "date")
                pieces[label].append(levels)
        return {label: pl.concat(piece) for label, piece in pieces.items()}

    def _dates(self, table: Table, name: str, levels: pl.Series, keep_words: bool) -> pl.Series:
        """One file's column with its dates in the standard spelling."""
        warnings = self.date_warnings.setdefault(name, set())
        format = self._date_format(name)
        if isinstance(table, FrameTable):
            dtype = table.dtypes.get(self._spellings[table][name], pl.String())
            format = None if dtype.is_temporal() else format
            if getattr(dtype, "time_zone", None) not in (None, "UTC"):
                warnings.add(dates.ZONE_WARNING)
        written = levels.drop_nulls().unique(maintain_order=True)
        try:
            read = dates.read_dates(written.to_list(), format, keep_words=keep_words)
        except dates.DateError as error:
            row = int((levels == written[error.position]).arg_true()[0])
            raise DataError(f"{table.place(row)}, column {name!r}: {error}") from None
        warnings |= read.warnings
        spelled = cells.as_text(pl.Series(read.spellings, dtype=pl.String), self._markers(name))
        return levels.replace(written, spelled)

    def _sparse(self, table: Table, names: Sequence[str]) -> csr_array:
        if not isinstance(table, SparseTable):
            batches = (np.column_stack(self._numbers(table, b)) for b in self.batches(names))
            return csr_array(hstack([csr_array(batch) for batch in batches]))
        matrix = table.select(self._names_in_file(table, names))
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


def feature_range(spans: Sequence[range]) -> range | None:
    """The feature indices that cover those of several sparse tables, if there are any."""
    return range(min(s.start for s in spans), max(s.stop for s in spans)) if spans else None


def _keep_rows(tables: Sequence[Table], wanted: range) -> list[Table]:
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
