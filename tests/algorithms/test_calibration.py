"""The AUC's interval, the Brier score and calibration, on simulated patients."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn.metrics import brier_score_loss
from statsmodels.stats.proportion import proportion_confint

from plait.errors import InputError
from plait.policy import GUARDED, OPEN, Policy
from tests.support.patients import dealt, runner


def patients(rows, strength=1.0, shift=0.0, digits=9, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows).round(digits)
    return pd.DataFrame({"x": x, "y": (rng.logistic(size=rows) < strength * x + shift) * 1})


@pytest.fixture(scope="module")
def model(redis_url):
    params = {"formula": "y ~ x", "family": "binomial"}
    return runner(redis_url)("glm", params, [patients(100, seed=1)], OPEN)


@pytest.fixture(scope="module")
def score(redis_url, model):
    def score(table, policy=GUARDED, model=model, **params):
        inputs = {"j1/model.json": model.artifacts["model.json"]}
        parts, params = dealt(table, 3), {"model": "j1"} | params
        return runner(redis_url)("evaluate", params, parts, policy, inputs=inputs)

    return score


def delong(table):
    """The width of the 95% interval, from all pairs."""
    pairs = (1 + np.sign(np.subtract.outer(*(table.x[table.y == y].values for y in (1, 0))))) / 2
    variance = sum(pairs.mean(a).var(ddof=1) / pairs.shape[1 - a] for a in (0, 1))
    return 2 * 1.959963985 * variance**0.5


@pytest.mark.parametrize(
    "table",
    [
        patients(200),
        patients(200, digits=0),
        patients(300, strength=5),
        patients(2000, shift=-4.5, strength=1.5),
        patients(600, shift=2.5),
    ],
)
def test_the_interval_is_delongs(score, table):
    for policy, error in ((OPEN, 1e-8), (GUARDED, 0.1), (Policy(), 0.1)):
        low, high = (result := score(table, policy))["auc_ci"]
        assert high - low == pytest.approx(delong(table), rel=error)
        assert (low + high) / 2 == pytest.approx(result["auc"])


def test_a_whole_weight_repeats_its_row(score):
    table = patients(60).assign(w=[1, 2, 3] * 20)
    weighted = score(table, OPEN, weights="w", calibration=1)
    repeated = score(table.loc[table.index.repeat(table.w)], OPEN, calibration=1)
    assert weighted["auc_ci"] == pytest.approx(repeated["auc_ci"])
    assert weighted["calibration"]["slope_ci"] == pytest.approx(repeated["calibration"]["slope_ci"])


@pytest.mark.parametrize("policy", [OPEN, GUARDED])
def test_calibration_is_that_of_the_pooled_rows(score, model, policy):
    table = patients(800, strength=0.7, shift=-0.3)
    log_odds = np.polyval([term["estimate"] for term in model["terms"]][::-1], table.x)
    result, risk = score(table, policy, calibration=5), expit(log_odds)
    found, family = result["calibration"], sm.families.Binomial()
    assert result["brier"] == pytest.approx(brier_score_loss(table.y, risk))
    free = sm.GLM(table.y.values, sm.add_constant(log_odds), family).fit(tol=1e-12)
    held = sm.GLM(table.y.values, np.ones(800), family, offset=log_odds).fit(tol=1e-12)
    assert [found["joint_intercept"], found["slope"]] == pytest.approx(free.params)
    assert found["slope_ci"] == pytest.approx(free.conf_int()[1])
    assert found["intercept_ci"] == pytest.approx(held.conf_int()[0])

    bands = pd.DataFrame(found["bands"])
    assert list(bands.n) == pytest.approx([160] * 5, abs=0 if policy == OPEN else 5)
    rows = table.assign(risk=risk).sort_values("risk").groupby(np.repeat(range(5), bands.n))
    assert list(bands.predicted) == pytest.approx(list(rows.risk.mean()))
    assert list(bands.observed) == pytest.approx(list(rows.y.mean()))
    low, _ = proportion_confint(rows.y.sum(), rows.size(), method="wilson")
    assert list(bands.conf_low) == pytest.approx(list(low))
    assert f"Slope {free.params[1]:.2f}".encode() in result.artifacts["calibration.svg"]


@pytest.mark.parametrize("policy", [GUARDED, Policy()])
def test_bands_with_small_counts_are_merged(score, policy):
    result = score(patients(150, strength=2), policy, calibration=30)
    bands = pd.DataFrame(result["calibration"]["bands"])
    events = (bands.n * bands.observed).round()
    assert (bands.n.sum(), bands.n.min() >= 10, len(bands) > 1) == (150, True, True)
    assert not {*events, *(bands.n - events)} & {1, 2}
    assert any("merged" in warning for warning in result["warnings"])


@pytest.mark.parametrize("change", [{"x": 0.3}, {"y": lambda t: (t.x > 0) * 1}, {"y": 0}])
def test_where_no_slope_exists_a_warning_says_why(score, change):
    result = score(patients(60).assign(**change), OPEN, calibration=4)
    assert result["calibration"]["slope"] is None
    assert any("no calibration slope" in warning for warning in result["warnings"])


def test_a_model_without_probabilities_has_no_calibration(score, redis_url):
    model = runner(redis_url)("glm", {"formula": "y ~ x"}, [patients(30)], OPEN)
    with pytest.raises(InputError, match="probabilities of two classes"):
        score(patients(60), model=model, calibration=4)
