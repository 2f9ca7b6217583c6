import csv
import io
import re
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from scipy import sparse
from scipy.special import expit

from plait import testing
from plait.algorithms.glm import LINKS, glm
from plait.errors import DataError, InputError
from plait.federation import Encoding
from plait.policy import GUARDED
from tests.support.splits import cuts, split

pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")

N = 300
RNG = np.random.default_rng(2)
X, Z, F = RNG.uniform(-1, 1, N), RNG.uniform(1, 3, N), np.sort(RNG.integers(1, 4, N))
MEAN = np.exp(0.5 + 0.3 * X + 0.2 * (F == 2))
TABLE = pl.DataFrame(
    {
        "x": X,
        "z": Z,
        "f": F,
        "w": RNG.integers(1, 5, N),
        "gaussian": MEAN + RNG.normal(0, 0.7, N),
        "binomial": RNG.random(N) < MEAN / 5,
        "poisson": RNG.poisson(3 * MEAN),
        "gamma": RNG.gamma(2, MEAN),
    }
).cast(pl.Float64)
PARTS = split(TABLE, [0, 100, 100, 101, N])
DESIGN = np.column_stack([np.ones(N), X, F == 2, F == 3, np.log(Z)])
TERMS = "x + C(f) + log(z)"
ORACLE_LINKS = {
    "identity": "Identity",
    "log": "Log",
    "logit": "Logit",
    "probit": "Probit",
    "cloglog": "CLogLog",
    "inverse": "InversePower",
    "sqrt": "Sqrt",
}
MODELS = {
    "gaussian": "identity log inverse",
    "binomial": "logit probit cloglog log identity",
    "poisson": "log identity sqrt",
    "gamma": "inverse log identity",
}


@pytest.fixture
def fit(redis_url):
    def run(formula, parts=PARTS, options=None, **params):
        params = {"formula": formula, **params}
        return testing.run(glm, params, parts, redis_url=redis_url, **(options or {}))

    return run


def column(result, name):
    return np.array([term[name] for term in result["terms"]], dtype=float)


def oracle(y, x, family="gaussian", link=None, start=None, **options):
    link = getattr(sm.families.links, ORACLE_LINKS[link])() if link else None
    model = sm.GLM(np.asarray(y), x, getattr(sm.families, family.title())(link), **options)
    use_t = family in ("gaussian", "gamma")
    return model.fit(start, tol=1e-13, tol_criterion="params", maxiter=200, use_t=use_t)


def assert_matches(result, expected):
    np.testing.assert_allclose(column(result, "estimate"), expected.params, rtol=1e-8)
    np.testing.assert_allclose(column(result, "std_error"), expected.bse, rtol=1e-8)
    np.testing.assert_allclose(result["deviance"], expected.deviance, rtol=1e-10)
    assert result["converged"]


@pytest.mark.parametrize(("family", "link"), [(f, k) for f in MODELS for k in MODELS[f].split()])
def test_every_family_and_link_gives_the_pooled_fit(fit, family, link):
    result = fit(f"{family} ~ {TERMS}", family=family, link=link, weights="w", conf_level=0.9)
    start = [LINKS[link].forward(TABLE[family].mean()), 0, 0, 0, 0]
    expected = oracle(TABLE[family], DESIGN, family, link, start, var_weights=TABLE["w"].to_numpy())
    assert_matches(result, expected)
    np.testing.assert_allclose(column(result, "p_value"), expected.pvalues, rtol=1e-6)
    bounds = np.column_stack([column(result, "conf_low"), column(result, "conf_high")])
    np.testing.assert_allclose(bounds, expected.conf_int(0.1), rtol=1e-7)
    np.testing.assert_allclose(result["covariance"], expected.cov_params(), rtol=1e-6)
    assert result["null_deviance"] == pytest.approx(expected.null_deviance)
    assert result["warnings"] == []
    if link in ("log", "logit"):
        np.testing.assert_allclose(column(result, "ratio_high"), np.exp(bounds[:, 1]))


@settings(max_examples=10)
@given(bounds=cuts(N))
def test_the_split_changes_nothing(redis_url, bounds):
    params = {"formula": f"binomial ~ {TERMS}", "family": "binomial"}
    result = testing.run(glm, params, split(TABLE, bounds), redis_url=redis_url)
    assert_matches(result, oracle(TABLE["binomial"], DESIGN, "binomial"))
    assert list(result["rows_by_site"].values()) == np.diff(bounds).tolist()


@pytest.mark.parametrize("family", MODELS)
def test_aic_counts_the_dispersion_as_a_parameter(fit, family):
    result, expected = (
        fit(f"{family} ~ {TERMS}", family=family),
        oracle(TABLE[family], DESIGN, family),
    )
    has_dispersion = family in ("gaussian", "gamma")
    likelihood = expected.llf_scaled(expected.deviance / N if has_dispersion else 1)
    assert result["aic"] == pytest.approx(2 * (5 + has_dispersion) - 2 * likelihood, rel=1e-10)


def test_proportions_with_their_trials_as_weights(fit):
    trials, events = TABLE["poisson"] + TABLE["w"], TABLE["poisson"]
    result = fit(f"I(poisson / (poisson + w)) ~ {TERMS}", family="binomial", weights="poisson + w")
    expected = oracle(np.column_stack([events, trials - events]), DESIGN, "binomial")
    assert_matches(result, expected)
    assert result["aic"] == pytest.approx(expected.aic)


def test_an_offset_enters_the_fit_the_null_model_and_predictions(fit):
    result = fit("poisson ~ x + offset(x / 2)", family="poisson", offset="log(z)")
    expected = oracle(TABLE["poisson"], DESIGN[:, :2], "poisson", offset=np.log(Z) + X / 2)
    assert_matches(result, expected)
    assert result["null_deviance"] == pytest.approx(expected.null_deviance)
    encoding = Encoding.model_validate(result["encoding"])
    eta = encoding.apply(TABLE) @ column(result, "estimate") + encoding.offset(TABLE)
    np.testing.assert_allclose(LINKS[result["link"]].mean(eta), expected.mu)


def test_without_an_intercept_nothing_is_centred(fit):
    assert_matches(fit("gaussian ~ x + log(z) - 1"), oracle(TABLE["gaussian"], DESIGN[:, [1, 4]]))


def test_files_that_spell_things_differently_under_a_guarded_policy(fit, tmp_path):
    table = TABLE.with_columns(
        outcome=pl.when(pl.col("binomial") == 1).then(pl.lit("yes")).otherwise(pl.lit("no")),
        x=pl.when(pl.int_range(N) % 50 != 0).then("x"),
    )
    table[::2].cast({"f": pl.Int64}).write_csv(tmp_path / "a.csv", null_value="NA")
    table[1::2].write_parquet(tmp_path / "b.parquet")
    table[:0].write_csv(tmp_path / "c.csv")
    parts, options = sorted(tmp_path.iterdir()), {"sites": list("abc"), "policy": GUARDED}
    result = fit(f"outcome ~ {TERMS}", parts, options, family="binomial", where="z < 2.5")
    gaps, chosen = np.arange(N) % 50 == 0, Z < 2.5
    used = chosen & ~gaps
    assert_matches(result, oracle(TABLE["binomial"].filter(used), DESIGN[used], "binomial"))
    assert result["dropped_by_site"] == {"a": (gaps & chosen).sum(), "b": 0, "c": 0}
    rows = list(csv.DictReader(io.StringIO(result.artifacts["terms.csv"].decode())))
    assert [row["term"] for row in rows] == ["intercept", "x", "f=2", "f=3", "log(z)"]
    assert [float(row["estimate"]) for row in rows] == column(result, "estimate").tolist()


def test_a_name_that_a_spreadsheet_would_run_stays_text_in_the_csv(fit):
    result = fit("y ~ .", [{"y": TABLE["gaussian"], "=1+1": X, "@z": Z}])
    rows = csv.DictReader(io.StringIO(result.artifacts["terms.csv"].decode()))
    assert [row["term"] for row in rows] == ["intercept", "'=1+1", "'@z"]
    assert [term["term"] for term in result["terms"]] == ["intercept", "=1+1", "@z"]


def exact_least_squares(x, y):
    """Estimates and standard errors, by elimination in rational numbers."""
    x, y = (np.vectorize(Fraction, otypes=[object])(values) for values in (x, y))
    p = x.shape[1]
    rows = np.column_stack([x.T @ x, np.eye(p, dtype=int).astype(object), x.T @ y])
    for i in range(p):
        rows[i] /= rows[i, i]
        for j in set(range(p)) - {i}:
            rows[j] -= rows[j, i] * rows[i]
    variance = ((y - x @ rows[:, -1]) ** 2).sum() / (len(y) - p)
    return rows[:, -1].astype(float), np.sqrt((variance * rows[:, p:].diagonal()).astype(float))


@pytest.mark.parametrize(
    "columns",
    [
        [np.arange(1990.0, 2020) ** power for power in (1, 2, 3)],
        [X[:30], X[:30] + 1e-5 * Z[:30]],
        [X[:30] + 1e9, Z[:30] * 1e-9],
    ],
    ids=["powers of the year", "nearly collinear", "far from zero"],
)
def test_ill_conditioned_data_keeps_nine_digits(fit, columns):
    y = TABLE["gaussian"].to_numpy()[:30]
    result = fit("x1 ~ .", split(np.column_stack([y, *columns]), [0, 2, 11, 30]))
    estimates, errors = exact_least_squares(np.column_stack([np.ones(30), *columns]), y)
    np.testing.assert_allclose(column(result, "estimate"), estimates, rtol=1e-9)
    np.testing.assert_allclose(column(result, "std_error"), errors, rtol=1e-9)
    assert result["converged"]


@pytest.mark.parametrize("extra", ["I(2 * x + 1)", "I(x + 1e6)", "I(0 * x)", "I(0 * x + 0.1)"])
def test_a_collinear_term_is_aliased_and_changes_nothing_else(fit, extra):
    result = fit(f"poisson ~ x + {extra} + C(f) + log(z)", family="poisson")
    assert set(result["terms"].pop(2).values()) == {extra, None}
    assert_matches(result, oracle(TABLE["poisson"], DESIGN, "poisson"))
    assert (result["aliased"], result["df_resid"]) == ([extra], N - 5)


@pytest.mark.parametrize(
    ("formula", "family", "link", "culprit"),
    [
        ("I(x > 0) ~ x + z", "binomial", "logit", "x"),
        ("I(binomial > 0 or f == 3) ~ x + C(f)", "binomial", "logit", ": f=3"),
        ("I(binomial > 0 or f == 3) ~ x + C(f)", "binomial", "probit", ": f=3"),
        ("I(binomial > 0 or f == 3) ~ x + C(f)", "binomial", "cloglog", ": f=3"),
        ("I(poisson * (f != 2)) ~ x + C(f)", "poisson", "log", ": f=2"),
        ("I(x > 5) ~ z", "binomial", "logit", ": intercept"),
    ],
)
def test_separation_is_a_warning_that_names_the_terms(fit, formula, family, link, culprit):
    result = fit(formula, family=family, link=link)
    [warning] = result["warnings"]
    assert warning.startswith("separation")
    assert culprit in warning
    assert not result["converged"]


def test_a_far_outlier_is_not_separation(fit):
    x = np.append(X[1:], 1e7)
    y = (np.random.default_rng(0).random(N) < expit(2 * x)).astype(float)
    result = fit("y ~ x", [{"x": x, "y": y}], family="binomial")
    assert_matches(result, oracle(y[:-1], sm.add_constant(x[:-1]), "binomial"))
    assert result["warnings"] == []


def test_steps_are_halved_where_plain_scoring_would_diverge(fit):
    rng = np.random.default_rng(3)
    x = rng.standard_t(2, 40)
    y = rng.gamma(0.1, 1, 40)
    result = fit("y ~ x", [{"x": x, "y": y}], family="gamma", link="log")
    design = sm.add_constant(x)
    score = design.T @ (y / np.exp(design @ column(result, "estimate")) - 1)
    np.testing.assert_allclose(score, 0, atol=1e-7)
    assert result["converged"]


def test_doubtful_fits_say_why(fit):
    def warning(*arguments, **params):
        return " ".join(fit(*arguments, **params)["warnings"])

    assert "did not converge" in warning("binomial ~ x", family="binomial", max_iter=1)
    assert "not whole numbers" in warning("gamma ~ x", family="poisson")
    assert "only one level" in warning("gaussian ~ x + C(f)", where="f == 2")
    assert "no standard errors" in warning("gaussian ~ x", [TABLE[:2]])
    edge = {"family": "poisson", "link": "identity"}
    assert "edge of its range" in warning("I(poisson * (x > 0)) ~ x", [TABLE], **edge)


@pytest.mark.parametrize(
    ("response", "params"),
    [
        ("I(1 + 2 * x)", {}),
        ("exp(1 + 2 * x)", {"link": "log"}),
        ("exp(1 + 2 * x)", {"link": "log", "family": "gamma"}),
    ],
)
def test_a_perfect_fit_converges_and_has_no_tests(fit, response, params):
    result = fit(f"{response} ~ x + z", **params)
    np.testing.assert_allclose(column(result, "estimate"), [1, 2, 0], atol=1e-13)
    assert result["converged"]
    assert {term["p_value"] for term in result["terms"]} == {result["aic"]} == {None}
    assert "fits every row exactly" in result["warnings"][0]


@pytest.mark.parametrize("response", ["0 * x + 0.1", "x + 3.1 - x", "0 * x", "0 * x - 1e9 / 7"])
def test_a_constant_response_has_no_r_squared(fit, response):
    result = fit(f"I({response}) ~ x + z", weights="w")
    assert result["r_squared"] is None
    assert [term["statistic"] for term in result["terms"]] == [None] * 3
    assert "no R-squared" in result["warnings"][-1]


@pytest.mark.parametrize("response", ["gaussian * 1e-30", "gaussian + 1e13"])
def test_a_response_that_varies_only_a_little_keeps_its_r_squared(fit, response):
    result = fit(f"I({response}) ~ {TERMS}")
    expected = sm.OLS(TABLE["gaussian"].to_numpy(), DESIGN).fit()
    assert result["r_squared"] == pytest.approx(expected.rsquared, rel=1e-2)
    assert result["warnings"] == []


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("weights", ["z", "z / 1e4"])
def test_fractional_weights_on_a_binary_response_are_a_warning(fit, family, weights):
    [warning] = fit("binomial ~ x", family=family, weights=weights)["warnings"]
    assert warning.startswith("some weights are not whole numbers")


def test_overdispersed_counts_and_proportions_are_a_warning_with_the_dispersion(fit):
    rng = np.random.default_rng(0)
    table = TABLE.with_columns(
        count=rng.negative_binomial(2, 0.3, N),
        mixed=rng.binomial(20, rng.beta(2, 2, N)) / 20,
        pure=rng.binomial(20, 0.4, N) / 20,
        rate=rng.poisson(30 * Z) / (10 * Z),
        trials=20,
    )
    parts, x = split(table, [0, 100, N]), DESIGN[:, :2]
    for response, family, trials in [("count", "poisson", 1), ("mixed", "binomial", 20)]:
        [warning] = fit(f"{response} ~ x", parts, family=family, weights=f"0 * x + {trials}")[
            "warnings"
        ]
        expected = oracle(table[response], x, family, var_weights=np.full(N, trials))
        assert f"dispersion is {expected.pearson_chi2 / expected.df_resid:.3g}," in warning
    assert fit("pure ~ x", parts, family="binomial", weights="trials")["warnings"] == []
    rates = fit("rate ~ x", parts, family="poisson", weights="10 * z")
    assert rates["warnings"] == ["some counts are not whole numbers, as a poisson model expects"]


def test_a_high_dispersion_that_a_few_rows_give_by_chance_is_no_warning(fit):
    result = fit("y ~ 1", [{"y": [2, 9, 4, 8, 3]}], family="poisson")
    assert result["pearson_chi2"] / result["df_resid"] > 1.5
    assert result["warnings"] == []


@pytest.mark.parametrize(
    ("response", "event"),
    [
        ("status", "control"),
        ("C(status, ref='control')", "case"),
        ("C(code)", 2),
        ("binomial", 1),
        ("I(status == 'case')", True),
    ],
)
def test_a_binomial_fit_names_the_value_whose_probability_it_models(fit, response, event):
    status = np.where(TABLE["binomial"] == 1, "case", "control")
    table = TABLE.with_columns(status=status, code=TABLE["binomial"] + 1)
    result = fit(f"{response} ~ 1", [table], family="binomial")
    share = np.mean(status == ("control" if event == "control" else "case"))
    assert repr(result["event"]) == repr(event)
    assert result["terms"][0]["ratio"] == pytest.approx(share / (1 - share))


@pytest.mark.parametrize("response", ["`vital status`", "I(binomial + 1)"])
def test_the_hint_for_a_response_coded_1_and_2_gives_the_right_model(fit, response):
    parts = [TABLE.with_columns((pl.col("binomial") + 1).alias("vital status"))]
    with pytest.raises(DataError) as refusal:
        fit(f"{response} ~ {TERMS}", parts, family="binomial")
    hint = re.search(r"condition: (I\(.*\))", str(refusal.value))[1]
    result = fit(f"{hint} ~ {TERMS}", parts, family="binomial")
    assert_matches(result, oracle(TABLE["binomial"], DESIGN, "binomial"))


@pytest.mark.parametrize("step", [1, 3])
def test_a_resumed_fit_gives_the_same_bytes(fit, step):
    formula = "binomial ~ x + I(2 * x) + z + I(z + x^2 / 1e5)"
    resumed = fit(formula, options={"fail_at": step}, family="binomial")
    assert resumed.document == fit(formula, family="binomial").document


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"formula": "y ~ __import__('os')"}, "not allowed"),
        ({"formula": "~ x"}, "needs a response"),
        ({"formula": "y ~ x", "where": "x >"}, "bad condition"),
        ({"formula": "y ~ x", "offset": "open('f')"}, "not allowed"),
        ({"formula": "y ~ x", "family": "poisson", "link": "logit"}, "takes the links log"),
    ],
)
def test_bad_params_are_refused_without_data(params, cause):
    with pytest.raises(InputError, match=cause):
        glm.parse(params)


@pytest.mark.parametrize(
    ("formula", "params", "error", "cause"),
    [
        ("gaussian ~ zz", {}, DataError, "did you mean 'z'"),
        ("gaussian ~ log(x)", {}, DataError, r"site '.*log\(x\) is not a finite number"),
        ("log(poisson) ~ x", {}, DataError, "not a finite number"),
        ("poisson ~ x", {"family": "binomial"}, DataError, "site '.*between 0 and 1"),
        ("poisson ~ x", {"family": "gamma"}, DataError, "above zero"),
        ("gaussian ~ x", {"weights": "x"}, DataError, "a weight is negative"),
        ("gaussian ~ x", {"where": "x > 5"}, DataError, "no rows are left: 300 are filtered"),
        ("gaussian ~ x", {"where": "x"}, InputError, "must be a condition"),
        ("C(f) ~ x", {"family": "binomial"}, InputError, "needs exactly two"),
        ("gaussian ~ 0", {}, InputError, "no term"),
        ("gamma ~ x - 1", {"family": "gamma"}, DataError, "possible mean"),
    ],
)
def test_data_that_does_not_suit_the_model_is_refused(fit, formula, params, error, cause):
    with pytest.raises(error, match=cause):
        fit(formula, **params)


def test_an_intercept_alone_is_the_mean(fit):
    result = fit("poisson ~ 1", family="poisson")
    assert result["terms"][0]["ratio"] == pytest.approx(TABLE["poisson"].mean(), rel=1e-10)
    assert result["deviance"] == pytest.approx(result["null_deviance"])


def test_a_response_far_from_zero_keeps_its_slopes(fit):
    result = fit(f"I(poisson + 1e9) ~ {TERMS}")
    expected = oracle(TABLE["poisson"], DESIGN)
    np.testing.assert_allclose(column(result, "estimate")[1:], expected.params[1:], rtol=1e-8)
    np.testing.assert_allclose(column(result, "std_error"), expected.bse, rtol=1e-8)


def test_sparse_parts_take_a_formula(fit):
    parts = split(sparse.csr_array(np.column_stack([TABLE["gaussian"], DESIGN[:, 1:]])), [0, 9, N])
    assert_matches(fit("x1 ~ .", parts), oracle(TABLE["gaussian"], DESIGN))


def test_a_site_without_a_usable_row_changes_nothing(fit):
    useless = TABLE[:20].with_columns(x=None, f=9.0)
    result = fit(f"gaussian ~ {TERMS}", [useless, TABLE])
    assert_matches(result, oracle(TABLE["gaussian"], DESIGN))
