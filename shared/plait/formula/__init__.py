"""Formulas and expressions: parsed against an allow-list, and evaluated over whole columns."""

from collections.abc import Mapping

from plait.formula.evaluate import type_of
from plait.formula.expression import Scanner, parse_expression, read_expression
from plait.formula.terms import parse_formula
from plait.spec.read import ColumnType

__all__ = ["Scanner", "expression_type", "parse_formula", "read_expression"]


def expression_type(source: str, types: Mapping[str, ColumnType]) -> ColumnType:
    """The type of an expression over columns of these types: "boolean" for `age > 50`."""
    return type_of(parse_expression(source), types)
