import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import yaml

from plait import algorithm
from plait.algorithms.describe import describe
from plait.algorithms.evaluate import evaluate
from plait.algorithms.glm import glm
from plait.errors import InputError
from plait.fields import Params
from plait.predict import input_columns, load_model, predict
from plait.testing import run
from tests.support.admissions import DERIVE, patients, with_derived

TABLES = [patients(80, seed) for seed in range(2)]
POOLED = with_derived(pd.concat(TABLES, ignore_index=True))
FORMULA = {"formula": "event ~ age + bmi + smoker", "family": "binomial"}


@algorithm("rows", params=Params)
def rows(task, params):
    """Every part's rows, as a user's algorithm sees them."""
    parts = task.data.reveal("rows", task.data.frame(task.data.names).to_dict(as_series=False))
    return {name: [v for part in parts for v in part.get(name, [])] for name in task.data.names}


def seen(table, read=None, dataset=None, **steps):
    return run(rows, parts=[table], harmonise=[steps], read=read, derive=dataset)


@pytest.fixture
def csv(tmp_path):
    def write(text):
        (tmp_path / "a.csv").write_text(text)
        return tmp_path / "a.csv"

    return write


def test_the_steps_apply_in_order():
    table = {"Gewicht": [2000, 4000], "s": ["J", "N"]}
    found = seen(
        table,
        rename={"gewicht": "weight", "s": "smoker"},
        recode={"smoker": {"J": "yes", "N": "no"}},
        derive={"grams": "weight", "weight": "weight / 1000", "heavy": "weight > 3"},
        dataset={"Weight": "weight + 1", "both": "heavy and smoker == 'no' and WEIGHT == 5"},
    )
    assert found == {
        "weight": [3, 5],
        "smoker": ["yes", "no"],
        "grams": [2000, 4000],
        "heavy": [0, 1],
        "both": [0, 1],
    }


def test_two_columns_can_swap_names_and_options_follow_the_new_ones():
    found = seen({"a": [1, 9], "b": [9, 2]}, {"missing": {"a": [9]}}, rename={"a": "b", "b": "a"})
    assert found == {"b": [1, 9], "a": [None, 2]}


@pytest.mark.parametrize(
    ("cells", "codes", "expected"),
    [
        ("1 2.0 9 NA", {1: "m", 2: "f"}, ["m", "f", "9", None]),
        ("1 2 1", {1: 2, 2: 1}, [2, 1, 2]),
        ("M F ?", {"M": 1, "F": 0, "?": None}, [1, 0, None]),
        ("7,5 <5 999,0", {"<5": 2.5, 999: None}, [7.5, 2.5, None]),
        ("01 1 02", {"01": "a", "02": "b"}, ["a", "1", "b"]),
        ("E1 V2 2.50 none", {"none": None}, ["E1", "V2", "2.50", None]),
        ("TRUE FALSE", {"true": "yes", "false": "no"}, ["yes", "no"]),
        ("x y", {"x": "NA"}, ["NA", "y"]),
    ],
)
def test_recode_replaces_the_listed_values_at_once(csv, cells, codes, expected):
    path = csv("n;v\n" + "".join(f"1;{cell}\n" for cell in cells.split()))
    assert seen(path, recode={"v": codes})["v"] == expected


def test_yamls_bare_yes_and_no_do_not_pass_in_silence():
    with pytest.raises(InputError, match="in quotes"):
        seen({"v": ["yes", "no"]}, recode=yaml.safe_load("v: {yes: 1, no: 0}"))
    with pytest.raises(InputError, match=r"row 2, column 'v'.*bare yes or no"):
        seen({"v": ["ja", "no"]}, recode={"v": {"ja": "yes", "false": "no"}})
    steps = [{"recode": yaml.safe_load("v: {J: yes, N: no}")}]
    [warning] = run(describe, parts=[{"v": ["J", "N"]}], harmonise=steps)["warnings"]
    assert "put them in quotes" in warning


@pytest.mark.parametrize("level", ["derive", "dataset"])
@pytest.mark.parametrize(
    ("derive", "message"),
    [
        ({"a": "b + 1", "b": "a + x"}, r"`derive` of 'a': it is circular \(a -> b -> a\)"),
        ({"a": "a + 1"}, r"circular \(a -> a\)"),
        ({"a": "b + 1", "b": "x"}, "'b' is derived further down"),
        ({"a": "dya"}, "`derive` of 'a': no column 'dya'; did you mean 'day'"),
        ({"a": "qqq"}, "no column 'qqq'; known: day, x"),
        ({"a": "x +"}, "`derive` of 'a': bad expression at character 4"),
        ({"a": "day + 1"}, r"`derive` of 'a': `\+` needs numbers"),
        ({"a": "year(day)"}, "a.csv, line 3, column 'day': not a date of the `date_format`"),
        ({"a": "1 / (x - 77)"}, "a.csv, line 3: .*a.* is not a finite number"),
        ({"a": "year('soon')"}, "'soon' is not a clear date"),
        ({"site": "x"}, "kept for a row's site"),
        ({"v0": "x"} | {f"v{n + 1}": f"v{n} + v{n}" for n in range(60)}, "over 20,000 terms"),
    ],
)
def test_a_bad_derivation_is_refused_with_its_place_and_no_value(csv, level, derive, message):
    path = csv("x,day\n1,13/01/2024\n77,12/31/1977\n")
    with pytest.raises(InputError, match=message) as caught:
        seen(path, {"date_format": "%d/%m/%Y"}, **{level: derive})
    assert "77" not in str(caught.value)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"rename": {"z": "w"}}, "`rename`: no column 'z'; known: v, x"),
        ({"rename": {"v": "X"}}, "'x' and 'v' would both be 'X'"),
        ({"recode": {"z": {}}}, "`recode`: no column 'z'; known: v, x"),
        ({"rename": {"v": "w"}, "recode": {"v": {}}}, "give its new name"),
        ({"recode": {"v": {"a": 1}}}, "row 2, column 'v': a value that `recode` does not list"),
        ({"recode": {"v": {"null": 1}}}, "coalesce"),
    ],
)
def test_a_bad_rename_or_recode_is_refused(steps, message):
    with pytest.raises(InputError, match=message) as caught:
        seen({"x": [1, 2], "v": ["a", "secret"]}, **steps)
    assert "secret" not in str(caught.value)


def test_a_part_derives_from_its_own_date_formats_and_from_empty_columns(csv):
    path = csv("a,b,note\n01.02.2024,,\n,20240305,\n")
    read = {"date_format": {"a": "%d.%m.%Y", "b": "%Y%m%d"}, "types": {"b": "date"}}
    derive = {"day": "coalesce(a, b)", "seen": "note == 'x'"}
    found = seen(path, read, {"days": "days_between('2024-01-31', day)"}, derive=derive)
    assert (found["days"], found["seen"]) == ([1, 34], [None, None])


def test_an_empty_part_has_nothing_to_harmonise():
    steps = [{"rename": {"a": "x"}, "derive": {"y": "2 * x"}}] * 2
    assert run(rows, parts=[{"a": [1]}, {}], harmonise=steps) == {"x": [1], "y": [2]}


def test_parts_that_hold_different_columns_derive_their_own():
    parts, options = [{"a": [1, 2, 3]}, {"b": [4, None, 6]}], {"axis": "columns"}
    cohort = [{"name": "both", "where": "c > 2 and b > 0"}]
    found = run(rows, parts=parts, derive={"c": "2 * a"}, cohort=cohort, **options)
    assert (found["c"], found["b"]) == ([6], [6])
    assert found["flow"] == [{"name": "both", "kept": 1, "excluded": 1, "unknown": 1}]
    with pytest.raises(InputError, match="no one part holds all"):
        run(rows, parts=parts, derive={"c": "a + b"}, **options)


def test_the_functions_work_in_formulas_and_conditions():
    params = {
        "formula": "bmi ~ cut(years_between(born, admitted), [30, 60, 100])"
        " + cut(height, [99, 170])",
        "where": "year(admitted) == 2023 or starts_with(lower(smoker), 'y')",
    }
    fit = run(glm, params, TABLES, derive=DERIVE)
    used = POOLED[(POOLED.admitted.dt.year == 2023) | (POOLED.smoker == "yes")]
    expected = smf.ols("bmi ~ age.between(30, 59) + I(age >= 60) + I(height >= 170)", used).fit()
    assert [term["estimate"] for term in fit["terms"]] == pytest.approx(list(expected.params))


@pytest.fixture(scope="module")
def fit():
    """In the data it is fitted to, `weight` is in grams until the dataset replaces it."""
    parts = [table.assign(weight=table.weight * 1000) for table in TABLES]
    derive = {"unused": "id", "weight": "weight / 1000", **DERIVE}
    expected = smf.logit(FORMULA["formula"], POOLED).fit(disp=0)
    return run(glm, FORMULA, parts, derive=derive), parts, derive, expected


def test_a_saved_model_predicts_from_raw_columns_or_from_derived_ones(fit):
    result, parts, _, expected = fit
    model, wanted = load_model(result.artifacts), list(expected.predict(POOLED[:80]))
    assert input_columns(model) == ["born", "admitted", "weight", "height", "smoker"]
    derived = POOLED[:80][["age", "bmi", "smoker"]]
    for given in (parts[0].drop(columns="id"), derived, derived.to_dict("records")):
        found = predict(model, given)["probabilities"]
        assert np.array(found)[:, 1] == pytest.approx(wanted, abs=1e-7)
    with pytest.raises(InputError, match="no column 'height'"):
        predict(model, parts[0].drop(columns="height"))


def test_new_rows_are_read_with_the_datasets_date_format_unless_another_is_given():
    read, params = {"date_format": "%d/%m/%Y"}, {"formula": "y ~ m"}
    part = {"day": ["01/01/2020", "01/02/2020", "01/03/2020"], "y": [1, 2, 3]}
    model = load_model(run(glm, params, [part], derive={"m": "month(day)"}, read=read).artifacts)
    row = [{"day": "05/07/2021"}]
    assert predict(model, row)["predictions"] == pytest.approx([7])
    assert predict(model, row, read={"date_format": "%m/%d/%Y"})["predictions"] == pytest.approx(
        [5]
    )


@pytest.mark.parametrize("derived", [[], ["weight"], ["weight", "bmi", "age"]], ids=str)
def test_evaluate_applies_each_derivation_once_whoever_has_it(fit, derived):
    result, parts, derive, expected = fit
    inputs = {"j1/model.json": result.artifacts["model.json"]}
    own = {name: derive[name] for name in derived}
    scores = run(evaluate, {"model": "j1"}, parts, derive=own, inputs=inputs)
    assert scores["log_loss"] == pytest.approx(-expected.llf / len(POOLED))
    assert scores["warnings"] == []


def test_evaluate_warns_of_a_dataset_that_derives_a_column_differently(fit):
    inputs = {"j1/model.json": fit[0].artifacts["model.json"]}
    scores = run(evaluate, {"model": "j1"}, TABLES, derive={"weight": "weight"}, inputs=inputs)
    assert "derives 'weight' in another way" in scores["warnings"][0]
    assert scores["log_loss"] == pytest.approx(-fit[3].llf / len(POOLED))
