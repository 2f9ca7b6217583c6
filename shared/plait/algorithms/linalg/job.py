"""The `linalg` job. Rank 0 alone reads the operand, and sends each rank the part that it needs."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from plait import Task, algorithm
from plait.algorithms.linalg.operands import read_operand
from plait.arrays import dense
from plait.errors import InputError
from plait.federation import DesignMatrix, FederatedMatrix
from plait.fields import Params, Where

AGGREGATES = ("sum", "mean", "var", "min", "max")
_PRODUCTS = ("mmchain", "left_multiply", "right_multiply")
_USED_BY = {
    "operand": _PRODUCTS,
    "axis": AGGREGATES,
    "ddof": ("var", "cov"),
    "transposed": ("tsmm",),
    "weights": ("mmchain",),
    "y": ("mmchain",),
}
MAX_RESULT_CELLS = 10_000_000


class Uploaded(Params):
    file: str = Field(description="An uploaded .npy, SciPy sparse .npz, CSV or JSON file.")


class LinalgParams(Params):
    op: Literal[
        "sum",
        "mean",
        "var",
        "min",
        "max",
        "cov",
        "tsmm",
        "mmchain",
        "left_multiply",
        "right_multiply",
    ]
    columns: list[str] | None = Field(None, min_length=1, description="By default, all.")
    operand: list[float] | list[list[float]] | Uploaded | None = None
    where: Where = None
    missing: Literal["error", "drop", "impute"] = "error"
    key: str | None = Field(None, description="A column to compare between parts of columns.")
    axis: Literal[0] | None = Field(0, description="0 for a value a column, null for one in all.")
    ddof: int = Field(1, ge=0, description="Variances divide by the count less this.")
    transposed: bool | None = Field(
        None, description="XX' in place of X'X. By default, if the dataset is split by columns."
    )
    weights: str | None = Field(None, description="The column w of X'(w * (Xv - y)).")
    y: str | None = Field(None, description="The column y of X'(w * (Xv - y)).")

    @model_validator(mode="after")
    def _suits_the_operation(self) -> Self:
        for name, operations in _USED_BY.items():
            is_given = getattr(self, name) != type(self).model_fields[name].default
            if is_given and self.op not in operations:
                raise ValueError(f"`{name}` is for {', '.join(operations)}, and not for {self.op}")
        if self.op in _PRODUCTS and not self.operand:
            raise ValueError(
                f"{self.op} needs an `operand`: numbers, rows of them or {{file: NAME}}"
            )
        rows = self.operand if isinstance(self.operand, list) else []
        if len({len(row) for row in rows if isinstance(row, list)}) > 1:
            raise ValueError("the operand has rows of different lengths")
        return self


def _discloses(params: LinalgParams) -> str | None:
    if params.op in ("left_multiply", "right_multiply"):
        return "a product with a chosen operand"
    return "minima and maxima" if params.op in ("min", "max") else None


@algorithm("linalg", params=LinalgParams, discloses=_discloses, secure=True)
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
