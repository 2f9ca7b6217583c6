"""Compiled loops for a pass over a tall, narrow matrix. They centre its columns as they read them.

`columns` is the matrix's transpose, and a strip is the rows from `begin` on.
"""

import numpy as np

from plait.arrays import Floats
from plait.compiled import compiled

_Four = tuple[float, float, float, float]
_TILE_ROWS = 512
STRIP_ROWS = 16 * _TILE_ROWS


@compiled
def times(columns: Floats, begin: int, end: int, center: Floats, beta: Floats) -> Floats:
    """The centred strip times `beta`."""
    found = np.zeros(end - begin)
    for at in range(len(columns)):
        column, middle, factor = columns[at, begin:end], center[at], beta[at]
        for row in range(len(found)):
            found[row] += (column[row] - middle) * factor
    return found


@compiled
def cross_products(
    columns: Floats, begin: int, center: Floats, root: Floats, residual: Floats
) -> Floats:
    """The lower triangle of A'A, where A is the centred strip times `root`, and then `residual`."""
    width = len(columns)
    padded = 4 * (width // 4 + 1)
    # Rows that are a power of two apart would compete for the same cache lines.
    tile, total = np.zeros((padded, _TILE_ROWS + 8)), np.zeros((padded, padded))
    for first in range(0, len(root), _TILE_ROWS):
        roots = root[first : first + _TILE_ROWS]
        for at in range(width):
            column, middle, scaled = columns[at, begin + first :], center[at], tile[at]
            for row in range(len(roots)):
                scaled[row] = (column[row] - middle) * roots[row]
        for row in range(len(roots)):
            tile[width, row] = residual[first + row]
        _add_products(tile, len(roots), total)
    return total[: width + 1, : width + 1]


def _products(tile: Floats, rows: int, total: Floats) -> None:
    """Sixteen dot products at a time, so that each number that is loaded serves four."""
    for i in range(0, len(tile), 4):
        a, b, c, d = tile[i], tile[i + 1], tile[i + 2], tile[i + 3]
        for j in range(0, i + 1, 4):
            p, q, r, s = tile[j], tile[j + 1], tile[j + 2], tile[j + 3]
            with_a = with_b = with_c = with_d = (0.0, 0.0, 0.0, 0.0)
            for row in range(rows):
                others = p[row], q[row], r[row], s[row]
                with_a, with_b = _plus(with_a, a[row], others), _plus(with_b, b[row], others)
                with_c, with_d = _plus(with_c, c[row], others), _plus(with_d, d[row], others)
            sums = with_a + with_b + with_c + with_d
            for at in range(16):
                total[i + at // 4, j + at % 4] += sums[at]


def _plus_products(sums: _Four, factor: float, x: _Four) -> _Four:
    return (
        sums[0] + factor * x[0],
        sums[1] + factor * x[1],
        sums[2] + factor * x[2],
        sums[3] + factor * x[3],
    )


# A dot product uses vector instructions only if its sum may be reordered.
_plus = compiled(_plus_products, fastmath={"reassoc", "contract"})
_add_products = compiled(_products, fastmath={"reassoc", "contract"})
