"""Histograms and quantiles of pooled values, for sites that let no single row's value leave.

The first bins cover all that the pooled mean and variance allow. Each round sums the counts in 16
equal parts of some bins, and never divides a bin that holds too few rows. A value that enough rows
share ends up in a bin of its own, and so is known exactly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.arrays import Floats, Mask
from plait.federation.pooling.gate import Gate

_PARTS = 16
_MAX_ROUNDS = 24


@dataclass
class Bins:
    """`below` has the pooled number of values under each edge."""

    edges: Floats
    below: NDArray[np.int64]

    @property
    def counts(self) -> NDArray[np.int64]:
        return np.diff(self.below)

    @property
    def is_point(self) -> Mask:
        return np.asarray(np.nextafter(self.edges[:-1], np.inf) == self.edges[1:])

    def add(self, edges: Floats, below: NDArray[np.int64], fewest: int) -> None:
        self.edges, first = np.unique(np.append(self.edges, edges), return_index=True)
        self.below = np.append(self.below, below)[first]
        # An edge that sets one value apart stays only if enough rows have that value.
        is_rare = np.append(False, self.is_point & (self.counts < fewest))
        is_kept = ~(is_rare & np.isin(self.edges, edges))
        self.edges, self.below = self.edges[is_kept], self.below[is_kept]


class Quantile(NamedTuple):
    """The pooled quantile lies from `low` to `high`. All are NaN if it is withheld."""

    estimate: float
    low: float
    high: float


def pool_bins(
    gate: Gate, columns: Sequence[Floats], fewest: int, is_wanted: Callable[[Bins], Mask]
) -> list[Bins]:
    """Collective. Divide the wanted bins of each sorted column for as long as that is allowed."""
    counts, totals = gate.sum([(len(own), own.sum()) for own in columns]).T
    means = totals / np.maximum(counts, 1)
    squares = gate.sum([np.sum((own - m) ** 2) for own, m in zip(columns, means, strict=True)])
    pooled = [
        Bins(_range(mean, square), np.array([0, count], np.int64))
        for mean, square, count in zip(means, squares, counts, strict=True)
    ]
    for _ in range(_MAX_ROUNDS):
        edges = [_inner_edges(bins, is_wanted(bins) & (bins.counts >= fewest)) for bins in pooled]
        if not any(map(len, edges)):
            break
        own = [values.searchsorted(new) for values, new in zip(columns, edges, strict=True)]
        below = np.split(gate.sum(np.concatenate(own)), np.cumsum([len(new) for new in edges]))
        for bins, new, sums in zip(pooled, edges, below, strict=False):
            bins.add(new, sums, fewest)
    return pooled


def bounded_quantiles(
    gate: Gate, columns: Sequence[Floats], probabilities: Sequence[float]
) -> list[list[Quantile]]:
    """Collective. Each column's quantiles, within bounds that hold at least `min_rows` rows."""
    fewest = gate.fewest_rows()

    def is_near_a_quantile(bins: Bins) -> Mask:
        positions = np.multiply(probabilities, bins.below[-1] - 1)[:, None]
        is_near = (bins.below[:-1] < positions + fewest) & (bins.below[1:] > positions - fewest)
        return np.asarray(is_near.any(axis=0))

    pooled = pool_bins(gate, [np.sort(own) for own in columns], fewest, is_near_a_quantile)
    return [[_quantile(bins, p, fewest) for p in probabilities] for bins in pooled]


def _range(mean: float, square: float) -> Floats:
    """No value is further from the mean than the root of all squared deviations.

    The ends are round in binary, so that whole numbers soon fall on edges.
    """
    reach = max(np.sqrt(square) * 1.001, abs(mean) * 1e-14, 1e-150)
    if not reach < 1e300:
        return np.array([np.finfo(float).min, np.finfo(float).max])
    step = np.ldexp(1.0, np.frexp(reach / (_PARTS / 2 - 1))[1])
    return np.asarray((np.floor(mean / step) + 1 + np.array([-_PARTS, _PARTS]) / 2) * step)


def _inner_edges(bins: Bins, is_divided: Mask) -> Floats:
    low, high = bins.edges[:-1][is_divided], bins.edges[1:][is_divided]
    shares = np.arange(1, _PARTS)[:, None] / _PARTS
    edges = np.vstack([low * (1 - shares) + high * shares, np.nextafter(low, np.inf)])
    return np.unique(edges[(low < edges) & (edges < high)])


def _quantile(bins: Bins, probability: float, fewest: int) -> Quantile:
    """As NumPy and R do by default, it interpolates between two neighbours in the pooled order."""
    edges, below, counts, total = bins.edges, bins.below, bins.counts, int(bins.below[-1])
    position = probability * (total - 1)
    ranks = np.array([np.floor(position), np.ceil(position)])
    at = below.searchsorted(ranks, side="right") - 1
    if total < fewest:
        return Quantile(np.nan, np.nan, np.nan)
    is_shared = bins.is_point[at] & (counts[at] >= fewest)
    shares = (ranks - below[at] + 0.5) / counts[at] * ~is_shared
    pair = edges[at] + shares * (edges[at + 1] - edges[at])
    estimate = float(np.quantile(pair, position - ranks[0]))
    if is_shared.all():
        return Quantile(estimate, estimate, estimate)
    if min(position, total - 1 - position) < fewest / 4:  # It would be nearly an extreme.
        return Quantile(np.nan, np.nan, np.nan)
    first, last = int(at[0]), int(at[1]) + 1
    while below[last] - below[first] < fewest:
        is_left_nearer = position - below[first] < below[last] - 1 - position
        if below[last] == total or (below[first] > 0 and is_left_nearer):
            first -= 1
        else:
            last += 1
    # A bound right beside the least or the greatest value would give that value away.
    low = edges[first] if below[first] > 0 or counts[first] >= fewest else edges[0]
    high = edges[last] if below[last] < total or counts[last - 1] >= fewest else edges[-1]
    if high == edges[last] and bins.is_point[last - 1]:
        high = edges[last - 1]
    return Quantile(min(estimate, float(high)), float(low), float(high))
