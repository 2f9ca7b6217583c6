"""The `linalg` job. Rank 0 alone reads the operand, and sends each rank what it needs of it."""

from typing import Any

import numpy as np

from plait.algorithms.linalg.operands import read_operand
from plait.algorithms.linalg.params import AGGREGATES, LinalgParams, Uploaded
from plait.arrays import dense
from plait.errors import InputError
from plait.federation import DesignMatrix, FederatedMatrix
from plait.task import Task, algorithm

MAX_RESULT_CELLS = 10_000_000


def _discloses(params: LinalgParams) -> str | None:
    if params.op in ("left_multiply", "right_multiply"):
        return "a product with a chosen operand"
    return "minima and maxima" if params.op in ("min", "max") else None


@algorithm("linalg", params=LinalgParams, discloses=_discloses)
def linalg(task: Task, params: LinalgParams) -> dict[str, Any]:
    """Sums, moments, covariances and matrix products of the pooled table."""
    x = task.data.where(params.where).matrix(
        params.columns,
        missing=params.missing,
        key=params.key,
        weights=params.weights,
        label=params.y,
    )
    if x.encoding.label and x.encoding.label.levels is not None:
        raise InputError(f"`y` must be a number, and {params.y!r} is not")
    value = _product(task, params, x) if params.operand else _summary(task, params, x)
    value = value.collect() if isinstance(value, FederatedMatrix) else value
    return {"value": dense(value), "columns": x.names, "n": x.shape[0], "warnings": x.warnings}


def _summary(task: Task, params: LinalgParams, x: DesignMatrix) -> Any:
    if params.op == "var":
        return x.var(params.axis, params.ddof)
    if params.op in AGGREGATES:
        return getattr(x, params.op)(params.axis)
    by_columns = task.data.axis == "columns" and params.op == "tsmm"
    side = x.T if (by_columns if params.transposed is None else params.transposed) else x
    _check_size(side.shape[1] ** 2)
    return x.cov(params.ddof) if params.op == "cov" else side.T @ side


def _product(task: Task, params: LinalgParams, x: DesignMatrix) -> Any:
    operand = _operand(task, params) if task.rank == 0 else None
    shape = tuple(task.data.broadcast("the operand's shape", getattr(operand, "shape", None)))
    on_left = params.op == "left_multiply"
    inner, outer = x.shape if on_left else x.shape[::-1]
    if shape[-1 if on_left else 0] != inner:
        needed = "numbers" if len(shape) == 1 else "columns" if on_left else "rows"
        raise InputError(
            f"{params.op} of a matrix of shape {x.shape} needs an operand with {inner} {needed}, "
            f"not one of shape {shape}"
        )
    _check_size((inner if params.op == "mmchain" else outer) * int(np.prod(shape)) // inner)
    by_rows = task.data.axis == "rows"
    if params.op == "mmchain":
        weights, y = (x.like(v) if by_rows and v is not None else v for v in (x.weights, x.label))
        return x.mmchain(x.broadcast(operand), weights, y)
    if on_left != by_rows:
        whole = x.broadcast(operand)
        return whole @ x if on_left else x @ whole
    mine = x.broadcast_sliced(operand, transposed=True)
    return task.data.sum(dense(mine @ x.local if on_left else x.local @ mine))


def _operand(task: Task, params: LinalgParams) -> Any:
    if not isinstance(params.operand, Uploaded):
        return np.array(params.operand, dtype=np.float64)
    with task.input(params.operand.file) as source:
        return read_operand(source, params.operand.file)


def _check_size(cells: int) -> None:
    if cells > MAX_RESULT_CELLS:
        raise InputError(
            f"the result would hold {cells:,} numbers; the limit is {MAX_RESULT_CELLS:,}"
        )
