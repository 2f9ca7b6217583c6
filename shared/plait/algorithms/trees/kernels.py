"""The compiled loops over a part's rows. They use no slices, which Numba is slow to compile.

A row's *pair* is two integers: its gradient, and its Hessian shifted above a count of 1. So one
vector addition adds all three to a cell. A node's rows are `rows[begin:end]`, with the two ends in
`bounds`. A histogram has a gradient, a Hessian and a count for each cell, and feature f has the
cells from `starts[f]` up to `starts[f + 1]`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.algorithms.common.prefetch import prefetch
from plait.algorithms.trees.intrinsics import add_pair
from plait.compiled import compiled

Array = NDArray[Any]

# Pairs are unpacked after so many rows, before the count or the Hessian can overflow.
_RUN_ROWS, _COUNT_BITS, HESSIAN_BITS = 1 << 14, 15, 33
# A block of rows is added to the cells of 8 features at a time, which fit the first-level cache.
BLOCK_ROWS, WORD_BYTES = 2048, 8
# A few more than 256 cells, so that the features' first cells fall in different cache sets.
PADDED_CELLS = 260
_AHEAD = 16


@compiled
def to_bins(values: Array, cuts: Array, missing: int, bins: Array) -> None:
    """`cuts` is padded with infinity to 256 entries."""
    for row in range(len(values)):
        value, found = values[row], 0
        for step in (128, 64, 32, 16, 8, 4, 2, 1):
            found += step * (cuts[np.uint64(found + step - 1)] <= value)
        bins[row] = found if value == value else missing


@compiled
def rounded_sums(values: Array, scale: float, groups: Array, sums: Array) -> None:
    for row in range(len(values)):
        sums[groups[row]] += np.int64(np.rint(values[row] * scale))


@compiled
def to_pairs(gradients: Array, hessians: Array, scales: Array, pairs: Array) -> None:
    for row in range(len(pairs)):
        pairs[row, 0] = np.int64(np.rint(gradients[row] * scales[0]))
        pairs[row, 1] = max(int(np.rint(hessians[row] * scales[1])), 1) << _COUNT_BITS | 1


@compiled
def dense_histograms(
    words: Array,
    pairs: Array,
    rows: Array,
    bounds: Array,
    starts: Array,
    block: Array,
    packed: Array,
    out: Array,
) -> None:
    """`words` has each row's bins. `block` is for scratch, and `packed` starts and ends as 0."""
    features, width = len(starts) - 1, words.shape[1]
    words_at, pairs_at = np.int64(words.ctypes.data), np.int64(pairs.ctypes.data)
    for node in range(len(bounds)):
        end = bounds[node, 1]
        for begin in range(bounds[node, 0], end, BLOCK_ROWS):
            count = min(BLOCK_ROWS, end - begin)
            for at in range(count):
                later = np.int64(rows[np.uint64(min(begin + at + _AHEAD, end - 1))])
                prefetch(words_at + later * words.strides[0])
                prefetch(words_at + (later + 1) * words.strides[0] - 1)
                prefetch(pairs_at + later * pairs.strides[0])
                row = rows[np.uint64(begin + at)]
                for word in range(width):
                    block[word, at] = words[row, word]
                block[width, at], block[width + 1, at] = pairs[row, 0], pairs[row, 1]
            for word in range(width):
                first, used = 2 * PADDED_CELLS * WORD_BYTES * word, features - WORD_BYTES * word
                for at in range(count):
                    bins, g, h = block[word, at], block[width, at], block[width + 1, at]
                    for byte in range(WORD_BYTES):
                        if byte < used:
                            cell = PADDED_CELLS * byte + (bins >> 8 * byte & 255)
                            add_pair(packed, first + 2 * cell, g, h)
            if begin + count < end and (begin + count - bounds[node, 0]) % _RUN_ROWS:
                continue
            for feature in range(features):
                for own in range(starts[feature + 1] - starts[feature]):
                    to, mixed = np.uint64(starts[feature] + own), packed[feature, own, 1]
                    out[node, to, 0] += packed[feature, own, 0]
                    out[node, to, 1] += mixed >> _COUNT_BITS
                    out[node, to, 2] += mixed & (1 << _COUNT_BITS) - 1
                    packed[feature, own, 0] = packed[feature, own, 1] = 0


@compiled
def sparse_histograms(
    row_starts: Array,
    cells: Array,
    pairs: Array,
    rows: Array,
    bounds: Array,
    starts: Array,
    zero_cells: Array,
    out: Array,
) -> None:
    """`cells` has the cell of each stored entry. What they leave over is in the cell of zero."""
    for node in range(len(bounds)):
        gradient = hessian = 0
        for at in range(bounds[node, 0], bounds[node, 1]):
            row = np.int64(rows[at])
            g, h = pairs[row, 0], pairs[row, 1] >> _COUNT_BITS
            gradient, hessian = gradient + g, hessian + h
            for entry in range(row_starts[row], row_starts[row + 1]):
                cell = cells[entry]
                out[node, cell, 0] += g
                out[node, cell, 1] += h
                out[node, cell, 2] += 1
        totals = gradient, hessian, bounds[node, 1] - bounds[node, 0]
        for feature in range(len(zero_cells)):
            for lane in range(3):
                rest = totals[lane]
                for other in range(starts[feature], starts[feature + 1]):
                    rest -= out[node, other, lane]
                out[node, zero_cells[feature], lane] += rest


@compiled
def partition(
    columns: Array,
    features: Array,
    goes_left: Array,
    rows: Array,
    bounds: Array,
    spare: Array,
    middles: Array,
) -> None:
    """Move each node's rows that go left before the others, and keep the order of both."""
    for node in range(len(bounds)):
        feature, left, right = np.uint64(features[node]), np.uint64(bounds[node, 0]), np.uint64(0)
        for at in range(left, np.uint64(bounds[node, 1])):
            row = rows[at]
            is_left = np.uint64(goes_left[node, columns[feature, row]])
            rows[left] = spare[right] = row  # Writing both is quicker than a branch.
            left, right = left + is_left, right + np.uint64(1) - is_left
        for at in range(right):
            rows[left + at] = spare[at]
        middles[node] = left


@compiled
def add_values(values: Array, rows: Array, bounds: Array, margins: Array) -> None:
    for node in range(len(bounds)):
        value = values[node]
        for at in range(np.uint64(bounds[node, 0]), np.uint64(bounds[node, 1])):
            margins[rows[at]] += value
