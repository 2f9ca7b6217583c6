from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from plait.errors import InputError
from plait.readers import as_source
from plait_worker.site_database import SiteDatabase
from plait_worker.task.ledger import Ledger
from plait_worker.task.row_sets import RowSet, tag_people, tag_texts


def row_set(numbers, by_people=False):
    """Rows with equal numbers are equal, and three numbers in a row are one person."""
    texts = pl.Series(map(str, numbers), dtype=pl.String)
    ids = pl.Series((str(number // 3) for number in numbers), dtype=pl.String)
    return RowSet.of(
        tag_texts([texts], b"salt"), tag_people(ids, b"salt") if by_people else None, {}
    )


@given(st.lists(st.integers(0, 12)), st.lists(st.integers(0, 12)))
def test_the_difference_counts_equal_rows_as_often_as_they_occur(first, second):
    differing = (Counter(first) - Counter(second)) + (Counter(second) - Counter(first))
    assert row_set(first).difference(row_set(second)) == differing.total()
    people = {number // 3 for number in differing}
    assert row_set(first, True).difference(row_set(second, True)) == len(people)


def test_the_ledger_outlives_its_worker_and_a_change_of_unit(tmp_path):
    def restarted():
        (database := SiteDatabase(tmp_path, "ash")).create()
        return Ledger(database)

    assert restarted().salt == restarted().salt
    assert restarted().enter(b"1", "j1", [row_set(range(90))], 10) is None
    assert restarted().enter(b"2", "j2", [row_set(range(81))], 10).job == "j1"
    assert restarted().enter(b"3", "j3", [row_set(range(89), by_people=True)], 10).job == "j1"
    assert restarted().enter(b"4", "j4", [row_set(range(80))], 10) is None


def test_no_rows_and_a_few_rows_are_too_close(tmp_path):
    (database := SiteDatabase(tmp_path, "ash")).create()
    assert Ledger(database).enter(b"1", "j1", [row_set([])], 10) is None
    assert Ledger(database).enter(b"2", "j2", [row_set([5])], 10).job == "j1"


@pytest.mark.parametrize(
    "kind", [np.array, csr_array, lambda x: pl.DataFrame(x).with_columns(nested=pl.lit([1]))]
)
def test_each_kind_of_table_tells_its_rows_apart(kind):
    def rows(x):
        return RowSet.of(tag_texts(as_source(kind(x)).open().row_texts(), b""), None, {})

    x = np.random.default_rng(0).normal(size=(30, 3))
    assert rows(x[:20]).difference(rows(x[:1:-1].copy())) == 12


def test_a_folder_that_cannot_be_written_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--state"):
        SiteDatabase(tmp_path / "file/state", "ash").create()
