"""The pooled points, and what a site lets out about the clusters that they form.

A cluster is a level as far as a policy goes. A part that has too few rows in one leaves them out of
its sums and counts. Those rows could be had back by subtracting the clusters from the part's total,
so it leaves out other rows too, until together they are enough to show.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.algorithms.kmeans.geometry import (
    Labels,
    assign,
    distances_to_own,
    strips_of,
    sum_by_label,
)
from plait.arrays import Floats, is_sparse
from plait.task import Task


@dataclass(frozen=True)
class Clusters:
    """The pooled clusters around some centres. An empty one's mean is its centre."""

    counts: NDArray[np.int64]
    means: Floats


class Points:
    """Its methods are collective."""

    def __init__(self, task: Task, x: Any) -> None:
        self._data, self.x, policy = task.data, x, task.data.policy
        self._fewest = max(policy.min_level_count, 1 if policy.row_level else 2)

    def clusters(self, centers: Floats) -> Clusters:
        return self._pool(centers, *self._shown(*assign(self.x, centers)))

    def fit(self, centers: Floats) -> tuple[Clusters, float]:
        """The clusters, and the sum of all points' squared distances from their centres."""
        labels, sums = assign(self.x, centers)
        inertia = self._data.sum(distances_to_own(self.x, centers, labels).sum())
        return self._pool(centers, *self._shown(labels, sums)), float(inertia)

    def spreads(self, centers: Floats) -> tuple[Clusters, Floats]:
        """The clusters, and in each the columns' sums of squared deviations."""
        labels, sums = self._shown(*assign(self.x, centers))
        clusters, k = self._pool(centers, labels, sums), len(centers)
        means, squares = np.vstack([clusters.means, centers[:1]]), np.zeros(centers.shape)
        for strip, points in strips_of(self.x, k):
            gaps = points if is_sparse(points) else points - means[labels[strip]]
            squares += sum_by_label(gaps * gaps, labels[strip], k + 1)[:k]
        squares = self._data.sum(squares)
        if is_sparse(self.x):
            squares = np.maximum(squares - clusters.counts[:, None] * clusters.means**2, 0)
        return clusters, squares

    def _shown(self, labels: Labels, sums: Floats) -> tuple[Labels, Floats]:
        """The labels and sums without the withheld rows, which get the label k."""
        k = len(sums)
        if self._fewest == 1 or not len(hidden := withheld_rows(labels, self._fewest)):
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


def withheld_rows(labels: Labels, fewest: int) -> Labels:
    """Rows to leave out, so that they and each cluster's others are none or at least `fewest`."""
    counts = np.bincount(labels)
    is_rare = (counts > 0) & (counts < fewest)
    if not is_rare.any():
        return np.empty(0, np.intp)
    hidden = np.flatnonzero(is_rare[labels])
    if (lacking := fewest - len(hidden)) > 0 and counts.max() >= fewest:
        spare = np.flatnonzero(labels == counts.argmax())
        hidden = np.append(hidden, spare[:lacking] if len(spare) - lacking >= fewest else spare)
    return hidden
