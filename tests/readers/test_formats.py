import datetime
import io
from typing import get_args

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from plait.errors import DataError
from plait.readers import MemorySource, as_source, read_sparse, read_table
from plait.readers.formats import FORMATS, FileFormat
from plait.readers.formats.typed import ArrayTable
from plait.spec.read import Format


def parquet(**columns):
    pl.DataFrame(columns).write_parquet(file := io.BytesIO())
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_parquet_columns_become_numbers_or_text(read):
    content = parquet(
        n=pl.Series([1, None], dtype=pl.Int8),
        x=[float("nan"), 2.5],
        flag=[True, False],
        digits=["1", "2"],
        level=pl.Series([" b", "a"], dtype=pl.Categorical),
        day=[datetime.date(2024, 1, 31), None],
        time=[datetime.datetime(2024, 1, 31), datetime.datetime(2024, 1, 31, 8, 30)],
        code=[2**53 + 1, 2**53],
        nothing=[None, None],
        **{"^odd.*$": [1.0, 2.0]},
    )
    assert read(content, "any name [1]") == {
        "n": [1, None],
        "x": [None, 2.5],
        "flag": [1, 0],
        "digits": ["1", "2"],
        "level": ["b", "a"],
        "day": ["2024-01-31", None],
        "time": ["2024-01-31", "2024-01-31 08:30:00"],
        "code": [str(2**53 + 1), str(2**53)],
        "nothing": [None, None],
        "^odd.*$": [1, 2],
    }


def test_options_apply_to_parquet_too(read):
    table = read(parquet(a=[-9.0, 1.0], b=[1.0, 2.5]), missing=[-9], types={"b": "text"})
    assert table == {"a": [None, 1], "b": ["1", "2.5"]}


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "f2", ">i8", "u1"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_matrices_read_in_any_layout(read, dtype, order):
    array = np.array([[1, 2], [3, 4], [5, 6]], dtype, order=order)
    assert read(npy(array), names=["a", "b"]) == {"a": [1, 3, 5], "b": [2, 4, 6]}


def test_npy_vectors_records_and_empty_matrices_read(read):
    assert read(npy(np.array([1.5, np.nan]))) == {"x1": [1.5, None]}
    assert read(npy(np.array([(1, "u")], [("a", "i4"), ("b", "U1")]))) == {"a": [1], "b": ["u"]}
    assert read(npy(np.zeros((0, 2)))) == {"x1": [], "x2": []}


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_matches_what_scikit_learn_wrote(tmp_path, zero_based):
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (50, 12)) * (rng.random((50, 12)) < 0.2) / 4
    y, path = rng.choice([-1, 1], 50), str(tmp_path / "train")
    dump_svmlight_file(x, y, path, zero_based=zero_based, comment="a note", query_id=range(50))
    names = [f"x{at + (not zero_based)}" for at in range(13)]
    matrix = read_sparse(as_source(path), [*names, "label"])
    np.testing.assert_array_equal(matrix.toarray(), np.column_stack([x, np.zeros(50), y]))
    assert matrix.nnz == np.count_nonzero(x) + 50


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (parquet(a=[1.0])[:-9], {}, "not a readable Parquet file"),
        (parquet(a=[[1.0]]), {}, "column 'a'.*List"),
        (parquet(a=[1.0, float("inf")]), {}, "row 2, column 'a': an infinite"),
        (npy(np.array([{}], object)), {}, "not a .npy file of numbers"),
        (npy(np.zeros((9, 9)))[:-8], {}, "cut short"),
        (npy(np.zeros(2)).replace(b"}", b" "), {}, "not a .npy file"),
        (npy(np.zeros((2, 2, 2))), {}, "1 or 2 dimensions"),
        (npy(np.zeros(2, complex)), {}, "real numbers"),
        (npy(np.zeros((2, 2))), {"names": ["a"]}, "1 names for 2 columns"),
        ("1 1:1\n\n1 2:1 2:3\n", {}, "line 3: an index is given twice"),
        ("1 1:1\n1 2:1 3:x\n", {}, "line 2: a feature must be"),
        ("1 1:1\n2:1\n", {"format": "libsvm"}, "line 2: a line must start"),
        ("1 99999999999:1\n", {}, "line 1: an index is past"),
    ],
    ids=range(13),
)
def test_a_damaged_or_unfit_file_is_refused(read, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    "table",
    [
        {"a": [1, 2.5, None], "b": ["u", None, "v"]},
        {"a": np.array([1, 2.5, np.nan]), "b": np.array(["u", "", "v"])},
        [{"a": 1, "b": "u"}, {"a": "2.5"}, {"B ": None, "b": "v"}],
        pd.DataFrame({"a": [1, 2.5, None], "b": pd.Categorical(["u", None, "v"])}),
        pl.DataFrame({"b": ["u", None, "v"], "a": [1, 2.5, None]}, strict=False),
    ],
)
def test_tables_in_memory_read_as_the_types_asked_for(table):
    frame = read_table(MemorySource(table, "here"), types={"A": "number", "b": "text"})
    assert frame.to_dict(as_series=False) == {"A": [1, 2.5, None], "b": ["u", None, "v"]}


def test_an_empty_libsvm_file_has_no_rows(read):
    assert read("# nothing yet\n", format="libsvm") == {"label": []}


def test_a_sparse_matrix_in_memory_stays_sparse():
    source = MemorySource(sparse.eye_array(3, 1_000_000), "here")
    assert read_sparse(source, ["x2", "x1000000"]).toarray().tolist() == [[0, 0], [1, 0], [0, 0]]


def test_a_column_that_is_asked_for_must_be_there_and_fit():
    source = MemorySource({"weight": ["1", "heavy"]}, "here")
    with pytest.raises(DataError, match="no column 'wieght'; did you mean 'weight'"):
        read_table(source, types={"wieght": "number"})
    with pytest.raises(DataError, match="row 2, column 'weight': not a number"):
        read_table(source, types={"weight": "number"})


def test_every_format_that_a_job_may_name_has_an_entry():
    assert set(FORMATS) == set(get_args(Format))


def test_a_new_format_needs_only_its_entry(read, monkeypatch):
    def open_digits(path, options, where):
        digits = np.array([int(digit) for digit in path.read_text().removeprefix("DIGITS")])
        return ArrayTable(digits, options.names, where)

    monkeypatch.setitem(FORMATS, "digits", FileFormat(open_digits, (b"DIGITS",)))
    assert read("DIGITS314", names=["d"]) == {"d": [3, 1, 4]}


@pytest.mark.parametrize("word", ["µg", "5°", "£5", "Größe", "Åsa", "çà", "José 5€"])
@pytest.mark.parametrize("rows_above", [0, 50_000])
def test_a_lone_western_word_is_never_read_as_another_script(read, word, rows_above):
    content = "n,unit\n" + "1,mg\n" * rows_above + f"2,{word}\n"
    assert read(content.encode("cp1252"))["unit"][-1] == word


def test_content_overrides_a_files_name_and_a_byte_order_mark_the_option(read):
    assert read("a\né\n", "plain.csv.gz") == {"a": ["é"]}
    assert read("a\né\n".encode("utf-8-sig"), encoding="cp1251") == {"a": ["é"]}
