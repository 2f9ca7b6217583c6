"""Detecting a text file's separator, titles and header from its first lines."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, islice, pairwise

from plait.errors import DataError
from plait.readers.formats.records import Dialect
from plait.readers.formats.table import name_columns
from plait.readers.formats.text import offset_of_line
from plait.readers.limits import MAX_LINE_BYTES
from plait.readers.names import fold, numbered
from plait.readers.types.cells import DEFAULT_MISSING, Kind, Notation, classify
from plait.spec.read import ReadOptions

_SAMPLE_BYTES = 64 << 10
_SAMPLE_ROWS = 60
_SAMPLE_COLUMNS = 100
_SEPARATORS = "\t;|,"  # A tie goes to the earlier, since commas may be decimal marks.
_NUMBERS = {Kind.INTEGER, Kind.FRACTION, Kind.AMBIGUOUS, Kind.BOOLEAN}
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt|totale|totaal", re.IGNORECASE)
_YEARS = frozenset(range(1900, 2100))

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


@dataclass(frozen=True)
class TextLayout:
    """`skipped` lines lie above the table, and the data starts after line `data_start`."""

    dialect: Dialect
    skipped: int
    data_start: int
    header: list[str] | None
    width: int


@dataclass(frozen=True)
class _Row:
    """A row of the sample, on the lines from `start` to before `stop`."""

    start: int
    stop: int
    cells: list[str]
    starts_with_quote: bool

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def detect_layout(
    data: bytes, options: ReadOptions, where: str, unit: str = "line"
) -> TextLayout | None:
    """The layout of a file, or None if it holds no table at all. Messages count in `unit`s."""
    skipped, separator = options.skip_rows or 0, options.separator
    lines = _first_lines(data, skipped)
    if lines and (hint := re.fullmatch(r'"?sep=([ -~\t])"?\s*', lines[0])):
        skipped, separator, lines = skipped + 1, separator or hint[1], lines[1:]
    quote = None if options.quote == "none" else options.quote or '"'
    dialect = Dialect(separator or _detect_separator(lines, quote, options), quote)
    rows = _split(lines, dialect)
    if not rows:
        return None
    uncommented = list(dropwhile(_is_comment, rows))
    if options.header is not False and _has_row_names(uncommented):
        first, has_header = replace(uncommented[0], cells=["", *uncommented[0].cells]), True
    else:
        count = _count_titles(rows, options) if options.skip_rows is None else 0
        titles, rows, first = rows[:count], rows[count:], rows[count]
        place = f"{where}, {unit} {skipped + first.start + 1}"
        if _may_be_data(titles, rows, options):
            raise DataError(
                f"{place}: this {unit} has more cells than those above it, which may be titles or "
                f"rows; set `skip_rows: {skipped + first.start}` to leave them out, or else mend "
                "the file or set `separator`"
            )
        has_header = _is_header(rows, options, place) if options.header is None else options.header
    header = [first.cells[0].removeprefix("# "), *first.cells[1:]] if has_header else None
    data_start = skipped + (first.stop if has_header else first.start)
    return TextLayout(dialect, skipped + first.start, data_start, header, len(first.cells))


def name_header(layout: TextLayout, given: list[str] | None, where: str) -> dict[str, int]:
    """Each column's position by its name, which is from the header unless names are `given`."""
    found = layout.header or numbered(layout.width)
    if given and layout.header:
        # A header with the same names says where each column is, whatever the order of `names`.
        spelling = {fold(name): name for name in given}
        if sorted(fold(name) for name in found if name) == sorted(spelling):
            found, given = [spelling.get(fold(name), "") for name in found], None
    return name_columns(found, given, where)


def is_totals(cells: list[str]) -> bool:
    """Whether a row's filled cells are a word such as `Total`, and then numbers."""
    are_numbers = len(cells) > 1 and not any(cell[0].isalpha() for cell in cells[1:])
    return are_numbers and _TOTAL.fullmatch(cells[0]) is not None


def _first_lines(data: bytes, skipped: int) -> list[str]:
    start = stop = offset_of_line(data, skipped)
    # Blank lines do not count towards the sample, and a wide file still gives a few lines.
    text = re.compile(rb'[^\s,;"][^\n]*\n')
    for count, line in enumerate(islice(text.finditer(data, start), _SAMPLE_ROWS)):
        if count > 5 and stop - start > _SAMPLE_BYTES:
            break
        stop = line.end()
    return [line + "\n" for line in data[start:stop].decode().split("\n")[:-1]]


def _split(lines: list[str], dialect: Dialect) -> list[_Row]:
    rows, start = [], 0
    # An unclosed quote ends the sample. Reading the rows reports it with its line.
    with suppress(csv.Error):
        for cells in dialect.split(lines):
            stop = start + 1 + sum(cell.count("\n") for cell in cells)
            is_quoted = lines[start][0] == dialect.quote
            rows.append(_Row(start, stop, [cell.strip() for cell in cells], is_quoted))
            start = stop
    return [row for row in rows if any(row.cells)]


def _usual_width(rows: list[_Row]) -> int:
    """The commonest width. Lines above the first with several cells may be titles."""
    start = next((at for at, row in enumerate(rows) if len(row.cells) > 1), 0)
    widths = Counter(len(row.cells) for row in rows[start:])
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _detect_separator(lines: list[str], quote: str | None, options: ReadOptions) -> str:
    text = "".join(lines)
    if len(options.names or []) < 2 and _is_one_column_with_commas(lines):
        return ";"
    uncommented = [line for line in lines if line.strip() and line[0] != "#"]
    if uncommented[1:] and all(re.match(r'"[^"]*" +["\w-]', line) for line in uncommented[1:]):
        return " "  # R's `write.table`, whose text and numbers may hold commas.
    scores = {}
    for separator in filter(text.__contains__, _SEPARATORS):
        if separator == options.decimal and '"' not in text:
            continue
        rows = _split(lines, Dialect(separator, quote))
        if (width := _usual_width(rows)) > 1:
            scores[separator] = sum(len(row.cells) == width for row in rows)
    rows = [row for row in _split(lines, Dialect(" ", quote)) if not _is_comment(row)]
    if len(rows) > 2 and len(rows[0].cells) > 1 and _lacks_first_name(rows):
        rows = rows[1:]
    is_even = len({len(row.cells) for row in rows}) == 1 and len(rows[0].cells) > 1
    if is_even and any(map(_is_number, rows[-1].cells)):
        # Below a header without commas, those within numbers are decimal marks.
        with_commas = [cell for row in rows for cell in row.cells if "," in cell]
        has_decimals = "," not in "".join(rows[0].cells) and all(map(_is_number, with_commas))
        if not scores or ([*scores] == [","] and has_decimals):
            return " "
    return max(scores, key=scores.__getitem__, default=";" if options.decimal == "," else ",")


def _is_one_column_with_commas(lines: list[str]) -> bool:
    """Whether this is one column with decimal commas, which looks like a title over two."""
    name, *cells = [line.strip() for line in lines if line.strip()] or [""]
    if classify(name, Notation())[0] != Kind.WORD or re.search("[,;|\t]", name):
        return False
    divided = [cell for cell in cells if re.search("[,;|\t]", cell)]
    return bool(divided) and all(re.fullmatch(r"[-+]?\d+,\d+", cell) for cell in divided)


def _is_number(cell: str) -> bool:
    return classify(cell, Notation(None))[0] in _NUMBERS


def _is_comment(row: _Row) -> bool:
    return row.cells[0].startswith("#")


def _lacks_first_name(rows: list[_Row]) -> bool:
    """Whether the first row is one cell short, and the others start with distinct cells."""
    first, *below = rows
    is_short = {len(row.cells) for row in below} == {len(first.cells) + 1}
    return is_short and len({row.cells[0] for row in below}) == len(below)


def _has_row_names(rows: list[_Row]) -> bool:
    """Whether R's `write.table` wrote these: quoted row names, under a header that omits them."""
    if not (rows and _lacks_first_name(rows) and all(row.starts_with_quote for row in rows)):
        return False
    header, first, *below = rows
    if any(map(_is_number, header.cells)) or not any(row.cells[-1] for row in rows[1:]):
        return False
    # The line below a quoted title would be a header, and so would have no numbers.
    return not _labels_numbers(first, below) and any(map(_is_number, first.cells))


def _labels_numbers(row: _Row, below: list[_Row]) -> bool:
    """Whether a row has a word at the top of a column of numbers."""
    for at, cell in enumerate(row.cells[:_SAMPLE_COLUMNS]):
        if classify(cell, Notation(None))[0] == Kind.WORD:
            column = [other.cells[at] for other in below[:20] if any(other.cells[at : at + 1])]
            if 2 * sum(map(_is_number, column)) > len(column):
                return True
    return False


def _count_titles(rows: list[_Row], options: ReadOptions) -> int:
    """How many rows lie above the table. A row that may be data is never counted."""
    width = _usual_width(rows)
    used = max(len(row.filled) for row in rows if len(row.cells) == width)
    certain = 0  # Comments and single cells at the top, which count even with no header below.
    for at, (row, following) in enumerate(pairwise(rows)):
        is_narrow = len(row.cells) < width and len(row.filled) < used
        is_comment = _is_comment(row) and len(row.cells) != width
        has_one_cell = len(row.filled) == 1 and used > 1
        is_sparse = (
            has_one_cell or 2 * len(row.filled) <= used or len(set(row.filled)) < len(row.filled)
        )
        if _is_number(row.filled[0]) or not (is_narrow or is_comment or is_sparse):
            break
        if not row.cells[0] and len(set(row.filled)) == len(row.cells) - 1 >= used - 1:
            break  # A header over a row index lacks its first name.
        if certain == at and (is_comment or (is_narrow and has_one_cell)):
            certain += 1
        if options.header is not False and _is_clear_header(
            following, rows[at + 2 :], used, options
        ):
            return at + 1
    return certain


def _may_be_data(titles: list[_Row], table: list[_Row], options: ReadOptions) -> bool:
    """Whether the lines that look like titles could be the table's own first rows."""
    titles = [row for row in titles if not _is_comment(row)]
    if not titles:
        return False
    header, *below = table
    values = {row.cells[0] for row in below if row.cells[0]}
    for row in titles:
        is_earlier_header = 1 < len(row.filled) < len(header.cells) > len(row.cells)
        if row.cells[0] in values or (is_earlier_header and {*row.filled} <= {*header.cells}):
            return True
    if _labels_numbers(header, below) or all(_labels_numbers(row, table) for row in titles):
        return False
    if options.names and _matches_names(options.names, header, below):
        return False
    # No number shows where the table starts, so the titles must stand out by themselves.
    widest = max(len(row.filled) for row in titles)
    if 2 * sum(len(row.filled) > widest for row in below) < len(below):
        return True
    is_set_apart = titles[-1].stop < header.start
    if len(titles) > 1:
        return not (is_set_apart and below)
    return not (is_set_apart or (widest == 1 and " " in titles[0].filled[0]))


def _is_clear_header(row: _Row, below: list[_Row], used: int, options: ReadOptions) -> bool:
    """Whether a row below a title is plainly the header."""
    names = row.filled
    if len(set(names)) < len(names) or len(names) < max(used - (not row.cells[0]), 2):
        return False
    if any(map(_is_number, names[:_SAMPLE_COLUMNS])):
        return False
    if options.names is not None and options.header is None:
        return _matches_names(options.names, row, below)
    return _labels_numbers(row, below) or not _has_repeated_cell(row, below)


def _matches_names(names: list[str], row: _Row, below: list[_Row]) -> bool:
    """Whether a row is a header that the given names repeat or replace."""
    if 2 * len({*map(fold, row.filled)} & {*map(fold, names)}) > len(names):
        return True
    words = [classify(cell, Notation(None))[0] == Kind.WORD for cell in row.filled]
    return all(words) and len(words) > 1 and _labels_numbers(row, below)


def _has_repeated_cell(row: _Row, below: list[_Row]) -> bool:
    """Whether a cell of a row recurs in its column, as values do and names do not."""
    return any(
        cell and cell == again
        for other in below
        if other.cells != row.cells
        for cell, again in zip(row.cells, other.cells, strict=False)
    )


def _is_header(rows: list[_Row], options: ReadOptions, where: str) -> bool:
    first, below = rows[0], rows[1:]
    if options.names is not None:
        return _matches_names(options.names, first, below)
    cells = first.filled[:_SAMPLE_COLUMNS]
    numbers = list(filter(_is_number, cells))
    rising = _rising_integers(numbers)
    if _labels_numbers(first, below):
        if rising or 2 * len(numbers) < len(cells):
            return True
    elif not numbers:
        if not _has_repeated_cell(first, below) and DEFAULT_MISSING.isdisjoint(cells):
            return True
    elif len(rising) < 2 or not (rising == [*range(len(rising))] or {*rising} <= _YEARS):
        return False
    raise DataError(f"{where}: this may be the header or a row of data; set `header`")


def _rising_integers(cells: list[str]) -> list[int]:
    """The cells' values if they are rising integers, as years or column numbers are."""
    numbers = [int(cell) for cell in cells if re.fullmatch("[0-9]{1,4}", cell)]
    is_rising = len(numbers) == len(cells) and all(a < b for a, b in pairwise(numbers))
    return numbers if is_rising else []
