"""The area under the pooled ROC curve, from counts alone.

The area is the share of (positive, negative) pairs that the scores put in order, a tie counting
half. A pair in different bins of a histogram is settled. Each round cuts the bins that still hold
both classes into finer ones, until they are one float wide and what is left are ties.
"""

from typing import NamedTuple

import numpy as np

from plait.arrays import Floats
from plait.collective import Group
from plait.federation.pooling.quantiles import to_keys

_BITS_A_ROUND = 4
_MOST_BINS = 1 << 14


class Sample(NamedTuple):
    """One class in one part: scores in rising order, and their weights."""

    scores: Floats
    weights: Floats

    @staticmethod
    def of(scores: Floats, weights: Floats) -> "Sample":
        """The rows that have any weight."""
        order = np.flatnonzero(weights)
        order = order[np.argsort(scores[order], kind="stable")]
        return Sample(scores[order], weights[order])

    def blurred(self, run: int) -> "Sample":
        """With each `run` of neighbours at their mean. The last run takes in the remainder."""
        if not len(self.scores):
            return self
        begins = np.arange(max(len(self.scores) // run, 1)) * run
        lasts = np.append(begins[1:], len(self.scores)) - 1
        means = np.add.reduceat(self.scores, begins) / (lasts - begins + 1)
        means = np.clip(means, self.scores[begins], self.scores[lasts])  # a tie stays one
        return Sample(means, np.add.reduceat(self.weights, begins))


def area(group: Group, negatives: Sample, positives: Sample) -> tuple[float, bool]:
    """Collective. The area, NaN if a class has no rows, and whether every pair was settled."""
    sides = [_Histogram(sample) for sample in (negatives, positives)]
    pairs = float(np.prod(group.all_reduce([negatives.weights.sum(), positives.weights.sum()])))
    lows, ordered, is_exact = np.zeros(1, np.uint64), 0.0, True
    for bits in range(64 - _BITS_A_ROUND, -1, -_BITS_A_ROUND):
        width = np.uint64(1 << bits)
        lows = lows[:, None] + np.arange(1 << _BITS_A_ROUND, dtype=np.uint64) * width
        below, above = group.all_reduce([side.count(lows, width) for side in sides])
        ordered += float(np.sum(above[:, 1:] * np.cumsum(below, axis=1)[:, :-1]))
        open_pairs = (below * above).ravel()
        mixed = np.flatnonzero(open_pairs)
        mixed = mixed[np.argsort(-open_pairs[mixed], kind="stable")]
        finer = _MOST_BINS if bits else 0
        ordered += float(open_pairs[mixed[finer:]].sum()) / 2
        is_exact &= not bits or len(mixed) <= finer
        if not len(lows := lows.ravel()[np.sort(mixed[:finer])]):
            break
    return ordered / (pairs or np.nan), is_exact


class _Histogram:
    """Scores as unsigned integers in the same order, so that a bin is a range of those."""

    def __init__(self, sample: Sample) -> None:
        self._keys = to_keys(sample.scores)
        self._running = np.append(0, np.cumsum(sample.weights))

    def count(self, lows: np.ndarray, width: np.uint64) -> Floats:
        ends = self._keys.searchsorted(lows + (width - np.uint64(1)), side="right")
        return np.asarray(self._running[ends] - self._running[self._keys.searchsorted(lows)])
