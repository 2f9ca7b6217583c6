"""Principal components, from the eigenvectors of the pooled covariance matrix."""

from typing import Any

import numpy as np
from pydantic import Field
from scipy import linalg

from plait import Task, algorithm
from plait.algorithms.common.coordinates import (
    PointParams,
    from_encoded,
    read_points,
    recenter,
    require_finite,
    squared_norms,
    to_encoded,
)
from plait.algorithms.common.reporting import account, stored_encoding
from plait.arrays import Floats, is_sparse
from plait.errors import DataError, InputError
from plait.predict import Model, Outputs, Rows

MAX_COLUMNS = 5_000
# Entries this close in size count as equal, so that a sign does not depend on rounding.
_TIE = 1e-8


class PcaParams(PointParams):
    n_components: int | None = Field(None, ge=1, description="By default all that there are.")


def project(model: Model, rows: Rows) -> Outputs:
    """Each row's coordinates, and its distance from the space that the components span."""
    components = np.array(model.result["components"])
    x, (mean,) = recenter(rows.x, to_encoded(np.array([model.result["mean"]]), model.encoding))
    scores = x @ components.T - components @ mean
    if is_sparse(x):
        lengths = squared_norms(x) - 2 * (x @ mean) + mean @ mean
        unexplained = np.maximum(lengths - squared_norms(scores), 0)
    else:
        unexplained = squared_norms(x - mean - scores @ components)
    return {"predictions": scores, "residuals": np.sqrt(unexplained)}


@algorithm("pca", params=PcaParams, predict=project, secure=True)
def pca(task: Task, params: PcaParams) -> dict[str, Any]:
    """Find the directions in which the pooled rows vary most."""
    design = read_points(task, params)
    rows, width = design.shape
    wanted = params.n_components or min(rows, width)
    if rows < 2:
        raise DataError("`pca` needs at least two rows")
    if width > MAX_COLUMNS:
        raise InputError(f"`pca` takes up to {MAX_COLUMNS:,} columns, and here are {width:,}")
    if wanted > min(rows, width):
        raise InputError(
            f"`n_components` is {wanted}, but {rows:,} rows of {width:,} columns have only "
            f"{min(rows, width):,} components"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        moments = design.moments(cross=True)
    covariance = moments.variance(ddof=1)
    require_finite(covariance.diagonal(), design)
    if task.rank != 0:
        return {}

    values, vectors = linalg.eigh(covariance, subset_by_index=(width - wanted, width - 1))
    variances, total = np.maximum(values[::-1], 0), covariance.trace()
    zeros = int(np.sum(variances <= width * np.finfo(float).eps * variances[0]))
    warnings = [f"the last {zeros} component(s) explain nothing, to rounding"] if zeros else []
    mean = from_encoded(moments.mean, design.encoding)
    rounding = 4 * np.finfo(float).eps * np.abs(mean) / np.array(design.encoding.scale or 1)
    if (np.sqrt(covariance.diagonal()) <= rounding).all():
        total = np.nan
        warnings = ["no column varies, to rounding, so there is no variance to explain"]
    return {
        "columns": design.names,
        "components": _with_fixed_signs(vectors.T[::-1]),
        "explained_variance": variances,
        "explained_variance_ratio": variances / total,
        "mean": mean,
        "scale": design.encoding.scale,
        **account(task, design, warnings),
        **stored_encoding(design),
    }


def _with_fixed_signs(components: Floats) -> Floats:
    """Make each component's largest entry positive; of several that tie, the first."""
    sizes = np.abs(components)
    leading = np.argmax(sizes >= (1 - _TIE) * sizes.max(axis=1, keepdims=True), axis=1)
    signs = np.sign(components[np.arange(len(components)), leading])
    return np.asarray(components * signs[:, None] + 0.0)
