"""Workbooks: xlsx, xls and ods. Titles and the header are found as in a sheet saved as CSV."""

import csv
import io
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from plait.errors import DataError
from plait.readers.formats.extras import import_library
from plait.readers.formats.layout import TextLayout, detect_layout, is_totals, name_header
from plait.readers.formats.table import choose_name
from plait.readers.formats.values import Column, ValueTable, spell
from plait.spec.read import ReadOptions
from plait.spec.strict import listed

_SAMPLE_ROWS = 100

Rows = dict[int, list[Any]]
"""The rows that are not blank, by their number in the sheet. An empty cell is None."""


def open_excel(path: Path, options: ReadOptions, where: str) -> ValueTable:
    """The sheet that the options name, or else the only one that holds a table."""
    sheet, rows = _read_sheet(path, options.sheet, where)
    where = f"{where}, sheet {sheet!r}"
    layout = _detect_layout(rows, options, where)
    numbers = [number for number in rows if number > layout.data_start] if layout else []
    del numbers[max(len(numbers) - (options.skip_footer or 0), 0) :]
    body = [rows[number] for number in numbers]
    if options.skip_footer is None and _ends_with_totals(body):
        raise DataError(
            f"{where}, row {numbers[-1]}: this looks like a row of totals; "
            "set `skip_footer` to 1 to leave it out, or to 0 to keep it"
        )
    if options.skip_footer is None and (notes := _count_footnotes(numbers, body)):
        raise DataError(
            f"{where}, row {numbers[-notes]}: this looks like a note below the table; "
            f"set `skip_footer` to {notes} to leave it out, or to 0 to keep it"
        )
    columns = [Column() for _ in range(layout.width if layout else 0)]
    for column, cells in zip(columns, zip(*body, strict=True), strict=False):
        column.extend(cells)
    detected = {
        "format": "excel",
        "sheet": sheet,
        "header": bool(layout and layout.header),
        "skip_rows": layout.skipped if layout else 0,
    }
    positions = {}
    if layout:
        positions = name_header(layout, options.names, f"{where}, row {layout.skipped + 1}")
    table = ValueTable(columns, positions, numbers, options, where, detected)
    table.has_forced_names = _is_forced_header(rows, layout, options)
    return table


def _read_sheet(path: Path, wanted: str | None, where: str) -> tuple[str, Rows]:
    calamine = import_library("python_calamine", where)
    try:
        # Given a stream, the library goes by the content and not by the file's ending.
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            sheets = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
            names = [s.name for s in sheets if s.visible == calamine.SheetVisibleEnum.Visible]
            if wanted is not None:
                names = [choose_name("sheet", wanted, [sheet.name for sheet in sheets], where)]
            found = {name: _rows(book.get_sheet_by_name(name)) for name in names}
    except calamine.PasswordError:
        raise DataError(f"{where}: the workbook has a password; save a copy without") from None
    except BaseException as error:
        # The library's messages may quote cells. A panic in it is no `Exception`.
        if isinstance(error, DataError | MemoryError | KeyboardInterrupt | SystemExit):
            raise
        raise DataError(
            f"{where}: not a readable xlsx, xls or ods workbook, or cut short"
        ) from None
    filled = [name for name, rows in found.items() if rows]
    tables = [name for name in filled if _is_table(found[name])] or filled or names[:1]
    if len(tables) != 1:
        raise DataError(f"{where}: set `sheet` to one of {listed([s.name for s in sheets])}")
    return tables[0], found[tables[0]]


def _rows(sheet: Any) -> Rows:
    if sheet.start is None:
        return {}
    top, left = sheet.start
    grid = sheet.to_python()
    # Cells that are merged down a column show one value in each of their rows.
    for (first, column), (last, last_column) in sheet.merged_cell_ranges or []:
        if column == last_column and 0 <= column - left < len(grid[0]) and first >= top:
            for row in grid[first - top + 1 : last - top + 1]:
                row[column - left] = grid[first - top][column - left]
    rows = {}
    for number, row in enumerate(grid, top + 1):
        row[:] = [None if type(cell) is str and not cell.strip() else cell for cell in row]
        if row.count(None) < len(row):
            rows[number] = row
    return rows


def _filled(row: Sequence[Any]) -> list[Any]:
    return [cell for cell in row if cell is not None]


def _is_table(rows: Rows) -> bool:
    """Whether a sheet has more than lines of text, as a cover page has."""
    is_wide = (len(_filled(row)) > 1 for row in rows.values())
    has_values = (not isinstance(_filled(row)[0], str) for row in rows.values())
    return any(is_wide) or sum(has_values) > 1


def _detect_layout(rows: Rows, options: ReadOptions, where: str) -> TextLayout | None:
    """Line n of the sample is row n of the sheet."""
    skipped = options.skip_rows or 0
    sample, last = io.StringIO(), 0
    for number in islice((number for number in rows if number > skipped), _SAMPLE_ROWS):
        sample.write("\n" * (number - last - 1))
        cells = [" ".join(spell(cell).split()) for cell in rows[number]]
        csv.writer(sample, lineterminator="\n").writerow(cells)
        last = number
    own = options.model_copy(update={"separator": ",", "quote": '"'})
    return detect_layout(sample.getvalue().encode(), own, where, unit="row")


def _is_forced_header(rows: Rows, layout: TextLayout | None, options: ReadOptions) -> bool:
    """Whether options made a header of a row that would not be one without them."""
    if options.names or not (layout and layout.header):
        return False
    try:
        return _detect_layout(rows, ReadOptions(), "") != layout
    except DataError:
        return True


def _ends_with_totals(body: list[list[Any]]) -> bool:
    if len(body) < 3:
        return False
    # A sum that no spreadsheet program has computed yet is an empty cell.
    label, *others = [spell(cell).strip() for cell in _filled(body[-1])]
    is_total = len(body[-1]) > 1 and is_totals([label, *(others or ["0"])])
    return is_total and not any(label in row for row in body[:-1])


def _count_footnotes(numbers: list[int], body: list[list[Any]]) -> int:
    """How many last rows hold a single text, if a blank row parts them from fuller rows."""
    count = 0
    while count < len(body) and [*map(type, _filled(body[-1 - count]))] == [str]:
        count += 1
    if not 0 < count < len(body) or len(_filled(body[-1 - count])) < 2:
        return 0
    return count if numbers[-count] - numbers[-count - 1] > 1 else 0
