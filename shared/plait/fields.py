"""Pydantic types for an algorithm's params. They check all that can be checked without data.

class RidgeParams(Params):
    features: Names = None
    where: Where = None
"""

import re
from collections import Counter
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from plait.formula.expression import parse_expression
from plait.formula.terms import parse_factor, parse_formula
from plait.readers.names import fold
from plait.spec.strict import StrictModel as Params
from plait.spec.strict import listed

__all__ = [
    "By",
    "Categorical",
    "ColumnOrExpression",
    "Missing",
    "ModelFormula",
    "Names",
    "Params",
    "Where",
    "check_label",
    "listed",
]


def _is_a_condition(where: str | None) -> str | None:
    if where is not None:
        parse_expression(where, "condition")
    return where


def _has_a_response(formula: str) -> str:
    if parse_formula(formula).response is None:
        raise ValueError("bad formula: it needs a response before the ~")
    return formula


def _is_a_name_or_an_expression(text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"[^()`'\"]+|[^()]+ \([^()]*\)", text):
        parse_expression(text)
    return text


def _is_a_grouping(text: str | None) -> str | None:
    is_call = text is not None and re.match(r"\s*[\w.]+\(", text) and parse_factor(text)
    return text if is_call else _is_a_name_or_an_expression(text)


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
ModelFormula = Annotated[str, AfterValidator(_has_a_response)]
ColumnOrExpression = Annotated[str | None, AfterValidator(_is_a_name_or_an_expression)]
By = Annotated[
    str | None,
    AfterValidator(_is_a_grouping),
    Field(description="Also fit the model to each level of this column or expression, or `site`."),
]
Names = Annotated[list[str] | None, Field(min_length=1), AfterValidator(_has_no_repeats)]
Categorical = Annotated[tuple[str, ...], Field(description="Columns of numbers that are codes.")]
Missing = Annotated[
    Literal["drop", "impute", "error"],
    Field(description="Drop a row that lacks a value, impute the pooled mean or mode, or fail."),
]


def check_label(label: str, features: list[str] | None) -> None:
    """For a validator: refuse a label that is also a feature."""
    if fold(label) in map(fold, features or ()):
        raise ValueError(f"the label {label!r} is among the features")
