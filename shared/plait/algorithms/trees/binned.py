"""A part's features as bin numbers of one byte, dense or sparse."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.algorithms.trees import kernels
from plait.algorithms.trees.kernels import BLOCK_ROWS, PADDED_CELLS, WORD_BYTES, Array
from plait.arrays import strips


@dataclass(frozen=True)
class Scale:
    """The bins of the encoding's column `column`. A factor has no `cuts`, and a bin for each level.

    If some row lacks a value, the feature has one more cell after its bins.
    """

    column: int
    bins: int
    has_missing: bool
    cuts: NDArray[np.float32] | None = None

    @property
    def cells(self) -> int:
        return self.bins + self.has_missing


class Binned:
    """What both layouts share. `scales` has an entry for each feature that can be split."""

    def __init__(self, scales: list[Scale], rows: int) -> None:
        self.scales, self.rows = scales, rows
        self.starts = np.cumsum([0, *(scale.cells for scale in scales)])
        self._spare = np.empty(rows + 1, np.uint32)

    def histograms(self, pairs: Array, rows: Array, bounds: Array, out: Array) -> None:
        """Add each node's rows to its histogram in `out`."""
        raise NotImplementedError

    def partition(self, features: Array, goes_left: Array, rows: Array, bounds: Array) -> Array:
        """Reorder each node's rows by its split, and give where those on the right begin."""
        raise NotImplementedError

    def release(self) -> None:
        """Free what can be made again."""

    def _partition(
        self, columns: Array, features: Array, goes_left: Array, rows: Array, bounds: Array
    ) -> Array:
        middles = np.empty(len(bounds), np.int64)
        kernels.partition(columns, features, goes_left, rows, bounds, self._spare, middles)
        return middles


class DenseBinned(Binned):
    """It keeps the bins twice: by feature to split rows, and by row to fill histograms."""

    def __init__(self, scales: list[Scale], columns: NDArray[np.uint8]) -> None:
        super().__init__(scales, columns.shape[1])
        self._columns = columns

    @cached_property
    def _by_row(self) -> tuple[Array, Array, Array]:
        features = len(self.scales)
        width = -(-features // WORD_BYTES)
        table = np.zeros((self.rows, width * WORD_BYTES), np.uint8)
        for strip in strips(self.rows, features):
            table[strip, :features] = self._columns[:, strip].T
        # The padding keeps the block's lines from falling in one cache set.
        block = np.empty((width + 2, BLOCK_ROWS + 8), np.int64)
        return table.view("<i8"), block, np.zeros((features, PADDED_CELLS, 2), np.int64)

    def release(self) -> None:
        vars(self).pop("_by_row", None)

    def histograms(self, pairs: Array, rows: Array, bounds: Array, out: Array) -> None:
        words, block, packed = self._by_row
        kernels.dense_histograms(words, pairs, rows, bounds, self.starts, block, packed, out)

    def partition(self, features: Array, goes_left: Array, rows: Array, bounds: Array) -> Array:
        return self._partition(self._columns, features, goes_left, rows, bounds)


class SparseBinned(Binned):
    """`stored` is a CSR array of the stored entries' bins, and `zero_bins` has the others'."""

    def __init__(self, scales: list[Scale], stored: Any, zero_bins: Array) -> None:
        super().__init__(scales, stored.shape[0])
        self._zero_bins, self._by_feature = zero_bins, stored.tocsc()
        cells = (self.starts[stored.indices] + stored.data).astype(np.uint32)
        self._by_row = stored.indptr.astype(np.int64), cells

    def histograms(self, pairs: Array, rows: Array, bounds: Array, out: Array) -> None:
        zero_cells = self.starts[:-1] + self._zero_bins
        kernels.sparse_histograms(*self._by_row, pairs, rows, bounds, self.starts, zero_cells, out)

    def partition(self, features: Array, goes_left: Array, rows: Array, bounds: Array) -> Array:
        middles, stored = np.empty(len(bounds), np.int64), self._by_feature
        for feature in np.unique(features):
            nodes, entries = features == feature, slice(*stored.indptr[feature : feature + 2])
            column = np.full((1, self.rows), self._zero_bins[feature], np.uint8)
            column[0, stored.indices[entries]] = stored.data[entries]
            first = np.zeros_like(features[nodes])
            middles[nodes] = self._partition(column, first, goes_left[nodes], rows, bounds[nodes])
        return middles
