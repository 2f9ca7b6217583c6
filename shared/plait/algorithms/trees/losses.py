"""The losses, with XGBoost's derivatives and first margins.

Margins have a row for each class under softmax, and otherwise one. A label is a class's position,
or a number.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from plait.arrays import Floats

Derivatives = tuple[Floats, Floats, Floats]
"""The rows' gradients, Hessians and losses."""

# One row's log loss counts as at most 2 to this power.
LOG_LOSS_EXPONENT = 6
_POISSON_STEP = 0.7


def _logistic(margins: Floats, labels: Floats) -> Derivatives:
    signs = 1 - 2 * labels
    odds = np.exp(np.minimum(signs * margins[0], 2**LOG_LOSS_EXPONENT))  # of the wrong class
    right = 1 / (1 + odds)
    wrong = odds * right
    return signs * wrong, wrong * right, -np.log(right)


def _squared(margins: Floats, labels: Floats) -> Derivatives:
    errors = margins[0] - labels
    return errors, np.ones(len(labels)), errors**2


def _softmax(margins: Floats, labels: Floats) -> Derivatives:
    own = labels.astype(np.intp), np.arange(len(labels))
    shifted = margins - margins.max(axis=0)
    shares = np.exp(shifted)
    totals = sum(shares[1:], shares[0])  # NumPy's own order of addition depends on the shape.
    shares /= totals
    hessians = 2 * shares * (1 - shares)
    shares[own] -= 1
    return shares, hessians, np.minimum(np.log(totals) - shifted[own], 2**LOG_LOSS_EXPONENT)


def _poisson(margins: Floats, labels: Floats) -> Derivatives:
    means, logs = np.exp(margins[0]), np.log(np.where(labels > 0, labels, 1))
    deviances = 2 * (labels * (logs - margins[0]) + means - labels)
    return means - labels, means * np.exp(_POISSON_STEP), deviances


def _centred_logs(shares: Floats) -> Floats:
    return np.asarray(np.log(shares) - np.log(shares).mean())


class Loss(NamedTuple):
    """`link` gives the first margins from the label's mean, or from the classes' shares."""

    name: str
    derivatives: Callable[[Floats, Floats], Derivatives]
    link: Callable[[Floats], Floats]
    has_classes: bool
    max_step: float = np.inf


LOSSES = {
    "logistic": Loss("Log loss", _logistic, lambda shares: np.log(shares[1:] / shares[0]), True),
    "softmax": Loss("Log loss", _softmax, _centred_logs, True),
    "squared": Loss("Mean squared error", _squared, lambda mean: mean, False),
    "poisson": Loss("Mean deviance", _poisson, np.log, False, _POISSON_STEP),
}
