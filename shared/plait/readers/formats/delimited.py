"""CSV and its relatives."""

import csv
import re
from collections.abc import Sequence

import polars as pl

from plait.errors import DataError
from plait.readers.formats.layout import Layout, detect_layout, is_own_header
from plait.readers.formats.records import Records, find_records
from plait.readers.formats.sparse import looks_like_libsvm
from plait.readers.formats.table import Table, name_columns
from plait.readers.formats.text import blocks, offset_of_line
from plait.readers.names import fold, numbered
from plait.readers.types.cells import Notation
from plait.spec.read import ReadOptions

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt|totale|totaal", re.IGNORECASE)


class DelimitedTable(Table):
    """Text in rows and columns. Every cell is read as text, and typed later."""

    is_typed = False

    def __init__(self, data: bytes, options: ReadOptions, where: str) -> None:
        layout = detect_layout(data, options, where)
        if layout is None:
            data, layout = b"", Layout(",", 0, 0, None, len(options.names or []))
        if layout.header and not options.names and _steers_the_header(options):
            self.has_forced_names = _is_disguised(data, options) or not is_own_header(data, layout)
        self._width = max(layout.width, 1)
        self._positions = _name_columns(layout, options.names, where)
        body = data[offset_of_line(data, layout.above_data) :]
        body = _without_last_lines(body, options.skip_footer or 0)
        widths = range(max(self._positions.values(), default=0) + 1, self._width + 1)
        self._records = find_records(body, layout.separator, widths, layout.above_data + 1, where)
        decimal = options.decimal or _detect_decimal(self._records, layout.separator)
        self.notation = Notation(decimal, point_may_group=layout.separator == ";")
        detected = {
            "format": "csv",
            "separator": layout.separator,
            "decimal": decimal or ("," if layout.separator == ";" and b"," in body else "."),
            "header": layout.header is not None,
            "skip_rows": layout.skipped,
        }
        super().__init__(where, list(self._positions), len(self._records.lines), detected)
        if options.skip_footer is None and self._ends_with_totals():
            raise DataError(
                f"{self.place(-1)}: this looks like a row of totals; "
                "set `skip_footer` to 1 to leave it out, or to 0 to keep it"
            )

    def read(self, names: Sequence[str]) -> list[pl.Series]:
        positions = [self._positions[name] for name in names]
        # The line above the rows keeps Polars from taking their first bytes for a compression mark.
        top = self._records.separator.join(f'"{at}"' for at in range(self._width))
        frame = pl.read_csv(
            top.encode() + b"\n" + self._records.data,
            separator=self._records.separator,
            columns=sorted(set(positions)),
            infer_schema=False,
        )
        return [frame[str(position)] for position in positions]

    def narrow(self, rows: range) -> None:
        super().narrow(rows)
        self._records = self._records.cut(rows)

    def place(self, position: int) -> str:
        return f"{self.where}, line {self._records.lines[position]}"

    def _ends_with_totals(self) -> bool:
        records = self._records
        if len(records.lines) < 3:
            return False
        last = records.data[records.offsets[-2] :].decode()
        if not _TOTAL.search(last[:1000]):
            return False
        cells = next(csv.reader([last], delimiter=records.separator))
        label, *others = filter(None, map(str.strip, cells))
        return bool(
            _TOTAL.fullmatch(label)
            and others
            and not any(cell[0].isalpha() for cell in others)
            and records.data.count(label.encode()) == 1
        )


def _steers_the_header(options: ReadOptions) -> bool:
    return bool(options.model_dump(exclude={"missing", "types", "skip_footer"}, exclude_none=True))


def _is_disguised(data: bytes, options: ReadOptions) -> bool:
    """Under the wrong format or encoding, numbers look like the words of a header."""
    sample = bytes([9, 10, 13, *range(32, 92), *range(93, 126)])
    keeps_ascii = sample.decode(options.encoding or "ascii", "ignore") == sample.decode()
    return not keeps_ascii or looks_like_libsvm(data)


def _name_columns(layout: Layout, given: list[str] | None, where: str) -> dict[str, int]:
    found = layout.header or numbered(layout.width)
    if given and layout.header:
        # A header with the same names says where each column is, whatever the order of `names`.
        spelling = {fold(name): name for name in given}
        if sorted(fold(name) for name in found if name) == sorted(spelling):
            found, given = [spelling.get(fold(name), "") for name in found], None
    return name_columns(found, given, f"{where}, line {layout.skipped + 1}")


def _without_last_lines(body: bytes, lines: int) -> bytes:
    """Blank lines do not count."""
    stop = len(body)
    while lines and stop:
        start = body.rfind(b"\n", 0, stop - 1) + 1
        lines -= bool(body[start:stop].strip(b' \t\n,;"'))
        stop = start
    return body[:stop]


def _detect_decimal(records: Records, separator: str) -> str | None:
    """The decimal mark that some cell shows beyond doubt, unless another shows the other.

    All of the file counts, so that every share of it comes to the same answer.
    """

    def holds(number: str, needs: str) -> bool:
        if needs.encode() not in records.data:
            return False
        edge = rf"[\x{ord(records.separator):02x}\n]"
        if needs == records.separator:
            pattern = rf'" *[-+]?(?:{number}) *"'
        else:
            pattern = rf'(?:{edge}|\A)[ "]*[-+]?(?:{number})[ "]*{edge}'
        return _search(pattern, records.data)

    def shows(mark: str, group: str) -> bool:
        m, g = re.escape(mark), re.escape(group)
        fraction = rf"\d*{m}(?:\d\d?|\d{{4,}}|\d+[eE][-+]?\d+)|(?:0|\d{{4,}})?{m}\d{{3}}"
        grouped = rf"[1-9]\d{{0,2}}(?:{g}\d{{3}})+(?:{g}\d{{3}}|{m}\d+)"
        if holds(fraction, mark):
            return True
        return group.encode() in records.data and holds(grouped, ",")

    if separator == "," and b'"' not in records.data:
        return "."
    point = shows(".", ",")
    if point and separator == ",":
        return "."
    if point == shows(",", "."):
        return None
    if point:
        return "."
    return "," if separator == ";" or not holds(r"\d+\.\d{3}", ".") else None


def _search(pattern: str, data: bytes) -> bool:
    """Polars' engine is slower to start than Python's, and far faster on the way."""
    if len(data) < 1 << 16:
        return re.search(pattern.encode(), data) is not None
    pattern = pattern.replace(r"\d", "[0-9]")
    return any(pl.Series([block.decode()]).str.contains(pattern)[0] for _, block in blocks(data))
