"""Delimited text: CSV, TSV and the like."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from plait.errors import DataError
from plait.readers.formats.decimals import detect_notation
from plait.readers.formats.layout import TextLayout, detect_layout
from plait.readers.formats.records import Dialect, find_records
from plait.readers.formats.sparse import looks_like_libsvm
from plait.readers.formats.table import Table, name_columns
from plait.readers.formats.text import offset_of_footer, offset_of_line
from plait.readers.names import fold, numbered
from plait.readers.types.cells import Notation
from plait.spec.read import ReadOptions

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt|totale|totaal", re.IGNORECASE)

_BATCH_ROWS = 50_000


class DelimitedTable(Table):
    """Text in rows and columns. Every cell is read as text, and typed later."""

    is_typed = False

    def __init__(self, data: bytes, options: ReadOptions, where: str) -> None:
        layout = detect_layout(data, options, where)
        if layout is None:
            data, layout = b"", TextLayout(Dialect(","), 0, 0, None, len(options.names or []))
        self.has_forced_names = _is_forced_header(data, layout, options)
        separator = layout.dialect.separator
        self._positions = _name_columns(layout, options.names, where)
        body = data[offset_of_line(data, layout.data_start) :]
        body = body[: offset_of_footer(body, options.skip_footer or 0)]
        widths = range(max(self._positions.values(), default=0) + 1, max(layout.width, 1) + 1)
        self._records = find_records(body, layout.dialect, widths, layout.data_start + 1, where)
        if options.quote is None:
            self._refuse_stray_quotes(layout, where)
        self.notation, lists = Notation(options.decimal), list[str]()
        if options.decimal is None:
            text = {fold(name) for name, type in (options.types or {}).items() if type == "text"}
            others = {name: at for name, at in self._positions.items() if fold(name) not in text}
            self.notation, lists = detect_notation(self._records, separator, others)
        decimal = self.notation.decimal
        detected = {
            "format": "csv",
            "separator": separator,
            "decimal": decimal or ("," if separator == ";" and b"," in body else "."),
            "header": layout.header is not None,
            "skip_rows": layout.skipped,
        }
        super().__init__(where, list(self._positions), len(self._records.lines), detected)
        self.types = dict.fromkeys(lists, "text")
        if options.skip_footer is None and self._ends_with_totals():
            raise DataError(
                f"{self.place(-1)}: this looks like a row of totals; "
                "set `skip_footer` to 1 to leave it out, or to 0 to keep it"
            )

    def read(self, names: Sequence[str]) -> list[pl.Series]:
        return self._records.columns([self._positions[name] for name in names])

    def row_texts(self) -> Iterator[pl.Series]:
        data, offsets = self._records.data, self._records.offsets
        for start in range(0, len(self.rows), _BATCH_ROWS):
            spans = pairwise(offsets[start : start + _BATCH_ROWS + 1].tolist())
            yield pl.Series([data[begin:end].decode() for begin, end in spans], dtype=pl.String)

    def narrow(self, rows: range) -> None:
        super().narrow(rows)
        self._records = self._records.cut(rows)

    def place(self, position: int) -> str:
        return f"{self.where}, line {self._records.lines[position]}"

    def _refuse_stray_quotes(self, layout: TextLayout, where: str) -> None:
        """Two inch marks look like the quotes around one cell that holds the rows between them.

        One cell whose lines could not be rows is enough to show that the file's quotes are real.
        """
        records, first = self._records, None
        if layout.header and _may_be_rows(layout.header, layout):
            first = layout.skipped + 1
        elif b'"' in records.data and records.data.count(b"\n") > len(records.lines):
            for row in np.flatnonzero(np.diff(records.lines, append=0) != 1).tolist():
                if "\n" in "".join(cells := records.cells(row)):
                    if not _may_be_rows(cells, layout):
                        return
                    first = first or records.lines[row]
        if first:
            raise DataError(
                f"{where}, line {first}: a quote here joins lines that may be separate rows; "
                "set `quote: none` if quotes are part of the text, or `quote: '\"'` if not"
            )

    def _ends_with_totals(self) -> bool:
        records, rows = self._records, len(self.rows)
        if rows < 3 or not _TOTAL.search(records.data[records.offsets[-2] :].decode()[:1000]):
            return False
        label, *others = filter(None, map(str.strip, records.cells(rows - 1)))
        are_numbers = others and not any(cell[0].isalpha() for cell in others)
        is_total = bool(_TOTAL.fullmatch(label) and are_numbers)
        return is_total and records.data.count(label.encode()) == 1


def _may_be_rows(cells: list[str], layout: TextLayout) -> bool:
    """Whether cells span several lines, most of which have as many separators as a row."""
    separator = layout.dialect.separator
    lines = [line for line in separator.join(cells).split("\n") if line.strip()]
    whole = sum(line.count(separator) >= layout.width - 1 for line in lines)
    return whole > max(len(lines) / 2, 1)


def _is_forced_header(data: bytes, layout: TextLayout, options: ReadOptions) -> bool:
    """Whether options made a header of lines that would not be one without them."""
    harmless = {"missing", "types", "date_format", "skip_footer"}
    given = options.model_dump(exclude=harmless, exclude_none=True)
    if options.names or not layout.header or not given:
        return False
    # Under the wrong format or encoding, numbers look like the words of a header.
    sample = bytes([9, 10, 13, *range(32, 92), *range(93, 126)])
    keeps_ascii = sample.decode(options.encoding or "ascii", "ignore") == sample.decode()
    if not keeps_ascii or looks_like_libsvm(data) or _may_be_rows(layout.header, layout):
        return True
    try:
        plain = detect_layout(data, ReadOptions(), "")
    except DataError:
        return True
    return not plain or (plain.skipped, plain.data_start) != (layout.skipped, layout.data_start)


def _name_columns(layout: TextLayout, given: list[str] | None, where: str) -> dict[str, int]:
    found = layout.header or numbered(layout.width)
    if given and layout.header:
        # A header with the same names says where each column is, whatever the order of `names`.
        spelling = {fold(name): name for name in given}
        if sorted(fold(name) for name in found if name) == sorted(spelling):
            found, given = [spelling.get(fold(name), "") for name in found], None
    return name_columns(found, given, f"{where}, line {layout.skipped + 1}")
