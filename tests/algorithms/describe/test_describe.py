import json
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.algorithms.describe import describe
from plait.collective import Group
from plait.errors import InputError, PolicyError
from plait.policy import GUARDED, Policy
from plait.testing import run as run_job

QUANTILES = [0, 0.1, 0.5, 1]


@pytest.fixture
def run(redis_url):
    def run(parts, params=None, **options):
        return run_job(describe, params or {}, parts, redis_url=redis_url, **options)

    return run


def patients(rows, seed=0, levels=(0.5, 0.3, 0.2)):
    rng = np.random.default_rng(seed)
    gaps = np.where(rng.random(rows) < 0.15, np.nan, 0)
    return pl.DataFrame(
        {
            "age": rng.integers(20, 80, rows) + gaps,
            "clock": 1e9 + rng.normal(size=rows),
            "ward": pl.Series(rng.choice([*"abc"], rows, p=levels), dtype=pl.String),
            "arm": rng.integers(1, 4, rows) + rng.permutation(gaps),
        }
    ).fill_nan(None)


def pooled(column):
    values = column.drop_nulls().to_numpy()
    figures = {"count": len(values), "missing": column.null_count()}
    if column.dtype == pl.String:
        return figures | {"type": "text", "levels": dict(Counter(values))}
    quantiles = np.quantile(values, QUANTILES).tolist() if len(values) else [None] * 4
    return figures | {
        "type": "number",
        "mean": pytest.approx(values.mean(), rel=1e-14) if len(values) else None,
        "std": pytest.approx((values - values[0]).std(ddof=1), rel=1e-12)
        if len(values) > 1
        else None,
        "min": quantiles[0],
        "max": quantiles[-1],
        "quantiles": dict(zip(map(str, QUANTILES), quantiles, strict=True)),
    }


@settings(max_examples=30)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 7, 40]), min_size=1, max_size=4).filter(any),
    seed=st.integers(0, 99),
    by=st.sampled_from([None, "site", "arm", "ward"]),
)
def test_every_figure_is_that_of_the_pooled_table(run, sizes, seed, by):
    table = patients(sum(sizes), seed)
    parts = [table.slice(sum(sizes[:at]), size) for at, size in enumerate(sizes)]
    sites = [f"s{at % 3}" for at in range(len(parts))]
    result = run(parts, {"by": by, "quantiles": QUANTILES}, sites=sites)
    names = [name for name in table.columns if name != by]
    assert result["columns"] == {name: pooled(table[name]) for name in names}
    groups = {}
    if by == "site":
        groups = {site: table.filter(np.repeat(sites, sizes) == site) for site in sites}
    elif by:
        levels = table[by].drop_nulls().unique()
        groups = {str(v).removesuffix(".0"): table.filter(pl.col(by) == v) for v in levels}
    assert result["groups"] == {g: {n: pooled(t[n]) for n in names} for g, t in groups.items()}
    assert result["rows_by_group"] == {level: len(rows) for level, rows in groups.items()}
    assert (result["rows"], result["suppressed"]) == (len(table), [])


def test_where_chooses_rows_and_numbers_can_be_counted_as_levels(run):
    parts = [{"cp": [1.0, 2.0, 2.0], "ok": [True, False, True]}, {"cp": [10], "ok": [True]}]
    columns = run(parts, {"where": "cp > 1", "categorical": ["cp"]})["columns"]
    assert columns["cp"]["levels"] == {"2": 2, "10": 1}
    assert columns["ok"]["levels"] == {"false": 1, "true": 2}


def test_a_table_split_by_columns_is_described_once(run):
    table = patients(30)
    parts = [table["ward", "age"], table["age", "clock", "arm"]]
    result = run(parts, {"quantiles": QUANTILES}, axis="columns")
    assert result["columns"] == {column.name: pooled(column) for column in table}
    assert result["rows"] == 30
    with pytest.raises(InputError, match="split by rows"):
        run(parts, {"by": "ward"}, axis="columns")


def test_oddities_are_warnings(run):
    ids = [f"n{n}" for n in range(10_001)]
    parts = [{"id": ids, "sex": ["Male"] * len(ids)}, {"id": ["x"], "sex": ["male"], "extra": [1]}]
    result = run(parts)
    assert result["columns"]["id"] == {
        "type": "text",
        "count": 10_002,
        "missing": 0,
        "levels": None,
    }
    for warning, cause in zip(result["warnings"], ["'extra'", "levels", "alike"], strict=True):
        assert cause in warning


def test_guarded_gives_moments_and_withholds_values_of_single_rows(run):
    table = patients(60)
    result = run([table[:30], table[30:]], {"columns": ["age"], "quantiles": [0.5]}, policy=GUARDED)
    hidden = {"min": None, "max": None, "quantiles": {"0.5": None}}
    assert result["columns"]["age"] == pooled(table["age"]) | hidden
    assert result["suppressed"][0] == {
        "group": None,
        "column": "age",
        "figures": ["min", "max", "quantiles"],
        "site": "site0",
        "rule": "row_level",
    }


@pytest.mark.parametrize("by", [None, "site", "v"])
def test_a_rare_level_is_never_sent_and_takes_another_count_with_it(run, monkeypatch, by):
    sent, meet = [], Group.meet
    monkeypatch.setattr(Group, "meet", lambda g, p, v=None: sent.append(v) or meet(g, p, v))
    common = ["a"] * 20 + ["b"] * 12
    parts = [{"v": common}, {"v": [*common, "secret"]}]
    result = run(parts, {"columns": ["v"], "by": by}, policy=GUARDED)
    assert result["columns"]["v"]["levels"] == {"a": 40, "b": None}
    assert "'b'" in repr(sent)
    assert "secret" not in repr(sent) + json.dumps(result)
    assert {(s["site"], s["rule"]) for s in result["suppressed"]} == {("site1", "min_level_count")}
    if by == "site":
        assert result["groups"]["site0"]["v"]["levels"] == {"a": 20, "b": 12}
    if by == "v":
        assert result["rows_by_group"] == {"a": 40, "b": None}


def test_the_column_that_makes_the_groups_has_no_mean_to_give_their_sizes_away(run):
    part = {"stage": [1, 2, 3] * 12 + [4]}
    stage = run([part], {"columns": ["stage"], "by": "stage"}, policy=GUARDED)["columns"]["stage"]
    assert (stage["levels"], "mean" in stage) == ({"1": None, "2": 12, "3": 12}, False)


def test_a_mean_that_would_show_a_small_count_is_withheld(run):
    parts = [{"died": [0] * 30 + [1] * 5}, {"died": [0] * 30 + [1]}]
    result = run(parts, {"by": "site"}, policy=GUARDED)
    means = [figures["died"]["mean"] for figures in (*result["groups"].values(), result["columns"])]
    assert means == [pytest.approx(5 / 35), None, None]


def test_the_mean_of_a_column_that_is_zero_in_all_but_a_few_rows_is_withheld(run):
    parts = [{"dose": [0] * 30 + [1, 2, 3, 4]}]
    means = [
        run(parts, policy=Policy(min_level_count=fewest))["columns"]["dose"]["mean"]
        for fewest in (4, 5)
    ]
    assert means == [pytest.approx(10 / 34), None]


@settings(max_examples=40)
@given(rows=st.integers(10, 150), seed=st.integers(0, 999))
def test_under_guarded_no_figure_is_wrong_and_no_subtraction_leaves_a_small_count(run, rows, seed):
    table = patients(rows, seed, levels=(0.6, 0.33, 0.07))
    result = run([table], {"by": "arm", "quantiles": QUANTILES}, policy=GUARDED)
    overall, groups = result["columns"], result["groups"]
    listed = {(entry["group"], entry["column"]) for entry in result["suppressed"]}
    for level, columns in [(None, overall), *groups.items()]:
        own = table if level is None else table.filter(pl.col("arm") == int(level))
        for name, figures in columns.items():
            truth = pooled(own[name])
            assert figures == truth or (level, name) in listed
            for figure in {"count", "missing", "mean", "std"} & {*figures}:
                assert figures[figure] in (None, truth[figure])
            assert figures.get("mean") is None or figures["count"] >= 10
            counts = {k: n for k, n in figures.get("levels", {}).items() if n is not None}
            assert counts.items() <= truth.get("levels", {}).items()
            assert not {1, 2} & {figures["count"], *counts.values()}
            assert not counts or figures["count"] - sum(counts.values()) not in (1, 2)

    for level, total in overall["ward"]["levels"].items():
        shown = sum(group["ward"]["levels"].get(level) or 0 for group in groups.values())
        assert total is None or total - shown not in (1, 2)
    for name in ("age", "clock"):
        shown = sum(g[name]["count"] for g in groups.values() if g[name]["mean"] is not None)
        assert not shown or not 0 < overall[name]["count"] - shown < 10


def test_guarded_refuses_a_filter_that_leaves_a_few_rows(run):
    with pytest.raises(PolicyError, match="min_rows"):
        run([{"age": range(30)}], {"where": "age < 2"}, policy=GUARDED)


def visits(people, start=0):
    """Three visits for each person, so that no record number is rare."""
    numbers = [f"R{n:04}" for n in range(start, start + people) for _ in range(3)]
    return {"record": numbers, "ward": ["a", "b", "b"] * people}


@pytest.mark.parametrize("people", [(60, 60), (40, 40), (60, 5)])
def test_guarded_lists_no_record_numbers_however_often_they_repeat(run, people):
    parts = [visits(people[0]), visits(people[1], start=100)]
    plain, linked = (run(parts, {"by": by}, policy=GUARDED) for by in ("ward", "record"))
    assert "R0" not in json.dumps([plain, linked])
    assert plain["columns"]["record"]["levels"] is None
    assert plain["groups"]["b"]["record"]["levels"] is None
    assert (linked["groups"], linked["rows_by_group"]) == ({}, {})
    assert linked["columns"]["ward"]["levels"] == {"a": sum(people), "b": 2 * sum(people)}
    for result in (plain, linked):
        assert "max_levels" in {entry["rule"] for entry in result["suppressed"]}


def test_a_site_can_allow_more_levels(run):
    result = run([visits(60)], policy=Policy(max_levels=60))
    assert len(result["columns"]["record"]["levels"]) == 60


def test_a_small_group_shows_no_levels_and_no_subtraction_gives_them(run):
    arms = ["few"] * 3 + ["some"] * 20 + ["many"] * 40
    hiv = ["positive"] * 3 + ["positive", "negative"] * 30
    result = run([{"arm": arms, "hiv": hiv}], {"by": "arm"}, policy=GUARDED)
    assert result["columns"]["hiv"]["levels"] == {"negative": 30, "positive": 33}
    assert {arm: found["hiv"]["levels"] for arm, found in result["groups"].items()} == {
        "few": {},
        "some": {},
        "many": {"negative": 20, "positive": 20},
    }
