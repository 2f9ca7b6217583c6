import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import sparse, special
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import plait
from plait.algorithms.glm import glm
from plait.algorithms.kmeans import kmeans
from plait.algorithms.linear import linear
from plait.algorithms.pca import pca
from plait.errors import DataError, InputError, UsageError
from plait.predict import input_columns, load_model, predict
from plait.testing import run
from tests.support.fitted import FEATURES, patients

OLD, NEW = patients(0), patients(1, rows=12)
X, X_NEW = OLD[FEATURES].to_numpy(), NEW[FEATURES].to_numpy()


def fit(algorithm, table=OLD, **params):
    return load_model(run(algorithm, params, [table[:40], table[40:]]).artifacts)


@pytest.fixture(scope="module")
def counts():
    formula = "visits ~ a * ward + I(2 * a)"
    return fit(glm, formula=formula, family="poisson", offset="log(w)")


def test_a_glm_predicts_as_statsmodels_does_with_offset_and_aliased_term(counts):
    old, new = (pd.DataFrame(table.to_dicts()) for table in (OLD, NEW))
    pooled = smf.glm(
        "visits ~ a * ward", old, family=sm.families.Poisson(), exposure=old["w"]
    ).fit()
    expected = pooled.predict(new, exposure=np.array(new["w"]))
    assert predict(counts, NEW) == {"predictions": pytest.approx(list(expected), rel=1e-6)}


@pytest.mark.parametrize(("loss", "label"), [("logistic", "ill"), ("softmax", "grade")])
def test_a_classifier_predicts_as_scikit_learn_does(loss, label):
    model = fit(linear, loss=loss, label=label, features=FEATURES, penalty=1 / 90, scale=True)
    pooled = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10)).fit(
        X, OLD[label].to_list()
    )
    outputs = predict(model, NEW)
    assert json.dumps(outputs["predictions"]) == json.dumps(pooled.predict(X_NEW).tolist())
    assert outputs["classes"] == pooled.classes_.tolist()
    np.testing.assert_allclose(outputs["probabilities"], pooled.predict_proba(X_NEW), atol=1e-6)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_clusters_and_components_keep_their_scaling(form):
    scaler = StandardScaler().fit(X)
    old, new = scaler.transform(X), scaler.transform(X_NEW)
    clusters = predict(fit(kmeans, form(X), k=3, init=X[:3].tolist(), scale=True), form(X_NEW))
    distances = KMeans(3, init=old[:3], n_init=1, tol=0).fit(old).transform(new)
    assert clusters["predictions"] == distances.argmin(axis=1).tolist()
    np.testing.assert_allclose(clusters["distances"], distances.min(axis=1))
    components = predict(fit(pca, form(X), n_components=2, scale=True), form(X_NEW))
    coordinates = PCA().fit(old).transform(new)
    np.testing.assert_allclose(components["predictions"], coordinates[:, :2])
    np.testing.assert_allclose(components["residuals"], np.abs(coordinates[:, 2]))


def test_rows_may_come_in_any_form(counts, tmp_path):
    NEW.rename(str.upper).write_csv(tmp_path / "new.csv", separator=";")
    assert input_columns(counts) == ["a", "ward", "w"]
    forms = [tmp_path / "new.csv", NEW.to_dicts(), NEW["a", "ward", "w"].rows(), NEW.to_dict()]
    assert [predict(counts, rows) for rows in forms] == [predict(counts, NEW)] * 4
    assert predict(counts, []) == predict(counts, NEW[:0]) == {"predictions": []}


def test_a_gap_is_filled_if_the_model_imputes_and_otherwise_gives_nothing(counts):
    gappy = NEW[:3].with_columns(a=pl.Series([None, 1.0, 1.0]), w=pl.Series([1.0, None, 1.0]))
    last = predict(counts, gappy[2:])["predictions"]
    assert predict(counts, gappy)["predictions"] == [None, None, *last]
    assert predict(counts, gappy[:1].to_dicts())["predictions"] == [None]
    model = fit(linear, loss="squared", label="value", features=["a"])
    assert predict(model, gappy[:1])["predictions"] == pytest.approx([OLD["value"].mean()])


def test_an_unseen_level_is_an_error_unless_ignored(counts):
    row = {"a": 1, "w": 1}
    with pytest.raises(DataError, match="'ward' has a level"):
        predict(counts, [row | {"ward": "south"}])
    ignored = predict(counts, [row | {"ward": "south"}], unknown="ignore")
    assert ignored == predict(counts, [row | {"ward": "east"}])


def test_a_sparse_model_takes_what_is_not_named_as_zero(tmp_path):
    (tmp_path / "old.svm").write_text("-1 1:1 3:2\n1 2:1\n1 1:2 2:1\n-1 3:1\n")
    (tmp_path / "new.svm").write_text("1 2:3\n1 1:1 9:1\n")
    result = run(linear, {"penalty": 0.1}, [tmp_path / "old.svm"])
    model, (w1, w2, _) = load_model(result.artifacts), result["coefficients"]
    expected = special.expit(np.array([3 * w2, w1]) + result["intercept"])
    for rows in (tmp_path / "new.svm", [{"x2": 3}, {"X1": 1, "x9": 1}], [[0, 3, 0], [1, 0, 0]]):
        assert [p for _, p in predict(model, rows)["probabilities"]] == pytest.approx(expected)
    for row, message in (({"age": 1}, "no column"), ({"x1": "one"}, "finite number")):
        with pytest.raises(DataError, match=message):
            predict(model, [row])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"a": 1, "w": 1}], "no column 'ward'"),
        ([{"a": "tall", "ward": "east", "w": 1}], "'a'"),
        ([[1, "east"]], "3 values a, ward, w"),
    ],
)
def test_rows_that_do_not_fit_are_refused(counts, rows, message):
    with pytest.raises(DataError, match=message):
        predict(counts, rows)


def test_a_users_algorithm_predicts_from_its_encoding_and_artifacts():
    def shift(model, rows):
        return rows.x[:, 0] + float(model.artifact("shift.txt"))

    @plait.algorithm("shifted", predict=shift)
    def shifted(task, params):
        with task.artifact("shift.txt") as sink:
            sink.write(b"100")
        return {"encoding": task.data.matrix(["a"], center=True).encoding}

    model = fit(shifted)
    found = predict(model, NEW, algorithm=shifted)["predictions"]
    assert found == pytest.approx(X_NEW[:, 0] - X[:, 0].mean() + 100)
    with pytest.raises(InputError, match="'shifted' is not installed"):
        predict(model, NEW)
    with pytest.raises(UsageError, match="for 12 rows"):
        predict(model, NEW, algorithm=plait.algorithm("odd", predict=lambda *_: [1])(shifted))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 1, "algo', "damaged"),
        (b"[]", "damaged"),
        (b'{"format": 2}', "newer Plait"),
        (b'{"format": 1, "algorithm": "a", "version": "1", "result": {}}', "no `encoding`"),
    ],
)
def test_a_model_that_cannot_be_used_says_why(content, message):
    with pytest.raises(InputError, match=message):
        load_model({"model.json": content})


def test_a_glm_predicts_without_parsing_its_covariance_and_still_has_it():
    artifacts = run(glm, {"formula": "y ~ x"}, parts=[{"x": [1, 2, 3], "y": [2, 4, 7]}]).artifacts
    saved = artifacts["model.json"]
    assert load_model(artifacts).result == json.loads(saved)["result"]
    spoiled = load_model({"model.json": saved.replace(b'"covariance":[[', b'"covariance":[[?')})
    assert predict(spoiled, [{"x": 2}])["predictions"] == [pytest.approx(13 / 3)]
    with pytest.raises(InputError, match="damaged"):
        _ = spoiled.result


def test_keys_that_the_model_does_not_use_make_no_columns():
    artifacts = run(glm, {"formula": "y ~ x"}, parts=[{"x": [1, 2, 3], "y": [2, 4, 7]}]).artifacts
    rows = [{f"{n}-{k}": 0 for k in range(10)} | {"X": 2} for n in range(10_000)]
    assert predict(load_model(artifacts), rows)["predictions"] == pytest.approx([13 / 3] * 10_000)
