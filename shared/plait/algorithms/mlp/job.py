"""The `mlp` job: read, train, score and save; and the saved network's predictions."""

from typing import Any

import numpy as np
import safetensors.numpy
from scipy import special

from plait import Task, algorithm
from plait.algorithms.common.reporting import account, stored_encoding
from plait.algorithms.mlp.examples import Batches, TrainingSet, read_training_set
from plait.algorithms.mlp.network import Network, count_weights, losses
from plait.algorithms.mlp.params import MlpParams
from plait.algorithms.mlp.training import diverged, train
from plait.errors import InputError
from plait.predict import Model, Outputs, Rows

WEIGHTS_FILE = "model.safetensors"
_MAX_WEIGHTS = 1 << 27


def score_rows(model: Model, rows: Rows) -> Outputs:
    """Each row's value, or its class with the probabilities."""
    result, saved = model.result, model.artifact(WEIGHTS_FILE)
    network = Network(result["layers"])
    try:
        network.load(safetensors.numpy.load(saved))
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{WEIGHTS_FILE} is damaged, or is another model's: {error}") from None
    outputs = network.outputs(rows.x)
    if model.classes:
        return model.classify(special.softmax(outputs, axis=1))
    return {"predictions": outputs[:, 0] * result["label_scale"] + result["label_center"]}


@algorithm(
    "mlp",
    params=MlpParams,
    predict=score_rows,
    discloses="the gradients of small batches",
    secure=lambda params: params.exchange != "tail",
)
def mlp(task: Task, params: MlpParams) -> dict[str, Any]:
    """Train a neural network for classification or regression, with exact or compressed updates."""
    with np.errstate(over="ignore", invalid="ignore"):
        examples = read_training_set(task, params)
        network = _new_network(task, params, examples)
        own, pooled = examples.own_rows(task.rank), examples.design.shape[0]
        batches = Batches(own, pooled, params.validation, params.batch_size, task.seed)
        history = train(task, params, examples, batches, network)
        steps = params.epochs * batches.per_epoch
        training, *held_out = _score(task, examples, batches, network, steps)
    if task.rank == 0:
        with task.artifact(WEIGHTS_FILE) as sink:
            sink.write(safetensors.numpy.save(network.tensors()))
    label: dict[str, Any] = {"classes": examples.classes}
    if not examples.classes:
        label = {"label_center": examples.center, "label_scale": examples.scale}
        history *= 2 * examples.scale**2
    scores = held_out[0] if held_out else training
    warnings = []
    if params.validation and not held_out:
        warnings.append("there are too few rows to hold any out, so the scores are of training")
    return {
        "objective": "classification" if examples.classes else "regression",
        "accuracy": scores["accuracy"],
        "loss": scores["loss"],
        "training": training,
        "validation": held_out[0] if held_out else None,
        "history": history,
        "layers": network.widths,
        "parameters": len(network.weights),
        "steps": steps,
        **label,
        **account(task, examples.design, warnings),
        **stored_encoding(examples.design),
    }


def _new_network(task: Task, params: MlpParams, examples: TrainingSet) -> Network:
    widths = [examples.design.shape[1], *params.widths, len(examples.classes) or 1]
    if (count := count_weights(widths)) > _MAX_WEIGHTS:
        raise InputError(
            f"the network would have {count:,} weights, and mlp takes {_MAX_WEIGHTS:,}"
        )
    task.data.check_size(len(examples.targets), count)
    network = Network(widths)
    network.randomize(np.random.default_rng(task.seed))
    return network


def _score(
    task: Task, examples: TrainingSet, batches: Batches, network: Network, steps: int
) -> list[dict[str, Any]]:
    """The scores of the training rows and, if there are any, of those held out."""
    outputs = network.outputs(examples.x)
    by_row, _ = losses(outputs, examples.targets)
    if not np.isfinite(by_row).all():
        raise diverged(task, steps)
    is_right = outputs.argmax(axis=1) == examples.targets
    own = [
        [rows.sum(), by_row[rows].sum(), is_right[rows].sum()]
        for rows in (~batches.is_held_out, batches.is_held_out)
    ]
    unit = 1 if examples.classes else 2 * examples.scale**2
    return [
        {"n": int(n), "loss": unit * loss / n, "accuracy": right / n if examples.classes else None}
        for n, loss, right in task.data.sum(np.array(own, float))
        if n
    ]
