"""The parameters by which several algorithms choose rows and columns."""

from collections import Counter
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from plait.formula.expression import parse_expression
from plait.readers.names import fold


def _is_a_condition(where: str | None) -> str | None:
    if where is not None:
        parse_expression(where, "condition")
    return where


def _has_no_repeats(names: list[str] | None) -> list[str] | None:
    for name, count in Counter(fold(name) for name in names or ()).items():
        if count > 1:
            raise ValueError(f"{name!r} is given twice")
    return names


Where = Annotated[
    str | None,
    AfterValidator(_is_a_condition),
    Field(description="The condition that rows must meet."),
]
Names = Annotated[list[str] | None, Field(min_length=1), AfterValidator(_has_no_repeats)]
Categorical = Annotated[tuple[str, ...], Field(description="Columns of numbers that are codes.")]
Missing = Annotated[
    Literal["drop", "impute", "error"],
    Field(description="Drop a row that lacks a value, impute the pooled mean or mode, or fail."),
]


def check_label(label: str, features: list[str] | None) -> None:
    if fold(label) in map(fold, features or ()):
        raise ValueError(f"the label {label!r} is among the features")
