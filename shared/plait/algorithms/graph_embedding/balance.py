"""Settles what training leaves open about order 2's inputs.

The loss sees only products of inputs and outputs, so inputs may stretch along any direction in
which outputs shrink. SGD in one process keeps the two equally spread, but tasks whose parts differ
let them drift apart. Most of that goes into the one direction that all inputs share, which then
swamps the cosines between nodes. So the balance is restored, and the outputs take most of that
direction.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# A direction in which both have less than this mean square is left nearly as it is.
_FLOOR = 1e-3


def _power(symmetric: NDArray[Any], exponent: float) -> NDArray[Any]:
    values, vectors = np.linalg.eigh(symmetric)
    return np.asarray((vectors * np.maximum(values, _FLOOR**2) ** exponent) @ vectors.T)


def balancing(inputs: NDArray[Any], outputs: NDArray[Any]) -> NDArray[np.float32]:
    """The matrix by which to multiply the inputs.

    With the outputs changed to match, both are then equally spread, except that the inputs' widest
    direction is at most twice their next in mean square.
    """
    first, second = (
        side.T @ side / len(side) + _FLOOR * np.eye(side.shape[1])
        for side in (inputs.astype(np.float64), outputs.astype(np.float64))
    )
    root, inverse = _power(first, 0.5), _power(first, -0.5)
    even = _power(inverse @ _power(root @ second @ root, 0.5) @ inverse, 0.5)
    squares, directions = np.linalg.eigh(even @ first @ even)
    if len(squares) > 1 and squares[-1] > 2 * squares[-2]:
        widest, shrink = directions[:, -1], np.sqrt(2 * squares[-2] / squares[-1])
        even -= (1 - shrink) * np.outer(even @ widest, widest)
    return even.astype(np.float32)
