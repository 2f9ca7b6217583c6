"""Grows one tree a level at a time, with one sum over the parts for each level.

Only the child with fewer rows is summed. Its sibling's histogram is the parent's less its own.
"""

from typing import NamedTuple

import numpy as np

from plait.algorithms.trees import kernels
from plait.algorithms.trees.binned import Binned
from plait.algorithms.trees.kernels import Array
from plait.algorithms.trees.params import MAX_BINS, TreesParams
from plait.algorithms.trees.splits import Rules, SplitFinder, Splits
from plait.errors import InputError
from plait.federation import FederatedTable

MAX_HISTOGRAM_BYTES = 2 << 30


class Tree(NamedTuple):
    """An entry for each node, level by level. The k-th split has the children 2k + 1 and 2k + 2.

    `features` is -1 for a leaf. `goes_left` has a bit for each of the feature's cells.
    """

    features: Array
    goes_left: Array
    gains: Array
    values: Array
    hessians: Array


def _widest_level(rows: int, params: TreesParams) -> int:
    return max(min(1 << params.depth - 1, rows // params.min_leaf), 1)


def check_memory(cells: int, rows: int, params: TreesParams) -> None:
    """A task holds two levels' histograms at once."""
    if (needed := 2 * _widest_level(rows, params) * cells * 3 * 8) > MAX_HISTOGRAM_BYTES:
        raise InputError(
            f"with {cells:,} bins or more and a depth of {params.depth}, the histograms would take "
            f"over {needed / 2**30:,.1f} GiB of memory, and the limit is "
            f"{MAX_HISTOGRAM_BYTES >> 30} GiB; lower `depth` or `bins`, or raise `min_leaf`"
        )


class Grower:
    """`total` is the pooled number of rows."""

    def __init__(
        self, table: FederatedTable, binned: Binned, total: int, params: TreesParams
    ) -> None:
        self._table, self._binned, self._params = table, binned, params
        self._find = SplitFinder(binned)
        shape = 2, _widest_level(total, params), int(binned.starts[-1]), 3
        self._levels = np.empty(shape, np.int64)

    def sum_root(self, pairs: Array, rows: Array, extra: Array) -> Array:
        """Collective. Begin a tree. It gives the totals of `extra`, which shares the round trip."""
        root = self._own_histograms(0, pairs, rows, np.array([[0, len(rows)]]))
        totals = self._table.sum(np.append(root, extra))
        root[...] = totals[: root.size].reshape(root.shape)
        return totals[root.size :]

    def grow(
        self, pairs: Array, rows: Array, features: Array, rules: Rules, margins: Array
    ) -> Tree:
        """Collective, after `sum_root`. It adds the tree's values to the margins of `rows`."""
        histograms, bounds = self._levels[0, :1], np.array([[0, len(rows)]])
        sums = histograms[:, : self._binned.starts[1]].sum(axis=1)
        nodes = np.zeros(1, np.intp)  # For each histogram, the node's position in its level.
        levels = []
        for depth in range(self._params.depth + 1):
            splits = self._splits(histograms, nodes, sums, features, rules)
            values, hessians = self._values(sums, rules)
            bits = np.packbits(splits.goes_left, axis=1)
            levels.append(Tree(splits.features, bits, splits.gains, values, hessians))
            bounds = self._descend(splits.features, splits.goes_left, values, rows, bounds, margins)
            if not len(bounds):
                break
            is_split = splits.features >= 0
            left = splits.left_sums[is_split]
            sums = np.hstack([left, sums[is_split] - left]).reshape(-1, 3)
            counts = sums[:, 2].reshape(-1, 2)
            goes_on = (counts.max(axis=1) >= 2 * rules.min_leaf) & (depth + 1 < self._params.depth)
            slots = np.zeros(len(is_split), np.intp)
            slots[nodes] = np.arange(len(nodes))
            lighter = (2 * np.arange(len(counts)) + counts.argmin(axis=1))[goes_on]
            parents, nodes = slots[is_split][goes_on], np.append(lighter, lighter ^ 1)
            histograms = self._children(
                depth + 1, histograms, parents, pairs, rows, bounds[lighter]
            )
        return Tree(*map(np.concatenate, zip(*levels, strict=True)))

    def apply(self, tree: Tree, rows: Array, margins: Array) -> None:
        """Add a tree's values to the margins of `rows`, which it reorders."""
        bounds, level = np.array([[0, len(rows)]]), slice(0, 1)
        while len(bounds) and len(rows):
            features, values = tree.features[level], tree.values[level]
            goes_left = np.unpackbits(tree.goes_left[level], axis=1).view(np.bool_)
            bounds = self._descend(features, goes_left, values, rows, bounds, margins)
            level = slice(level.stop, level.stop + len(bounds))

    def _splits(
        self, histograms: Array, nodes: Array, sums: Array, features: Array, rules: Rules
    ) -> Splits:
        """The splits of a whole level, of which only some `nodes` have histograms."""
        count = len(sums)
        goes_left = np.zeros((count, MAX_BINS), np.bool_)
        splits = Splits(np.full(count, -1), np.zeros(count), np.zeros_like(sums), goes_left)
        found = self._find(histograms, sums[nodes], features, rules)
        is_split = found.features >= 0
        for whole, part in zip(splits, found, strict=True):
            whole[nodes[is_split]] = part[is_split]
        return splits

    def _values(self, sums: Array, rules: Rules) -> tuple[Array, Array]:
        """Each node's value as a leaf, and its Hessian."""
        hessians = np.maximum(sums[:, 1], 1) * rules.hessian_unit
        steps = -sums[:, 0] * rules.gradient_unit / (hessians + rules.penalty)
        values = np.clip(steps, -rules.max_step, rules.max_step) * self._params.learning_rate
        is_enough = sums[:, 2] >= rules.min_leaf  # By chance, a sample's root may not be.
        return (values * is_enough + 0.0).astype(np.float32), hessians * is_enough

    def _descend(
        self,
        features: Array,
        goes_left: Array,
        values: Array,
        rows: Array,
        bounds: Array,
        margins: Array,
    ) -> Array:
        """Add the values of a level's leaves, and give the bounds of the next level's nodes."""
        is_split = features >= 0
        kernels.add_values(values[~is_split], rows, bounds[~is_split], margins)
        bounds = bounds[is_split]
        middles = self._binned.partition(features[is_split], goes_left[is_split], rows, bounds)
        return np.column_stack([bounds[:, 0], middles, middles, bounds[:, 1]]).reshape(-1, 2)

    def _children(
        self, depth: int, above: Array, parents: Array, pairs: Array, rows: Array, bounds: Array
    ) -> Array:
        """The pooled histograms of the lighter children, which have `bounds`, then the rest."""
        count, level = len(parents), self._levels[depth % 2]
        if count:
            lighter = self._own_histograms(depth, pairs, rows, bounds)
            self._table.sum(lighter, out=lighter)
        for at, parent in enumerate(parents):
            np.subtract(above[parent], level[at], out=level[count + at])
        return np.asarray(level[: 2 * count])

    def _own_histograms(self, depth: int, pairs: Array, rows: Array, bounds: Array) -> Array:
        out: Array = self._levels[depth % 2, : len(bounds)]
        out.fill(0)
        self._binned.histograms(pairs, rows, bounds, out)
        return out
