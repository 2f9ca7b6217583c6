import numpy as np
import pandas as pd
import psutil
import pytest
import statsmodels.formula.api as smf
from sklearn.metrics import roc_auc_score

from plait.api.schemas import MAX_ROWS
from tests.support.cluster import eventually


@pytest.fixture
def model(cluster, study):
    job = cluster.client.submit(study)
    job.result()
    return job


@pytest.fixture(scope="module")
def pooled(tables):
    return smf.logit("y ~ x", pd.concat(tables.values())).fit(disp=0)


def test_the_route_and_the_client_apply_a_model(cluster, model, pooled):
    rows = [{"x": 1.5, "other": "ignored"}, {"x": None}]
    answer = cluster.http.post(f"/v1/jobs/{model.id}/predict", json={"rows": rows}).json()
    [p] = pooled.predict(pd.DataFrame(rows[:1]))
    assert answer == {
        "predictions": [pytest.approx(p), None],
        "probabilities": [pytest.approx([1 - p, p]), None],
        "classes": [0, 1],
    }
    assert model.predict(rows) == model.predict(np.array([[1.5], [np.nan]])) == answer
    many = pd.DataFrame({"x": np.linspace(-3, 3, MAX_ROWS + 1)})
    np.testing.assert_allclose(model.predict(many)["predictions"], pooled.predict(many), rtol=1e-6)

    for rows in ([{"z": 1}], [{"x": "tall"}], [[1, 2]], [{"x": [1]}], [{}], [[0]] * (MAX_ROWS + 1)):
        refusal = cluster.http.post(f"/v1/jobs/{model.id}/predict", json={"rows": rows})
        assert refusal.status_code == 422, refusal.text


def test_a_job_without_a_model_cannot_predict(cluster, study):
    failed = cluster.client.submit(study | {"params": {"formula": "y ~ absent"}})
    other = cluster.client.submit(study | {"algorithm": "inspect", "params": {}})
    ids = [failed.wait().id, other.wait().id, "jnone"]
    answers = [cluster.http.post(f"/v1/jobs/{id}/predict", json={"rows": []}) for id in ids]
    assert [answer.status_code for answer in answers] == [409, 422, 404]


def test_another_job_evaluates_a_model_by_its_id(cluster, model, tables, pooled):
    dataset = {"parts": [{"site": "north", "path": "study.csv", "shares": 2}]}
    job = {"algorithm": "evaluate", "dataset": dataset, "params": {"model": model.id}}
    expected = roc_auc_score(tables["north"]["y"], pooled.predict(tables["north"]))
    assert cluster.client.submit(job).result()["auc"] == pytest.approx(expected)


def test_predictions_go_on_after_their_process_has_died(cluster, model):
    before = model.predict([{"x": 1}])
    [child] = psutil.Process(cluster.coordinator.pid).children()
    child.kill()
    eventually(lambda: not child.is_running(), "the process to go")
    assert model.predict([{"x": 1}]) == before
