import pytest
from pydantic import ValidationError

from plait.errors import DataError
from plait.spec.read import ReadOptions


@pytest.fixture
def column(read):
    def column(cells, **options):
        return read("v,n\n" + "".join(f"{cell},1\n" for cell in cells), **options)["v"]

    return column


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "1.0", ".7", "+2", "1e3", "5."], [1, 1, 0.7, 2, 1000, 5]),
        (["1", "NA", "", "n/a", "NaN", "None", "#N/A"], [1, *[None] * 6]),
        (["None", "Mild", "NA", ""], ["None", "Mild", None, None]),
        (["001", "01", "1"], ["001", "01", "1"]),
        (["02134", *["90210"] * 30], ["02134", *["90210"] * 30]),
        (["9007199254740993", "9007199254740992"], ["9007199254740993", "9007199254740992"]),
        (["TRUE", "false", "True", ""], [1, 0, 1, None]),
        (["a", "b", "c", "1.0", "1"], ["a", "b", "c", "1", "1"]),
        (["2024-01-31", "2024-02-01"], ["2024-01-31", "2024-02-01"]),
        (["", ""], [None, None]),
    ],
)
def test_a_column_gets_the_type_of_its_cells(column, cells, expected):
    assert column(cells) == expected


def test_a_column_that_starts_empty_gets_its_real_type(column):
    assert column([*[""] * 100_000, "2.5"])[-2:] == [None, 2.5]
    assert column([*[""] * 100_000, "late"])[-2:] == [None, "late"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "secret"], "line 4, column 'v': not a number.*`missing`"),
        (["?", "?", "?", "2"], "line 2, column 'v': not a number, like 2 more"),
        (["<0.5", "<0.5", "2"], "line 2, column 'v': not a number"),
        (["1", "2", "10²"], "line 4, column 'v': not a number"),
        (["1", "-inf"], "line 3, column 'v': an infinite number"),
        (["1", "1e999"], "line 3, column 'v': an infinite number"),
        ([*map(str, range(40)), "07"], "line 42, column 'v': a leading zero.*`types"),
        (["001", "250.1"], "line 2, column 'v': a leading zero.*`types"),
        (["2024-01-31", "31/01/2024"], "line 3, column 'v': a date"),
    ],
)
def test_a_stray_cell_is_an_error_that_does_not_quote_it(column, cells, message):
    with pytest.raises(DataError, match=message) as caught:
        column(cells)
    assert "secret" not in str(caught.value)


def test_declared_types_win(column):
    assert column(["1", "2.0", "3+"], types={"V": "category"}) == ["1", "2", "3+"]
    assert column(["01", "001"], types={"v": "float"}) == [1, 1]
    with pytest.raises(DataError, match="line 2, column 'v': not a number"):
        column(["a", "b"], types={"v": "number"})


def test_missing_markers_apply_by_column_and_numbers_match_by_value(read):
    table = read("a,b\n0,0.0\n?,5\n-9,?\n", missing={"*": ["?"], "b": [0]})
    assert table == {"a": [0, None, -9], "b": [None, 5, None]}


def test_a_marker_of_zero_leaves_false_alone(column):
    assert column(["false", "true"], missing=[0]) == [0, 1]


def test_given_markers_replace_the_usual_ones_in_text_only(read):
    assert read("a,b\nNA,NA\nCH,1\n", missing=[]) == {"a": ["NA", "CH"], "b": [None, 1]}


@pytest.mark.parametrize(
    "options",
    [
        {"separator": "::"},
        {"encoding": "klingon"},
        {"encoding": "rot13"},
        {"types": {"a": "nubmer"}},
        {"names": ["a", "a"]},
        {"names": []},
    ],
)
def test_senseless_options_are_refused(options):
    with pytest.raises(ValidationError, match=next(iter(options))):
        ReadOptions(**options)
