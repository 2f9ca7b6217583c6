"""The triangular factor of all parts' rows together, by secure sums.

Each rank has an R from the QR factorisation of its own rows, and the pooled R'R is the sum of the
ranks'. In float64 that sum would lose twice as many digits as a pooled QR does. So it is formed,
sent and factorised in double-double arithmetic: each number is a pair (high, low) of floats that
together hold about 106 bits.
"""

import numpy as np

from plait.arrays import Floats
from plait.collective import Group
from plait.compiled import compiled

_HIGH_BITS, _LOW_BITS = 60, 50
_SHIFTS = np.array([[600], [0], [-600]])


def pool_factor(group: Group, r: Floats) -> Floats:
    """Collective. A square R for which R'R is the sum of the ranks' `r.T @ r`."""
    width = r.shape[1]
    with np.errstate(over="ignore"):  # One of the shifts keeps the squares within range.
        squares = group.secure_sum(np.sum(np.ldexp(r[:, None], _SHIFTS) ** 2, axis=0))
    if not np.isfinite(squares[-1]).all():
        return np.full((width, width), np.nan)
    shift = np.isfinite(squares).argmax(axis=0)
    norms = np.sqrt(squares[shift, np.arange(width)])
    exponents = np.frexp(norms)[1] - _SHIFTS[shift, 0]

    high, low = np.zeros((2, width, width))
    for row in np.ascontiguousarray(np.ldexp(r, -exponents)):
        _add_outer(high, low, row, np.zeros(width), 1.0)
    upper = np.triu_indices(width)
    words = _to_words(high[upper], low[upper])
    high[upper], low[upper] = _from_words(group.secure_sum(words))
    # Rounding must not make the matrix indefinite. This is less than a pooled QR's own error.
    low[np.diag_indices(width)] += np.ldexp(1 + np.sqrt(width), -104) * (norms > 0)
    return np.asarray(np.ldexp(_cholesky(high, low), exponents))


def _to_words(high: Floats, low: Floats) -> np.ndarray:
    """Numbers of at most 1 as two integers, which are fixed-point digits."""
    high, low = np.ldexp(high, _HIGH_BITS), np.ldexp(low, _HIGH_BITS)
    first, carry = np.rint(high), np.rint(low)
    second = np.rint(np.ldexp((high - first) + (low - carry), _LOW_BITS))
    return np.array([first.astype(np.int64) + carry.astype(np.int64), second.astype(np.int64)])


def _from_words(words: np.ndarray) -> tuple[Floats, Floats]:
    first = words[0].astype(np.float64)
    rest = (words[0] - first.astype(np.int64)) + np.ldexp(words[1].astype(np.float64), -_LOW_BITS)
    high = first + rest
    return np.ldexp(high, -_HIGH_BITS), np.ldexp(rest - (high - first), -_HIGH_BITS)


@compiled
def _product(a: float, b: float) -> tuple[float, float]:
    """The rounded product and its exact error, by Dekker's splitting."""
    a_high, b_high = a * 134217729.0, b * 134217729.0
    a_high, b_high = a_high - (a_high - a), b_high - (b_high - b)
    a_low, b_low, product = a - a_high, b - b_high, a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


@compiled
def _add_outer(high: Floats, low: Floats, x_high: Floats, x_low: Floats, sign: float) -> None:
    """Add `sign` times the outer product of x with itself to the upper triangle."""
    for i in range(len(x_high)):
        a_high, a_low = sign * x_high[i], sign * x_low[i]
        for j in range(i, len(x_high) if a_high else 0):
            product, error = _product(a_high, x_high[j])
            error += a_high * x_low[j] + a_low * x_high[j] + low[i, j]
            total = high[i, j] + product
            added = total - high[i, j]
            error += (high[i, j] - (total - added)) + (product - added)
            high[i, j] = total + error
            low[i, j] = error - (high[i, j] - total)


@compiled
def _cholesky(high: Floats, low: Floats) -> Floats:
    """The factor, rounded to float64. It overwrites its arguments."""
    factor = np.zeros(high.shape)
    for i in range(len(high)):
        if high[i, i] + low[i, i] > 0:
            root = np.sqrt(high[i, i] + low[i, i])
            square, error = _product(root, root)
            root_low = ((high[i, i] - square) - error + low[i, i]) / (2 * root)
            row_low = np.zeros(len(high))
            for j in range(i, len(high)):
                factor[i, j] = (high[i, j] + low[i, j]) / root
                product, error = _product(factor[i, j], root)
                remainder = (high[i, j] - product) - error + low[i, j]
                row_low[j] = (remainder - factor[i, j] * root_low) / root
            _add_outer(high, low, factor[i], row_low, -1.0)
    return factor
