"""JSON Lines, and the other ways in which programs save a list of objects."""

import gzip
import json

import pytest

from plait.errors import DataError, PolicyError
from tests.support.summaries import guarded_names

ROWS = [
    {"id": 2**53 + 1, "dose": 1.234, "ok": True, "at": {"town": "Zürich", "zip": "0800"}},
    {"dose": "2.5", "id": 7, "ok": None, "at": None},
    {"id": 8, "Dose": float("nan"), "ok": False, "late": "yes"},
]
TABLE = {
    "id": [str(2**53 + 1), "7", "8"],
    "dose": [1.234, 2.5, None],
    "ok": [1, None, 0],
    "at.town": ["Zürich", None, None],
    "at.zip": ["0800", None, None],
    "late": [None, None, "yes"],
}
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").strip().encode("utf-16"),
        gzip.compress(LINES.encode("utf-8-sig")),
        json.dumps(ROWS),
        f"```json\n// exported today\n{LINES}```",
        json.dumps(ROWS, indent=2),
        "".join(json.dumps(row, indent=2) for row in ROWS),
    ],
    ids=["lines", "windows", "gzip", "array", "copied", "indented array", "indented objects"],
)
def test_objects_become_rows_and_their_keys_columns(read, content):
    table = read(content, "export")
    assert (table, list(table)) == (TABLE, list(TABLE))


def test_a_late_key_and_a_late_fault_are_found_in_a_long_file(read):
    rows = [{"n": n, "note": "x" * 20} for n in range(110_000)]
    text = "".join(json.dumps(row, indent=0) + "\n" for row in [*rows, {"n": 0.5, "late": 1}])
    table = read(text)
    assert (table["n"], table["late"]) == ([*range(110_000), 0.5], [None] * 110_000 + [1])
    with pytest.raises(DataError, match="line 440001: not a JSON object"):
        read(text[:-5])


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ('{"v": "secret\n{"v": 3}', "line 3: not a JSON object"),
        ('"secret"', "line 3: not a JSON object"),
        ('{"v": 1, "v": "secret"}', "line 3: an object has the same key twice"),
        ('{"v": ["secret"]}', "line 3, column 'v': a list or binary value"),
        ('{"v": "secret"}', "line 3, column 'v': not a number"),
        ('[{"v": 2},', "line 3: the array is not closed"),
        ('{"v": "\\ud800"}', "half of a Unicode character"),
    ],
)
def test_a_fault_is_refused_with_its_line_and_not_its_value(read, rest, message):
    with pytest.raises(DataError, match=message) as error:
        read('{"v": 1}\n\n' + rest)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("options", [{"format": "csv"}, {"format": "csv", "quote": "none"}])
def test_a_first_object_cannot_be_read_as_a_header_under_guarded(tmp_path, options):
    (path := tmp_path / "t").write_text('{"name":"Ann","age":61}\n{"name":"Bo","age":47}\n')
    with pytest.raises(PolicyError, match="column names from a line that may be data"):
        guarded_names(path, options)


def test_a_comma_before_a_closing_bracket_is_named(read):
    with pytest.raises(DataError, match=r"line 2: .* no comma before a closing bracket"):
        read('{"a": 1}\n{"a": 2,}\n')
