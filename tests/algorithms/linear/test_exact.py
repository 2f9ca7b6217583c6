import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse, special
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from sklearn.svm import SVC

from plait.algorithms.linear import linear
from plait.errors import DataError, InputError, PolicyError
from plait.policy import GUARDED
from plait.testing import run
from tests.support.splits import cuts, split

ROWS, NAMES = 60, list("abcde")


def sample(seed=0):
    """Columns a to e, weights, and a label of each kind."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, 5)) * [1, 2, 0.5, 1, 1] + [0, 1, 0, -1, 0]
    value = x @ [1.5, -0.5, 0, 0, 0.1] + 1 + 1.5 * rng.normal(size=ROWS)
    return pl.DataFrame(x, NAMES, orient="row").with_columns(
        w=rng.uniform(0.5, 2, ROWS),
        value=value,
        binary=(value > 0.5) * 1.0,
        three=np.digitize(value, [-0.5, 1.5]) * 1.0,
    )


def fit(parts, loss, label, options=None, **params):
    params = {"loss": loss, "label": label, "features": NAMES} | params
    return run(linear, params, parts, **(options or {}))


@settings(max_examples=25)
@given(
    st.integers(0, 99),
    cuts(ROWS),
    st.sampled_from([("squared", "value"), ("logistic", "binary"), ("softmax", "three")]),
    st.sampled_from([0, 0.5, 1]),
    st.booleans(),
    st.booleans(),
)
def test_any_split_gives_the_pooled_fit_and_its_zeros(seed, bounds, kind, mix, intercept, scale):
    table, penalty = sample(seed), 0.05
    params = {"penalty": penalty, "l1_ratio": mix, "fit_intercept": intercept, "scale": scale}
    result = fit(split(table, bounds), *kind, weights="w", **params)
    x, y, w = (table[names].to_numpy() for names in (NAMES, kind[1], "w"))
    unit = np.sqrt(np.cov(x.T, aweights=w, ddof=0).diagonal()) if scale else 1
    shared = {"fit_intercept": intercept, "tol": 1e-11, "max_iter": 100_000, "random_state": 0}
    if kind[0] != "squared":
        pooled = LogisticRegression(
            C=1 / (penalty * w.sum()), l1_ratio=mix, solver="saga", **shared
        )
    else:
        pooled = (
            ElasticNet(penalty, l1_ratio=mix, **shared)
            if mix
            else Ridge(penalty * w.sum(), **shared)
        )
    pooled.fit(x / unit, y, sample_weight=w)
    expected = np.squeeze(pooled.coef_ / unit)
    np.testing.assert_allclose(result["coefficients"], expected, atol=2e-6)
    np.testing.assert_allclose(result["intercept"], np.squeeze(pooled.intercept_), atol=2e-6)
    np.testing.assert_array_equal(np.equal(result["coefficients"], 0), expected == 0)
    assert result["converged"]


@settings(max_examples=4)
@given(st.integers(0, 99), cuts(ROWS))
def test_the_hinge_reaches_the_objective_of_a_support_vector_machine(seed, bounds):
    table = sample(seed)
    result = fit(split(table, bounds), "hinge", "binary", penalty=0.05)
    x, signs = table[NAMES].to_numpy(), 2 * table["binary"].to_numpy() - 1
    pooled = SVC(kernel="linear", C=1 / (0.05 * ROWS), tol=1e-9).fit(x, signs)

    def objective(w, b):
        return np.maximum(0, 1 - signs * (x @ w + b)).mean() + 0.05 * np.dot(w, w) / 2

    assert result["objective"] == pytest.approx(objective(pooled.coef_[0], pooled.intercept_), 1e-5)
    assert result["objective"] == pytest.approx(
        objective(result["coefficients"], result["intercept"]), 1e-12
    )


def test_the_hinge_under_l1_solves_its_linear_programme():
    table = sample()
    result = fit(split(table, [0, 20, ROWS]), "hinge", "binary", penalty=0.05, l1_ratio=1)
    signs = 2 * table["binary"].to_numpy() - 1
    signed = signs[:, None] * np.column_stack([table[NAMES].to_numpy(), np.ones(ROWS)])
    costs = [*([0.05] * 5 + [0]) * 2, *[1 / ROWS] * ROWS]
    best = optimize.linprog(costs, np.hstack([-signed, signed, -np.eye(ROWS)]), -np.ones(ROWS))
    assert result["objective"] == pytest.approx(best.fun, rel=1e-5)
    assert np.equal(result["coefficients"], 0).tolist() == (best.x[:5] == best.x[6:11]).tolist()


@pytest.mark.parametrize("categorical", [[], ["three"]])
def test_columns_of_any_size_and_offset_need_no_scaling(categorical):
    table, units = sample(), np.array([1e-6, 1e6, 1, 1, 1])
    moved = table.with_columns(a=pl.col("a") * 1e-6, b=pl.col("b") * 1e6, c=pl.col("c") + 1e9)
    params = {"features": NAMES + categorical, "categorical": categorical}
    plain, result = (fit([t[:9], t[9:]], "squared", "value", **params) for t in (table, moved))
    np.testing.assert_allclose(
        result["coefficients"][:5] * units, plain["coefficients"][:5], atol=1e-6
    )
    assert result["converged"]


def test_a_small_gradient_in_a_long_valley_is_not_taken_for_the_minimum():
    table = sample().select(pl.col("a", "b") + 1e4, "w")
    table = table.with_columns(y=pl.col("a") + 2 * pl.col("b") + pl.col("w"))
    result = fit([table], "squared", "y", features=["a", "b"], fit_intercept=False)
    expected = np.linalg.lstsq(table["a", "b"].to_numpy(), table["y"].to_numpy())[0]
    np.testing.assert_allclose(result["coefficients"], expected, atol=1e-4)
    assert "nearly collinear" in result["warnings"][0]


def test_text_is_encoded_and_gaps_are_filled_by_agreement():
    table = sample()
    colour = np.array(["red"] * 35 + ["blue"] * 15 + ["green"] * 10)
    gappy = pl.DataFrame(
        {
            "a": [None, *table["a"][1:]],
            "colour": [*colour[:2], None, *colour[3:]],
            "y": np.where(table["binary"], "yes", "no"),
        }
    )
    result = run(linear, {"label": "y", "penalty": 0.01}, [gappy[:30], gappy[30:]])
    x = np.column_stack(
        [gappy["a"].fill_null(strategy="mean"), colour[:, None] == np.unique(colour)]
    )
    pooled = LogisticRegression(C=1 / (0.01 * ROWS), tol=1e-12, solver="newton-cholesky").fit(
        x, gappy["y"]
    )
    assert result["features"] == ["a", "colour=blue", "colour=green", "colour=red"]
    assert result["classes"] == ["no", "yes"]
    np.testing.assert_allclose(result["coefficients"], pooled.coef_[0], atol=1e-6)


def test_a_wide_sparse_file_is_never_made_dense(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    x = sparse.random_array((400, 3000), density=0.01, format="csr", rng=rng)
    y = np.sign(x @ rng.normal(size=3000) + 0.01)
    paths = [tmp_path / "a.svm", tmp_path / "b.svm"]
    for path, rows in zip(paths, (slice(30), slice(30, None)), strict=True):
        dump_svmlight_file(x[rows], y[rows], str(path), zero_based=False)

    def watch(kind):
        def toarray(block, *arguments, real=kind.toarray, **options):
            assert block.shape[1] == 1
            return real(block, *arguments, **options)

        monkeypatch.setattr(kind, "toarray", toarray)

    for kind in (sparse.csr_array, sparse.csc_array, sparse.coo_array):
        watch(kind)
    result = run(linear, {"penalty": 1e-3, "l1_ratio": 1}, paths)
    w = np.array(result["coefficients"])
    slopes = -y * special.expit(-y * (x @ w + result["intercept"])) / 400
    gradient = x.T @ slopes
    assert 0 < result["nonzero"] == np.count_nonzero(w) < 400
    np.testing.assert_allclose(gradient[w != 0], -1e-3 * np.sign(w[w != 0]), atol=1e-8)
    assert np.abs(gradient[w == 0]).max() <= 1e-3 + 1e-8
    assert result["classes"] == [-1, 1]


@pytest.mark.parametrize(
    ("loss", "label", "params"),
    [
        ("squared", "value", {"weights": "w", "scale": True}),
        ("logistic", "binary", {"penalty": 0.03, "l1_ratio": 1, "where": "a > -1"}),
        ("softmax", "three", {"penalty": 0.01, "features": ["e", "a", "kind", "c"]}),
        ("logistic", "binary", {"solver": "sgd", "batch_size": 100, "fit_intercept": True}),
    ],
)
def test_sites_that_hold_different_columns_get_the_pooled_fit(loss, label, params):
    table = sample().with_row_index("id").with_columns(kind=np.array(["p", "q", "r"] * 20))
    parts = [table["id", "d", "a", "kind"], table["id", label], table["id", "b", "c", "e", "w"]]
    result = fit(parts, loss, label, {"axis": "columns"}, key="id", **params)
    whole = fit([table], loss, label, **params)
    np.testing.assert_allclose(result["coefficients"], whole["coefficients"], atol=1e-6)
    assert result["objective"] == pytest.approx(whole["objective"], rel=1e-10)
    assert (result["features"], result["n"]) == (whole["features"], whole["n"])


def test_a_column_split_needs_matching_keys_and_open_sites():
    table = sample().with_row_index("id")
    parts = [table["id", "a", "b", "value"], table["id", "c", "d", "e"]]
    with pytest.raises(DataError, match="rows do not match"):
        fit([parts[0], parts[1].reverse()], "squared", "value", {"axis": "columns"}, key="id")
    with pytest.raises(PolicyError, match="column-split fit"):
        fit(parts, "squared", "value", {"axis": "columns", "policy": GUARDED})
    assert "position alone" in fit(parts, "squared", "value", {"axis": "columns"})["warnings"][0]


@pytest.mark.parametrize(
    ("loss", "label", "fail_at"),
    [("logistic", "binary", 1), ("softmax", "three", 9), ("hinge", "binary", 50)],
)
def test_a_resumed_run_gives_the_same_bytes(loss, label, fail_at):
    parts, params = split(sample(), [0, 25, ROWS]), {"penalty": 0.01, "l1_ratio": 0.5}
    resumed = fit(
        parts,
        loss,
        label,
        {"fail_at": fail_at, "policy": GUARDED.model_copy(update={"max_parameters_per_row": 1})},
        **params,
    )
    assert resumed.document == fit(parts, loss, label, **params).document


def test_a_fit_that_cannot_be_trusted_says_so():
    short = fit([sample()], "logistic", "binary", max_iter=2)
    assert (short["converged"], short["iterations"]) == (False, 2)
    assert "max_iter" in short["warnings"][0]
    assert "separated" in fit([sample()], "logistic", "a > 0")["warnings"][0]


@pytest.mark.parametrize(
    ("loss", "label", "message"),
    [
        ("logistic", "three", "3 classes.*softmax"),
        ("hinge", "value > 99", "only one class"),
        ("squared", "word", "is text"),
        ("squared", "a", "among the features"),
        ("squared", "value * 1e200", "too large"),
    ],
)
def test_a_label_that_does_not_suit_the_loss_is_refused(loss, label, message):
    with pytest.raises(InputError, match=message):
        fit([sample().with_columns(word=pl.lit("x"))], loss, label)


def test_each_class_of_a_softmax_counts_towards_the_parameters_that_a_site_allows():
    assert fit([sample()[:40]], "logistic", "binary", {"policy": GUARDED})["converged"]
    with pytest.raises(PolicyError, match="15 parameters"):
        fit([sample()[:40]], "softmax", "three", {"policy": GUARDED})
