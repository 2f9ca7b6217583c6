"""Which cells of a pooled table to withhold, so that no small count follows from the totals.

Think of rows and columns as the nodes of a graph, and of withheld cells as its edges. A withheld
cell can be worked out from the shown ones unless it lies on a cycle, since only along a cycle can
counts shift without changing a total.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

from plait.arrays import Mask


def suppress(sizes: NDArray[np.int64], withheld: Mask, is_secret: Mask, fewest: int) -> Mask:
    """The cells that are `withheld`, secret or small, and the cheapest ones to hide them.

    The last row and the last column of `sizes` are the totals. An empty cell hides nothing.
    """
    is_small = (sizes > 0) & ((sizes < fewest) | is_secret)
    withheld = (withheld & (sizes > 0)) | is_small
    for row, column in np.argwhere(is_small):
        for cell in _cheapest_cycle(sizes, withheld, row, column):
            withheld[cell] = True
    # Two small cells may hide each other, and their sum would still be a small count.
    while (
        lacking := _next_to_hide(sizes, withheld, fewest)
        or _next_to_hide(sizes.T, withheld.T, fewest)[::-1]
    ):
        for place in [lacking, *_cheapest_cycle(sizes, withheld, *lacking)]:
            withheld[place] = True
    return np.asarray(withheld)


def _next_to_hide(sizes: NDArray[np.int64], withheld: Mask, fewest: int) -> tuple[int, ...]:
    """The smallest shown cell of a row whose withheld cells add up to a small count."""
    hidden = np.sum(sizes * withheld, axis=1)
    for row in np.flatnonzero((hidden > 0) & (hidden < fewest)):
        if len(shown := np.flatnonzero(~withheld[row] & (sizes[row] > 0))):
            return int(row), int(shown[sizes[row, shown].argmin()])
    return ()


def _cheapest_cycle(
    sizes: NDArray[np.int64], withheld: Mask, row: int, column: int
) -> list[tuple[int, int]]:
    """The other cells of a cycle through one cell. A cell costs its size, unless it is withheld."""
    costs = np.where(withheld, 1e-6, sizes) * (sizes > 0)
    costs[row, column] = 0
    edges, height = coo_array(costs), len(sizes)
    nodes = sum(sizes.shape)
    graph = coo_array((edges.data, (edges.row, edges.col + height)), shape=(nodes, nodes))
    before = dijkstra(graph, directed=False, indices=[row], return_predecessors=True)[1][0]
    path, node = [], column + height
    while (previous := before[node]) >= 0:
        path.append((min(node, previous), max(node, previous) - height))
        node = previous
    return path
