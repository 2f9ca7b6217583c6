"""Comparisons of text: which of them compare dates, and which are probably mistakes.

A column is read as dates if a function of dates takes it, if it meets a date literal, or if it
meets another column and either of the two holds dates. Its cells and the literals then get the
standard spelling of dates, in which text sorts by time. A literal without a time is its whole day.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from plait.errors import InputError
from plait.federation.pooling.gate import Gate
from plait.formula.evaluate import Values, branches
from plait.formula.expression import COMPARISONS, DATE_FUNCTIONS, Call, Constant, Expression, Name
from plait.readers.types import dates
from plait.readers.types.cells import Notation, as_level, as_text
from plait.readers.types.inference import Reading

_EQUALITIES = ("==", "!=", "in")
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_YEAR_OR_MONTH = re.compile(r"\d{4}(-\d\d)?")
_DAY_LENGTH = len("2024-01-31")


@dataclass(frozen=True)
class Comparison:
    """The text columns and the literals of one operator, turned so that a literal comes last."""

    operator: str
    columns: tuple[str, ...]
    literals: tuple[str, ...]
    choices: tuple[str, ...] = ()
    """The literals that an `ifelse` or a `coalesce` may give, which no cell needs to match."""

    @property
    def is_ordered(self) -> bool:
        return self.operator not in _EQUALITIES

    def compares_dates(self, readings: Mapping[str, Reading]) -> bool:
        return any(readings[name].form == "dates" for name in self.columns)


def find_comparisons(
    expressions: Iterable[Expression], readings: Mapping[str, Reading]
) -> Iterator[Comparison]:
    for call in expressions:
        if isinstance(call, Call):
            if comparison := _as_comparison(call, readings):
                yield comparison
            yield from find_comparisons(call.arguments, readings)


def with_dates(
    expressions: Sequence[Expression],
    readings: Mapping[str, Reading],
    holds_dates: Callable[[list[str]], Iterable[bool]],
) -> dict[str, Reading]:
    """The readings, changed so that the columns which are compared as dates are read as dates.

    What is put in order must be all dates. A test for equality lets words such as `pending` pass.
    """
    found = list(find_comparisons(expressions, readings))
    taken = {
        n for n in _date_arguments(expressions) if n in readings and readings[n].type == "text"
    }
    dated = taken | {name for c in found if _dates_in(c) for name in c.columns}
    dated |= {name for name, reading in readings.items() if reading.form == "dates"}
    open_cases = [c for c in found if c.is_ordered or len(c.columns) > 1]
    if asked := sorted({name for c in open_cases for name in c.columns} - dated):
        dated |= {name for name, holds in zip(asked, holds_dates(asked), strict=True) if holds}
    while more := {n for c in found if dated & {*c.columns} for n in c.columns} - dated:
        dated |= more
    ordered = taken | {name for c in found if c.is_ordered for name in c.columns}
    return {
        name: replace(reading, type="date" if name in ordered else reading.type, form="dates")
        if name in dated
        else reading
        for name, reading in readings.items()
    }


def respell_literals(expression: Expression, readings: Mapping[str, Reading]) -> Expression:
    """The expression with its text literals spelled as the cells that they are compared with."""
    if not isinstance(expression, Call):
        return expression
    arguments = [respell_literals(argument, readings) for argument in expression.arguments]
    if expression.function in DATE_FUNCTIONS:
        arguments = [
            _map_literals(a, partial(_as_argument, expression.function)) for a in arguments
        ]
    comparison = _as_comparison(expression, readings)
    if comparison and comparison.compares_dates(readings):
        arguments = [_map_literals(a, lambda text: _as_date(text, comparison)) for a in arguments]
        if _are_whole_days(comparison):
            arguments = [a if isinstance(a, Constant) else Call("day", (a,), 1) for a in arguments]
        elif comparison.operator == "in" and len({":" in x for x in _dates_in(comparison)}) > 1:
            raise InputError("a list cannot mix dates that have a time of day with others")
    elif comparison:
        reading = readings[comparison.columns[0]]
        arguments = [_map_literals(a, partial(_as_level, reading)) for a in arguments]
    return replace(expression, arguments=tuple(arguments))


def warn_of_comparisons(
    gate: Gate,
    comparisons: Sequence[Comparison],
    readings: Mapping[str, Reading],
    columns: Mapping[str, Values],
    date_warnings: Callable[[str], set[str]],
) -> None:
    """Collective, in one round at most. `columns` has the values of those that this part holds."""
    own = {name: column for name, column in columns.items() if isinstance(column, pl.Series)}
    dated = [name for name, reading in readings.items() if reading.form == "dates"]
    flags: dict[tuple[str, ...], bool] = {}
    for name in dated:
        flags["times", name] = name in own and (own[name].str.len_bytes() > _DAY_LENGTH).any()
        for warning in (dates.ZONE_WARNING, dates.CENTURY_WARNING):
            flags[warning, name] = name in own and warning in date_warnings(name)
    # A site confirms a value only if it has as many such rows as a job on them alone would need.
    # Otherwise any job could ask whether one named person is there.
    fewest = max(gate.policy.min_rows, gate.policy.min_level_count, 1)
    sought = [
        (c.columns[0], literal)
        for c in comparisons
        if not c.is_ordered and len(c.columns) == 1 and c.columns[0] not in dated
        for literal in c.literals
        if literal not in c.choices
    ]
    for name in dict.fromkeys(name for name, _ in sought):
        counts = dict(own[name].alias("level").value_counts().iter_rows()) if name in own else {}
        flags["strict", name] = fewest > 1 and name in own
        for literal in (literal for column, literal in sought if column == name):
            flags["found", name, literal] = (
                counts.get(_as_level(readings[name], literal), 0) >= fewest
            )
    pooled = dict(zip(flags, gate.any(list(flags.values())) if flags else [], strict=True))

    for name, literal in sought:
        if not pooled["found", name, literal]:
            few = ", or too few for a site's policy to say so" if pooled["strict", name] else ""
            gate.warn(no_match_warning(name, literal, few))
    for name in dated:
        for warning in (dates.ZONE_WARNING, dates.CENTURY_WARNING):
            if pooled[warning, name]:
                gate.warn(f"column {name!r} {warning}")
    for comparison in comparisons:
        timed = [name for name in comparison.columns if pooled.get(("times", name))]
        if doubt := _doubt(comparison, readings, timed):
            gate.warn(doubt)


def no_match_warning(name: str, literal: str, or_else: str = "") -> str:
    return f"{literal!r} matches no row of {name!r}{or_else}; check its spelling and letter case"


def _doubt(comparison: Comparison, readings: Mapping[str, Reading], timed: list[str]) -> str | None:
    first, literals = comparison.columns[0], comparison.literals
    if not comparison.compares_dates(readings):
        if comparison.is_ordered and (not literals or re.search(r"\d", "".join(literals))):
            return f"column {first!r} is put in order as text, in which '10' comes before '9'"
        if shaped := next(filter(dates.is_date, literals), None):
            return f"{shaped!r} is compared as text; write a date as '2024-01-31'"
    elif timed and _are_whole_days(comparison) and comparison.operator not in ("<", ">="):
        return f"column {timed[0]!r} has times of day, which a comparison with a date ignores"
    elif timed and not literals and len(timed) < len(comparison.columns):
        return f"column {timed[0]!r} has times of day, so the dates that it meets count as midnight"
    return None


def _as_comparison(call: Call, readings: Mapping[str, Reading]) -> Comparison | None:
    if call.function not in (*COMPARISONS, "in"):
        return None
    operands = [operand for argument in call.arguments for operand in branches(argument)]
    names = [o.name for o in operands if isinstance(o, Name) and o.name in readings]
    columns = tuple(name for name in names if readings[name].type in ("text", "date"))
    values = (operand.value for operand in operands if isinstance(operand, Constant))
    literals = tuple(value for value in values if isinstance(value, str))
    operator = call.function
    if isinstance(call.arguments[0], Constant):
        operator = _MIRRORED.get(operator, operator)
    chosen = (b for a in call.arguments if isinstance(a, Call) for b in branches(a))
    choices = tuple(str(choice.value) for choice in chosen if isinstance(choice, Constant))
    return Comparison(operator, columns, literals, choices) if columns else None


def _date_arguments(expressions: Iterable[Expression]) -> Iterator[str]:
    """The columns that functions of dates take."""
    for call in expressions:
        if isinstance(call, Call):
            if call.function in DATE_FUNCTIONS:
                taken = (branch for argument in call.arguments for branch in branches(argument))
                yield from (branch.name for branch in taken if isinstance(branch, Name))
            yield from _date_arguments(call.arguments)


def _as_argument(function: str, literal: str) -> str:
    if date := _literal_date(literal):
        return date
    raise InputError(f"`{function}`: {literal!r} is not a clear date; write one as '2024-01-31'")


def _map_literals(expression: Expression, change: Callable[[str], str]) -> Expression:
    if isinstance(expression, Constant) and isinstance(expression.value, str):
        return Constant(change(expression.value))
    if isinstance(expression, Call) and expression.function in ("ifelse", "coalesce"):
        first = int(expression.function == "ifelse")
        changed = (_map_literals(branch, change) for branch in expression.arguments[first:])
        return replace(expression, arguments=(*expression.arguments[:first], *changed))
    return expression


def _as_level(reading: Reading, literal: str) -> str:
    if reading.form != "numbers":
        return as_level(literal)
    return str(as_text(pl.Series([literal]), frozenset(), Notation())[0] or "")


def _literal_date(literal: str) -> str | None:
    try:
        return dates.read_dates([literal.strip()]).spellings[0]
    except dates.DateError:
        return None


def _as_date(literal: str, comparison: Comparison) -> str:
    """A year or a month, such as '2024-03', sorts just before its first day."""
    if date := _literal_date(literal):
        return date
    if comparison.is_ordered:
        if _YEAR_OR_MONTH.fullmatch(literal):
            return literal
    elif not re.search(r"\d", literal):
        return as_level(literal)
    raise InputError(
        f"column {comparison.columns[0]!r} holds dates, and {literal!r} is not a clear date; "
        "write one as '2024-01-31'"
    )


def _dates_in(comparison: Comparison) -> list[str]:
    return [literal for literal in comparison.literals if _literal_date(literal)]


def _are_whole_days(comparison: Comparison) -> bool:
    return {":" in literal for literal in _dates_in(comparison)} == {False}
