import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import accuracy_score, log_loss, mean_squared_error

import plait
from plait.algorithms.evaluate import evaluate
from plait.algorithms.mlp import mlp, training
from plait.errors import DataError, InputError, PolicyError
from plait.policy import GUARDED, OPEN
from plait.predict import load_model, predict
from tests.support.cluster import eventually
from tests.support.fitted import FEATURES, patients
from tests.support.splits import split

TABLE = patients()
SMALL = {"label": "grade", "features": [*FEATURES, "ward"], "hidden": [8], "epochs": 3}
PARTS = split(TABLE, [0, 0, 1, 60, 90])


@pytest.fixture
def run(redis_url):
    def run(params, parts=PARTS, algorithm=mlp, **options):
        return plait.testing.run(algorithm, params, parts, redis_url=redis_url, **options)

    return run


def weights_of(result):
    return safetensors.numpy.load(result.artifacts["model.safetensors"])


@pytest.mark.parametrize("more", [{}, {"label": "value", "momentum": 0.8, "hidden": [6, 4]}])
def test_parts_of_any_sizes_train_the_network_that_the_pooled_table_does(run, more):
    params = SMALL | {"batch_size": 16} | more
    pooled, federated = run(params, [TABLE]), run(params)
    for name, tensor in weights_of(pooled).items():
        assert_allclose(weights_of(federated)[name], tensor, atol=1e-5)
    assert federated["loss"] == pytest.approx(pooled["loss"], rel=1e-5)
    assert federated["history"] == pytest.approx(pooled["history"], rel=1e-5)
    assert (federated["n"], federated["validation"]["n"], federated["steps"]) == (90, 9, 18)


def rings(rows=600):
    """Classes that no line separates, sorted so that the parts see different ones."""
    x = np.random.default_rng(0).normal(size=(rows, 2))
    radius = np.hypot(*x.T)
    table = pl.DataFrame({"x": 1e3 * x[:, 0] + 1e9, "y": x[:, 1], "radius": 100 * radius + 1e9})
    return split(table.with_columns(label=radius > 1.2).sort("radius"), [0, 0, 400, rows])


@pytest.mark.parametrize(
    "more",
    [{}, *({"exchange": "tail", "staleness": staleness} for staleness in (0, 3))],
    ids=str,
)
def test_a_network_learns_what_no_line_can(run, more):
    params = {"features": ["x", "y"], "hidden": 32, "learning_rate": 0.3, "epochs": 15} | more
    assert run(params, rings())["accuracy"] > 0.9


def test_a_regression_is_scored_and_predicts_in_the_units_of_its_label(run):
    params = {"label": "radius", "validation": 0, "hidden": 32, "learning_rate": 0.2}
    result = run(params | {"features": ["x", "y"]}, parts := rings())
    table = pl.concat(parts)
    predicted = predict(load_model(result.artifacts), table)["predictions"]
    assert result["loss"] == pytest.approx(mean_squared_error(table["radius"], predicted), rel=1e-3)
    assert result["loss"] < 0.05 * table["radius"].var()
    assert result["history"][-1] == pytest.approx(result["loss"], rel=0.2)
    assert (result["objective"], result["accuracy"]) == ("regression", None)


def test_predictions_and_evaluate_agree_with_the_scores_of_the_result(run):
    result = run(SMALL | {"validation": 0})
    outputs = predict(load_model(result.artifacts), TABLE)
    assert outputs["classes"] == result["classes"] == ["high", "low", "mid"]
    assert result["accuracy"] == accuracy_score(TABLE["grade"], outputs["predictions"])
    assert result["loss"] == pytest.approx(log_loss(TABLE["grade"], outputs["probabilities"]))
    inputs = {f"j1/{name}": content for name, content in result.artifacts.items()}
    scores = run({"model": "j1"}, algorithm=evaluate, inputs=inputs)
    assert scores["accuracy"] == pytest.approx(result["accuracy"])
    shapes = {name: tensor.shape for name, tensor in weights_of(result).items()}
    assert shapes == {"0.weight": (8, 6), "0.bias": (8,), "2.weight": (3, 8), "2.bias": (3,)}
    with pytest.raises(InputError, match="damaged"):
        predict(load_model(result.artifacts | {"model.safetensors": b"no"}), TABLE)


@pytest.mark.parametrize(
    ("more", "classes"),
    [({"label": "ill"}, [0, 1]), ({"label": "ill", "objective": "regression"}, None)],
)
def test_a_few_whole_numbers_are_classes_unless_the_objective_says_otherwise(run, more, classes):
    assert run(SMALL | more | {"epochs": 1}).get("classes") == classes


def test_a_label_on_too_few_rows_is_refused_before_it_leaves_its_site(run, monkeypatch):
    sent, meet = [], plait.Group.meet  # every gather goes through it
    monkeypatch.setattr(
        plait.Group, "meet", lambda *call: sent.append(repr(call[1:])) or meet(*call)
    )
    parts = [{"x": np.arange(9), "label": [0, 1] * 4 + [last]} for last in (0, 7771)]
    with pytest.raises(PolicyError, match="`min_level_count`: a level of 'label'"):
        run({}, parts, policy=OPEN.model_copy(update={"min_level_count": 3}))
    assert sent
    assert not any("7771" in message or "7.771" in message for message in sent)


def test_many_rare_whole_numbers_are_a_quantity_though_each_site_has_few(run):
    parts = [{"x": np.arange(20), "label": np.arange(20) + start} for start in (0, 20)]
    result = run({"epochs": 1}, parts, policy=OPEN.model_copy(update={"min_level_count": 3}))
    assert result["objective"] == "regression"


def test_sparse_files_train_like_the_same_table(run, tmp_path):
    paths = [tmp_path / "a.libsvm", tmp_path / "b.libsvm"]
    parts = split(TABLE.select(*FEATURES, label="ill"), [0, 30, 90])
    for path, part in zip(paths, parts, strict=True):
        dump_svmlight_file(part[FEATURES].to_numpy(), part["label"], str(path), zero_based=False)
    params = {"hidden": [8], "epochs": 3, "scale": False}
    assert run(params, paths)["history"] == pytest.approx(run(params, parts)["history"], rel=1e-5)
    assert "center" not in run(params | {"scale": True}, paths)["encoding"]


@pytest.mark.parametrize("exchange", ["allreduce", "tail"])
def test_a_resumed_job_repeats_byte_for_byte(run, exchange):
    params = SMALL | {"exchange": exchange, "batch_size": 16, "momentum": 0.5}
    undisturbed = run(params)
    for step in (1, 8):
        resumed = run(params, fail_at=step)
        assert (resumed.document, resumed.artifacts) == (
            undisturbed.document,
            undisturbed.artifacts,
        )
    assert run(params, seed=1).artifacts != undisturbed.artifacts


@pytest.mark.parametrize("staleness", [5, None])
def test_a_slow_rank_holds_nobody_up_within_the_bound_and_no_update_is_lost(
    run, monkeypatch, staleness
):
    lead, ends, share = 5 if staleness else 40, [], training.TailExchange.share
    finish, steps = training.TailExchange.finish, {}

    def slow_at_first(exchange, update, weights):
        is_slow = exchange._tail._group.rank == 1
        if is_slow and not steps.get(True):
            eventually(lambda: steps.get(False, 0) >= lead)
        share(exchange, update, weights)
        steps[is_slow] = steps.get(is_slow, 0) + 1

    def noted(exchange, weights):
        finish(exchange, weights)
        ends.append(weights)

    monkeypatch.setattr(training.TailExchange, "share", slow_at_first)
    monkeypatch.setattr(training.TailExchange, "finish", noted)
    params = {"exchange": "tail", "staleness": staleness, "batch_size": 2}
    assert run(SMALL | params, PARTS[2:], fail_at=1)["steps"] == 120
    assert_allclose(*ends, atol=1e-5)


@pytest.mark.parametrize("exchange", ["allreduce", "tail"])
def test_a_loss_that_is_not_finite_fails_the_job_with_site_and_step(run, exchange):
    params = SMALL | {"label": "value", "exchange": exchange, "learning_rate": 1e6, "epochs": 9}
    with pytest.raises(
        InputError, match=r"site '(north|south)': the loss is not finite at step \d"
    ):
        run(params, PARTS[2:], sites=["north", "south"])


def test_a_site_may_refuse_the_gradients_or_the_size_of_the_network(run):
    with pytest.raises(PolicyError, match="`row_level`: the gradients of small batches"):
        run(SMALL, [TABLE], policy=GUARDED)
    with pytest.raises(PolicyError, match="`max_parameters_per_row`: 83 parameters"):
        run(SMALL, [TABLE], policy=OPEN.model_copy(update={"max_parameters_per_row": 0.5}))


@pytest.mark.parametrize(
    ("more", "error", "message"),
    [
        ({"staleness": 2}, InputError, "need `exchange: tail`"),
        ({"hidden": [0]}, InputError, "hidden"),
        ({"validation": 1}, InputError, "validation"),
        ({"features": ["grade"]}, InputError, "among the features"),
        ({"objective": "regression"}, InputError, "'grade' is text"),
        ({"hidden": [20_000, 20_000]}, InputError, "weights, and mlp takes"),
        ({"where": "grade == 'low'"}, DataError, "only one class"),
    ],
)
def test_a_wrong_request_is_refused_with_its_cause(run, more, error, message):
    with pytest.raises(error, match=message):
        run(SMALL | more, [TABLE])


def test_a_dataset_split_by_columns_is_refused(run):
    with pytest.raises(InputError, match="split by rows"):
        run(SMALL, [TABLE[FEATURES], TABLE["ward", "grade"]], axis="columns")
