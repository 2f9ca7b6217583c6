"""Pools the clusters over the sites, and chooses the first centres one at a time.

A policy treats a cluster as a level. One with too few rows, in a part or under pooled counts in all
of them, is left out of the sums and counts. Subtracting the clusters from the total would recover
those rows, so other rows are left out too, until together they are enough to show as a group.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import Task
from plait.algorithms.common.coordinates import squared_norms
from plait.algorithms.kmeans.geometry import (
    Labels,
    assign,
    distances_to_all,
    distances_to_own,
    strips_of,
    sum_by_label,
)
from plait.arrays import Block, Floats, dense, is_sparse
from plait.federation import People

DRAWN_ROWS = "a k-means++ start (`init: split` is another)"

_ITERATIONS_AFTER_SPLIT = 4
# Figures this close count as equal, so that no choice depends on rounding.
_TIE = 1e-9


@dataclass(frozen=True)
class Clusters:
    """The pooled clusters around some centres. An empty one's mean is its centre."""

    counts: NDArray[np.int64]
    means: Floats


class PooledPoints:
    """This task's points. All ranks call the methods together, and get pooled figures."""

    def __init__(self, task: Task, x: Any) -> None:
        self._data, self.x, policy = task.data, x, task.data.limits
        self._parts = task.size if task.data.is_pooled else 1
        self._min_count = max(policy.min_level_count, 1 if policy.row_level else 2)

    def clusters(self, centers: Floats) -> Clusters:
        return self._pool(centers, *self._without_withheld(*assign(self.x, centers)))

    def fit(self, centers: Floats) -> tuple[Clusters, float]:
        """The clusters, and the sum of all points' squared distances from their centres."""
        labels, sums = assign(self.x, centers)
        inertia = self._data.sum(distances_to_own(self.x, centers, labels).sum())
        return self._pool(centers, *self._without_withheld(labels, sums)), float(inertia)

    def spreads(self, centers: Floats) -> tuple[Clusters, Floats]:
        """The clusters, and in each the columns' sums of squared deviations."""
        labels, sums = self._without_withheld(*assign(self.x, centers))
        clusters, k = self._pool(centers, labels, sums), len(centers)
        means, squares = np.vstack([clusters.means, centers[:1]]), np.zeros(centers.shape)
        for strip, points in strips_of(self.x, k):
            gaps = points if is_sparse(points) else points - means[labels[strip]]
            squares += sum_by_label(gaps * gaps, labels[strip], k + 1)[:k]
        squares = self._data.sum(squares)
        if is_sparse(self.x):
            squares = np.maximum(squares - clusters.counts[:, None] * clusters.means**2, 0)
        return clusters, squares

    def _without_withheld(self, labels: Labels, sums: Floats) -> tuple[Labels, Floats]:
        """The labels and sums without the withheld rows, which get the label k."""
        k = len(sums)
        if self._min_count == 1:
            return labels, sums
        counts = self._data.people.by_label(labels, k)
        counts = self._data.sum(counts) if self._data.is_pooled else counts
        hidden = withheld_rows(labels, self._min_count, self._data.people, counts, self._parts)
        if not len(hidden):
            return labels, sums
        sums = sums - sum_by_label(self.x[hidden], labels[hidden], k)
        labels[hidden] = k
        sums[np.bincount(labels, minlength=k)[:k] == 0] = 0  # rounding would leave a trace
        return labels, sums

    def _pool(self, centers: Floats, labels: Labels, sums: Floats) -> Clusters:
        k = len(centers)
        totals = self._data.sum(np.column_stack([sums, np.bincount(labels, minlength=k)[:k]]))
        counts = totals[:, -1:]
        means = np.where(counts > 0, totals[:, :-1] / np.maximum(counts, 1), centers)
        return Clusters(counts[:, 0].astype(np.int64), means)


def withheld_rows(
    labels: Labels, min_count: int, people: People, counts: NDArray[Any], parts: int
) -> Labels:
    """Rows to leave out, so that neither they nor any cluster has 1 to `min_count` - 1 people.

    `counts` has the people in each cluster, over so many `parts`, each of which does the same.
    """
    is_rare = (counts > 0) & (counts < min_count)
    if not is_rare.any():
        return np.empty(0, np.intp)
    # Where people have several rows, the same ones may be in all the rare clusters.
    lacking = min_count - (np.sum if people.codes is None else np.max)(counts[is_rare])
    is_hidden = is_rare[labels]
    if lacking > 0 and counts.max() >= min_count:
        is_spare = labels == counts.argmax()
        if counts.max() - lacking * parts >= min_count:
            is_spare = people.first(is_spare, lacking)
        is_hidden |= is_spare
    return np.flatnonzero(is_hidden)


class PlusPlusStart:
    """Greedy k-means++: draw a few rows by their squared distance, and keep the most useful.

    All ranks draw the same positions in the pooled order of rows, so the split does not matter.
    """

    def __init__(self, task: Task, x: Block, k: int) -> None:
        task.data.disclose(DRAWN_ROWS)
        self._data, self._rank, self._x, self._seed = task.data, task.rank, x, task.seed
        self._draws = 2 + int(np.log(k))
        self._norms = squared_norms(self._x)
        # These distances are row-level, so they stay out of checkpoints and are recomputed.
        self._nearest, self._known = np.full(len(self._norms), np.inf), 0

    def extend(self, centers: Floats) -> Floats:
        for at in range(self._known, len(centers)):
            distances = distances_to_all(self._x, self._norms, centers[at : at + 1])
            np.minimum(self._nearest, distances[0], out=self._nearest)
        self._known = len(centers)
        fractions = np.random.default_rng([self._seed, len(centers)]).random(self._draws)
        if not len(centers):
            return self._draw(np.ones(len(self._norms)), fractions[:1], centers)
        candidates = self._draw(self._nearest, fractions, centers)
        costs = np.zeros(len(candidates))
        for strip, points in strips_of(self._x, len(candidates)):
            distances = distances_to_all(points, self._norms[strip], candidates)
            costs += np.minimum(distances, self._nearest[strip], out=distances).sum(axis=1)
        costs = self._data.sum(costs)
        return np.vstack([centers, candidates[np.argmax(costs <= (1 + _TIE) * costs.min())]])

    def _draw(self, chances: Floats, fractions: Floats, centers: Floats) -> Floats:
        """The rows that lie at these fractions of the pooled sum of `chances`."""
        running = np.cumsum(chances)
        own = float(running[-1]) if len(running) else 0
        ends = np.cumsum([0.0, *self._data.reveal("each part's sum of squared distances", own)])
        if not ends[-1]:  # every point is a centre already
            return centers[:1]
        targets = np.minimum(fractions * ends[-1], np.nextafter(ends[-1], 0))
        begin, end = ends[self._rank : self._rank + 2]
        is_mine = (begin <= targets) & (targets < end)
        found = np.searchsorted(running, targets[is_mine] - begin, side="right")
        drawn = np.zeros((len(targets), self._x.shape[1]))
        drawn[is_mine] = dense(self._x[np.minimum(found, len(running) - 1)])
        return self._data.sum(drawn)


class SplitStart:
    """Begin at the mean, and repeatedly split the cluster and column with the most variation.

    It sends only sums over clusters, and uses no random numbers.
    """

    def __init__(self, points: PooledPoints) -> None:
        self._points = points

    def extend(self, centers: Floats) -> Floats:
        if not len(centers):
            return self._points.clusters(np.zeros((1, centers.shape[1]))).means
        clusters, squares = self._points.spreads(centers)
        widest = int(np.argmax(squares >= (1 - _TIE) * squares.max()))
        cluster, column = divmod(widest, centers.shape[1])
        std = np.sqrt(squares[cluster, column] / max(clusters.counts[cluster], 1))
        centers = np.vstack([clusters.means, clusters.means[cluster]])
        # Slightly uneven, so that rounding does not decide the side of a point at the mean.
        centers[[cluster, -1], column] += std * np.array([-1, 1.001])
        for _ in range(_ITERATIONS_AFTER_SPLIT):
            before, centers = centers, self._points.clusters(centers).means
            if np.array_equal(before, centers):
                break
        return centers
