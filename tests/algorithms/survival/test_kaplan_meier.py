"""Survival curves, against the stored output of R's `survfit` and `survdiff`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.duration.survfunc import SurvfuncRight

import plait
from plait.algorithms.kaplan_meier.event_times import pooled_event_times
from plait.algorithms.kaplan_meier.withholding import bounds_of, shown_steps
from plait.errors import DataError, PolicyError
from plait.policy import GUARDED, OPEN, Policy
from tests.support.patients import cut, dealt
from tests.support.survival import PATIENTS, SITES, R, by_centre, column

CURVE = {"time": "months", "event": "died"}
BY_ARM = CURVE | {"by": "arm", "times": [36, 0, 12, 24]}
FIGURES = ("time", "at_risk", "survival", "std_error", "conf_low", "conf_high")
UNTIED = PATIENTS.assign(months=PATIENTS.months - np.random.default_rng(0).random(len(PATIENTS)))


def assert_is_as_in_r(result, expected):
    rows = [row for curve in result["curves"].values() for row in curve]
    for field in FIGURES:
        assert column(rows, field) == pytest.approx(expected[field], rel=1e-9), field
    if "logrank" in expected:
        assert result["logrank"]["statistic"] == pytest.approx(expected["logrank"], rel=1e-9)
    for group, (median, low, high) in zip(result["curves"], expected["medians"], strict=True):
        found = result["median_intervals"][group]
        if "median_bounds" in result:
            least, most = result["median_bounds"][group]
            assert least <= median <= most <= least + 10
            assert found[0] <= low <= high <= found[1]
        else:
            assert [result["medians"][group], *found] == [median, low, high]


@pytest.mark.parametrize("policy", [GUARDED, OPEN, Policy()], ids=["guarded", "open", "per site"])
def test_curves_by_group_are_rs(run, policy):
    result = run("kaplan_meier", BY_ARM, by_centre(), policy)
    assert_is_as_in_r(result, R["curves by arm"])
    assert (list(result["curves"]), result["logrank"]["df"]) == (["control", "high", "low"], 2)
    assert result["warnings"] == []


@pytest.mark.parametrize("parts", [[PATIENTS], cut(PATIENTS, 0, 1, 399)], ids=["whole", "uneven"])
def test_with_row_level_a_curve_has_every_step_however_it_is_split(run, parts):
    assert_is_as_in_r(run("kaplan_meier", CURVE, parts, OPEN), R["curve"])


@pytest.mark.parametrize(("name", "weights"), [("whole", "copies"), ("sampling", "sampling")])
def test_weights_repeat_rows_or_get_robust_errors(run, name, weights):
    result = run("kaplan_meier", BY_ARM | {"weights": weights}, by_centre())
    assert_is_as_in_r(result, R[f"curves, {name} weights"])
    assert (result["logrank"] is None) == (name == "sampling") == bool(result["warnings"])


def test_by_site_each_site_counts_alone(run):
    result = run(
        "kaplan_meier", CURVE | {"by": "site", "times": [0, 12, 24]}, by_centre(), sites=SITES
    )
    assert_is_as_in_r(result, R["curves by centre"])
    assert result["logrank"] is None
    assert "when each site's events happened" in result["warnings"][0]


def test_a_group_needs_enough_rows_in_all_and_not_at_each_site(run):
    table = PATIENTS.assign(**{"is first": PATIENTS.index < 12, "few": PATIENTS.index < 9})
    result = run("kaplan_meier", CURVE | {"by": "is first"}, by_centre(table))
    assert result["rows_by_group"] == {"false": 388, "true": 12}
    with pytest.raises(PolicyError, match=r"`min_rows`.*in a group of `by`"):
        run("kaplan_meier", CURVE | {"by": "few"}, by_centre(table))


def test_a_single_part_needs_no_secure_sums(run):
    assert_is_as_in_r(run("kaplan_meier", BY_ARM, [PATIENTS]), R["curves by arm"])


@pytest.mark.parametrize(
    ("params", "parts", "options", "problem"),
    [
        ({}, dealt(PATIENTS, 2), {}, "needs secure sums"),
        ({}, by_centre(), {"sums": "plain"}, "needs secure sums"),
        ({"where": "centre < 'c'"}, by_centre(), {}, "needs secure sums"),
        ({"by": "site == 'site0'"}, by_centre(), {}, "rows at 3 sites"),
        ({"weights": "marker"}, by_centre(), {}, "a weight that few rows share"),
    ],
)
def test_what_would_show_a_sites_times_or_a_rows_weight_is_refused(
    run, params, parts, options, problem
):
    with pytest.raises(PolicyError, match=f"`row_level`.*{problem}"):
        run("kaplan_meier", CURVE | params, parts, **options)


def test_guarded_gives_a_round_grid_and_no_persons_time(run):
    result = run("kaplan_meier", CURVE, by_centre(UNTIED))
    curve, exact = result["curves"]["all"], SurvfuncRight(UNTIED.months, UNTIED.died)
    assert column(curve, "time") == list(range(0, 5 * len(curve), 5))
    shown = [row for row in curve[1:] if row["survival"] is not None]
    expected = exact.surv_prob[exact.surv_times.searchsorted(column(shown, "time")) - 1]
    assert len(shown) > 10
    assert column(shown, "survival") == pytest.approx(expected)
    low, high = result["median_bounds"]["all"]
    assert low <= exact.quantile(0.5) <= high < low + 1
    said = b"".join([result.document, *result.artifacts.values()]).decode()
    assert not [time for time in UNTIED.months if f"{time:.8f}"[:-1] in said]
    assert (
        run("kaplan_meier", CURVE, dealt(UNTIED, 3)).document.split(b'"n"')[0]
        == result.document.split(b'"n"')[0]
    )


def test_a_fine_grid_shows_no_step_of_one_or_two_people(run):
    result = run(
        "kaplan_meier", CURVE | {"times": np.arange(0, 100, 0.05).tolist()}, by_centre(UNTIED)
    )
    curve, deaths = result["curves"]["all"], np.sort(UNTIED.months[UNTIED.died == 1])
    steps = np.diff(deaths.searchsorted([row["time"] for row in curve if row["survival"]], "right"))
    at_risk = [row["at_risk"] for row in curve if row["at_risk"] is not None]
    assert 3 in steps
    assert not {1, 2} & {*steps, *-np.diff(at_risk), *at_risk}
    assert "withheld" in result["warnings"][0]


def test_under_a_unit_a_step_needs_enough_people(run):
    early = (PATIENTS.months <= 1) & (PATIENTS.died == 1)
    table = PATIENTS.assign(
        id=np.where(early, -1, PATIENTS.index), centre=np.where(early, "a", PATIENTS.centre)
    )
    for unit, is_withheld in ((None, False), ("id", True)):
        policy = Policy(counts="pooled", unit=unit)
        result = run("kaplan_meier", CURVE | {"times": [1]}, by_centre(table), policy)
        assert (result["curves"]["all"][0]["survival"] is None) == is_withheld


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=12))
def test_shown_steps_differ_by_none_or_enough(steps):
    so_far = np.cumsum(steps).astype(float)
    is_shown = shown_steps(so_far, 3)
    assert not {1, 2} & set(np.diff(so_far[is_shown], prepend=0))
    assert is_shown[np.array(steps) >= 3].all()


def test_a_medians_bounds_hold_enough_events():
    times = np.array([0.0, 1.23, 1.27, 1.42, 7.0])
    assert bounds_of(1.27, times, np.array([1, 1, 1, 1, 3]), 3) == (1.2, 1.6)
    assert bounds_of(0.0, times, np.array([1, 1, 1, 1, 3]), 3) == (0.0, 2.0)
    assert bounds_of(7.0, times, np.array([1, 1, 1, 1, 3]), 3) == (7.0, 7.0)
    assert np.isnan(bounds_of(7.0, times, np.array([0, 0, 0, 1, 1]), 3)).all()


def test_a_curve_that_rests_at_a_half_or_ends_is_reported_as_in_r(run):
    parts = [{"t": [1, 2, 4, 9, 1, 3], "e": [1, 1, 1, 1, 0, 0], "g": list("aaaabb")}]
    result = run(
        "kaplan_meier", {"time": "t", "event": "e", "by": "g", "times": [3, 10]}, parts, OPEN
    )
    assert result["medians"] == {"a": 3, "b": None}
    assert column(result["curves"]["a"], "survival") == [0.5, 0]
    assert column(result["curves"]["b"], "survival") == [1, None]
    assert "no events in g = b" in result["warnings"][0]


def test_no_events_is_a_warning_and_a_negative_time_an_error(run):
    result = run("kaplan_meier", BY_ARM | {"where": "died == 0"}, by_centre())
    assert result["logrank"] is None
    assert "no events" in result["warnings"][0]
    with pytest.raises(DataError, match="negative"):
        run("kaplan_meier", CURVE | {"time": "months - 2"}, by_centre())


def test_many_event_times_are_found_by_sums_alone(run):
    times = np.random.default_rng(0).exponential(size=30_000).round(5)

    @plait.algorithm("times", secure=True)
    def find(task, params):
        return {"times": pooled_event_times(task.data, times[task.rank :: 3])}

    result = run(find, {}, dealt(PATIENTS, 3), OPEN, sums="secure")
    assert result["times"] == np.unique(times).tolist()
