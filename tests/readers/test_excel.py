"""Workbooks give the table that a person sees in them."""

import sys
from datetime import date, datetime

import pytest

from plait.errors import DataError, PolicyError
from tests.support.summaries import guarded_names
from tests.support.workbooks import ods, xls, xlsx

ROWS = [
    ["id", "weight", "seen", "smokes", "town"],
    ["001", 70.123456789012, date(2024, 1, 31), True, "Zürich"],
    ["002", None, datetime(2024, 2, 1, 8, 30), False, 'the "old" town, east'],
    ["010", 1.234, None, True, None],
]
TABLE = {
    "id": ["001", "002", "010"],
    "weight": [70.123456789012, None, 1.234],
    "seen": ["2024-01-31", "2024-02-01 08:30:00", None],
    "smokes": [1, 0, 1],
    "town": ["Zürich", 'the "old" town, east', None],
}
every_kind = pytest.mark.parametrize("save", [xlsx, xls, ods])


def column(*cells):
    return xlsx({"S": [["n", "v"], *([1, cell] for cell in cells)]})


@every_kind
def test_cells_keep_their_values_whatever_the_files_name(read, save):
    assert read(save({"Patients": ROWS}), "export.csv") == TABLE


@every_kind
def test_titles_margins_blank_rows_and_a_cover_sheet_are_left_out(read, save):
    rows = [[], ["Visits in 2024"], ["Exported on", date(2025, 1, 2)], [], *ROWS[:2], [], *ROWS[2:]]
    sheets = {
        "Cover": [["A study"], ["Do not share"]],
        "Data": [[None, *r] for r in rows],
        "S3": [],
    }
    assert read(save(sheets)) == TABLE


@every_kind
def test_one_of_several_tables_must_be_named(read, save):
    book = save({"Codes": [["code", "means"], [1, "yes"]], "2024": ROWS, "Labs": ROWS[:2]})
    assert read(book, sheet=2024) == TABLE
    assert read(book, sheet="labs ")["id"] == ["001"]
    with pytest.raises(DataError, match="set `sheet` to one of Codes, 2024, Labs"):
        read(book)
    with pytest.raises(DataError, match="no sheet 'Lab'; known: Codes, 2024, Labs"):
        read(book, sheet="Lab")


def test_a_hidden_sheet_does_not_count_and_merged_cells_fill_their_rows(read):
    def change(book):
        book["Lists"].sheet_state = "hidden"
        book["S"].merge_cells("A2:A3")

    rows = [["arm", "age"], ["drug", 61], [None, 47], [None, 35]]
    assert read(xlsx({"S": rows, "Lists": ROWS}, change))["arm"] == ["drug", "drug", None]


def test_dates_of_a_workbook_that_counts_from_1904(read):
    book = xlsx({"S": ROWS}, lambda book: setattr(book, "epoch", datetime(1904, 1, 1)))
    assert read(book) == TABLE


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        ([1.234, "2.5", " 3 ", "NA"], {}, [1.234, 2.5, 3, None]),
        ([1.234, "2,5", "1.000,5"], {}, [1.234, 2.5, 1000.5]),
        ([1.234, "2,5"], {"decimal": ","}, [1.234, 2.5]),
        ([1.234, 5], {"decimal": ",", "separator": ";", "encoding": "cp1250"}, [1.234, 5]),
        ([1, "?", -99], {"missing": ["?", -99]}, [1, None, None]),
        ([1, 2.5, "a", "b", "c"], {}, ["1", "2.5", "a", "b", "c"]),
        ([date(2024, 2, 1), "3.2.2024"], {"date_format": "%d.%m.%Y"}, ["2024-02-01", "2024-02-03"]),
    ],
)
def test_text_among_numbers_or_dates_is_read_as_in_a_csv(read, cells, options, values):
    assert read(column(*cells), **options)["v"] == values


def test_a_message_gives_the_sheets_own_row_and_no_cell(read):
    book = xlsx({"Labs": [[], ["Some title"], ["n", "v"], [1, 2], [], [1, "<5"], [1, 3]]})
    with pytest.raises(DataError, match="sheet 'Labs', row 6, column 'v': not a number") as error:
        read(book)
    assert "<5" not in str(error.value)


@pytest.mark.parametrize(
    ("footer", "message"),
    [
        ([["Total", 71.3]], "row 5: this looks like a row of totals"),
        ([["Total", "=SUM(B2:B4)"]], "row 5: this looks like a row of totals"),
        ([[], ["Source: the registry"]], "row 6: this looks like a note"),
    ],
)
def test_a_footer_is_not_taken_for_a_row(read, footer, message):
    with pytest.raises(DataError, match=message):
        read(book := xlsx({"S": ROWS + footer}))
    assert read(book, skip_footer=1) == TABLE


def test_options_cannot_make_a_row_of_data_into_names_under_guarded(tmp_path):
    def names(rows, **options):
        (path := tmp_path / "book.xlsx").write_bytes(xlsx({"S": rows}))
        return guarded_names(path, options)

    assert names([["A title"], *ROWS], skip_rows=1, sheet="S") == ROWS[0]
    for rows, options in [(ROWS, {"skip_rows": 1}), (ROWS[1:], {})]:
        with pytest.raises(PolicyError, match="column names from a line that may be data"):
            names(rows, header=True, **options)


@every_kind
def test_a_damaged_workbook_is_refused(read, save):
    book = save({"S": ROWS})
    with pytest.raises(DataError, match=r"^data.csv: not a readable xlsx, xls or ods workbook"):
        read(book[: len(book) // 2])


def test_a_missing_library_is_named_with_the_command_that_installs_it(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(DataError, match="run `pip install python-calamine`"):
        read(xlsx({"S": ROWS}))
