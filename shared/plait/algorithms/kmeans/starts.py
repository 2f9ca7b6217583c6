"""Two ways to choose the first centres. Each adds one at a time, to those that it is given."""

import numpy as np

from plait.algorithms.common.coordinates import squared_norms
from plait.algorithms.kmeans.geometry import distances_to_all, strips_of
from plait.algorithms.kmeans.points import Points
from plait.arrays import Block, Floats, dense
from plait.task import Task

DRAWN_ROWS = "a k-means++ start (`init: split` is another)"

_SETTLING_ROUNDS = 4
# Figures this close are tied, so that rounding, and with it the split, makes no choice.
_TIE = 1e-9


class PlusPlus:
    """Greedy k-means++: draw a few rows by their squared distance, and keep the most useful.

    All ranks draw the same positions in the pooled order of rows, so the split does not matter.
    """

    def __init__(self, task: Task, x: Block, k: int) -> None:
        task.data.disclose(DRAWN_ROWS)
        self._data, self._rank, self._x, self._seed = task.data, task.rank, x, task.seed
        self._draws = 2 + int(np.log(k))
        self._norms = squared_norms(self._x)
        # Values of single rows have no place in a checkpoint. These follow from the centres.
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


class Splitting:
    """Begin at the mean, and cut the cluster that has the widest column in two along it.

    It sends only sums over clusters, and draws nothing by chance.
    """

    def __init__(self, points: Points) -> None:
        self._points = points

    def extend(self, centers: Floats) -> Floats:
        if not len(centers):
            return self._points.clusters(np.zeros((1, centers.shape[1]))).means
        clusters, squares = self._points.spreads(centers)
        widest = int(np.argmax(squares >= (1 - _TIE) * squares.max()))
        cluster, column = divmod(widest, centers.shape[1])
        reach = np.sqrt(squares[cluster, column] / max(clusters.counts[cluster], 1))
        centers = np.vstack([clusters.means, clusters.means[cluster]])
        # A little lopsided, so that a point at the very mean is on one side whatever the rounding.
        centers[[cluster, -1], column] += reach * np.array([-1, 1.001])
        for _ in range(_SETTLING_ROUNDS):
            before, centers = centers, self._points.clusters(centers).means
            if np.array_equal(before, centers):
                break
        return centers
