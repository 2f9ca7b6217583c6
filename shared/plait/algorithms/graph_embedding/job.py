"""The job: agree on the graph, train each order side by side, and write the vectors out."""

import math
import time
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from plait import Task, algorithm
from plait.algorithms.graph_embedding.graph import agree_on_graph
from plait.algorithms.graph_embedding.plan import make_plan
from plait.errors import InputError
from plait.fields import Params

_HISTORY_POINTS = 20


class GraphEmbeddingParams(Params):
    order: Literal[1, 2, "both"] = Field(
        2,
        description="1 places neighbours close, 2 nodes with like neighbours; both joins the two.",
    )
    dim: int = Field(128, ge=1, le=2048, description="The length of a vector; both halves it.")
    negatives: int = Field(5, ge=1, le=100, description="Negative samples for each edge drawn.")
    samples: int | None = Field(
        None,
        ge=1,
        le=10**14,
        description="Edges drawn for each order. By default 100 an edge or 1,000 a node, if more.",
    )
    learning_rate: float = Field(0.025, gt=0, description="The rate at first; it falls linearly.")
    directed: bool = Field(False, description="Whether an edge leads only from source to target.")
    weighted: bool = Field(True, description="Whether to use the weights, where there are any.")

    @model_validator(mode="after")
    def _check_halves(self) -> Self:
        if self.order == "both" and self.dim < 2:
            raise ValueError("order `both` needs a `dim` of at least 2")
        return self

    @property
    def dims(self) -> dict[int, int]:
        """The length of each order's vectors."""
        if self.order == "both":
            return {1: self.dim // 2, 2: self.dim - self.dim // 2}
        return {self.order: self.dim}


def _refuse_divergence(numbers: Sequence[float], params: GraphEmbeddingParams) -> None:
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"training diverged; use a `learning_rate` below {params.learning_rate:g}")


@algorithm("graph_embedding", params=GraphEmbeddingParams, discloses="node ids", secure=False)
def graph_embedding(task: Task, params: GraphEmbeddingParams) -> dict[str, Any]:
    """A vector for each node of a graph, by LINE."""
    # Imported late, so that only a task that trains loads the compiled loops.
    from plait.algorithms.graph_embedding.export import export
    from plait.algorithms.graph_embedding.line import LineModel

    if task.data.axis != "rows":
        raise InputError("graph_embedding needs whole edges in each part, so `axis` must be rows")
    graph = agree_on_graph(task, params.weighted, params.directed)
    nodes = len(graph.ids)
    samples = params.samples or max(100 * graph.edges, 1000 * nodes)
    dim = max(params.dims.values())
    plan = make_plan(samples, graph.shares, nodes, dim=dim, learning_rate=params.learning_rate)
    lines = [LineModel(task, graph, *shape, params.negatives) for shape in params.dims.items()]
    points = min(_HISTORY_POINTS, plan.steps)
    matrices = {line.matrix.name: line.matrix for line in lines}
    state = task.state(losses=np.zeros(points), counts=np.zeros(points, np.int64), **matrices)
    began, drawn = time.monotonic(), 0
    for step in task.steps(plan.steps):
        if step == 0:  # not in set-up, or a restore would hold the vectors twice
            for line in lines:
                line.start(task.seed)
        own = sum(line.step(plan, step, task.rng) for line in lines)
        loss, count = float(task.data.sum(own)), sum(plan.samples(step)) * len(lines)
        _refuse_divergence([loss], params)
        state.losses[step * points // plan.steps] += loss
        state.counts[step * points // plan.steps] += count
        drawn += count
        task.report(loss=loss / count, samples_per_second=drawn / (time.monotonic() - began))
    for matrix in matrices.values():
        matrix.flush()
    if task.rank == 0:
        _refuse_divergence([matrix.get("abs_max") for matrix in matrices.values()], params)
        export(task, graph.ids, lines)
    for matrix in matrices.values():
        matrix.close()
    history = state.losses / state.counts
    return {
        "nodes": nodes,
        "edges": graph.edges,
        "order": params.order,
        "dim": params.dim,
        "samples": samples,
        "loss": history[-1],
        "loss_history": history,
    }
