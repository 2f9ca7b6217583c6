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
from plait.algorithms.graph_embedding.damping import PARTNERS, factors, mutual, steepest
from plait.algorithms.graph_embedding.graph import Graph
from plait.algorithms.graph_embedding.plan import Plan
from plait.collective import Group
from plait.parameters import ParameterMatrix

_SAMPLE_BYTES = 8 << 20
_DIVERGED = 1e6
_NEGATIVE_POWER = 0.75
_PARTITION_BYTES = 16 << 20
# Hosts move and add whole partitions so much faster that it pays to take the untouched rows too.
_NEARLY_ALL = 0.75

Indices = NDArray[np.uint32]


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
        self._touches = np.zeros(order * nodes, np.float32)
        self._copy = np.empty((0, 0), np.float32)

    def start(self, seed: int) -> None:
        """Inputs start small and random, and outputs stay 0."""
        if self._rank == 0:
            bound, inputs = 0.5 / self.matrix.shape[1], slice(None, None, self._order)
            self.matrix.update("random_uniform", -bound, bound, seed, rows=inputs)
        self.matrix.flush()

    def _draw(self, rng: np.random.Generator, count: int) -> tuple[Indices, Indices, Indices]:
        """The rows of some samples' sources and targets, and of a pool of negatives."""
        from plait.algorithms.graph_embedding.sampling import draw

        order, bounds = np.uint32(self._order), self._noise_bounds
        sources, targets = self._graph.draw_edges(rng, count) * order
        # Each draw of a negative serves several samples, which bounds the rows to be pulled.
        pool = draw(rng, count // 2 + self._negatives, len(bounds), bounds) * order
        return sources, targets + (order - 1), pool + (order - 1)

    def _touched(
        self, sources: Indices, targets: Indices, pool: Indices
    ) -> tuple[Indices, NDArray[np.float32]]:
        """The rows to pull, in order, and how many products each takes part in."""
        from plait.algorithms.graph_embedding.sampling import touch

        uses = (self._negatives + 1.0, 1.0, self._negatives * len(sources) / len(pool))
        fresh = map(touch, (sources, targets, pool), uses, [self._touches] * 3)
        rows, every = np.concatenate(list(fresh)), len(self._touches)
        rows = (
            np.arange(every, dtype=np.uint32) if len(rows) > _NEARLY_ALL * every else np.sort(rows)
        )
        touches = self._touches.take(rows)
        self._touches[rows] = 0
        return rows, touches

    def step(self, plan: Plan, step: int, rng: np.random.Generator) -> float:
        """Train on this task's samples of a step, and return the sum of their losses."""
        from plait.algorithms.graph_embedding.kernel import descend, to_deltas, workspace

        counts, order, dim = plan.samples(step), self._order, self.matrix.shape[1]
        if not counts[self._rank]:
            self.matrix.clock()
            return 0.0
        sources, targets, pool = self._draw(rng, counts[self._rank])
        rows, touches = self._touched(sources, targets, pool)
        pulled = self.matrix.pull_async(rows)
        if len(rows) < len(self._slots):
            self._slots[rows] = np.arange(len(rows))
            sources, targets, pool = (self._slots.take(ids) for ids in (sources, targets, pool))
        rates = plan.rate(step), plan.rate(step + 1)
        rate = sum(rates) / 2
        own, others = touches * rate, self._others.take(rows) * (sum(counts) * rate)
        if len(self._copy) < len(rows):
            self._copy = workspace(min(len(rows) * 9 // 8, len(self._slots)), dim)

        deltas, copy = pulled.result(), self._copy[: len(rows)]
        copy[:, :dim] = deltas
        loss: float = descend(copy, sources, targets, pool, self._negatives, *rates)
        # An input is multiplied with targets, most of them negatives, and an output with sources.
        partners = [copy[ids[:PARTNERS], :dim] for ids in (pool, sources)[:order]]
        if not all(np.abs(some).max() < _DIVERGED for some in partners):
            self.matrix.clock()
            return math.nan
        directions, curvatures = map(np.stack, zip(*map(steepest, partners), strict=True))
        if order == 1:
            curvatures += mutual(partners[0])
        sides = rows % np.uint32(order)
        scales = factors(own, others, curvatures.take(sides, axis=0))
        to_deltas(copy, deltas, sides, directions, scales)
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
