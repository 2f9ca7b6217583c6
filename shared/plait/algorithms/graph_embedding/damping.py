"""Scales a task's deltas so that all tasks' add up to about what one process would have done.

Simply adding them makes hubs overshoot, since every task moves a hub all the way. Along a direction
of curvature c, a vector that is touched t times covers 1 - exp(-h) of the way to where its samples
pull it, with h = rate * c * t. One process with all tasks' samples would cover 1 - exp(-H), for the
sum H of their h, and a task's share of that is h / H. So rare nodes' deltas add up, hubs' are
averaged by their samples, and a single task is plain SGD.

The curvature comes from a vector's partners: those that it is multiplied with. They mostly point in
a few directions, and only those need much damping. Damping the others would slow the learning.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Float32s = NDArray[np.float32]

PARTNER_SAMPLE = 256
_DIRECTIONS = 4
# About half the mean slope at a sample: a small overshoot costs less than damping it does.
_SIGMOID_SLOPE = 0.06
_MIN_CURVATURE = 0.1


def damping_factors(own: NDArray[Any], others: NDArray[Any], curvatures: NDArray[Any]) -> Float32s:
    """A factor for each vector and curvature. `own` and `others` are touches times the rate."""

    def progress_per_touch(touches: NDArray[Any]) -> Float32s:
        h = np.maximum(touches.astype(np.float32)[:, None] * curvatures, np.float32(1e-12))
        return np.asarray(np.expm1(-h) / -h, np.float32)

    return progress_per_touch(own + others) / progress_per_touch(own)


def first_order_curvature(partners: Float32s) -> float:
    """The curvature in any direction at order 1, where both ends of a sample are alike and move.

    While vectors are short it comes from the negatives, which push them all away from their mean.
    Once they are long it comes from a node's few neighbours, wherever those happen to point.
    """
    squared_length = float(np.square(partners, dtype=np.float64).sum(axis=1).mean())
    return max(1.5 * _SIGMOID_SLOPE * squared_length, _MIN_CURVATURE)


def main_directions(partners: Float32s) -> tuple[Float32s, Float32s]:
    """The partners' main directions as orthonormal rows, and their curvatures, largest first."""
    sample = partners.astype(np.float64)
    basis = np.resize(sample, (_DIRECTIONS, sample.shape[1])).T
    for _ in range(3):
        basis = np.linalg.qr(sample.T @ (sample @ basis)).Q
    along = sample @ basis
    squares, turn = np.linalg.eigh(along.T @ along / len(sample))
    directions = np.ascontiguousarray((basis @ turn[:, ::-1]).T, np.float32)
    return directions, (_SIGMOID_SLOPE * squares[::-1]).astype(np.float32)
