"""`describe` under secure sums, where the policy judges pooled counts."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import linprog

from plait.algorithms.describe.suppression import suppress
from plait.errors import PolicyError
from tests.support.patients import cut, dealt, runner, trial

PROBABILITIES = [0, 0.01, 0.25, 0.5, 0.75, 1]


@pytest.fixture
def describe(redis_url):
    return lambda parts, **params: runner(redis_url)("describe", params, parts)


def test_what_is_rare_only_at_each_site_is_shown(describe):
    table = trial(400)
    table.loc[:7, "arm"] = ["control", "drug"] * 4
    names = ["age", "stage", "died"]
    result = describe(dealt(table, 5), columns=names, by="arm")
    for arm, rows in [(None, table), *table.groupby("arm")]:
        found = result["groups"][arm] if arm else result["columns"]
        assert found["stage"]["levels"] == rows.stage.value_counts().to_dict()
        assert found["age"]["mean"] == pytest.approx(rows.age.mean(), rel=1e-14)
        assert found["age"]["std"] == pytest.approx(rows.age.std(), rel=1e-13)
        assert found["age"]["quantiles"]["0.5"] == pytest.approx(rows.age.median(), abs=0.3)
        assert found["died"]["quantiles"]["0.25"] == rows.died.quantile(0.25)
        assert "quantile_bounds" not in found["died"]
    withheld = {(*entry["figures"], entry["site"]) for entry in result["suppressed"]}
    assert withheld == {("min", "max", None)}


DRAWS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "far from zero": lambda rng, n: 1e9 + rng.normal(size=n),
    "skewed": lambda rng, n: rng.lognormal(0, 4, n),
    "tiny": lambda rng, n: 1e-100 * rng.normal(size=n),
    "whole": lambda rng, n: rng.integers(20, 90, n) * 1.0,
    "mostly one value": lambda rng, n: np.where(rng.random(n) < 0.6, 0.1, rng.normal(size=n)),
}


@settings(max_examples=8)
@given(st.sampled_from([30, 45, 300, 3000]), st.integers(0, 99))
def test_a_quantile_is_exact_or_has_bounds_that_hold_enough_rows(describe, rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({name: draw(rng, rows) for name, draw in DRAWS.items()})
    result = describe(dealt(table, 3), quantiles=PROBABILITIES)
    for name, found in result["columns"].items():
        values = table[name].to_numpy()
        assert None not in [found["quantiles"][key] for key in ("0.25", "0.5", "0.75")]
        for probability, (key, given_) in zip(
            PROBABILITIES, found["quantiles"].items(), strict=True
        ):
            exact = np.quantile(values, probability)
            if key in found.get("quantile_bounds", {}):
                low, high = found["quantile_bounds"][key]
                assert low <= min(exact, given_) <= max(exact, given_) <= high
                assert np.sum((low <= values) & (values <= high)) >= 10
                assert abs(np.mean(values < given_) - probability) < 8 / rows + np.mean(
                    values == exact
                )
            elif given_ is not None:
                assert given_ == pytest.approx(exact, rel=1e-15)
                assert np.sum(values == np.quantile(values, probability, method="lower")) >= 10


def test_the_median_of_a_small_sample_is_unbiased(describe):
    table = pd.DataFrame(np.random.default_rng(0).exponential(size=(36, 200))).add_prefix("x")
    found = describe(dealt(table, 3), quantiles=[0.5])["columns"]
    errors = np.array([each["quantiles"]["0.5"] for each in found.values()]) - table.median()
    assert abs(errors.mean()) < 0.01
    assert errors.abs().max() < 0.25


def test_a_level_that_is_rare_in_all_has_no_name_and_takes_another_count_with_it(describe):
    table = trial()
    result = describe(dealt(table, 4), columns=["ward"])
    counts = table.ward.value_counts()
    assert result["columns"]["ward"]["levels"] == {
        counts.index[0]: counts.iloc[0],
        counts.index[1]: None,
    }
    assert "annex" not in json.dumps(result)


def test_a_small_cell_costs_only_the_cells_that_hide_it(describe):
    counts = {"a": [1, 20, 60, 70], "b": [15, 25, 80, 90], "c": [50, 55, 65, 75]}
    rows = [(arm, f"k{k}") for arm in counts for k, n in enumerate(counts[arm]) for _ in range(n)]
    result = describe(dealt(pd.DataFrame(rows, columns=["arm", "kind"]), 4), by="arm")
    found = {arm: list(each["kind"]["levels"].values()) for arm, each in result["groups"].items()}
    assert found == {"a": [None, None, 60, 70], "b": [None, None, 80, 90], "c": counts["c"]}
    assert result["columns"]["kind"]["levels"] == {"k0": 66, "k1": 100, "k2": 205, "k3": 235}


def test_a_small_group_and_a_rare_number_stay_hidden(describe):
    table = trial().assign(
        flag=lambda t: (t.index == 50) * 1, hiv=lambda t: np.where(t.index % 3, "no", "yes")
    )
    result = describe(dealt(table, 4), columns=["age", "flag", "hiv"], by="stage")
    assert result["rows_by_group"]["IV"] == 8
    assert (result["groups"]["IV"]["age"]["mean"], result["groups"]["IV"]["hiv"]["levels"]) == (
        None,
        {},
    )
    assert sum(each["age"]["mean"] is None for each in result["groups"].values()) == 2
    assert result["columns"]["flag"]["mean"] is None


@pytest.mark.parametrize("people", [20, 70])
def test_record_numbers_are_not_listed(describe, people):
    table = pd.DataFrame(
        {"record": [f"R{n:03}" for n in range(3 * people) for _ in range(3)], "x": "a"}
    )
    parts = cut(table, 3 * people, 6 * people)
    plain, linked = describe(parts), describe(parts, by="record")
    assert (plain["columns"]["record"]["levels"], linked["groups"]) == (None, {})
    assert "R0" not in json.dumps([plain, linked])


def test_figures_by_site_are_judged_per_site(describe):
    with pytest.raises(PolicyError, match="a part has fewer than 10 rows"):
        describe(cut(trial(), 5, 60, 120), by="site")
    result = describe(dealt(trial(), 4), columns=["stage"], by="site")
    assert "IV" not in json.dumps(result)


@settings(max_examples=40)
@given(
    arrays(
        np.int64, st.tuples(*[st.integers(1, 4)] * 2), elements=st.sampled_from([0, 1, 2, 3, 9, 40])
    )
)
def test_no_small_cell_can_be_worked_out_from_those_that_are_shown(inner):
    sizes = np.pad(inner, ((0, 1), (0, 1)))
    sizes[-1], sizes[:, -1] = sizes.sum(axis=0), [*inner.sum(axis=1), inner.sum()]
    withheld = suppress(sizes, sizes < 0, sizes < 0, 3)
    rows, columns = (np.append(np.ones(n - 1), -1) for n in sizes.shape)
    totals = np.vstack([np.kron(np.eye(len(rows)), columns), np.kron(rows, np.eye(len(columns)))])
    bounds = [
        (0, None) if hidden else (n, n) for n, hidden in zip(sizes.flat, withheld.flat, strict=True)
    ]
    for cell in np.flatnonzero((sizes > 0) & (sizes < 3)):
        least = linprog(np.eye(sizes.size)[cell], A_eq=totals, b_eq=0 * totals[:, 0], bounds=bounds)
        assert least.fun < sizes.flat[cell] - 0.5
