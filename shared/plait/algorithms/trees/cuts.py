"""Agrees on the cuts between a number's bins, from pooled counts alone.

A float32 maps to a 32-bit key in the same order, and the feature's number goes above that, so one
sorted array holds many features. Each round divides some intervals of keys into 16 and sums their
counts. An interval with too few rows is never divided. Neighbouring intervals are then merged into
bins of about equal counts. So the cuts follow from the pooled values, however those are split.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.algorithms.trees.params import MAX_BINS
from plait.compiled import compiled
from plait.federation import FederatedTable

Ints = NDArray[np.int64]
Singles = NDArray[np.float32]

_BITS_A_ROUND = 4
# Bins are made from about so many times as many intervals.
_FINENESS = 4
_ZERO_KEY = 1 << 31


class Cuts(NamedTuple):
    """Rising cuts of some features, with the feature of each. A cut belongs to the bin above it.

    `present` has each feature's pooled number of rows with a value.
    """

    values: Singles
    features: Ints
    present: Ints


def keys_of(values: Singles, features: Any) -> Ints:
    """Integers that sort by feature and then by value."""
    bits = values.view(np.int32)
    keys: Ints = ((bits & _ZERO_KEY - 1) * (bits >> 31 | 1)).astype(np.int64)
    keys += (np.int64(features) << 32) + _ZERO_KEY
    return keys


def _values_of(keys: Ints) -> NDArray[np.float64]:
    signed = keys % (1 << 32) - _ZERO_KEY
    return np.copysign(np.abs(signed).astype(np.uint32).view(np.float32), signed, dtype=np.float64)


def agree_on_cuts(
    table: FederatedTable, keys: Ints, zeros: Ints, rows: int, bins: int, fewest: int
) -> Cuts:
    """Collective. At most `bins` bins of each feature, with at least `fewest` of the `rows` each.

    `keys` are this part's, sorted. `zeros` has each feature's number of zeros that have no key.
    """
    lows, highs, counts, present = _pooled_intervals(table, keys, zeros, bins, fewest)
    features = lows >> 32
    # Missing values need a code of their own in the byte.
    most = np.minimum(bins, MAX_BINS - (present < rows))
    starts_bin = np.zeros(len(lows), np.bool_)
    ends = features.searchsorted(np.arange(len(zeros) + 1))
    merge_intervals(counts, ends, present, most, fewest, starts_bin)
    above = np.flatnonzero(starts_bin)
    cuts = _roundest(_values_of(highs[above - 1]), _values_of(lows[above]))
    return Cuts(cuts, features[above], present)


def _pooled_intervals(
    table: FederatedTable, keys: Ints, zeros: Ints, bins: int, fewest: int
) -> tuple[Ints, Ints, Ints, Ints]:
    """The least key, greatest key and count of each interval with rows, and each feature's rows."""
    width = len(zeros)
    lows, settled = np.arange(width) << 32, np.zeros(width, np.int64)
    found: list[Ints] = []
    for bits in range(32 - _BITS_A_ROUND, -1, -_BITS_A_ROUND):
        edges = lows[:, None] + (np.arange((1 << _BITS_A_ROUND) + 1) << bits)
        features = lows[:, None] >> 32
        below = keys.searchsorted(edges) + zeros[features] * (edges > features << 32 | _ZERO_KEY)
        counts = table.sum(np.diff(below))
        if not found:
            present = counts.sum(axis=1)
        lows, counts = edges[:, :-1][counts > 0], counts[counts > 0]
        features = lows >> 32
        has_few = settled + np.bincount(features, minlength=width) <= _FINENESS * bins
        is_heavy = counts * _FINENESS * bins > present[features]
        is_settled = (counts < fewest) | ~(has_few[features] | is_heavy) | (bits == 0)
        found.append(np.array([lows, lows + (1 << bits) - 1, counts])[:, is_settled])
        settled += np.bincount(features[is_settled], minlength=width)
        if not len(lows := lows[~is_settled]):
            break
    joined = np.hstack(found)
    lows, highs, counts = np.ascontiguousarray(joined[:, np.argsort(joined[0])])
    return lows, highs, counts, present


@compiled
def merge_intervals(
    counts: Ints, ends: Ints, present: Ints, most: Ints, fewest: int, starts_bin: NDArray[np.bool_]
) -> None:
    """Fill bins in turn up to a size, and search for the least size that needs no more than `most`.

    An interval of that size gets a bin to itself, as the zeros of a mostly empty column should.
    """
    for feature in range(len(present)):
        low, high = 1, present[feature] + 1
        while True:
            size, bins, held, left = (low + high) // 2, 1, 0, present[feature]
            for at in range(ends[feature], ends[feature + 1]):
                starts_bin[at] = min(held, left) >= fewest and max(held, counts[at]) >= size
                if starts_bin[at]:
                    bins, held = bins + 1, 0
                held, left = held + counts[at], left - counts[at]
            if low == high:
                break
            low, high = (low, size) if bins <= most[feature] else (size + 1, high)


def _roundest(below: NDArray[np.float64], above: NDArray[np.float64]) -> Singles:
    """The roundest number in binary that is over `below` and at most `above`. It tells least."""
    step = np.ldexp(1.0, np.frexp(above - below)[1] - 1)
    fine, coarse = (np.floor(above / each) * each for each in (step, 2 * step))
    return np.asarray(np.where(coarse > below, coarse, fine) + 0.0, np.float32)
