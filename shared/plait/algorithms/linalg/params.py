"""What an analyst asks of `linalg`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from plait.algorithms.common.params import Where
from plait.spec.strict import StrictModel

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


class Uploaded(StrictModel):
    file: str = Field(description="An uploaded .npy, SciPy sparse .npz, CSV or JSON file.")


class LinalgParams(StrictModel):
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
