"""Delimited text: CSV, TSV and the like."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import polars as pl

from plait.errors import DataError
from plait.readers.formats.decimals import detect_notation
from plait.readers.formats.jsonl import looks_like_json
from plait.readers.formats.layout import TextLayout, detect_layout, is_totals, name_header
from plait.readers.formats.records import Dialect, Records
from plait.readers.formats.segments import TextRows
from plait.readers.formats.sparse import looks_like_libsvm
from plait.readers.formats.table import Batch, Table
from plait.readers.formats.text import TextFile, keeps_ascii, offset_of_footer, offset_of_line
from plait.readers.names import fold
from plait.readers.types.cells import Notation
from plait.spec.read import ReadOptions


class DelimitedTable(Table):
    """Text in rows and columns. Every cell is read as text, and typed later.

    Opening it checks every row without parsing any. A read parses only the rows in use.
    """

    is_typed = False

    def __init__(self, text: TextFile, head: bytes, options: ReadOptions, where: str) -> None:
        if layout := detect_layout(head, options, where):
            body = range(offset_of_line(head, layout.data_start), _end_of_body(text, options))
        else:
            layout, body = TextLayout(Dialect(","), 0, 0, None, len(options.names or [])), range(0)
        self.has_forced_names = _is_forced_header(head, layout, options)
        separator = layout.dialect.separator
        self._positions = name_header(layout, options.names, f"{where}, line {layout.skipped + 1}")
        widths = range(max(self._positions.values(), default=0) + 1, max(layout.width, 1) + 1)
        self._rows = rows = TextRows(text, layout.dialect, widths)
        quotes, last = _StrayQuotes(layout), None
        for records in rows.scan(body, layout.data_start + 1):
            last = records
            if options.quote is None:
                quotes.look_at(records)
        if options.quote is None and quotes.first_line:
            raise DataError(
                f"{where}, line {quotes.first_line}: a quote here joins lines that may be separate "
                "rows; set `quote: none` if quotes are part of the text, or `quote: '\"'` if not"
            )
        self.notation, lists = Notation(options.decimal), list[str]()
        if options.decimal is None:
            codes = {fold(name) for name, type in (options.types or {}).items() if type == "text"}
            others = {name: at for name, at in self._positions.items() if fold(name) not in codes}
            self.notation, lists = detect_notation(rows, separator, others)
        decimal = self.notation.decimal
        detected = {
            "format": "csv",
            "separator": separator,
            "decimal": decimal or ("," if separator == ";" and rows.has_commas else "."),
            "header": layout.header is not None,
            "skip_rows": layout.skipped,
        }
        super().__init__(where, list(self._positions), rows.count, detected)
        self.types, self.is_large = dict.fromkeys(lists, "text"), rows.is_large
        if options.skip_footer is None and last and self._ends_with_totals(last):
            raise DataError(
                f"{self.place(-1)}: this looks like a row of totals; "
                "set `skip_footer` to 1 to leave it out, or to 0 to keep it"
            )

    def read(self, names: Sequence[str]) -> list[pl.Series]:
        empty = [pl.Series(dtype=pl.String)] * len(names)
        with self._checked():
            positions = [self._positions[name] for name in names]
            batches = list(self._rows.columns(positions, self.rows)) or [empty]
        return [pl.concat(pieces, rechunk=False) for pieces in zip(*batches, strict=True)]

    def read_batches(self, names: Sequence[str]) -> Iterator[Batch]:
        positions, notation = [self._positions[name] for name in names], self.notation
        with self._checked():
            if self.is_large and not notation.point_may_group:
                yield from self._rows.partly_parsed(positions, self.rows, notation.decimal or ".")
            else:
                yield from self._rows.columns(positions, self.rows)

    def row_texts(self) -> Iterator[pl.Series]:
        with self._checked():
            yield from self._rows.row_texts(self.rows)

    def narrow(self, rows: range) -> None:
        super().narrow(rows)
        self._rows.forget_all_but(rows)

    def place(self, position: int) -> str:
        return f"{self.where}, line {self._rows.line(self.rows[position])}"

    def _checked(self) -> AbstractContextManager[None]:
        return nullcontext() if self._rows.text.is_in_memory else self.reading()

    def _ends_with_totals(self, last: Records) -> bool:
        filled = [*filter(None, map(str.strip, last.cells(len(last.lines) - 1)))]
        if len(self.rows) < 3 or not is_totals(filled):
            return False
        return sum(data.count(filled[0].encode()) for data, _ in self._rows.texts()) == 1


class _StrayQuotes:
    """Two inch marks look like the quotes around one cell that holds the rows between them.

    One cell whose lines could not be rows is enough to show that the file's quotes are real.
    """

    def __init__(self, layout: TextLayout) -> None:
        self._layout = layout
        self._is_decided = bool(layout.header and _may_be_rows(layout.header, layout))
        self.first_line = layout.skipped + 1 if self._is_decided else None

    def look_at(self, records: Records) -> None:
        if self._is_decided or b'"' not in records.data:
            return
        for row in np.flatnonzero(np.diff(records.lines, append=records.next_line) != 1).tolist():
            if "\n" in "".join(cells := records.cells(row)):
                if not _may_be_rows(cells, self._layout):
                    self._is_decided, self.first_line = True, None
                    return
                self.first_line = self.first_line or int(records.lines[row])


def _end_of_body(text: TextFile, options: ReadOptions) -> int:
    """The offset in the text at which the footer starts, or one beyond any text."""
    if not options.skip_footer:
        return 1 << 62
    blocks = [(span, len(block)) for span, block in text.blocks()]
    count = 1
    while True:  # Go back until the text holds more than the footer.
        tail = b"".join(text.load(span for span, _ in blocks[-count:]))
        if (offset := offset_of_footer(tail, options.skip_footer)) or count >= len(blocks):
            return sum(size for _, size in blocks) - len(tail) + offset
        count *= 4


def _may_be_rows(cells: list[str], layout: TextLayout) -> bool:
    """Whether cells span several lines, most of which have as many separators as a row."""
    separator = layout.dialect.separator
    lines = [line for line in separator.join(cells).split("\n") if line.strip()]
    whole = sum(line.count(separator) >= layout.width - 1 for line in lines)
    return whole > max(len(lines) / 2, 1)


def _is_forced_header(data: bytes, layout: TextLayout, options: ReadOptions) -> bool:
    """Whether options made a header of lines that would not be one without them."""
    harmless = {
        "missing",
        "types",
        "date_format",
        "skip_footer",
        "sheet",
        "table",
        "folder_columns",
    }
    given = options.model_dump(exclude=harmless, exclude_none=True)
    if options.names or not layout.header or not given:
        return False
    # Under the wrong format or encoding, numbers look like the words of a header.
    is_other_format = looks_like_libsvm(data) or looks_like_json(data)
    if (
        is_other_format
        or not keeps_ascii(options.encoding or "ascii")
        or _may_be_rows(layout.header, layout)
    ):
        return True
    try:
        plain = detect_layout(data, ReadOptions(), "")
    except DataError:
        return True
    return not plain or (plain.skipped, plain.data_start) != (layout.skipped, layout.data_start)
