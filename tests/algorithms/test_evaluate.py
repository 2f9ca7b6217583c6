import functools

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from scipy.spatial.distance import cdist
from sklearn import metrics
from sklearn.decomposition import PCA

from plait.algorithms.common.auc import area
from plait.algorithms.evaluate import evaluate
from plait.algorithms.glm import glm
from plait.algorithms.kmeans import kmeans
from plait.algorithms.linear import linear
from plait.algorithms.pca import pca
from plait.errors import DataError, InputError, PolicyError
from plait.policy import GUARDED, OPEN
from plait.testing import run
from tests.support.fitted import FEATURES, patients
from tests.support.splits import cuts, on_tables, split

LABELS = {"logistic": "ill", "hinge": "ill", "softmax": "grade", "squared": "value"}


@functools.cache
def fitted(loss):
    params = {"loss": loss, "label": LABELS[loss], "features": FEATURES, "penalty": 0.01}
    return run(linear, params, [patients()])


def score(model, parts, options=None, **params):
    inputs = {f"j1/{name}": content for name, content in model.artifacts.items()}
    return run(evaluate, {"model": "j1"} | params, parts, inputs=inputs, **(options or {}))


def pooled_scores(loss, table):
    model, y, by = (
        fitted(loss),
        table[LABELS[loss]].to_numpy(),
        {"sample_weight": table["w"].to_numpy()},
    )
    z = table[FEATURES].to_numpy() @ np.transpose(model["coefficients"]) + model["intercept"]
    if loss == "squared":
        return {
            "rmse": metrics.root_mean_squared_error(y, z, **by),
            "mae": metrics.mean_absolute_error(y, z, **by),
            "r_squared": metrics.r2_score(y, z, **by),
        }
    if loss == "softmax":
        p = special.softmax(z, axis=1)
        return {
            "accuracy": metrics.accuracy_score(y, np.unique(y)[z.argmax(axis=1)], **by),
            "log_loss": metrics.log_loss(y, p, **by),
            "auc": metrics.roc_auc_score(y, p, multi_class="ovr", **by),
        }
    return {
        "accuracy": metrics.accuracy_score(y, z > 0, **by),
        "auc": metrics.roc_auc_score(y, z, **by),
    } | ({} if loss == "hinge" else {"log_loss": metrics.log_loss(y, special.expit(z), **by)})


@pytest.mark.parametrize("loss", LABELS)
@settings(max_examples=5)
@given(st.integers(1, 99), cuts(90), st.booleans())
def test_any_split_gives_the_pooled_scores(loss, seed, bounds, with_ties):
    table = patients(seed).with_columns(pl.col(FEATURES).round(0 if with_ties else 9))
    result, expected = (
        score(fitted(loss), split(table, bounds), weights="w"),
        pooled_scores(loss, table),
    )
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-10)
    assert result.pop("auc_bounds", None) in (None, [result.get("auc")] * 2)
    assert len(result.pop("auc_ci", None) or ()) == 2 * (loss in ("logistic", "hinge"))
    assert all("weights are not whole" in warning for warning in result.pop("warnings"))
    assert not any(isinstance(value, list) and value for value in result.values())


def test_a_table_split_by_columns_gives_the_pooled_scores():
    table = patients(1).with_row_index("id")
    parts = [table["id", "c", "a"], table["id", "b", "ill", "w"]]
    result = score(fitted("logistic"), parts, {"axis": "columns"}, weights="w", key="id")
    expected = pooled_scores("logistic", table) | {"n": 90}
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("response", ["I(value > 0)", "outcome"])
def test_a_binomial_glm_scores_its_own_deviance(response):
    table = patients().with_columns(outcome=pl.col("ill").replace_strict({0: "no", 1: "yes"}))
    params = {"formula": f"{response} ~ a + ward", "family": "binomial", "offset": "c"}
    model = run(glm, params, [table])
    result = score(model, [table[:20], table[20:]])
    assert 2 * 90 * result["log_loss"] == pytest.approx(model["deviance"])


def test_clusters_and_components_are_scored_by_distance():
    old, new = (patients(seed)[FEATURES] for seed in (0, 1))
    clusters, components = run(kmeans, {"k": 3}, [old]), run(pca, {"n_components": 2}, [old])
    x, pooled = new.to_numpy(), PCA(2).fit(old.to_numpy())
    inertia = cdist(x, clusters["centers"], "sqeuclidean").min(axis=1).sum()
    error = np.sum((x - pooled.inverse_transform(pooled.transform(x))) ** 2) / 90
    assert score(clusters, [new[:1], new[1:]])["inertia"] == pytest.approx(inertia)
    assert score(components, [new[:0], new])["reconstruction_error"] == pytest.approx(error)


def test_guarded_sites_blur_the_curve_and_nothing_else():
    table = patients(1, rows=2000)
    result = score(fitted("logistic"), [table[:700], table[700:]], {"policy": GUARDED}, weights="w")
    expected = pooled_scores("logistic", table)
    assert 0 < abs(result["auc"] - expected.pop("auc")) < 1e-3
    assert not result["auc_exact"]
    assert not any("approximate" in warning for warning in result["warnings"])
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-10)


def test_a_guarded_site_with_a_rare_class_refuses():
    table = patients(1).sort("grade", descending=True)
    with pytest.raises(PolicyError, match="min_level_count"):
        score(fitted("softmax"), [pl.concat([table[:40], table[-1:]])], {"policy": GUARDED})


def areas_of(redis_url, samples, sizes, policy=GUARDED, is_exact=False):
    """The area of each sample of scores and labels, when its rows lie in parts of these sizes."""
    ends = np.cumsum([0, *sizes])

    def body(table):
        own = slice(*ends[table.gate.rank :][:2])
        return [area(table, s[own], np.array([1 - y[own], y[own]]), is_exact) for s, y in samples]

    parts = [{"x": range(size)} for size in sizes]
    return np.array(on_tables(redis_url, parts, body, policy=policy)[0])[:, :3]


def simulated(rng, sizes, shift, decimals=9):
    """Scores and labels, with a tenth of each part positive."""
    labels = np.concatenate([np.arange(size) % 10 == 0 for size in sizes]) * 1.0
    return (rng.normal(size=len(labels)) + shift * labels).round(decimals), labels


@pytest.mark.parametrize(
    ("sizes", "most"), [([150] * 4, 0.005), ([30] * 3, 0.08), ([400, 25], 0.02)]
)
@pytest.mark.parametrize("decimals", [9, 0])
def test_the_guarded_area_is_unbiased_and_its_bounds_hold(redis_url, sizes, most, decimals):
    rng = np.random.default_rng(0)
    samples = [simulated(rng, sizes, 0.65, decimals) for _ in range(60)]
    exact = np.array([metrics.roc_auc_score(labels, scores) for scores, labels in samples])
    estimate, low, high = areas_of(redis_url, samples, sizes).T
    assert np.all((low - 1e-12 <= exact) & (exact <= high + 1e-12))
    assert np.abs(estimate - exact).max() < most * (1 if decimals else 4)
    assert abs(np.mean(estimate - exact)) < most / (8 if decimals else 2)


def test_scores_that_many_rows_share_give_the_exact_area_under_guarded(redis_url):
    rng = np.random.default_rng(1)
    labels = rng.integers(0, 2, 200) * 1.0
    scores = 0.1 + (rng.random(200) < 0.3 + 0.4 * labels)
    [found] = areas_of(redis_url, [(scores, labels)], [90, 110])
    assert found == pytest.approx([metrics.roc_auc_score(labels, scores)] * 3)


def test_wide_bounds_come_with_a_warning():
    table = patients(1)
    result = score(fitted("logistic"), [table[:45], table[45:]], {"policy": GUARDED}, weights="w")
    low, high = result["auc_bounds"]
    assert low < pooled_scores("logistic", table)["auc"] < high
    assert "approximate" in result["warnings"][0]


def test_no_bin_that_leaves_a_site_has_fewer_rows_than_its_policy_asks(redis_url):
    values = np.sort(np.random.default_rng(0).normal(size=25))

    def body(table):
        return table.histograms("values", values, np.ones(25))[1 - table.gate.rank]

    theirs, _ = on_tables(redis_url, [{"x": values}] * 2, body, policy=GUARDED)
    assert theirs.weights.tolist() == [10, 15]
    assert values[9] < theirs.edges[1] < values[10]


def test_the_area_of_very_many_rows_is_close_and_says_that_it_is_not_exact(redis_url):
    labels = np.arange(400_000) % 2 * 1.0
    scores = np.random.default_rng(0).normal(size=len(labels)) + labels
    [(estimate, low, high)] = areas_of(redis_url, [(scores, labels)], [len(labels)], OPEN, True)
    assert estimate == pytest.approx(exact := metrics.roc_auc_score(labels, scores), abs=1e-7)
    assert low < exact < high


@pytest.mark.parametrize("constant", [0.1, 0.0, -3e9 / 7])
def test_a_constant_response_has_no_r_squared(constant):
    table = patients(1).with_columns(value=constant)
    result = score(fitted("squared"), [table[:31], table[31:]], weights="w")
    assert result["r_squared"] is None
    assert "constant" in result["warnings"][0]


def test_one_class_alone_has_no_area():
    result = score(fitted("logistic"), [patients(1)], where="ill == 1")
    assert (result["auc"], len(result["warnings"])) == (None, 1)


@pytest.mark.parametrize("unknown", ["error", "ignore"])
def test_a_label_that_the_model_never_saw_is_refused(unknown):
    with pytest.raises(DataError, match="site 'site0': 'ill' has a level that the model has not"):
        score(fitted("logistic"), [patients(1).with_columns(pl.col("ill") + 1)], unknown=unknown)


def test_a_job_that_left_no_model_is_refused():
    with pytest.raises(InputError, match=r"model\.json"):
        run(evaluate, {"model": "j1"}, [patients()])
