"""The graph as one task knows it: its own edges, and every node's number and degree.

Nodes are numbered in the order of their ids, which does not depend on how the edges are spread.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait import Task
from plait.errors import DataError

_MIN_NODES = 3


@dataclass(frozen=True)
class Graph:
    """Degrees and shares are fractions of the whole graph's weight."""

    ids: pl.Series
    edges: int
    directed: bool
    degrees: NDArray[np.float64]  # row 0 as a source, row 1 as a target
    shares: NDArray[np.float64]  # of each part
    own_ends: NDArray[np.uint32]  # this part's sources and targets
    own_degrees: NDArray[np.float64]
    bounds: NDArray[np.float64]  # the running sum of this part's weights; empty if all are 1

    def draw_edges(self, rng: np.random.Generator, count: int) -> NDArray[np.uint32]:
        """Sources and targets of this part's edges, drawn by weight, in random order."""
        from plait.algorithms.graph_embedding.kernel import draw, ends_of

        picks = draw(rng, count, self.own_ends.shape[1], self.bounds)
        return ends_of(rng, self.own_ends, picks, self.directed)


def _all_ids(task: Task, own: pl.Series) -> pl.Series:
    ids = pl.Series("node", [], pl.String)
    for rank in range(task.size):
        text = own.str.join("\n").item().encode() if rank == task.rank else b""
        sent = task.data.broadcast("node ids", np.frombuffer(text, np.uint8), rank, row_level=True)
        if text := sent.tobytes():
            theirs = pl.Series("node", [text.decode()]).str.split("\n")[0]
            ids = pl.concat([ids, theirs]).unique()
    return ids.sort()


def agree_on_graph(task: Task, weighted: bool, directed: bool) -> Graph:
    data, edges = task.data, task.data.edges(weighted=weighted)

    def refusal(problem: str) -> DataError:
        files = "; ".join(dict.fromkeys(data.reveal("the names of the files", edges.where)))
        return DataError(f"{files}: the graph {problem}")

    ids, count = _all_ids(task, edges.nodes), len(edges.sources)
    heaviest = data.maximum(float(count > 0) if edges.weights is None else edges.weights.max())
    if not heaviest:
        raise refusal("has only edges of weight 0" if ids.len() else "is empty")
    numbers = ids.is_in(edges.nodes.implode()).arg_true().to_numpy()  # both are sorted
    ends = np.stack([numbers[edges.sources], numbers[edges.targets]])
    # In units of the heaviest edge, no sum overflows.
    weights = None if edges.weights is None else edges.weights / heaviest
    own = np.array([np.bincount(end, weights, len(ids)) for end in ends], np.float64)
    if weights is None and count:
        own /= heaviest
    totals = np.array(data.reveal("each part's total edge weight", float(own[0].sum())))
    own /= totals.sum()
    if not directed:
        own[:] = own.mean(axis=0)
    degrees = data.sum(own)
    if np.count_nonzero(degrees.sum(axis=0)) < _MIN_NODES:
        raise refusal(
            f"is too small to sample; it takes {_MIN_NODES} nodes with edges of some weight, so "
            "that one is left to be a negative"
        )
    bounds = np.empty(0) if weights is None else np.cumsum(weights)
    shares = totals / totals.sum()
    return Graph(ids, int(data.sum(count)), directed, degrees, shares, ends, own, bounds)
