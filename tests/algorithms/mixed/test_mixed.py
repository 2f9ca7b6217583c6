"""`mixed` against lme4, whose fits of a simulated table reference.R has stored."""

import json
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from scipy.special import expit

from plait.algorithms.glm import glm
from plait.algorithms.mixed import generalized, mixed
from plait.errors import DataError, InputError, PolicyError
from plait.policy import GUARDED, OPEN, Policy
from plait.predict import load_model, predict
from plait.testing import run
from plait_cli.results import render
from tests.support.splits import cuts, split

HERE = Path(__file__).parent
VISITS = pd.read_csv(HERE / "visits.csv")
CENTRES = [rows for _, rows in VISITS.groupby("centre")]
EXPECTED = json.loads((HERE / "reference.json").read_text())
LOGISTIC = {"formula": "ill ~ x + arm + (1 | id)", "family": "binomial"}
MODELS = {
    "reml": {"formula": "level ~ x + age + arm + (1 | id)"},
    "weighted_ml": {
        "formula": "level ~ (1|id) + x + age + arm",
        "reml": False,
        "weights": "w",
        "offset": "w",
    },
    "site": {"formula": "level ~ x + age + (1 | site) + arm"},
    "no_intercept": {"formula": "level ~ 0 + x + age + (1 | `id`)", "weights": "w"},
    "laplace": LOGISTIC | {"formula": "ill ~ x + I((age - 60) / 10) + arm + (1 | id)"},
    "three_nodes": LOGISTIC | {"nodes": 3},
    "many_nodes": LOGISTIC | {"nodes": 20},
    "trials": LOGISTIC | {"formula": "I(cases / w) ~ x + arm + (1 | site)", "weights": "w"},
    "poisson": {"formula": "count ~ x + arm + offset(log(w)) + (1 | id)", "family": "poisson"},
}


def figures(result):
    columns = {name: [term[name] for term in result["terms"]] for name in ("estimate", "std_error")}
    scalars = {name: result[name] for name in ("log_likelihood", "aic")}
    return columns | scalars | {"variances": list(result["variances"].values())}


def assert_agree(found, expected, tolerance):
    for name, values in expected.items():
        assert found[name] == pytest.approx(values, rel=tolerance), name


@pytest.mark.parametrize("name", MODELS)
def test_guarded_sites_give_the_fit_of_lme4(name):
    result = run(mixed, MODELS[name], CENTRES, policy=GUARDED)
    assert (result.sums, result["converged"], result["warnings"]) == ("secure", True, [])
    assert_agree(figures(result), EXPECTED[name], 1e-3 if "family" in MODELS[name] else 1e-6)


@pytest.mark.parametrize(
    "name", ["weighted_ml", pytest.param("three_nodes", marks=pytest.mark.slow)]
)
@settings(max_examples=3)
@given(cuts(len(VISITS)))
def test_a_group_may_lie_in_several_parts_of_its_site(name, bounds):
    parts = split(VISITS.sample(frac=1, random_state=0), bounds)
    result = run(mixed, MODELS[name], parts, sites=["one"] * len(parts))
    assert_agree(figures(result), figures(run(mixed, MODELS[name], [VISITS])), 1e-9)


def test_a_guarded_site_may_have_several_parts_and_another_none():
    parts = [*CENTRES[1:], CENTRES[0][:20], VISITS[:0], CENTRES[0][20:]]
    result = run(mixed, MODELS["site"], parts, sites=[*"bcdeafa"], policy=GUARDED)
    assert (result.sums, result["n_groups"]) == ("secure", 5)
    assert_agree(figures(result), EXPECTED["site"], 1e-6)


def test_ids_are_keyed_by_site_and_may_be_identifiers():
    parts = [rows.assign(id=rows.id.rank(method="dense")) for rows in CENTRES]
    policy = Policy(counts="pooled", unit="id")
    result = run(mixed, MODELS["reml"], parts, policy=policy)
    assert result["n_groups"] == 60
    assert_agree(figures(result), EXPECTED["reml"], 1e-6)
    assert "several sites" in run(mixed, MODELS["reml"], parts)["warnings"][0]


@pytest.mark.parametrize(("name", "step"), [("reml", 3), ("poisson", 2), ("poisson", 8)])
def test_a_failure_changes_no_byte(name, step):
    calm, broken = (
        run(mixed, MODELS[name], CENTRES[:3], policy=GUARDED, fail_at=at) for at in (None, step)
    )
    assert (broken.document, broken.artifacts) == (calm.document, calm.artifacts)


def test_ranks_that_round_differently_follow_the_first(monkeypatch):
    true_factor = generalized._positive_factor

    def factor(information):
        return true_factor(information * (1 + 1e-13 * (threading.get_ident() % 1009)))

    monkeypatch.setattr(generalized, "_positive_factor", factor)
    result = run(mixed, MODELS["poisson"], CENTRES)
    assert "the next parameters to try" in result.revealed
    assert_agree(figures(result), EXPECTED["poisson"], 1e-4)


def test_numbers_far_from_zero_and_aliased_terms_cost_no_digits():
    parts = [rows.assign(level=rows.level + 1e7, age=rows.age + 1e6, c=0.1) for rows in CENTRES]
    result = run(mixed, {"formula": "level ~ x + age + arm + I(2 * x) + c + (1 | id)"}, parts)
    found = figures(result)
    assert result["aliased"] == ["I(2 * x)", "c"]
    assert found["estimate"][1:4] == pytest.approx(EXPECTED["reml"]["estimate"][1:])
    assert found["variances"] == pytest.approx(EXPECTED["reml"]["variances"])


@pytest.mark.parametrize("spread", [0.5, 30, 1e5])
def test_balanced_groups_give_the_variances_of_an_analysis_of_variance(spread):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(12, 5)) + spread * rng.normal(size=(12, 1))
    table = {"y": y.ravel(), "g": np.arange(60) // 5}
    result = run(mixed, {"formula": "y ~ (1 | g)"}, [table])
    within = y.var(axis=1, ddof=1).mean()
    expected = {"g": y.mean(axis=1).var(ddof=1) - within / 5, "residual": within}
    assert result["variances"] == pytest.approx(expected)
    assert result["icc"] == pytest.approx(expected["g"] / sum(expected.values()))


@pytest.mark.parametrize(("y", "family"), [("level", "gaussian"), ("ill", "binomial")])
def test_a_variance_of_zero_gives_the_plain_fit_and_a_warning(y, family):
    copies = [VISITS[:40].assign(id=copy) for copy in range(6)]
    plain = run(glm, {"formula": f"{y} ~ x", "family": family}, copies[:1] * 6)
    result = run(mixed, {"formula": f"{y} ~ x + (1 | id)", "family": family}, copies)
    assert (result["variances"]["id"], result["variance_test"]["p_value"]) == (0, 1)
    assert np.ravel(result["covariance"]) == pytest.approx(np.ravel(plain["covariance"]))
    [warning] = result["warnings"]
    assert "estimated as zero" in warning


def test_the_variance_is_tested_against_the_plain_fit():
    plain = run(glm, LOGISTIC | {"formula": "ill ~ x + arm"}, [VISITS])
    gain = 2 * (EXPECTED["many_nodes"]["log_likelihood"] - plain["log_likelihood"])
    result = run(mixed, MODELS["many_nodes"], [VISITS])
    assert result["variance_test"]["statistic"] == pytest.approx(gain)


@pytest.mark.parametrize(
    ("params", "doubt"),
    [
        (LOGISTIC | {"max_iter": 1}, "did not converge"),
        (MODELS["reml"] | {"max_iter": 2}, "did not converge"),
        (LOGISTIC | {"weights": "w / 3"}, "not whole numbers"),
        (LOGISTIC | {"formula": "I(id > 30) ~ x + (1 | id)"}, "very large|did not converge"),
        ({"formula": "level ~ x + (1 | arm)"}, "only 2 groups"),
    ],
)
def test_a_doubtful_fit_says_so(params, doubt):
    warnings = " ".join(run(mixed, params, [VISITS])["warnings"])
    assert any(each in warnings for each in doubt.split("|"))


@pytest.mark.parametrize(
    ("formula", "family", "cause"),
    [
        ("level ~ x", "gaussian", "add a random intercept"),
        ("level ~ x + (x | id)", "gaussian", "no random slope"),
        ("level ~ (1 | centre) + (1 | id)", "gaussian", "second level"),
        ("level ~ (1 | centre/id)", "gaussian", "second level"),
        ("~ x + (1 | id)", "gaussian", "needs a response"),
        ("level ~ x + (1 | who)", "gaussian", "'who'"),
        ("level ~ x + (1 | site)", "gaussian", "a single group"),
        ("level ~ x + (1 | row)", "gaussian", "has one row"),
        ("ill ~ x + (1 | row)", "binomial", "has one row"),
        ("age ~ x + (1 | id)", "gaussian", "does not vary within"),
        ("I(age + 2 * x) ~ x + (1 | id)", "gaussian", "does not vary within"),
        ("I(3 * x) ~ x + (1 | id)", "gaussian", "fit every row exactly"),
        ("level ~ centre + (1 | centre)", "gaussian", "tell all groups"),
        ("I(x > 99) ~ x + (1 | id)", "binomial", "no events"),
        ("I(x > 0) ~ x + (1 | id)", "binomial", "separation"),
        ("I(ill * (w > 1)) ~ x + I(w == 1) + (1 | id)", "poisson", r"separation.*for: .?I\(w == 1"),
        ("count ~ x + (1 | id)", "binomial", "between 0 and 1"),
        ("x ~ age + (1 | id)", "poisson", "zero or more"),
        ("arm ~ x + (1 | id)", "poisson", "is a factor"),
    ],
)
def test_a_model_that_cannot_be_fitted_is_refused_with_its_cause(formula, family, cause):
    with pytest.raises((InputError, DataError), match=cause):
        run(mixed, {"formula": formula, "family": family}, [VISITS.assign(row=VISITS.index)])


def test_a_small_site_is_refused_as_one_of_few_groups():
    parts = [*CENTRES[:3], CENTRES[3][:4]]
    with pytest.raises(PolicyError, match="min_rows"):
        run(mixed, MODELS["site"], parts, policy=GUARDED)
    assert run(mixed, MODELS["site"], parts, policy=OPEN)["n_groups"] == 4


def test_a_model_predicts_for_a_typical_group_and_prints():
    table = VISITS.assign(ill=np.where(VISITS.ill, "ill", "well"))
    result = run(mixed, MODELS["many_nodes"] | {"event": "ill"}, [table])
    intercept, slope, drug = EXPECTED["many_nodes"]["estimate"]
    outputs = predict(load_model(result.artifacts), [{"x": 2, "arm": "drug"}])
    assert outputs["predictions"] == pytest.approx([expit(intercept + 2 * slope + drug)], rel=1e-4)
    text = render("mixed", result)
    assert "Event: ill = ill" in text
    assert f"{EXPECTED['many_nodes']['variances'][0]:.4g}" in text
