"""One order of LINE: in each step a task pulls the vectors of its samples, trains on that copy and
pushes what changed.

Order 2 keeps a node's input vector in row 2n and its output vector in row 2n + 1, so one message to
a partition adjusts both. Order 1 has only inputs.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from plait.algorithms.graph_embedding.balance import balancing
from plait.algorithms.graph_embedding.damping import PARTNERS, factors, steepest
from plait.algorithms.graph_embedding.graph import Graph, draw
from plait.algorithms.graph_embedding.plan import Plan
from plait.collective import Group
from plait.parameters import ParameterMatrix

# At order 1 the negatives also push all vectors away from their mean, in whatever direction.
_BASE_CURVATURE = {1: 0.1, 2: 0.0}
_SAMPLE_BYTES = 8 << 20
_DIVERGED = 1e6
_NEGATIVE_POWER = 0.75
_PARTITION_BYTES = 16 << 20


class Line:
    """The vectors of one order, and this task's part in training them."""

    def __init__(self, group: Group, graph: Graph, order: int, dim: int, negatives: int) -> None:
        self._graph, self._order, self._negatives, self._rank = graph, order, negatives, group.rank
        nodes = len(graph.ids)
        partitions = group.size * -(-nodes * order * dim * 4 // (_PARTITION_BYTES * group.size))
        block = (order * -(-nodes // partitions), dim)
        self.matrix = ParameterMatrix(group, f"order{order}", (order * nodes, dim), block=block)
        noise = graph.degrees.sum(axis=0) ** _NEGATIVE_POWER
        self._noise_bounds = np.cumsum(noise)
        # How often the other tasks touch each row, for each sample of the whole group.
        as_source, as_target = np.maximum(graph.degrees - graph.own_degrees, 0)
        as_negative = negatives * max(1 - graph.shares[group.rank], 0) * noise / noise.sum()
        self._others = np.zeros(order * nodes, np.float32)
        self._others[::order] += (negatives + 1) * as_source
        self._others[order - 1 :: order] += as_target + as_negative
        self._slots = np.empty(order * nodes, np.uint32)

    def start(self, seed: int) -> None:
        """Inputs start small and random, and outputs stay 0."""
        if self._rank == 0:
            bound, inputs = 0.5 / self.matrix.shape[1], slice(None, None, self._order)
            self.matrix.update("random_uniform", -bound, bound, seed, rows=inputs)
        self.matrix.flush()

    def step(self, plan: Plan, step: int, rng: np.random.Generator) -> float:
        """Train on this task's samples of a step, and return the sum of their losses."""
        from plait.algorithms.graph_embedding.kernel import descend, to_deltas

        counts, order = plan.samples(step), self._order
        if not (count := counts[self._rank]):
            self.matrix.clock()
            return 0.0
        sources, targets = self._graph.draw_edges(rng, count) * np.uint32(order)
        targets += np.uint32(order - 1)
        # Each draw of a negative serves several samples, which bounds the rows to be pulled.
        drawn = draw(rng, count // 2 + self._negatives, self._noise_bounds)
        pool = (drawn * order + (order - 1)).astype(np.uint32)
        rng.shuffle(pool)
        rows = np.sort(np.concatenate([sources, targets, pool]))
        rows = rows[np.concatenate([[True], rows[1:] != rows[:-1]])]
        pulled = self.matrix.pull_async(rows)
        self._slots[rows] = np.arange(len(rows))
        sources, targets, pool = (self._slots.take(ids) for ids in (sources, targets, pool))
        touches = np.bincount(pool, minlength=len(rows)) * (self._negatives * count / len(pool))
        touches += np.bincount(sources, minlength=len(rows)) * (self._negatives + 1)
        touches += np.bincount(targets, minlength=len(rows))
        rates = plan.rate(step), plan.rate(step + 1)
        own, others = touches * np.mean(rates), self._others[rows] * sum(counts) * np.mean(rates)

        before = pulled.result()
        deltas = before.copy()
        loss: float = descend(deltas, sources, targets, pool, self._negatives, *rates)
        # An input is multiplied with targets, most of them negatives, and an output with sources.
        partners = [deltas[ids[:PARTNERS]] for ids in (pool, sources)[:order]]
        if not all(np.abs(some).max() < _DIVERGED for some in partners):
            self.matrix.clock()
            return math.nan
        directions, curvatures = map(np.stack, zip(*map(steepest, partners), strict=True))
        sides = rows % np.uint32(order)
        scales = factors(own, others, curvatures.take(sides, axis=0) + _BASE_CURVATURE[order])
        to_deltas(deltas, before, sides, directions, scales)
        del pulled, before
        self.matrix.push_async(rows, deltas)
        self.matrix.clock()
        return loss

    def vectors(self, run: int) -> Iterator[NDArray[np.float32]]:
        """The finished input vectors, for `run` nodes at a time."""
        (rows, dim), order, transform = self.matrix.shape, self._order, None
        if order == 2:
            stride = 2 * -(-rows * dim * 4 // (2 * _SAMPLE_BYTES))
            transform = balancing(*(self.matrix.pull(slice(side, None, stride)) for side in (0, 1)))
        for start in range(0, rows, run * order):
            inputs = self.matrix.pull(slice(start, start + run * order, order))
            yield inputs if transform is None else inputs @ transform
