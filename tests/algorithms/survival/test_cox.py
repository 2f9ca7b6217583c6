"""Cox models, against the stored output of R's `coxph` on the pooled table."""

import numpy as np
import pytest
from statsmodels.duration.hazard_regression import PHReg

from plait.algorithms.cox.kernels import sum_follow_up, sum_risk_sets
from plait.policy import GUARDED, OPEN
from plait.predict import load_model, predict
from tests.support.patients import cut, dealt
from tests.support.survival import PATIENTS, SITES, R, by_centre, column

ONE = "Surv(months, died) ~ arm + age + log(marker)"
BY_CENTRE = {"formula": f"{ONE} + strata(centre)"}
LATE = "Surv(entry, months, died) ~ arm + age"
SPLINE = "ns(age, knots=[55, 68], boundary=[40, 85])"
WITHIN_SITES = {
    "by centre": {"formula": f"{ONE} + strata(site)"},
    "by centre, Breslow": BY_CENTRE | {"ties": "breslow"},
    "by centre, log of time": BY_CENTRE | {"time_transform": "log"},
    "by centre, whole weights": BY_CENTRE | {"weights": "copies"},
    "by centre, sampling weights": BY_CENTRE | {"weights": "sampling"},
    "by centre and sex": {"formula": f"{ONE} + strata(site, sex)"},
    "late entry, clustered": {"formula": f"{LATE} + strata(site)", "cluster": "family"},
    "offset": {"formula": "Surv(months, died == 1) ~ strata(site) + arm * sex + offset(age / 50)"},
    "spline": {"formula": f"Surv(months, died) ~ arm + {SPLINE} + strata(site) - 1"},
}
SHARED = {
    "one baseline": {"formula": ONE},
    "one baseline, Breslow, clustered": {"formula": ONE, "ties": "breslow", "cluster": "family"},
    "by sex, late entry, sampling weights": {
        "formula": f"{LATE} + strata(sex)",
        "weights": "sampling",
    },
}


def assert_is_as_in_r(fit, expected):
    for field in ("estimate", "std_error"):
        assert column(fit["terms"], field) == pytest.approx(expected[field], rel=1e-8)
    assert column(fit["terms"], "ratio") == pytest.approx(np.exp(expected["estimate"]))
    for field in ("n", "events", "null_log_likelihood", "log_likelihood", "concordance"):
        assert fit[field] == pytest.approx(expected[field], rel=1e-10), field
    tests = fit["proportional_hazards"]
    assert column(tests, "statistic") == pytest.approx(expected["zph"], rel=1e-7)
    assert (tests[-1]["term"], tests[-1]["df"]) == ("GLOBAL", len(expected["estimate"]))


@pytest.mark.parametrize("name", WITHIN_SITES)
def test_strata_within_sites_give_rs_fit_from_secure_sums(run, name):
    fit = run("cox", WITHIN_SITES[name], by_centre(), GUARDED)
    assert_is_as_in_r(fit, R[name])
    assert fit.sums == "secure"
    assert not [what for what in fit.revealed if "event" in what]


@pytest.mark.parametrize("name", SHARED)
def test_a_baseline_that_sites_share_gives_rs_fit(run, name):
    assert_is_as_in_r(run("cox", SHARED[name], by_centre(), OPEN), R[name])


@pytest.mark.parametrize(
    "parts",
    [[PATIENTS], cut(PATIENTS, 0, 1, 399), dealt(PATIENTS.sort_values("months"), 3)],
    ids=["one part", "empty and single rows", "dealt"],
)
def test_any_split_gives_the_same_fit(run, parts):
    assert_is_as_in_r(run("cox", BY_CENTRE, parts, OPEN), R["by centre"])


def test_the_parts_of_a_site_share_its_stratum(run):
    first, *others = by_centre()
    parts, sites = [*cut(first, 70), *others], ["a", *SITES]
    fit = run("cox", WITHIN_SITES["by centre and sex"], parts, OPEN, sites=sites, sums="secure")
    assert_is_as_in_r(fit, R["by centre and sex"])


def test_times_that_differ_by_rounding_are_tied(run):
    table = PATIENTS.assign(left=PATIENTS.age + PATIENTS.months / 10)
    assert (table.left - table.age).nunique() > table.months.nunique()
    formula = BY_CENTRE["formula"].replace("months", "left - age")
    assert_is_as_in_r(run("cox", {"formula": formula}, [table], OPEN), R["by centre"])


def test_a_term_far_from_zero_in_some_strata_does_not_overflow(run):
    table = PATIENTS.assign(age=PATIENTS.age + 1e6 * (PATIENTS.centre == "b"))
    assert_is_as_in_r(run("cox", BY_CENTRE, dealt(table, 2), OPEN), R["by centre"])


def test_a_huge_risk_that_leaves_takes_no_digits_from_the_others():
    x, risk, opens = np.ones((2, 1)), np.array([1.25, 1e25]), np.array([True, False])
    begin, end, sums = np.array([0, 1]), np.array([2, 2]), np.zeros((2, 2))
    sum_risk_sets(x, risk, begin, end, np.array([1]), opens, np.full(2, -1), sums)
    assert sums[0].tolist() == [1.25, 1.25]
    assert sum_follow_up(risk[::-1].copy(), begin, end, opens)[1] == 1.25


def test_matched_pairs_with_untied_times_agree_with_statsmodels(run):
    rng = np.random.default_rng(0)
    x, pair = rng.normal(size=(240, 2)), np.arange(240) // 2
    time, died = rng.exponential(np.exp(-x[:, 0])), rng.random(240) < 0.8
    expected = PHReg(time, x, died, strata=pair).fit()
    columns = {"time": time, "died": died, "pair": pair % 40, "u": x[:, 0], "v": x[:, 1]}
    parts = [{name: each[at : at + 80] for name, each in columns.items()} for at in (0, 80, 160)]
    fit = run("cox", {"formula": "Surv(time, died) ~ . + strata(site, pair)"}, parts)
    assert column(fit["terms"], "term") == ["u", "v"]
    assert column(fit["terms"], "estimate") == pytest.approx(expected.params, rel=1e-6)
    assert column(fit["terms"], "std_error") == pytest.approx(expected.bse, rel=1e-6)


def test_likelihood_ratios_are_taken_on_the_same_rows(run):
    tests = run("cox", BY_CENTRE | {"tests": "lr"}, by_centre())["term_tests"]
    assert [(t["term"], t["df"]) for t in tests] == [("arm", 2), ("age", 1), ("log(marker)", 1)]
    assert column(tests, "statistic") == pytest.approx(R["likelihood ratios"], rel=1e-8)


def test_with_clusters_it_is_walds_test_that_holds(run):
    params, expected = WITHIN_SITES["late entry, clustered"], R["late entry, clustered"]
    wald, ratios = (
        run("cox", params | {"tests": how}, [PATIENTS.assign(site=PATIENTS.centre)])
        for how in ("wald", "lr")
    )
    z = expected["estimate"][-1] / expected["std_error"][-1]
    assert wald["term_tests"][-1]["statistic"] == pytest.approx(z**2)
    assert "`tests: wald`" in ratios["warnings"][0]


def test_each_subgroup_has_its_own_fit(run):
    params = {"formula": "Surv(months, died) ~ arm + age + strata(site)", "by": "sex"}
    fit, expected = run("cox", params, by_centre()), R["in each sex"]
    assert list(fit["groups"]) == list(expected)
    for sex, group in fit["groups"].items():
        assert_is_as_in_r(group, expected[sex])
    estimates, errors = (np.array(column(expected.values(), f)) for f in ("estimate", "std_error"))
    squares = np.diff(estimates, axis=0)[0] ** 2 / np.sum(errors**2, axis=0)
    assert column(fit["heterogeneity"], "statistic") == pytest.approx(squares)


def test_by_site_gives_each_sites_fit_and_a_summary(run):
    params = {"formula": "Surv(months, died) ~ age + sex + strata(site)", "by": "site"}
    fit = run("cox", params, by_centre(), sites=SITES)
    for site in SITES:
        assert_is_as_in_r(fit["groups"][site], R["in each centre"][site])
    assert column(fit["random_effects"], "term") == ["age", "sex=m"]


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.parametrize(("formula", "policy"), [(BY_CENTRE["formula"], GUARDED), (ONE, OPEN)])
def test_a_failure_in_any_fit_changes_no_byte(run, formula, policy):
    params = {"formula": formula, "tests": "lr", "where": "sex == 'f'"}
    undisturbed = run("cox", params, by_centre()[:3], policy)
    for step in (2, undisturbed["iterations"] + 1, undisturbed["iterations"] + 3):
        recovered = run("cox", params, by_centre()[:3], policy, fail_at=step)
        assert (recovered.document, recovered.artifacts) == (
            undisturbed.document,
            undisturbed.artifacts,
        )


def test_a_prediction_is_the_hazard_relative_to_the_mean_row(run):
    model = load_model(run("cox", BY_CENTRE, [PATIENTS], OPEN).artifacts)
    rows = PATIENTS.dropna()
    x = np.column_stack([rows.arm == "high", rows.arm == "low", rows.age, np.log(rows.marker)])
    expected = np.exp((x - x.mean(axis=0)) @ R["by centre"]["estimate"])
    found = predict(model, rows[["arm", "age", "marker"]])
    assert found["predictions"] == pytest.approx(expected)
