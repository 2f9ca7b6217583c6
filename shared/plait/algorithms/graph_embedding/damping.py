"""Scales a task's deltas so that all tasks' add up to about what one process would have done.

Simply adding them makes hubs overshoot, since every task moves a hub all the way. Along a direction
of curvature c, a vector that is touched t times covers 1 - exp(-h) of the way to where its samples
pull it, with h = rate * c * t. One process with all tasks' samples would cover 1 - exp(-H), for the
sum H of their h, and a task's share of that is h / H. So rare nodes' deltas add up, hubs' are
averaged by their samples, and a single task is plain SGD.

The curvature comes from the vectors that a vector is multiplied with. They mostly point in a few
directions, and only those need much damping; to damp the others as hard would slow the learning.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

PARTNERS = 256
_DIRECTIONS = 4
# About half the mean slope at a sample: a small overshoot costs less than damping it does.
_SIGMOID_SLOPE = 0.06
_LEAST_MUTUAL = 0.1


def factors(own: NDArray[Any], others: NDArray[Any], curvatures: NDArray[Any]) -> Floats:
    """A factor for each vector and each of its curvatures. Touches come times the rate."""

    def covered_a_touch(touches: NDArray[Any]) -> Floats:
        h = np.maximum(touches.astype(np.float32)[:, None] * curvatures, np.float32(1e-12))
        return np.asarray(np.expm1(-h) / -h, np.float32)

    return covered_a_touch(own + others) / covered_a_touch(own)


def mutual(partners: Floats) -> float:
    """The curvature in any direction at order 1, where both ends of a sample are alike and move.

    While vectors are short it comes from the negatives, which push them all away from their mean.
    Once they are long it comes from a node's few neighbours, wherever those happen to point.
    """
    squared_length = float(np.square(partners, dtype=np.float64).sum(axis=1).mean())
    return max(1.5 * _SIGMOID_SLOPE * squared_length, _LEAST_MUTUAL)


def steepest(partners: Floats) -> tuple[Floats, Floats]:
    """The partners' main directions as orthonormal rows, and their curvatures, largest first."""
    sample = partners.astype(np.float64)
    basis = np.resize(sample, (_DIRECTIONS, sample.shape[1])).T
    for _ in range(3):
        basis = np.linalg.qr(sample.T @ (sample @ basis)).Q
    along = sample @ basis
    squares, turn = np.linalg.eigh(along.T @ along / len(sample))
    directions = np.ascontiguousarray((basis @ turn[:, ::-1]).T, np.float32)
    return directions, (_SIGMOID_SLOPE * squares[::-1]).astype(np.float32)
