"""The request that applies a finished job's model."""

from typing import Literal

from pydantic import Field

from plait.spec.strict import StrictModel

MAX_ROWS = 10_000

Cell = bool | int | float | str | None


class PredictRequest(StrictModel):
    """Rows by column name, or as lists in the order in which the model uses its columns."""

    rows: list[dict[str, Cell] | list[Cell]] = Field(max_length=MAX_ROWS)
    unknown: Literal["error", "ignore"] = Field(
        "error", description="What to do with a level that the model has not seen."
    )
