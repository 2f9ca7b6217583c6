"""Rows as dense or sparse points, centred so that values far from zero keep their precision."""

from typing import Any

import numpy as np
from pydantic import Field
from scipy import sparse

from plait import Task
from plait.arrays import Floats, is_sparse
from plait.errors import DataError, InputError
from plait.federation import DesignMatrix, Encoding
from plait.fields import Categorical, Missing, Names, Params, Where


class PointParams(Params):
    """The parameters that make a table's rows into points."""

    columns: Names = Field(None, description="By default all. Text gets a column for each level.")
    scale: bool = Field(False, description="Divide each column by its standard deviation.")
    categorical: Categorical = ()
    missing: Missing = "drop"
    where: Where = None


def read_points(task: Task, params: PointParams) -> DesignMatrix:
    """The rows as points. Sparse ones are not centred, since that would fill in their zeros."""
    table = task.data.where(params.where)
    if table.axis != "rows":
        raise InputError("this algorithm needs a dataset that is split by rows")
    with np.errstate(over="ignore", invalid="ignore"):
        return table.matrix(
            params.columns,
            categorical=params.categorical,
            missing=params.missing,
            center=not table.columns.is_sparse,
            scale=params.scale,
        )


def to_encoded(points: Floats, encoding: Encoding) -> Floats:
    """Centre and scale points that are in the table's units, as the encoding does."""
    return np.asarray((points - np.array(encoding.center or 0)) / np.array(encoding.scale or 1))


def from_encoded(points: Floats, encoding: Encoding) -> Floats:
    return np.asarray(points * np.array(encoding.scale or 1) + np.array(encoding.center or 0))


def squared_norms(x: Any) -> Floats:
    """The squared length of each row of a dense or sparse block."""
    return np.asarray(x.multiply(x).sum(axis=1) if is_sparse(x) else np.einsum("ij,ij->i", x, x))


def large_offsets(mean: Floats, variance: Floats) -> Floats:
    """Each mean that is far larger than its column's spread, else 0. Such a column is dense."""
    return np.where(mean**2 > 100 * variance, mean, 0)


def subtract(x: Any, shift: Floats) -> Any:
    """Subtract `shift` from each row of a sparse block. Only the shifted columns become dense."""
    if not shift.any():
        return x
    return x - sparse.csr_array(np.ones((x.shape[0], 1))) @ sparse.csr_array(shift[None, :])


def recenter(x: Any, points: Floats) -> tuple[Any, Floats]:
    """Shift a sparse block's dense columns towards zero, for precision, and `points` with it."""
    if not is_sparse(x):
        return x, points
    is_filled = 2 * np.bincount(x.indices, minlength=x.shape[1]) > x.shape[0]
    shift = np.where(is_filled, points.mean(axis=0), 0)
    return subtract(x, shift), points - shift


def require_finite(values: Floats, design: DesignMatrix) -> None:
    """Refuse a column whose figure, such as its variance, has overflowed."""
    if not (finite := np.isfinite(values)).all():
        raise DataError(f"{design.names[int(finite.argmin())]!r} has values too large to square")
