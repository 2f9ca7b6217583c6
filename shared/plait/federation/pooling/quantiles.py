"""Exact quantiles of values that are spread over the ranks.

Floats map to unsigned integers in the same order. The value at a position of the pooled order lies
in an interval of those keys, at first the global range. Each round adds up the ranks' histograms
of the interval and keeps the bin that holds the position, until the bin is one key wide. Only
counts travel, but the answer is some row's value, so the policy must allow those.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plait.arrays import from_keys, to_keys
from plait.federation.pooling.gate import Gate

_COUNTS_IN_A_ROUND = 1 << 16


def quantiles(
    gate: Gate, columns: Sequence[NDArray[np.float64]], probabilities: Sequence[float]
) -> NDArray[np.float64]:
    """Collective. A row for each column, as `np.nanquantile` gives on all ranks' values together.

    Columns may differ in length. One with no value anywhere gives NaN.
    """
    result = np.full((len(columns), len(probabilities)), np.nan)
    if not result.size:
        return result
    keys = [np.sort(to_keys(column[~np.isnan(column)])) for column in columns]
    counts = gate.sum(np.array([len(own) for own in keys], np.int64))
    if not (filled := np.flatnonzero(counts)).size:
        return result
    exact = np.outer(counts[filled] - 1, probabilities)
    positions = np.hstack([np.floor(exact), np.ceil(exact)]).astype(np.int64)
    found = from_keys(_select(gate, [keys[at] for at in filled], positions))
    below, above = np.hsplit(found, 2)
    weight, gap = exact - np.floor(exact), above - below
    result[filled] = np.where(weight < 0.5, below + gap * weight, above - gap * (1 - weight))
    return result


def _select(
    gate: Gate, keys: Sequence[NDArray[np.uint64]], positions: NDArray[np.int64]
) -> NDArray[np.uint64]:
    """The keys at some positions of each column's pooled order."""
    ends = np.array([(~own[0], own[-1]) if len(own) else (0, 0) for own in keys], np.uint64)
    ends = gate.maximum(ends if any(map(len, keys)) else None, "exact quantiles")
    least, span = ~ends[:, :1], ends[:, 1:] - ~ends[:, :1]
    offsets = np.zeros(positions.shape, np.uint64)
    unknown = int(span.max()).bit_length()
    most = min(max((_COUNTS_IN_A_ROUND // positions.size).bit_length() - 1, 2), 8)
    while unknown:
        bits = min(most, unknown)
        unknown -= bits
        width = np.uint64(1 << unknown)
        last_of_bin = np.arange(1, 1 << bits, dtype=np.uint64) * width - np.uint64(1)
        edges = least[..., None] + np.minimum(offsets[..., None] + last_of_bin, span[..., None])
        mine = [own.searchsorted(edge, side="right") for own, edge in zip(keys, edges, strict=True)]
        up_to_edge = gate.sum(np.array(mine, np.int64))
        offsets += (up_to_edge <= positions[..., None]).sum(axis=-1, dtype=np.uint64) * width
    return np.asarray(least + offsets, np.uint64)
