"""Trains one order of LINE: a task pulls its samples' vectors, trains them and pushes the change.

Order 2 keeps a node's input vector in row 2n and its output vector in row 2n + 1, so one message to
a partition adjusts both. Order 1 has only inputs.
"""

import math

import numpy as np
from numpy.typing import NDArray

from plait import Task
from plait.algorithms.graph_embedding import kernel
from plait.algorithms.graph_embedding.damping import (
    PARTNER_SAMPLE,
    damping_factors,
    first_order_curvature,
    main_directions,
)
from plait.algorithms.graph_embedding.graph import Graph
from plait.algorithms.graph_embedding.plan import SamplePlan
from plait.parameters import ParameterMatrix

_DIVERGED = 1e6
_NEGATIVE_POWER = 0.75
_PARTITION_BYTES = 16 << 20
# Whole partitions move much faster, so above this share of the rows a task pulls them all.
_PULL_ALL_ABOVE = 0.75

Indices = NDArray[np.uint32]


class LineModel:
    """The vectors of one order, and this task's part in training them."""

    def __init__(self, task: Task, graph: Graph, order: int, dim: int, negatives: int) -> None:
        self._graph, self.order, self._negatives, self._rank = graph, order, negatives, task.rank
        nodes = len(graph.ids)
        task.data.disclose("node vectors")
        partitions = task.size * -(-nodes * order * dim * 4 // (_PARTITION_BYTES * task.size))
        block = (order * -(-nodes // partitions), dim)
        self.matrix = ParameterMatrix(
            task.group, f"order{order}", (order * nodes, dim), block=block
        )
        noise = graph.degrees.sum(axis=0) ** _NEGATIVE_POWER
        self._noise_bounds = np.cumsum(noise)
        # How often the other tasks touch each row, for each sample of the whole group.
        as_source, as_target = np.maximum(graph.degrees - graph.own_degrees, 0)
        as_negative = negatives * max(1 - graph.shares[task.rank], 0) * noise / noise.sum()
        self._others = np.zeros(order * nodes, np.float32)
        self._others[::order] += (negatives + 1) * as_source
        self._others[order - 1 :: order] += as_target + as_negative
        self._slots = np.empty(order * nodes, np.uint32)
        self._touches = np.zeros(order * nodes, np.float32)
        self._copy = np.empty((0, 0), np.float32)

    def start(self, seed: int) -> None:
        """Inputs start small and random, and outputs stay 0."""
        if self._rank == 0:
            bound, inputs = 0.5 / self.matrix.shape[1], slice(None, None, self.order)
            self.matrix.update("random_uniform", -bound, bound, seed, rows=inputs)
        self.matrix.flush()

    def _draw(self, rng: np.random.Generator, count: int) -> tuple[Indices, Indices, Indices]:
        """The rows of some samples' sources and targets, and of a pool of negatives."""
        order, bounds = np.uint32(self.order), self._noise_bounds
        sources, targets = self._graph.draw_edges(rng, count) * order
        # Each draw of a negative serves several samples, which bounds the rows to be pulled.
        pool = kernel.draw(rng, count // 2 + self._negatives, len(bounds), bounds) * order
        return sources, targets + (order - 1), pool + (order - 1)

    def _touched(
        self, sources: Indices, targets: Indices, pool: Indices
    ) -> tuple[Indices, NDArray[np.float32]]:
        """The rows to pull, in order, and how many products each takes part in."""
        uses = (self._negatives + 1.0, 1.0, self._negatives * len(sources) / len(pool))
        fresh = map(kernel.touch, (sources, targets, pool), uses, [self._touches] * 3)
        rows, every = np.concatenate(list(fresh)), len(self._touches)
        rows = (
            np.arange(every, dtype=np.uint32)
            if len(rows) > _PULL_ALL_ABOVE * every
            else np.sort(rows)
        )
        touches = self._touches.take(rows)
        self._touches[rows] = 0
        return rows, touches

    def step(self, plan: SamplePlan, step: int, rng: np.random.Generator) -> float:
        """Train on this task's samples of a step, and return the sum of their losses."""
        counts, order, dim = plan.samples(step), self.order, self.matrix.shape[1]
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
            self._copy = kernel.workspace(min(len(rows) * 9 // 8, len(self._slots)), dim)

        deltas, copy = pulled.result(), self._copy[: len(rows)]
        copy[:, :dim] = deltas
        loss: float = kernel.descend(copy, sources, targets, pool, self._negatives, *rates)
        # An input is multiplied with targets, most of them negatives, and an output with sources.
        partners = [copy[ids[:PARTNER_SAMPLE], :dim] for ids in (pool, sources)[:order]]
        if not all(np.abs(some).max() < _DIVERGED for some in partners):
            self.matrix.clock()
            return math.nan
        directions, curvatures = map(np.stack, zip(*map(main_directions, partners), strict=True))
        if order == 1:
            curvatures += first_order_curvature(partners[0])
        sides = rows % np.uint32(order)
        scales = damping_factors(own, others, curvatures.take(sides, axis=0))
        kernel.to_deltas(copy, deltas, sides, directions, scales)
        self.matrix.push_async(rows, deltas)
        self.matrix.clock()
        return loss
