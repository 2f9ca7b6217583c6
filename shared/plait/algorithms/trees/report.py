"""A fitted model's result and artifacts."""

import json
from typing import Any

import numpy as np

from plait import Task
from plait.algorithms.common.reporting import account
from plait.algorithms.trees.binning import BinnedData
from plait.algorithms.trees.boosting import Booster
from plait.algorithms.trees.export import to_xgboost
from plait.algorithms.trees.forest import describe_tree, shortest
from plait.algorithms.trees.losses import LOSSES
from plait.algorithms.trees.params import TreesParams
from plait.federation import DesignMatrix
from plait.fields import listed
from plait.figures import bar_plot, line_plot
from plait.predict import class_names


def report(
    task: Task, params: TreesParams, design: DesignMatrix, data: BinnedData, booster: Booster
) -> dict[str, Any]:
    """The model holds nothing about the sites, so its bytes are the same for any split."""
    encoding, scales = data.encoding, data.binned.scales
    assert encoding.label is not None
    design.encoding, names = encoding, encoding.names
    classes = class_names(encoding.label.levels or ())
    importance = _importance(booster, [names[scale.column] for scale in scales])
    if encoding.sparse:  # There may be millions of features.
        importance = {name: share for name, share in importance.items() if share}
    summary: dict[str, Any] = {
        "loss": params.loss,
        **({"classes": classes} if classes else {}),
        **({"event": classes[1]} if params.loss == "logistic" else {}),
        "rounds": booster.rounds,
        "bins": params.bins,
        "min_leaf": params.min_leaf,
        "importance": importance,
    }
    stored = {"encoding": encoding.model_dump(mode="json", exclude_defaults=True)}
    model = summary | {
        "base_margin": booster.base.tolist(),
        "cuts": {names[s.column]: shortest(s.cuts) for s in scales if s.cuts is not None},
        "trees": [describe_tree(tree, scales, encoding.sparse) for tree in booster.trees],
    }
    task.model = model | stored
    files = {
        "xgboost.json": json.dumps(to_xgboost(model, encoding), separators=(",", ":")).encode(),
        "learning_curve.svg": _learning_curve(params, booster),
        "importance.svg": bar_plot(importance, title="Each feature's share of the gain"),
    }
    for name, content in files.items():
        with task.artifact(name) as sink:
            sink.write(content)
    warnings = _warnings(params, data, booster)
    return summary | {"history": booster.history} | account(task, design, warnings) | stored


def _learning_curve(params: TreesParams, booster: Booster) -> bytes:
    rounds = [entry["round"] for entry in booster.history]
    series = {
        name: (rounds, [entry[field] for entry in booster.history])
        for name, field in (("training", "loss"), ("held out", "validation_loss"))
        if field in booster.history[0]
    }
    labels = {"title": "Learning curve", "x_label": "Round", "y_label": LOSSES[params.loss].name}
    return line_plot(series, **labels, mark=booster.rounds if params.early_stopping else None)


def _importance(booster: Booster, names: list[str]) -> dict[str, float]:
    """Each feature's share of the gain of all splits, the largest first."""
    gains = np.zeros(len(names))
    for tree in booster.trees:
        np.add.at(gains, tree.features[tree.features >= 0], tree.gains[tree.features >= 0])
    shares = gains / (gains.sum() or 1)
    return {names[at]: float(shares[at]) for at in np.argsort(-gains, kind="stable")}


def _warnings(params: TreesParams, data: BinnedData, booster: Booster) -> list[str]:
    variables, used = data.encoding.variables, {scale.column for scale in data.binned.scales}
    unused = [coded.name for at, coded in enumerate(variables) if at not in used]
    partial = [c.name for at, c in enumerate(variables) if c.rest_is_missing and at in used]
    warnings = []
    if unused:
        warnings.append(
            f"these features have no split with `min_leaf` rows a side: {listed(unused)}"
        )
    if partial:
        warnings.append(f"the rarest levels of these features count as missing: {listed(partial)}")
    if all(len(tree.features) == 1 for tree in booster.trees):
        warnings.append("no split lowers the loss, so the model predicts the same for every row")
    elif params.early_stopping and booster.rounds == params.rounds:
        warnings.append("the held-out loss was still falling in the last round; raise `rounds`")
    return warnings
