import datetime
import io
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from plait.errors import DataError
from plait.readers import as_source, read_table
from plait.readers.types.dates import read_dates
from plait.spec.read import ReadOptions

SAMPLES = Path(__file__).with_name("samples")
FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%m-%d-%Y", "%d %b %Y"]
FORMATS += ["%B %d, %Y", "%d%b%Y", "%A, %d %B %Y", "%Y-%b-%d"]


@pytest.fixture
def dates(read):
    def dates(cells, **options):
        rows = "".join(f'1,"{cell}"\n' for cell in cells)
        return read("n,v\n" + rows, types={"v": "date"}, **options)["v"]

    return dates


@settings(max_examples=200, derandomize=True)
@given(
    days=st.lists(st.dates(datetime.date(1000, 1, 1)), min_size=1, max_size=4),
    format=st.sampled_from(FORMATS),
)
def test_dates_are_read_rightly_or_found_ambiguous(days, format):
    cells, expected = [day.strftime(format) for day in days], [str(day) for day in days]
    assert read_dates(cells, format).spellings == expected
    has_numbers_first = format[1] in "dm" and format[4] in "dm"
    is_clear = any(day.day > 12 for day in days) or all(day.day == day.month for day in days)
    if is_clear or not has_numbers_first:
        assert read_dates(cells).spellings == expected
    else:
        with pytest.raises(ValueError, match="set `date_format`"):
            read_dates(cells)


def test_one_instant_has_one_spelling(dates):
    cells = ["2024-01-31T18:30:00Z", "2024-02-01 00:00+05:30", "2024-01-31 13:30:00.000-0500"]
    cells += ["Jan 31, 2024 6:30 PM", "31JAN2024:18:30:00"]
    assert dates(cells) == ["2024-01-31 18:30:00"] * 5
    assert dates(["1/31/2024 12:00 AM", "", "1/2/2024 0:00:01.50"]) == [
        "2024-01-31",
        None,
        "2024-01-02 00:00:01.5",
    ]


def test_a_stated_format_settles_what_the_cells_cannot(dates):
    cells = ["01/02/2024", "01/02/2024 8:30", "2024-03-04"]
    expected = ["2024-02-01", "2024-02-01 08:30:00", "2024-03-04"]
    assert dates(cells, date_format="%d/%m/%Y") == expected
    assert dates(["01/02/24"], date_format={"V": "%m/%d/%y"}) == ["2024-01-02"]
    assert dates(["20240131"], date_format="%Y%m%d") == ["2024-01-31"]


def test_a_marker_matches_a_date_however_it_is_written(dates):
    assert dates(["31.12.9999", "13.01.2024"], missing=["9999-12-31"]) == [None, "2024-01-13"]


@pytest.mark.parametrize(
    ("cells", "format", "message"),
    [
        (["01.01.2024", "01.02.2024"], None, r"line 3.*`date_format` to '%d\.%m\.%Y' or"),
        (["13/01/2024", "01/02/2024", "01/13/2024"], None, "line 4.*month first, below.*day first"),
        (["13.01.2024", "01/02/2024"], None, "line 3.*day or the month"),
        (["2024-02-01", "13/01/2024"], None, "line 3.*does not start with the year"),
        (["25/12/23"], None, "line 2.*two-digit year"),
        (["25-Dec-23"], None, "line 2.*two-digit year"),
        (["2024-01-31", "2023-02-29"], None, "line 3.*not a date"),
        (["2024-01-31", "secret"], None, "line 3.*not a date"),
        (["2024-01-31 08:30 CET"], None, "line 2.*not a date"),
        (["45322"], None, "line 2.*serial numbers"),
        (["01/13/2024"], "%d/%m/%Y", "line 2.*not a date of the `date_format`"),
        (["2024111"], "%Y%m%d", "line 2.*not a date of the `date_format`"),
    ],
)
def test_a_doubtful_date_is_an_error_with_its_place(dates, cells, format, message):
    with pytest.raises(DataError, match=message) as caught:
        dates(cells, date_format=format)
    assert cells[-1] not in str(caught.value)


@pytest.mark.parametrize("format", ["dd/mm/yyyy", "%d/%M/%Y", "%Y", "%d%d%m%Y", {"a": "%Q"}])
def test_a_format_must_give_a_whole_date(format):
    with pytest.raises(ValidationError, match="day, month and year"):
        ReadOptions(date_format=format)


def test_old_timestamps_keep_years_that_nanoseconds_cannot_count():
    table = read_table(as_source(SAMPLES / "int96.parquet"))
    assert table["end"].to_list() == ["9999-12-31", "1500-01-01", "2024-01-31 08:30:00"]


def test_timestamps_of_any_zone_are_read_in_utc(read):
    expected = ["2024-01-31 18:30:00"]
    assert (
        read_table(as_source(SAMPLES / "odd-columns.parquet"), {"at": "text"})["at"].to_list()
        == expected
    )
    times = pl.Series([datetime.datetime(2024, 1, 31, 19, 30)]).dt.replace_time_zone(
        "Europe/Zurich"
    )
    times.to_frame("at").write_parquet(file := io.BytesIO())
    assert read(file.getvalue()) == {"at": expected}


@pytest.mark.parametrize("name", ["wide", "bytes"])
def test_a_column_that_cannot_be_read_fails_only_its_own_use(name):
    source = as_source(SAMPLES / "odd-columns.parquet")
    with pytest.raises(DataError, match=f"column '{name}': cannot be read"):
        read_table(source, {"x": "text", name: "text"})
    assert read_table(source, {"x": "number"})["x"].to_list() == [1.5]
