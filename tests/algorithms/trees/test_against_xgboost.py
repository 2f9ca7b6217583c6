"""`trees` beside XGBoost on the same bins, and its export in XGBoost."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import log_loss, mean_poisson_deviance, mean_squared_error, roc_auc_score

from plait.policy import GUARDED
from plait.predict import load_model, predict
from tests.support.boosting import (
    FEATURES,
    NUMBERS,
    OBJECTIVES,
    exported,
    fit_xgboost,
    margins,
    matrix,
    saved,
    simulated,
    with_categories,
)
from tests.support.patients import cut

TABLE, NEW = simulated(), simulated(400, seed=1)
SCORES = {
    "logistic": log_loss,
    "softmax": log_loss,
    "squared": mean_squared_error,
    "poisson": mean_poisson_deviance,
}


def as_bins(result, table):
    frame = with_categories(result, table)
    for name, cuts in saved(result)["cuts"].items():
        bins = np.searchsorted(np.float32(cuts), np.float32(frame[name]), side="right")
        frame[name] = np.where(frame[name].isna(), np.nan, bins)
    return frame


@pytest.mark.parametrize("weights", [pytest.param(None, marks=pytest.mark.slow), "w"])
@pytest.mark.parametrize("loss", OBJECTIVES)
def test_the_margins_are_xgboosts_on_the_same_bins(fit, loss, weights):
    params = {"loss": loss, "label": loss, "features": FEATURES, "weights": weights}
    params |= {"rounds": 8, "depth": 4, "bins": 40, "min_leaf": 1, "learning_rate": 0.3}
    result = fit(params, cut(TABLE, 100))
    label = TABLE[loss] == "yes" if loss == "logistic" else TABLE[loss]
    weight = TABLE.w if weights else None
    data = matrix(as_bins(result, TABLE), label, weight=weight)
    # XGBoost 3.2 starts softmax from shares that are a little off the classes' own.
    start = {"base_score": saved(result)["base_margin"]} if loss == "softmax" else {}
    oracle = fit_xgboost(data, params, min_child_weight=0, **start)

    expected = oracle.predict(data, output_margin=True)
    np.testing.assert_allclose(margins(result, TABLE), expected, atol=1e-5, rtol=0)
    gains = pd.Series(oracle.get_score(importance_type="total_gain"))
    assert result["importance"] == pytest.approx(dict(gains / gains.sum()), abs=1e-5)
    assert list(result["importance"]) == list(gains.sort_values(ascending=False).index)
    score = SCORES[loss](label, oracle.predict(data), sample_weight=weight)
    assert result["history"][-1] == {"round": 8, "loss": pytest.approx(score, rel=1e-5)}

    booster, new = exported(result), matrix(with_categories(result, NEW))
    expected = booster.predict(new, output_margin=True)
    np.testing.assert_allclose(margins(result, NEW), expected, atol=1e-5, rtol=0)
    outputs = predict(load_model(result.artifacts), NEW)
    ours = np.array(outputs.get("probabilities", outputs["predictions"]))
    ours = ours[:, 1] if loss == "logistic" else ours
    np.testing.assert_allclose(ours, booster.predict(new), atol=1e-5)
    np.testing.assert_allclose(
        booster.predict(new, pred_contribs=True).sum(-1), expected, atol=1e-4
    )


def test_a_long_node_with_many_features_is_summed_right(fit):
    """The rows fill several runs of packed sums, and a feature uses all 256 bins."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(256, size=(40_000, 11)), columns=list("abcdefghijk"))
    label = np.sin(table.a / 40) + (table.k > 253) + table.i / 200 + rng.normal(size=len(table))
    params = {"loss": "squared", "rounds": 3, "depth": 3, "min_leaf": 1}
    result = fit(params, [table.assign(label=label)])
    assert saved(result)["cuts"]["k"] == list(range(1, 256))
    expected = fit_xgboost(matrix(table, label), params, min_child_weight=0).predict(matrix(table))
    np.testing.assert_allclose(margins(result, table), expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_xgboost_matches_a_frames_categories_by_name(fit):
    table = TABLE.assign(code=TABLE.softmax * 7 + 2)
    params = {"label": "logistic", "features": [*FEATURES, "code"], "categorical": ["code"]}
    result = fit(params | {"rounds": 3}, [table])
    frame = table[params["features"]].astype(dict.fromkeys(["ward", "arm", "code"], "category"))
    for name in ("ward", "code"):
        frame[name] = frame[name].cat.reorder_categories([*frame[name].cat.categories][::-1])
    expected = exported(result).predict(matrix(frame), output_margin=True)
    np.testing.assert_allclose(margins(result, table), expected, atol=1e-5)


@pytest.mark.slow
def test_names_that_xgboost_cannot_store_go_by_position(fit):
    table = TABLE.rename(columns={"a": "a [mg]"}).replace({"ward": {"b": "Zürich"}})
    result = fit({"label": "logistic", "features": ["a [mg]", "ward"], "rounds": 3}, [table])
    frame = with_categories(result, table)
    codes = np.column_stack([frame["a [mg]"], frame.ward.cat.codes.replace(-1, np.nan)])
    np.testing.assert_allclose(
        margins(result, table),
        exported(result).predict(matrix(codes), output_margin=True),
        atol=1e-5,
    )


def test_a_sparse_file_gives_the_trees_of_the_dense_table(fit, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 12)).round(1) * (rng.random((900, 12)) < 0.3)
    x[:, 3], x[:, 4], x[5:, 6] = 0, rng.random(900) < 0.9, 0
    y = (x[:, 0] - x[:, 1] + x[:, 4] + rng.logistic(size=900) > 1).astype(int)
    paths = [tmp_path / f"{site}.svm" for site in range(3)]
    for path, rows in zip(paths, np.s_[:50, 50:300, 300:], strict=True):
        dump_svmlight_file(x[rows], y[rows], str(path), zero_based=False)
    table = pd.DataFrame(x, columns=[f"x{n}" for n in range(1, 13)]).assign(label=y)
    params = {"rounds": 5, "depth": 4, "bins": 16, "min_leaf": 10, "subsample": 0.8}
    result, dense = fit(params, paths, GUARDED), fit(params, [table])

    assert (result["history"], saved(result)["cuts"]) == (dense["history"], saved(dense)["cuts"])
    assert list(margins(result, paths[2])) == list(margins(dense, table[300:]))
    for rows in (x, sparse.csr_array(x)):
        expected = exported(result).predict(xgboost.DMatrix(rows), output_margin=True)
        np.testing.assert_allclose(margins(result, table), expected, atol=1e-5)


@pytest.mark.slow
def test_a_sparse_matrix_may_have_missing_values(fit):
    table = TABLE[NUMBERS].set_axis(["x1", "x2", "x3", "x4"], axis=1)
    params = {"loss": "squared", "label": "x1", "rounds": 3}
    result, dense = fit(params, [sparse.csr_array(table)]), fit(params, [table])
    assert list(margins(result, sparse.csr_array(table))) == list(margins(dense, table))


@pytest.mark.slow
def test_held_out_rows_are_ranked_as_well_as_by_xgboost_on_its_own_bins(fit):
    table, new = simulated(6000), simulated(6000, seed=1)
    params = {"label": "logistic", "features": FEATURES, "rounds": 30, "depth": 4}
    params |= {"learning_rate": 0.2}
    results = [fit(params, [table]), fit(params, cut(table, 500, 2000), GUARDED)]
    oracle = fit_xgboost(
        matrix(with_categories(results[0], table), table.logistic == "yes"), params
    )
    theirs = oracle.predict(matrix(with_categories(results[0], new)))
    for result in results:
        ours = roc_auc_score(new.logistic, margins(result, new))
        assert ours == pytest.approx(roc_auc_score(new.logistic, theirs), abs=0.004)
