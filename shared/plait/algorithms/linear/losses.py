"""The pooled loss of a linear model, and its gradient.

A loss function takes the rows' scores and labels, and gives each row's loss and its derivative.
Scores have a column for each class under softmax, and otherwise one. A label is a class's position
or, under the squared loss, a number.

A point holds the coefficients: a row for each column, and a last row for the intercept. Solvers see
columns that are shifted by `shift` and divided by `unit`. Where shifting the data would fill in its
zeros, the point and the gradient are adjusted instead.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import Task
from plait.algorithms.common.coordinates import large_offsets, require_finite, subtract
from plait.algorithms.linear.params import LinearParams
from plait.arrays import Floats, Mask, is_sparse, strips
from plait.errors import DataError
from plait.federation import DesignMatrix

Loss = Callable[[Floats, Floats], tuple[Floats, Floats]]
# Each loss's typical second derivative, to compare the penalty's with.
_CURVATURE = {"logistic": 0.1, "softmax": 0.1, "hinge": 0.5, "squared": 1.0}
_MAX_MEAN_TO_SPREAD = 1e3


def logistic(scores: Floats, labels: Floats) -> tuple[Floats, Floats]:
    signs = 2 * labels - 1
    margins = signs * scores[:, 0]
    small = np.exp(-np.abs(margins))  # never overflows
    wrong = np.where(margins > 0, small, 1) / (1 + small)
    return np.log1p(small) - np.minimum(margins, 0), (-signs * wrong)[:, None]


def hinge(scores: Floats, labels: Floats, smoothing: float = 0) -> tuple[Floats, Floats]:
    """With `smoothing`, a parabola of that width takes the place of the corner."""
    signs = 2 * labels - 1
    shortfall = 1 - signs * scores[:, 0]
    slope = (
        np.clip(shortfall / smoothing, 0, 1) if smoothing else (shortfall > 0).astype(np.float64)
    )
    return slope * (shortfall - smoothing * slope / 2), (-signs * slope)[:, None]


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


LOSSES: dict[str, Loss] = {
    "logistic": logistic,
    "hinge": hinge,
    "squared": squared,
    "softmax": softmax,
}


class PooledLoss:
    """This task's rows. All ranks create it, and call `sums` and `objective`, together.

    It takes a copy of `rows`, or else all of the design's, which it then changes in place.
    """

    def __init__(
        self,
        task: Task,
        params: LinearParams,
        design: DesignMatrix,
        scores: int,
        rows: Mask | None = None,
    ) -> None:
        assert design.label is not None
        self._data, self._rank, self.by_columns = task.data, task.rank, task.data.axis == "columns"
        self.x, self.labels, self.loss = design.local, design.label, LOSSES[params.loss]
        self.weights = np.ones(len(self.labels)) if design.weights is None else design.weights
        moments = design.moments(design.weights if rows is None else self.weights * rows)
        if rows is not None:
            self.x, self.labels, self.weights = self.x[rows], self.labels[rows], self.weights[rows]
        self.shape = design.shape[1] + 1, scores
        self._mine, self._has_intercept = design.positions(1), params.has_intercept

        require_finite(moments.m2 + moments.mean**2, design)
        mean, spread = moments.mean, np.sqrt(moments.variance())
        is_constant = spread <= 4 * np.finfo(float).eps * np.abs(mean)
        penalised = np.where(is_constant | (not params.scale), 1.0, spread)
        is_centred = params.has_intercept and (params.scale or not params.is_sgd)
        self.shift = mean if is_centred else np.zeros(len(mean))
        if params.is_sgd:
            self.unit = penalised
        else:
            # Every direction then curves about equally, whatever the columns' own units are.
            squares = np.where(is_constant, 0, spread**2) + (mean - self.shift) ** 2
            ridge = params.penalty * (1 - params.l1_ratio) * penalised**2
            self.unit = np.sqrt(squares + ridge / _CURVATURE[params.loss])
            self.unit[self.unit == 0] = 1
        # Columns whose means are far larger than their spread are nearly collinear.
        is_far = np.abs(mean - self.shift) > _MAX_MEAN_TO_SPREAD * spread
        self.is_nearly_collinear = bool(is_far.sum() > 1 and not is_constant[is_far].all())
        self._is_frozen = is_constant & is_centred
        ratio = np.append(penalised / self.unit, 0)[:, None]
        self.l1: Floats = params.penalty * params.l1_ratio * ratio
        self.l2: Floats = params.penalty * (1 - params.l1_ratio) * ratio**2
        if is_sparse(self.x):
            done = large_offsets(self.shift, spread**2)
            self.x = subtract(self.x, done[self._mine])
        else:
            done = self.shift
            self.x -= done[self._mine]
        self._pending_shift = self.shift - done

        self.label_shift, self.label_unit = 0.0, 1.0
        if params.loss == "squared" and not params.is_sgd:
            self._center_labels()

    def model(self, point: Floats) -> tuple[Floats, Floats]:
        """The coefficients and intercepts, in the table's own units."""
        coefficients = point[:-1] / self.unit[:, None]
        return coefficients, point[-1] - self.shift @ coefficients + self.label_shift

    def sums(
        self,
        point: Floats,
        loss: Loss | None = None,
        rows: NDArray[np.intp] | None = None,
        factor: float = 1,
    ) -> tuple[float, Floats, float]:
        """The weighted sums of the loss and of its gradient, and the sum of the weights.

        This part contributes `rows`, by default all, with their weights multiplied by `factor`.
        """
        x, labels, weights = self.x, self.labels, self.weights
        if rows is not None:
            x, labels, weights = x[rows], labels[rows], factor * weights[rows]
        coefficients = point[:-1] / self.unit[:, None]
        intercept = point[-1] - self._pending_shift @ coefficients
        value, slope, products = self._local_sums(
            x, labels, weights, coefficients[self._mine], intercept, loss or self.loss
        )
        flat = np.zeros(point.size + 2)
        gradient = flat[:-2].reshape(self.shape)
        gradient[self._mine] = products
        if not self.by_columns or self._rank == 0:
            gradient[-1], flat[-2:] = slope, (value, weights.sum())
        self._data.sum(flat, out=flat)
        gradient[:-1] -= np.outer(self._pending_shift, gradient[-1])
        gradient[:-1] /= self.unit[:, None]
        gradient[:-1][self._is_frozen] = 0
        gradient[-1] *= self._has_intercept
        return float(flat[-2]), gradient, float(flat[-1])

    def objective(self, point: Floats) -> tuple[float, float]:
        """The mean loss, and the penalty."""
        value, _, weight = self.sums(point)
        return value / weight, float(np.sum(self.l1 * np.abs(point) + self.l2 * point**2 / 2))

    def _local_sums(
        self, x: Any, labels: Floats, weights: Floats, own: Floats, intercept: Floats, loss: Loss
    ) -> tuple[float, Floats, Floats]:
        value, slope, products = 0.0, np.zeros(len(intercept)), np.zeros(own.shape)
        is_whole = self.by_columns or is_sparse(x)
        for strip in [slice(None)] if is_whole else strips(len(x), x.shape[1] + len(intercept)):
            block = x if is_whole else x[strip]
            scores = self._data.sum(block @ own) if self.by_columns else block @ own
            losses, slopes = loss(scores + intercept, labels[strip])
            slopes *= weights[strip, None]
            value += float(np.sum(losses * weights[strip]))
            slope += slopes.sum(axis=0)
            products += block.T @ slopes
        return value, slope, products

    def _center_labels(self) -> None:
        def mean(values: Floats) -> float:
            total, weight = self._data.sum([self.weights @ values, self.weights.sum()])
            return float(total / weight)

        if self._has_intercept:
            self.label_shift = mean(self.labels)
            self.labels = self.labels - self.label_shift
        self.label_unit = float(np.sqrt(mean(self.labels**2))) or 1.0
        if not np.isfinite(self.label_unit):
            raise DataError("the label has values too large to square")
