"""The area under the pooled ROC curve.

The area is the share of (positive, negative) pairs that the scores put in order, a tie counting
half. It is exact where values of single rows may leave. Elsewhere it comes from a coarse histogram
of the scores, without their classes, and has bounds that hold the exact value.

Its variance is DeLong's, which comes from each row's placement: the share of the other class that
lies below it.
"""

from typing import NamedTuple

import numpy as np

from plait.algorithms.common.ranks import bounded_ranks
from plait.arrays import Floats, to_keys
from plait.federation import FederatedTable

_BITS_A_ROUND = 4
_MAX_BINS = 1 << 14
_MAX_WAVES = 32
_PEOPLE_FOR_A_WAVE = 3


class Area(NamedTuple):
    """All are NaN if a class has no rows. `variance` is that of sampling."""

    estimate: float
    low: float
    high: float
    variance: float = np.nan


def area(
    table: FederatedTable,
    scores: Floats,
    weights: Floats,
    is_exact: bool,
    with_variance: bool = False,
) -> Area:
    """Collective. `weights` has a row for the negatives and one for the positives."""
    if not is_exact:
        table.check_counts({"the label": [table.people.count(side > 0) for side in weights]})
    order = np.flatnonzero(weights.sum(axis=0))
    order = order[np.argsort(scores[order], kind="stable")]
    scores, weights = scores[order], weights[:, order]
    if is_exact:
        return _exact_area(table, scores, weights)
    return _bounded_area(table, scores, weights, with_variance)


def _exact_area(table: FederatedTable, scores: Floats, weights: Floats) -> Area:
    """A pair in different bins of a histogram is settled.

    Each round cuts the bins that still hold both classes into finer ones, until they are one float
    wide and only ties are left. With very many rows, the lightest of those bins stay unsettled.
    """
    table.disclose("the exact ROC curve")
    keys, running = to_keys(scores), np.pad(np.cumsum(weights, axis=1), ((0, 0), (1, 0)))
    totals = table.sum(running[:, -1])
    pairs = float(np.prod(totals)) or np.nan
    # Each class's weight below each open bin, and the sums of placements in the settled bins.
    below, moments = np.zeros((2, 1)), np.zeros((2, 2))
    lows, ordered, unsettled = np.zeros(1, np.uint64), 0.0, 0.0
    for bits in range(64 - _BITS_A_ROUND, -1, -_BITS_A_ROUND):
        width = np.uint64(1 << bits)
        lows = lows[:, None] + np.arange(1 << _BITS_A_ROUND, dtype=np.uint64) * width
        ends = keys.searchsorted(lows + (width - np.uint64(1)), side="right")
        held = table.sum(running[:, ends] - running[:, keys.searchsorted(lows)])
        negatives, positives = held
        ordered += float(np.sum(positives[:, 1:] * np.cumsum(negatives, axis=1)[:, :-1]))
        open_pairs = (negatives * positives).ravel()
        mixed = np.flatnonzero(open_pairs)
        mixed = mixed[np.argsort(-open_pairs[mixed], kind="stable")]
        finer = _MAX_BINS if bits else 0
        halved = float(open_pairs[mixed[finer:]].sum()) / 2
        ordered, unsettled = ordered + halved, unsettled + halved * bool(bits)
        below = (below[:, :, None] + np.cumsum(held, axis=2) - held).reshape(2, -1)
        held, still_open = held.reshape(2, -1).copy(), np.sort(mixed[:finer])
        placements = ((below + held / 2) * totals[::-1, None] / pairs)[::-1]
        held[:, still_open] = 0
        moments += [np.sum(held * placements**power, axis=1) for power in (1, 2)]
        below = below[:, still_open]
        if not len(lows := lows.ravel()[still_open]):
            break
    low, high = (ordered - unsettled) / pairs, (ordered + unsettled) / pairs
    return Area(ordered / pairs, low, high, _variance(totals, *moments))


def _bounded_area(
    table: FederatedTable, scores: Floats, weights: Floats, with_variance: bool
) -> Area:
    """The area follows from the sum of a class's ranks, as the Mann-Whitney statistic does.

    A row's rank is the pooled weight of the rows below it. The histograms give the least and the
    most that it can be. Each class gives bounds, and the tighter ones count.
    """
    ranks = bounded_ranks(table, "the scores", scores, weights.sum(axis=0))
    sums = table.sum(weights @ np.vstack([ranks, np.ones(len(scores))]).T)
    totals = sums[:, -1]
    if not totals.all():
        return Area(np.nan, np.nan, np.nan)
    by_negatives, by_positives = (sums[:, :-1] - totals[:, None] ** 2 / 2) / totals.prod()
    low = max(by_positives[1], 1 - by_negatives[2], 0)
    high = max(min(by_positives[2], 1 - by_negatives[1], 1), low)
    estimate = np.average([by_positives[0], 1 - by_negatives[0]], weights=totals)
    shares = ranks[0] / totals.sum()
    variance = _smoothed_variance(table, shares, weights) if with_variance else np.nan
    return Area(float(np.clip(estimate, low, high)), low, high, variance)


def _smoothed_variance(table: FederatedTable, shares: Floats, weights: Floats) -> float:
    """DeLong's variance, from each row's share of the pooled weight below it.

    It takes each class's distribution, and a histogram of those would show rows' classes. So their
    difference is smoothed to a sine series, whose few coefficients are sums over whole classes.
    """
    people = np.array([table.people.count(side > 0) for side in weights])
    people = table.sum(people) if table.is_pooled else people
    fewest = people[people > 0].min(initial=_MAX_WAVES * _PEOPLE_FOR_A_WAVE)
    orders = np.arange(1, _MAX_WAVES + 1)
    is_too_fine = orders * _PEOPLE_FOR_A_WAVE > fewest
    waves = np.pi * orders[~(is_too_fine if table.is_pooled else table.any(is_too_fine))]
    sums = table.sum([weights @ np.cos(wave * shares) for wave in (0, *waves)])
    totals, gap = sums[0], np.zeros(len(shares))
    for wave, (negatives, positives) in zip(waves, sums[1:] / totals, strict=True):
        gap += 2 / wave * (positives - negatives) * np.sin(wave * shares)
    # For a negative, the share of the positives below it. For a positive, that of the negatives.
    placements = np.clip(shares + np.outer(totals * [1, -1] / totals.sum(), gap), 0, 1)
    moments = table.sum([np.sum(weights * placements**power, axis=1) for power in (1, 2)])
    return _variance(totals, *moments)


def _variance(totals: Floats, sums: Floats, squares: Floats) -> float:
    """DeLong's, from each class's weight and its sums of placements and of their squares."""
    if not (totals > 1).all():
        return np.nan
    return float(np.sum(np.maximum(squares - sums**2 / totals, 0) / (totals - 1) / totals))
