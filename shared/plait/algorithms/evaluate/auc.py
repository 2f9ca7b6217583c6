"""The area under the pooled ROC curve.

The area is the share of (positive, negative) pairs that the scores put in order, a tie counting
half. It is exact where values of single rows may leave. Elsewhere it comes from a coarse histogram
of the scores, without their classes, and has bounds that hold the exact value.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.arrays import Floats, to_keys
from plait.federation import FederatedTable, Histogram

_BITS_A_ROUND = 4
_MAX_BINS = 1 << 14


class Area(NamedTuple):
    """All three are NaN if a class has no rows."""

    estimate: float
    low: float
    high: float


def area(table: FederatedTable, scores: Floats, weights: Floats, is_exact: bool) -> Area:
    """Collective. `weights` has a row for the negatives and one for the positives."""
    if not is_exact:
        table.check_counts({"the label": [table.people.count(side > 0) for side in weights]})
    order = np.flatnonzero(weights.sum(axis=0))
    order = order[np.argsort(scores[order], kind="stable")]
    scores, weights = scores[order], weights[:, order]
    return (_exact_area if is_exact else _bounded_area)(table, scores, weights)


def _exact_area(table: FederatedTable, scores: Floats, weights: Floats) -> Area:
    """A pair in different bins of a histogram is settled.

    Each round cuts the bins that still hold both classes into finer ones, until they are one float
    wide and only ties are left. With very many rows, the lightest of those bins stay unsettled.
    """
    table.disclose("the exact ROC curve")
    keys, running = to_keys(scores), np.pad(np.cumsum(weights, axis=1), ((0, 0), (1, 0)))
    pairs = float(np.prod(table.sum(running[:, -1]))) or np.nan
    lows, ordered, unsettled = np.zeros(1, np.uint64), 0.0, 0.0
    for bits in range(64 - _BITS_A_ROUND, -1, -_BITS_A_ROUND):
        width = np.uint64(1 << bits)
        lows = lows[:, None] + np.arange(1 << _BITS_A_ROUND, dtype=np.uint64) * width
        ends = keys.searchsorted(lows + (width - np.uint64(1)), side="right")
        negatives, positives = table.sum(running[:, ends] - running[:, keys.searchsorted(lows)])
        ordered += float(np.sum(positives[:, 1:] * np.cumsum(negatives, axis=1)[:, :-1]))
        open_pairs = (negatives * positives).ravel()
        mixed = np.flatnonzero(open_pairs)
        mixed = mixed[np.argsort(-open_pairs[mixed], kind="stable")]
        finer = _MAX_BINS if bits else 0
        halved = float(open_pairs[mixed[finer:]].sum()) / 2
        ordered, unsettled = ordered + halved, unsettled + halved * bool(bits)
        if not len(lows := lows.ravel()[np.sort(mixed[:finer])]):
            break
    return Area(ordered / pairs, (ordered - unsettled) / pairs, (ordered + unsettled) / pairs)


def _bounded_area(table: FederatedTable, scores: Floats, weights: Floats) -> Area:
    """The area follows from the sum of a class's ranks, as the Mann-Whitney statistic does.

    A row's rank is the pooled weight of the rows below it. The histograms give the least and the
    most that it can be. Each class gives bounds, and the tighter ones count.
    """
    histograms = table.histograms("a coarse histogram of the scores", scores, weights.sum(axis=0))
    ranks = np.sum([_ranks(scores, histogram, table.is_pooled) for histogram in histograms], axis=0)
    sums = table.sum(weights @ np.vstack([ranks, np.ones(len(scores))]).T)
    totals = sums[:, -1]
    if not totals.all():
        return Area(np.nan, np.nan, np.nan)
    by_negatives, by_positives = (sums[:, :-1] - totals[:, None] ** 2 / 2) / totals.prod()
    low = max(by_positives[1], 1 - by_negatives[2], 0)
    high = max(min(by_positives[2], 1 - by_negatives[1], 1), low)
    estimate = np.average([by_positives[0], 1 - by_negatives[0]], weights=totals)
    return Area(float(np.clip(estimate, low, high)), low, high)


def _ranks(scores: Floats, histogram: Histogram, is_pooled: bool) -> NDArray[np.float64]:
    """For each of the sorted scores, the histogram's weight below it: expected, least and most.

    Within a bin, a row is expected to stand among the others as it does among this part's own. The
    pooled bins are narrow, so there it goes by its score, which does not depend on the split.
    """
    edges, running = histogram.edges, np.append(0, np.cumsum(histogram.weights))
    bins = edges.searchsorted(scores, side="right") - 1
    first, last = scores.searchsorted(edges[bins]), scores.searchsorted(edges[bins + 1])
    position = (scores.searchsorted(scores) + scores.searchsorted(scores, side="right") + 1) / 2
    expected = (position - first) / (last - first + 1)
    if is_pooled:
        expected = (scores - edges[bins]) / (edges[bins + 1] - edges[bins])
    shares = np.array([expected, np.zeros(len(scores)), np.ones(len(scores))])
    shares[:, histogram.is_point[bins]] = 0.5
    return np.asarray(running[bins] + histogram.weights[bins] * shares)
