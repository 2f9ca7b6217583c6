"""Robust errors, more families, tests of terms and splines, against R's stored output."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from plait.errors import DataError, InputError, PolicyError
from plait.policy import GUARDED, OPEN, Policy
from plait.predict import load_model, predict
from tests.support.patients import ALGORITHMS, cut, dealt, runner

FOLDER = Path(__file__).with_name("glm_reference")
TABLE = pd.read_csv(FOLDER / "visits.csv")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
PARTS = [part for _, part in TABLE.groupby("centre")]
FALLS = "falls ~ age + arm + offset(log(years))"
MODELS = {
    "gaussian": {"formula": "level ~ age + arm * sex"},
    "binomial": {"formula": "died ~ age + arm * sex", "family": "binomial"},
    "probit": {"formula": "died ~ age + arm", "family": "binomial", "link": "probit"},
    "gamma": {"formula": "level ~ age + arm", "family": "gamma", "link": "log"},
    "quasibinomial": {"formula": "died ~ age + arm", "family": "quasibinomial"},
    "quasipoisson": {"formula": FALLS, "family": "quasipoisson"},
    "negative_binomial": {"formula": FALLS, "family": "negative_binomial"},
    "large theta": {"formula": "slips ~ age + arm", "family": "negative_binomial"},
}


@pytest.fixture
def fit(redis_url):
    def run(parts=PARTS, policy=GUARDED, fail_at=None, **params):
        return runner(redis_url)("glm", params, parts, policy, fail_at=fail_at)

    return run


def column(result, name, table="terms"):
    return np.array([row[name] for row in result[table]], dtype=float)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.array(actual, float), np.array(expected, float), rtol=1e-6)


def has_warning(result, text):
    return any(text in warning for warning in result["warnings"])


@pytest.mark.parametrize("name", MODELS)
def test_each_family_and_its_likelihood_ratios_match_r(fit, name):
    result, expected = fit(**MODELS[name], weights="w", tests="lr"), EXPECTED[name]
    assert_close(column(result, "estimate"), expected["estimate"])
    assert_close(column(result, "std_error"), expected["model"])
    assert_close(column(result, "p_value"), expected["p_value"])
    for field in ("deviance", "null_deviance", "theta", *["aic"] * (name != "gamma")):
        assert_close(result.get(field), expected[field])
    assert [test["term"] for test in result["term_tests"]] == expected["lr"]["term"]
    for field in ("df", "p_value"):
        assert_close(column(result, field, "term_tests"), expected["lr"][field])
    assert (result["converged"], result["warnings"]) == (True, [])


@pytest.mark.parametrize(
    ("name", "kind"),
    [("binomial", kind) for kind in ("HC0", "HC1", "HC3", "cluster HC0", "cluster HC1")]
    + [(name, "HC3") for name in ("gaussian", "probit", "quasipoisson")]
    + [(name, "cluster HC1") for name in ("gaussian", "gamma", "negative_binomial")],
)
def test_sandwich_errors_match_r(fit, name, kind):
    options = {"se": kind[-3:], "cluster": "id" if "cluster" in kind else None}
    result = fit(**MODELS[name], weights="w", **options)
    assert_close(column(result, "std_error"), EXPECTED[name][kind])
    assert (result["se"], result["warnings"]) == (kind[-3:], [])


def test_clustered_tests_match_statsmodels_where_ids_are_the_policys_unit(fit):
    policy = Policy(counts="pooled", unit="id")
    result = fit(policy=policy, formula="level ~ arm + age", cluster="id", tests="wald")
    model = smf.ols("level ~ arm + age", TABLE)
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": TABLE.id}, use_t=True)
    assert_close(column(result, "p_value"), expected.pvalues)
    wald = expected.wald_test(np.eye(4)[1:3], use_f=False, scalar=True)
    assert_close(result["term_tests"][0]["p_value"], wald.pvalue)
    assert result["clusters"] == TABLE.id.nunique()


@pytest.mark.slow
def test_sandwich_errors_survive_aliasing_and_huge_offsets(fit):
    parts = [part.assign(age=part.age + 1e6) for part in PARTS]
    params = {"formula": "level ~ age + I(2 * age) + arm * sex", "weights": "w", "se": "HC3"}
    errors = column(fit(parts, **params), "std_error")
    assert np.isnan(errors[2])
    assert_close(np.delete(errors, [0, 2]), EXPECTED["gaussian"]["HC3"][1:])


@pytest.mark.slow
def test_too_few_clusters_get_an_error_or_a_warning(fit):
    with pytest.raises(DataError, match="a single cluster"):
        fit([TABLE], formula="level ~ age", cluster="site")
    with pytest.raises(DataError, match="a single cluster"):
        fit([part.assign(study=1) for part in PARTS], formula="level ~ age", cluster="study")
    result = fit(formula="level ~ age + arm * sex", cluster="centre", tests="lr")
    assert has_warning(result, "only 3 clusters")
    assert has_warning(result, "`tests: wald` uses the robust errors")
    result = fit(formula="level ~ C(w) * arm", cluster="centre", tests="wald")
    assert result["term_tests"] == [{"term": "w:arm", "df": 4, "statistic": None, "p_value": None}]
    assert has_warning(result, "the clusters are too few")


def test_a_sandwich_variance_of_zero_is_no_standard_error(fit):
    result = fit(formula="level ~ C(centre)", cluster="centre")
    assert [term["std_error"] for term in result["terms"]] == [None] * 3
    assert has_warning(result, "the sandwich variance is zero")


def test_a_row_that_is_fitted_exactly_has_no_hc3(fit):
    parts = cut(TABLE.assign(first=TABLE.index == 0), 100)
    result = fit(parts, OPEN, formula="level ~ age + first", se="HC3")
    assert np.isnan(column(result, "std_error")).all()
    assert has_warning(result, "HC3 standard errors are undefined")


def test_robust_errors_need_no_warning_about_weights_or_dispersion(fit):
    params = {"formula": "falls ~ age", "family": "poisson", "weights": "years"}
    assert has_warning(fit(**params), "set `se: HC1`")
    assert fit(**params, se="HC1")["warnings"] == []


def test_counts_that_are_not_overdispersed_give_the_poisson_model(fit):
    result = fit(formula="w ~ age", family="negative_binomial")
    assert result["terms"] == fit(formula="w ~ age", family="poisson")["terms"]
    assert result["theta"] is None
    assert has_warning(result, "theta is infinite")


@pytest.mark.parametrize("family", ["quasipoisson", "negative_binomial"])
@pytest.mark.slow
def test_a_level_without_counts_is_separation(fit, family):
    parts = [part.assign(falls=part.falls * (part.arm != "c")) for part in PARTS]
    result = fit(parts, formula="falls ~ arm", family=family, tests="lr")
    assert result["warnings"][0].endswith("mean nothing for: arm=c")
    assert result["term_tests"][0]["p_value"] < 1e-10


def test_every_smaller_model_has_the_same_rows(fit):
    table = TABLE.assign(age=TABLE.age.where(TABLE.index % 3 > 0))
    tests = fit(dealt(table, 4), formula="died ~ age - 1", family="binomial", tests="lr")
    model = smf.logit("died ~ age - 1", table).fit(disp=False)
    assert_close(tests["term_tests"][0]["statistic"], 2 * (model.llf + model.nobs * np.log(2)))


@pytest.mark.slow
def test_a_job_of_many_fits_resumes_with_the_same_bytes(fit):
    params = MODELS["negative_binomial"] | {"cluster": "id", "tests": "lr", "by": "sex"}
    whole = fit(**params)
    for step in (2, 8, 13, 25, 52):
        resumed = fit(**params, fail_at=step)
        assert (resumed.document, resumed.artifacts) == (whole.document, whole.artifacts)


@pytest.mark.parametrize(
    ("codes", "event"), [(["case", "control"], "case"), ([1, 2], 1), ([2, 1], 2), ([0, 1], 0)]
)
@pytest.mark.slow
def test_the_event_can_be_either_value(fit, codes, event):
    parts = [part.assign(died=np.where(part.died, *codes)) for part in PARTS]
    result = fit(parts, **MODELS["binomial"], weights="w", event=event)
    assert_close(column(result, "estimate"), EXPECTED["binomial"]["estimate"])
    outputs = predict(load_model(result.artifacts), [{"age": 99, "arm": "a", "sex": "f"}])
    assert result["event"] == outputs["classes"][1] == event
    assert outputs["predictions"][0] == outputs["probabilities"][0][1] > 0.5


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"formula": "sex ~ age", "event": "M"}, "`event` is 'M', but .* f, m"),
        ({"formula": "arm ~ age", "event": "a"}, "one level against the rest"),
        ({"formula": "died ~ ns(arm, df=2)"}, "a spline needs numbers"),
        ({"formula": "died ~ rcs(I(0 * age), 3)"}, "too few rows or different values"),
        ({"formula": "died ~ ns(age, knots=[5, 60])"}, "give a `boundary`"),
        ({"formula": "died ~ age", "cluster": "nobody"}, "no column 'nobody'"),
    ],
)
@pytest.mark.slow
def test_what_the_data_do_not_allow_is_refused(fit, params, message):
    with pytest.raises(InputError, match=message):
        fit(family="binomial", **params)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"event": 1}, "needs the family binomial"),
        ({"cluster": "id", "se": "HC3"}, "must be HC1 or HC0"),
        ({"formula": "y ~ ns(x)"}, "either `df` or `knots`"),
        ({"formula": "y ~ ns(x, df=2, knots=[1])"}, "either `df` or `knots`"),
        ({"formula": "y ~ ns(x, df=2.5)"}, "a whole `df`"),
        ({"formula": "y ~ ns(x, df=[2])"}, "a whole `df`"),
        ({"formula": "y ~ rcs(x, knots=[1, 2])"}, "3 to 50 knots"),
        ({"formula": "y ~ rcs(x, knots=[1, 3, 2])"}, "rising numbers"),
        ({"formula": "y ~ rcs(x, 4, boundary=[1, 2])"}, "expected df= or knots= but"),
        ({"formula": "y ~ ns(x, knots=[3], boundary=[1, 2])"}, "inside the `boundary`"),
        ({"formula": "y ~ ns(x, df=3, boundary=1)"}, "takes two numbers"),
    ],
)
def test_bad_params_are_refused_before_any_site_is_asked(params, message):
    with pytest.raises(InputError, match=message):
        ALGORITHMS["glm"].parse({"formula": "y ~ x"} | params)


@pytest.mark.parametrize("terms", EXPECTED["splines"])
def test_splines_have_rs_coefficients_and_predictions(fit, terms):
    expected = EXPECTED["splines"][terms]
    result = fit(cut(TABLE, 0, 50), OPEN, formula=f"died ~ {terms}", family="binomial", weights="w")
    assert_close(column(result, "estimate"), expected["estimate"])
    rows = [{"age": age, "arm": "b"} for age in (5, 47.5, 60, 140, None)]
    outputs = predict(load_model(result.artifacts), rows)["predictions"]
    np.testing.assert_allclose(outputs[:4], expected["predicted"], rtol=1e-6, atol=1e-15)
    assert (outputs[4], result["warnings"]) == (None, [])


@pytest.mark.parametrize("policy", [GUARDED, Policy(), [OPEN, Policy(min_rows=15), GUARDED]])
@pytest.mark.slow
def test_guarded_knots_lie_near_the_quantiles_and_a_warning_repeats_them(fit, policy):
    result = fit(policy=policy, formula="level ~ ns(age, df=4)")
    knots = result["encoding"]["variables"][0]["knots"]
    shares = [(TABLE.age < knot).mean() for knot in knots]
    np.testing.assert_allclose(shares[1:-1], [0.25, 0.5, 0.75], atol=5 / len(TABLE))
    # Each of the three parts may keep half of `min_rows` rows beyond an outer knot.
    np.testing.assert_allclose(shares[::4], [0, 1], atol=15 / len(TABLE))
    assert not {TABLE.age.min(), TABLE.age.max()} & set(knots)
    [spelled] = re.findall("use (knots=.*)", result["warnings"][0])
    again = fit(policy=policy, formula=f"level ~ ns(age, {spelled})")
    assert list(column(again, "estimate")) == list(column(result, "estimate"))
    assert again["warnings"] == []


def test_pooled_knots_do_not_depend_on_the_split(fit):
    first, second = (fit(p, formula="level ~ rcs(age, 4)") for p in (PARTS, dealt(TABLE, 5)))
    assert first["encoding"] == second["encoding"]


def test_guarded_knots_of_a_skewed_column_stay_apart(fit):
    skewed = np.exp(TABLE.age / 2 - 30)
    result = fit(dealt(TABLE.assign(x=skewed), 3), formula="level ~ ns(x, df=4)")
    inner = result["encoding"]["variables"][0]["knots"][1:-1]
    shares = [(skewed < knot).mean() for knot in inner]
    np.testing.assert_allclose(shares, [0.25, 0.5, 0.75], atol=10 / len(TABLE))


def test_knots_that_coincide_are_merged_with_a_warning(fit):
    result = fit(policy=OPEN, formula="level ~ ns(pmax(age, 62), df=4)")
    assert len(result["terms"]) == 3
    assert has_warning(result, "some knots are one")


def test_knots_cannot_single_out_a_few_rows(fit):
    edge = TABLE.age.nlargest(3).min()
    with pytest.raises(PolicyError, match="singles out"):
        fit(formula=f"level ~ rcs(age, knots=[40, 60, {edge}, 200, 300])")


def test_a_list_of_features_takes_splines_and_evaluate_applies_them(redis_url, fit):
    run, spline = runner(redis_url), "rcs(age, knots=[45, 60, 75])"
    params = {"label": "level", "features": [spline, "w"], "loss": "squared", "penalty": 0}
    linear, expected = run("linear", params, PARTS), fit(formula=f"level ~ {spline} + w")
    assert linear["features"] == [f"{spline}1", f"{spline}2", "w"]
    np.testing.assert_allclose(linear["coefficients"], column(expected, "estimate")[1:], rtol=1e-4)
    inputs = {f"j1/{name}": content for name, content in expected.artifacts.items()}
    scores = run("evaluate", {"model": "j1"}, PARTS, inputs=inputs)
    assert_close(scores["rmse"] ** 2 * len(TABLE), expected["deviance"])
