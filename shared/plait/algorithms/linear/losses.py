"""Each row's loss, and its slope in the row's scores.

Scores have a column for each class under softmax, and otherwise one. A label is a class's position
or, under the squared loss, a number.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np

from plait.arrays import Floats

LossName = Literal["logistic", "hinge", "squared", "softmax"]
Loss = Callable[[Floats, Floats], tuple[Floats, Floats]]


def logistic(scores: Floats, labels: Floats) -> tuple[Floats, Floats]:
    signs = 2 * labels - 1
    margins = signs * scores[:, 0]
    small = np.exp(-np.abs(margins))  # never overflows
    wrong = np.where(margins > 0, small, 1) / (1 + small)
    return np.log1p(small) - np.minimum(margins, 0), (-signs * wrong)[:, None]


def hinge(scores: Floats, labels: Floats, rounding: float = 0) -> tuple[Floats, Floats]:
    """With `rounding`, a parabola of that width takes the place of the corner."""
    signs = 2 * labels - 1
    shortfall = 1 - signs * scores[:, 0]
    pull = np.clip(shortfall / rounding, 0, 1) if rounding else (shortfall > 0).astype(np.float64)
    return pull * (shortfall - rounding * pull / 2), (-signs * pull)[:, None]


def squared(scores: Floats, labels: Floats) -> tuple[Floats, Floats]:
    errors = scores[:, 0] - labels
    return errors**2 / 2, errors[:, None]


def softmax(scores: Floats, labels: Floats) -> tuple[Floats, Floats]:
    own = np.arange(len(labels)), labels.astype(np.intp)
    shifted = scores - scores.max(axis=1, keepdims=True)
    slopes = np.exp(shifted)
    totals = slopes.sum(axis=1)
    slopes /= totals[:, None]
    slopes[own] -= 1
    return np.log(totals) - shifted[own], slopes


LOSSES: dict[LossName, Loss] = {
    "logistic": logistic,
    "hinge": hinge,
    "squared": squared,
    "softmax": softmax,
}
