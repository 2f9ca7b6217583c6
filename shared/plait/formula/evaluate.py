"""The type and the value of an expression, over whole columns.

Numbers and truth values are float64 arrays with NaN for missing; text is a Polars series. What
depends on a missing value is missing, as in SQL and R: `x > 0` is then neither true nor false,
though `x > 0 or true` is true.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from operator import eq, ge, gt, le, lt, ne
from typing import Any

import numpy as np
import polars as pl

from plait.arrays import Floats, Mask
from plait.errors import InputError
from plait.formula.expression import COMPARISONS, DATE_FUNCTIONS, Call, Constant, Expression, Name
from plait.formula.functions import IMPLEMENTATIONS
from plait.spec.read import ColumnType

Values = Floats | pl.Series

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%": np.mod,
    "negative": np.negative,
    "pmin": np.minimum,
    "pmax": np.maximum,
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt")},
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "sin", "cos")},
    "**": lambda x, y: np.where(np.isnan(x) | np.isnan(y), np.nan, x**y),
    "not": lambda x: 1 - x,
    "and": lambda x, y: np.where((x == 0) | (y == 0), 0.0, x * y),
    "or": lambda x, y: np.where((x == 1) | (y == 1), 1.0, x + y),
}
_COMPARE = {"==": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NUMBERS_AS_DATES = (
    "; that column is empty or holds numbers. For dates such as 20240131, set `types` to date and "
    "`date_format` to '%Y%m%d'. A spreadsheet's serial numbers must be saved as dates"
)


def type_of(expression: Expression, types: Mapping[str, ColumnType]) -> ColumnType:
    """Check an expression against its columns' types. Dates count as text."""
    if isinstance(expression, Name):
        return "text" if types[expression.name] == "date" else types[expression.name]
    if isinstance(expression, Constant):
        value = expression.value
        return "text" if isinstance(value, str) else "boolean" if type(value) is bool else "number"
    function = expression.function
    typed = [(argument, type_of(argument, types)) for argument in expression.arguments]
    if function in (*DATE_FUNCTIONS, "lower", "starts_with"):
        return _type_from_text(function, typed)
    if function in ("and", "or", "not", "ifelse"):
        for argument, kind in typed[:1] if function == "ifelse" else typed:
            if kind != "boolean":
                found = _describe(argument, kind)
                raise InputError(f"`{function}` needs a condition such as x > 0, not {found}")
        if function != "ifelse":
            return "boolean"
        typed = typed[1:]
    text = [_describe(*pair) for pair in typed if pair[1] == "text"]
    if function in (*COMPARISONS, "in", "ifelse", "coalesce", "is_missing"):
        if text and (others := [_describe(*pair) for pair in typed if pair[1] != "text"]):
            problem = f"`{function}` cannot mix {text[0]} with {others[0]}"
            if any(isinstance(a, Constant) and _DATE.match(str(a.value)) for a, _ in typed):
                problem += _NUMBERS_AS_DATES
            raise InputError(problem)
        if function not in ("ifelse", "coalesce"):
            return "boolean"
        return typed[0][1] if len({kind for _, kind in typed}) == 1 else "number"
    if text:
        raise InputError(f"`{function}` needs numbers, not {text[0]}")
    return "text" if function == "cut" else "number"


def _type_from_text(function: str, typed: list[tuple[Expression, ColumnType]]) -> ColumnType:
    for argument, kind in typed:
        found = _describe(argument, kind)
        if function not in DATE_FUNCTIONS and kind != "text":
            raise InputError(f"`{function}` needs text, not {found}; `types` can make codes text")
        if kind != "text":
            hint = _NUMBERS_AS_DATES if isinstance(argument, Name) else "; write '2024-01-31'"
            raise InputError(f"`{function}` needs dates, not {found}{hint}")
        if function in DATE_FUNCTIONS and any(isinstance(b, Call) for b in branches(argument)):
            raise InputError(f"`{function}` needs dates, not the result of lower() or cut()")
    types: dict[str, ColumnType] = {"lower": "text", "starts_with": "boolean"}
    return types.get(function, "number")


def branches(expression: Expression) -> Iterator[Expression]:
    """What an expression may evaluate to: itself, or the choices of its `ifelse` or `coalesce`."""
    if isinstance(expression, Call) and expression.function in ("ifelse", "coalesce"):
        for branch in expression.arguments[expression.function == "ifelse" :]:
            yield from branches(branch)
    else:
        yield expression


def evaluate(expression: Expression, columns: Mapping[str, Values], rows: int) -> Values:
    """The values of a checked expression. A plain column is not copied."""
    with np.errstate(all="ignore"):
        values: Values = _evaluate(expression, columns)
    if len(values) == rows:
        return values
    if isinstance(values, pl.Series):
        return pl.repeat(values[0], rows, dtype=pl.String, eager=True)
    return np.full(rows, values[0])


def values_of(series: pl.Series) -> Values:
    """Text as it is, and numbers as an array that must not be changed."""
    if series.dtype == pl.String:
        return series
    chunks = series.cast(pl.Float64).get_chunks()
    if len(chunks) == 1 and not series.has_nulls():
        return chunks[0].to_numpy()
    # A copy is NumPy's, which returns freed memory to the system, unlike Polars.
    return np.concatenate([np.empty(0), *(chunk.to_numpy() for chunk in chunks)])


def is_missing(values: Values) -> Mask:
    return values.is_null().to_numpy() if isinstance(values, pl.Series) else np.isnan(values)


def take(values: Values, kept: Mask) -> Values:
    return values.filter(pl.Series(kept)) if isinstance(values, pl.Series) else values[kept]


def _describe(expression: Expression, kind: ColumnType) -> str:
    if isinstance(expression, Name):
        return f"the {kind} column {expression.name!r}"
    return f"a {kind} value"


def _evaluate(expression: Expression, columns: Mapping[str, Values]) -> Any:
    """A constant is an array of length 1, which broadcasts against a column."""
    if isinstance(expression, Name):
        return columns[expression.name]
    if isinstance(expression, Constant):
        value = expression.value
        return pl.Series([value]) if isinstance(value, str) else np.array([float(value)])
    if expression.function == "in":
        return _is_member(expression, columns)
    arguments = [_evaluate(argument, columns) for argument in expression.arguments]
    if expression.function in _COMPARE:
        left, right = arguments
        return _as_condition(_COMPARE[expression.function](left, right), left, right)
    if expression.function == "is_missing":
        return is_missing(arguments[0]).astype(np.float64)
    if expression.function == "day":  # No user writes this: it drops the time from a date.
        return arguments[0].str.replace(r"^(\d{4}-\d\d-\d\d) .*", "$1")
    if expression.function == "ifelse":
        return _if_else(*arguments)
    return (IMPLEMENTATIONS.get(expression.function) or _ARITHMETIC[expression.function])(
        *arguments
    )


def _as_condition(answer: Any, *operands: Any) -> Any:
    if isinstance(answer, pl.Series):
        return values_of(answer)
    return np.where(np.isnan(operands[0]) | np.isnan(operands[-1]), np.nan, answer)


def _is_member(call: Call, columns: Mapping[str, Values]) -> Any:
    values = _evaluate(call.arguments[0], columns)
    members = [member.value for member in call.arguments[1:] if isinstance(member, Constant)]
    found = values.is_in(members) if isinstance(values, pl.Series) else np.isin(values, members)
    return _as_condition(found, values)


def _if_else(condition: Floats, yes: Any, no: Any) -> Any:
    if not isinstance(yes, pl.Series):
        return np.where(condition == 1, yes, np.where(condition == 0, no, np.nan))
    choices = pl.concat([yes, no, pl.Series([None], dtype=pl.String)])
    ours, theirs = np.arange(len(yes)), len(yes) + np.arange(len(no))
    return choices.gather(np.select([condition == 1, condition == 0], [ours, theirs], -1))
