"""Each rule of a policy, met through each algorithm that could get round it."""

import numpy as np
import pandas as pd
import pytest

from plait import testing
from plait.errors import PolicyError
from plait.policy import GUARDED, OPEN, Policy
from plait.task import load_algorithms

ALGORITHMS = load_algorithms()
PLAIN = {
    "describe": {"columns": ["a", "b"]},
    "glm": {"formula": "y ~ a + b"},
    "kmeans": {"k": 2, "columns": ["a", "b"]},
    "linalg": {"op": "cov", "columns": ["a", "b"]},
    "linear": {"loss": "squared", "label": "y", "features": ["a", "b"]},
    "pca": {"columns": ["a", "b"]},
}


@pytest.fixture
def table():
    rng = np.random.default_rng(3)
    table = pd.DataFrame(rng.normal(size=(40, 3)), columns=["a", "b", "y"])
    return table.assign(id=range(40), ward=["rare"] * 2 + ["east", "west"] * 19)


@pytest.fixture
def refusal(redis_url):
    """The rule by which a site refuses a job that an open site runs."""

    def run(name, params, parts, policy=GUARDED, **options):
        options |= {"sites": ["north", "south"][: len(parts)], "redis_url": redis_url}
        testing.run(ALGORITHMS[name], params, parts, policy=OPEN, **options)
        with pytest.raises(PolicyError, match=r"^site '(north|south)' refuses") as refused:
            testing.run(ALGORITHMS[name], params, parts, policy=policy, **options)
        return str(refused.value).split("`")[1]

    return run


@pytest.mark.parametrize("name", PLAIN)
def test_every_algorithm_heeds_the_rules_on_rows_columns_and_files(refusal, table, tmp_path, name):
    params = PLAIN[name]
    assert refusal(name, params, [table[:9]]) == "min_rows"
    assert refusal(name, params | {"where": "id < 9"}, [table]) == "min_rows"
    assert refusal(name, params, [table], Policy(columns=("a", "y"))) == "columns"
    hidden_condition = params | {"where": "id >= 0"}
    assert refusal(name, hidden_condition, [table], Policy(columns=("a", "b", "y"))) == "columns"
    table.to_csv(tmp_path / "t.csv", index=False)
    assert refusal(name, params, [tmp_path / "t.csv"], Policy(files=("other.csv",))) == "files"


@pytest.mark.parametrize("name", sorted(PLAIN.keys() - {"describe"}))
def test_every_model_heeds_the_rule_on_parameters(refusal, table, name):
    policy = Policy(max_parameters_per_row=0.01)
    assert refusal(name, PLAIN[name], [table], policy) == "max_parameters_per_row"


@pytest.mark.parametrize(
    ("name", "params", "rule"),
    [
        ("glm", {"formula": "y ~ ward"}, "min_level_count"),
        ("glm", {"formula": "y ~ I(id == 7)"}, "min_level_count"),
        ("glm", {"formula": "y ~ I(a * (id == 7))"}, "min_level_count"),
        ("glm", {"formula": "y ~ a", "weights": "id < 4"}, "min_rows"),
        ("linear", {"loss": "softmax", "label": "ward", "features": ["a"]}, "min_level_count"),
        ("linear", PLAIN["linear"] | {"solver": "sgd", "batch_size": 1}, "min_rows"),
        ("linalg", {"op": "min", "columns": ["a"]}, "row_level"),
        ("linalg", {"op": "max", "columns": ["a"], "axis": None}, "row_level"),
        ("linalg", {"op": "left_multiply", "columns": ["a"], "operand": [1] * 40}, "row_level"),
        ("linalg", {"op": "right_multiply", "columns": ["a"], "operand": [1]}, "row_level"),
        ("linalg", {"op": "tsmm", "columns": ["a"], "transposed": True}, "row_level"),
        ("kmeans", PLAIN["kmeans"] | {"init": "k-means++"}, "row_level"),
        ("mlp", {"label": "y", "features": ["a"], "hidden": 2, "epochs": 1}, "row_level"),
    ],
)
def test_what_would_single_out_rows_is_refused(refusal, table, name, params, rule):
    assert refusal(name, params, [table]) == rule


@pytest.mark.parametrize("name", ["linalg", "linear"])
def test_a_fit_across_the_columns_of_several_sites_is_refused(refusal, table, name):
    parts = [table[["a", "y"]], table[["b"]]]
    assert refusal(name, PLAIN[name], parts, axis="columns") == "row_level"


@pytest.mark.parametrize(
    "read",
    [
        {"header": True, "skip_rows": 7},
        {"separator": "|", "skip_rows": 7},
        {"encoding": "utf-16-le"},
    ],
    ids=str,
)
def test_read_options_cannot_make_column_names_of_a_row(refusal, table, tmp_path, read):
    text = table.to_csv(index=False)
    (tmp_path / "t.csv").write_text(text + "\n" * (len(text) % 2))
    assert refusal("inspect", {}, [tmp_path / "t.csv"], read=read) == "row_level"


def test_the_first_row_of_a_file_with_no_header_is_no_name_either(refusal, table, tmp_path):
    table[["a", "b"]].to_csv(tmp_path / "t.csv", index=False, header=False)
    for read in ({"header": True}, {"separator": ";"}):
        assert refusal("inspect", {}, [tmp_path / "t.csv"], read=read) == "row_level"


def test_options_that_only_spell_out_the_real_header_pass(table, tmp_path, redis_url):
    (tmp_path / "t.csv").write_text("Ward export\n" + table.to_csv(index=False, sep=";"))
    read = {"header": True, "skip_rows": 1, "separator": ";", "encoding": "latin-1"}
    options = {"read": read, "policy": GUARDED, "redis_url": redis_url}
    assert testing.run(ALGORITHMS["glm"], PLAIN["glm"], [tmp_path / "t.csv"], **options)["n"] == 40


def test_a_job_cannot_give_a_barred_column_an_allowed_name(refusal, table, tmp_path):
    table.to_csv(tmp_path / "t.csv", index=False)
    read = {"header": True, "names": ["c", "d", "a", "e", "f"]}
    parts, policy = [tmp_path / "t.csv"], Policy(columns=("a",))
    assert refusal("describe", {"columns": ["a"]}, parts, policy, read=read) == "columns"
