"""Formulas and expressions: parsed against an allow-list, and evaluated over whole columns."""

from collections.abc import Mapping

from plait.formula.evaluate import type_of
from plait.formula.expression import parse_expression
from plait.spec.read import ColumnType

__all__ = ["expression_type"]


def expression_type(source: str, types: Mapping[str, ColumnType]) -> ColumnType:
    """The type of an expression over columns of these types: "boolean" for `age > 50`."""
    return type_of(parse_expression(source), types)
