"""The pooled scores of a model on held-out rows. They have the names that `evaluate` uses."""

from typing import Any, NamedTuple

import numpy as np

from plait.algorithms.common.auc import area
from plait.arrays import Floats, Mask
from plait.errors import PolicyError
from plait.federation import DesignMatrix, FederatedTable
from plait.predict import Outputs

_LEAST_PROBABILITY = np.finfo(float).eps


class HeldOut(NamedTuple):
    """What a fit gives for the held-out rows, as its `predict` would.

    `losses` has each row's loss under a name, if log loss or squared error is not what was fitted.
    """

    outputs: Outputs
    losses: dict[str, Floats] | None = None
    warning: str | None = None


@np.errstate(all="ignore")
def score_fold(
    table: FederatedTable, design: DesignMatrix, rows: Mask, found: HeldOut
) -> dict[str, float]:
    """Collective. The number of `rows`, then the score by which to choose, and then the others."""
    assert design.label is not None
    assert design.encoding.label is not None
    labels, outputs, losses = design.label[rows], found.outputs, dict(found.losses or {})
    weights = np.ones(len(labels)) if design.weights is None else design.weights[rows]
    shares, curves = outputs.get("probabilities"), {}
    if shares is None and design.encoding.label.levels is None:
        errors = outputs["predictions"] - labels
        losses |= {"rmse": errors**2, "mae": np.abs(errors)}
    elif shares is not None and shares.shape[1] > 2:
        own = shares[np.arange(len(labels)), labels.astype(np.intp)]
        losses |= {"log_loss": _surprise(own), "accuracy": shares.argmax(axis=1) == labels}
    else:  # A binomial response may be a fraction.
        truth, margins = np.array([1 - labels, labels]), outputs["scores"]
        if margins.ndim == 2:
            margins = margins[:, 1] - margins[:, 0]
        if shares is not None:
            losses["log_loss"] = np.sum(truth * _surprise(shares.T), axis=0)
        is_event = margins > 0 if shares is None else shares[:, 1] > shares[:, 0]
        losses["accuracy"] = np.where(is_event, labels, 1 - labels)
        curves["auc"] = _auc(table, rows, margins, truth * weights)
    own_sums: list[Any] = [
        len(labels),
        weights.sum(),
        *(weights @ values for values in losses.values()),
    ]
    count, weight, *totals = table.sum(own_sums)
    scores = {name: float(total / weight) for name, total in zip(losses, totals, strict=True)}
    if "rmse" in scores:
        scores["rmse"] **= 0.5
    return {"n": int(count), **scores, **curves}


def _surprise(probabilities: Floats) -> Floats:
    return np.asarray(-np.log(np.maximum(probabilities, _LEAST_PROBABILITY)))


def _auc(table: FederatedTable, rows: Mask, margins: Floats, weights: Floats) -> float:
    """NaN if a class has no held-out rows, or fewer than a policy asks for."""
    all_margins, all_weights = np.zeros(len(rows)), np.zeros((2, len(rows)))
    all_margins[rows], all_weights[:, rows] = np.nan_to_num(margins), weights
    is_rare = False
    try:
        table.check_counts({"the label": [table.people.count(side > 0) for side in all_weights]})
    except PolicyError:
        is_rare = True
    is_withheld, is_guarded = table.any([is_rare, not table.policy.row_level])
    return np.nan if is_withheld else area(table, all_margins, all_weights, not is_guarded).estimate
