"""The `kmeans` job: choose the first centres, run Lloyd's iterations, and report."""

from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from plait import Task, algorithm
from plait.algorithms.common.coordinates import (
    PointParams,
    from_encoded,
    large_offsets,
    read_points,
    recenter,
    require_finite,
    subtract,
    to_encoded,
)
from plait.algorithms.common.reporting import account, stored_encoding
from plait.algorithms.kmeans.clusters import (
    DRAWN_ROWS,
    Clusters,
    PlusPlusStart,
    PooledPoints,
    SplitStart,
)
from plait.algorithms.kmeans.geometry import assign, distances_to_own
from plait.arrays import Floats
from plait.errors import InputError
from plait.federation import DesignMatrix
from plait.fields import listed
from plait.predict import Model, Outputs, Rows

_PLUS_PLUS = ("k-means++", "kmeans++")
_MAX_CELLS = 1 << 26


class KmeansParams(PointParams):
    k: int = Field(ge=1, le=100_000, description="The number of clusters.")
    init: Literal["auto", "k-means++", "kmeans++", "split"] | list[list[float]] = Field(
        "auto",
        description="A method, or the first centres. `auto` is k-means++ if every site lets rows "
        "out, and otherwise `split`, which shows no row.",
    )
    max_iter: int = Field(300, ge=1, description="The most iterations to take.")
    tol: float = Field(
        0, ge=0, description="Stop at a squared movement of this share of a column's mean variance."
    )

    @model_validator(mode="after")
    def _has_a_center_for_each_cluster(self) -> Self:
        if isinstance(self.init, list) and len(self.init) != self.k:
            raise ValueError(f"`init` has {len(self.init)} centres, and `k` is {self.k}")
        return self


def _discloses(params: KmeansParams) -> str | None:
    return DRAWN_ROWS if params.init in _PLUS_PLUS else None


def nearest_center(model: Model, rows: Rows) -> Outputs:
    """Each row's cluster, and its distance from the centre."""
    x, centers = recenter(rows.x, to_encoded(np.array(model.result["centers"]), model.encoding))
    labels, _ = assign(x, centers)
    return {"predictions": labels, "distances": np.sqrt(distances_to_own(x, centers, labels))}


@algorithm("kmeans", params=KmeansParams, predict=nearest_center, discloses=_discloses, secure=True)
def kmeans(task: Task, params: KmeansParams) -> dict[str, Any]:
    """Group the pooled rows into k clusters, each around its mean."""
    design = read_points(task, params)
    first, method = _given_centers(params, design), _choose_start(task, params)
    tolerance, origin = 0.0, np.zeros(design.shape[1])
    if params.tol or design.encoding.sparse:
        with np.errstate(over="ignore", invalid="ignore"):
            moments = design.moments()
            require_finite(moments.m2 + moments.mean**2, design)
        tolerance = params.tol * float(moments.variance().mean())
        if design.encoding.sparse:
            origin = large_offsets(moments.mean, moments.variance())
    points = PooledPoints(task, subtract(design.local, origin))
    start = PlusPlusStart(task, points.x, params.k) if method in _PLUS_PLUS else SplitStart(points)

    state = task.state(centers=first - origin, iterations=0)
    for _ in task.steps():
        if len(state.centers) < params.k:
            state.centers = start.extend(state.centers)
            continue
        moved = points.clusters(state.centers).means
        movement = float(np.sum((moved - state.centers) ** 2))
        state.centers, state.iterations = moved, state.iterations + 1
        task.report(movement=movement)
        if (converged := movement <= tolerance) or state.iterations == params.max_iter:
            break

    clusters, inertia = points.fit(state.centers)
    withheld = design.shape[0] - int(clusters.counts.sum())
    return {
        "columns": design.names,
        "centers": from_encoded(state.centers + origin, design.encoding),
        "counts": clusters.counts,
        "inertia": inertia,
        "init": method,
        "iterations": state.iterations,
        "converged": converged,
        "withheld": withheld,
        **account(task, design, list(_warnings(params, clusters, converged, withheld))),
        **stored_encoding(design),
    }


def _choose_start(task: Task, params: KmeansParams) -> str:
    if isinstance(params.init, list):
        return "given"
    if params.init == "auto":
        return "split" if task.data.any(not task.data.policy.row_level) else "k-means++"
    return "k-means++" if params.init in _PLUS_PLUS else params.init


def _given_centers(params: KmeansParams, design: DesignMatrix) -> Floats:
    """Check the size of the job, and return the centres that `init` lists, if any."""
    rows, width = design.shape
    if params.k > rows:
        raise InputError(f"`k` is {params.k}, and there are only {rows:,} rows")
    if params.k * width > _MAX_CELLS:
        raise InputError(f"{params.k:,} centres of {width:,} columns pass {_MAX_CELLS:,} numbers")
    if not isinstance(params.init, list):
        return np.empty((0, width))
    if any(len(center) != width for center in params.init):
        raise InputError(f"each centre of `init` needs {width} numbers, for {listed(design.names)}")
    if np.abs(centers := to_encoded(np.array(params.init), design.encoding)).max() > 1e150:
        raise InputError("`init` has values too large to square")
    return centers


def _warnings(
    params: KmeansParams, clusters: Clusters, converged: bool, withheld: int
) -> Iterator[str]:
    if not converged:
        yield f"the centres were still moving after {params.max_iter} iterations; see `max_iter`"
    if empty := int(np.sum(clusters.counts == 0)):
        yield f"{empty} cluster(s) have no rows to show, and keep the centre that they last had"
    if withheld:
        yield (
            f"{withheld:,} rows are in neither `centers` nor `counts`, because some cluster has "
            "fewer rows than a site's policy rule `min_level_count` lets out"
        )
