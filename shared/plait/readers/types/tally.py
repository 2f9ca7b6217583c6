"""A column's type, from counts of the kinds of its cells.

A tally is all that leaves a site for this: counts and line numbers, and no cell.
"""

from collections.abc import Iterable, Sequence
from typing import NoReturn, TypedDict

from plait.errors import DataError
from plait.readers.types.cells import Kind
from plait.spec.read import ColumnType

INFINITE = "an infinite number; mend it, or list it under `missing`"

_NUMBERS = (Kind.INTEGER, Kind.FRACTION, Kind.PADDED, Kind.LONG, Kind.AMBIGUOUS)
_WORDS = (Kind.WORD, Kind.ISO_DATE, Kind.OTHER_DATE)
_NOT_NUMBERS = (*_WORDS, Kind.PLACEHOLDER)
_FEWEST_FOR_A_HABIT = 10
_RARE = 0.05


class Tally(TypedDict):
    """One column of one file. `counts` and the `first` place of each are listed by kind."""

    counts: list[int]
    first: list[str | None]
    narrowest: list[int]
    declared: ColumnType | None
    stored_as_text: bool


def decide(name: str, tallies: Sequence[Tally]) -> ColumnType:
    """The type that the pooled column has, or an error that names the cell which is in the way."""
    declared = {tally["declared"] for tally in tallies if tally["declared"]}
    if len(declared) > 1:
        raise DataError(f"`types` makes column {name!r} {' and '.join(sorted(declared))} at once")
    tallies = [tally for tally in tallies if any(tally["counts"][Kind.NO_NUMBER :])]
    agreed = declared.pop() if declared else _infer(name, tallies)
    if agreed != "text":
        _check_numbers(name, tallies)
    if agreed == "boolean" and _count(tallies, [Kind.FRACTION]):
        _refuse(name, tallies, [Kind.FRACTION], "neither true nor false; change `types`")
    return agreed


def _infer(name: str, tallies: Sequence[Tally]) -> ColumnType:
    if tallies and all(tally["stored_as_text"] for tally in tallies):
        return "text"
    as_text = f"`types: {{{name}: text}}`"
    numbers, words = _count(tallies, _NUMBERS), _count(tallies, _WORDS)
    if _count(tallies, [Kind.ISO_DATE]) and _count(tallies, [Kind.OTHER_DATE]):
        reason = f"a date that is not YYYY-MM-DD, as others are; rewrite it, or set {as_text}"
        _refuse(name, tallies, [Kind.OTHER_DATE], reason)
    if not numbers:
        if _count(tallies, [Kind.BOOLEAN]) and not words:
            return "boolean"
        return "text" if _count(tallies, _NOT_NUMBERS) else "number"
    if _count(tallies, [Kind.PADDED]):
        if _count(tallies, [Kind.FRACTION]) > words or _is_padded_by_accident(tallies):
            reason = f"a leading zero among numbers; set {as_text} for codes, or else `number`"
            _refuse(name, tallies, [Kind.PADDED], reason)
        return "text"
    if _count(tallies, [Kind.LONG]) and not _count(tallies, [Kind.FRACTION]):
        return "text"
    numeric = [tally for tally in tallies if _is_all(tally, _NUMBERS, rather_than=_WORDS)]
    worded = [tally for tally in tallies if _is_all(tally, _WORDS, rather_than=_NUMBERS)]
    if numeric and (worded or words > numbers):
        elsewhere = _first(worded or tallies, _WORDS)
        reason = f"numbers here, but words or dates at {elsewhere}; recode them, or set {as_text}"
        _refuse(name, numeric, _NUMBERS, reason)
    return "number" if numbers >= words else "text"


def _is_all(tally: Tally, kinds: Sequence[Kind], rather_than: Sequence[Kind]) -> bool:
    return _count([tally], kinds) >= _FEWEST_FOR_A_HABIT and not _count([tally], rather_than)


def _is_padded_by_accident(tallies: Sequence[Tally]) -> bool:
    """Whether a few cells have leading zeros while shorter ones do without, unlike postcodes."""
    plain, padded = (
        min(
            (tally["narrowest"][which] for tally in tallies if tally["narrowest"][which]), default=0
        )
        for which in (0, 1)
    )
    return plain < padded and _count(tallies, [Kind.PADDED]) < _RARE * _count(tallies, _NUMBERS)


def _check_numbers(name: str, tallies: Sequence[Tally]) -> None:
    if strays := _count(tallies, _NOT_NUMBERS):
        others = f", like {strays - 1:,} more" if strays > 1 else ""
        reason = (
            f"not a number{others}; mend it, list it under `missing`, "
            f"or set `types: {{{name}: text}}` if the column holds categories"
        )
        _refuse(name, tallies, _NOT_NUMBERS, reason)
    if _count(tallies, [Kind.AMBIGUOUS]):
        reason = (
            "the file does not show clearly whether this mark sets off decimals; "
            f'set `decimal` to "." or ",", or `types: {{{name}: text}}` if the column holds codes'
        )
        _refuse(name, tallies, [Kind.AMBIGUOUS], reason)
    if _count(tallies, [Kind.INFINITE]):
        _refuse(name, tallies, [Kind.INFINITE], INFINITE)


def _count(tallies: Sequence[Tally], kinds: Iterable[Kind]) -> int:
    return sum(tally["counts"][kind] for kind in kinds for tally in tallies)


def _first(tallies: Sequence[Tally], kinds: Sequence[Kind]) -> str:
    return next(place for tally in tallies for kind in kinds if (place := tally["first"][kind]))


def _refuse(name: str, tallies: Sequence[Tally], kinds: Sequence[Kind], reason: str) -> NoReturn:
    raise DataError(f"{_first(tallies, kinds)}, column {name!r}: {reason}")
