import numpy as np
import pandas as pd
import pytest

from plait.api.tables import result_table
from plait.errors import InputError
from plait.task import load_algorithms
from plait.testing import run

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"count": RNG.normal(size=60), "x": RNG.normal(size=60), "g": [*"abc"] * 20})


def table_of(algorithm, name=None, **params):
    result = run(load_algorithms(algorithm)[algorithm], params, [DATA])
    return result_table(algorithm, result, name), result


def test_a_description_has_a_row_for_each_group_column_and_level():
    table, _ = table_of("describe", columns=["x", "g"], by="g")
    means = table.filter(column="x").select("group", "mean").rows()
    expected = {None: DATA.x.mean(), **DATA.groupby("g").x.mean()}
    assert dict(means) == pytest.approx(expected)
    levels = table.filter(table["group"].is_null(), column="g")
    assert levels.select("level", "level_count").rows() == [("a", 20), ("b", 20), ("c", 20)]


def test_a_column_of_the_data_does_not_overwrite_one_of_the_table():
    table, result = table_of("kmeans", k=2, columns=["count", "x"])
    assert table.columns == ["cluster", "count", "count_", "x"]
    assert table["count"].sum() == 60
    assert table["count_"].to_list() == [center[0] for center in result["centers"]]


@pytest.mark.parametrize(
    ("algorithm", "params", "columns", "rows"),
    [
        ("glm", {"formula": "x ~ g"}, ["term", "estimate"], 3),
        ("linear", {"label": "x", "loss": "squared"}, ["term", "estimate"], 5),
        ("linear", {"label": "g", "loss": "softmax"}, ["class", "term"], 9),
        ("pca", {"columns": ["count", "x"]}, ["component", "explained_variance"], 2),
        ("linalg", {"op": "cov", "columns": ["count", "x"]}, ["column_0", "column_1"], 2),
        ("inspect", {}, ["name", "type"], 3),
    ],
)
def test_each_algorithm_has_a_main_table(algorithm, params, columns, rows):
    table, _ = table_of(algorithm, **params)
    assert (table.columns[:2], table.height) == (columns, rows)


def test_tables_are_found_by_their_shape():
    result = {
        "n": 3,
        "curves": {"a": [{"time": 1, "at": None}], "b": [{"time": 1.5, "at": 2}]},
        "groups": {"a": {"n": 5, "terms": [{"term": "x"}, {"term": "z"}]}, "b": None},
        "test": {"df": 1, "p_value": 0.5},
    }
    assert result_table("mine", result).rows() == [("a", 1.0, None), ("b", 1.5, 2)]
    groups = result_table("mine", result, "groups").rows()
    assert groups == [("a", 5, "x"), ("a", 5, "z"), ("b", None, None)]
    medians = result_table("mine", {"medians": {"a": 2.5, "b": None}}, "medians")
    assert medians.rows() == [("a", 2.5), ("b", None)]
    assert result_table("mine", result, "test").to_dicts() == [result["test"]]
    assert result_table("mine", {"n": 3, "w": [1, 2]}).to_dicts() == [{"n": 3}]
    assert result_table("mine", {"r": [{"v": "a"}, {"v": [1]}]})["v"].to_list() == ["a", "[1]"]
    with pytest.raises(InputError, match="no table 'curve'; did you mean 'curves'"):
        result_table("mine", result, "curve")
