"""A column's type, from the kinds of its cells at all sites, telling as little as it can.

Every site runs `_decide` for each column. It is a generator that yields a question wherever it
needs to know about the other sites, and `infer_types` asks the questions of all columns together.
Most columns are settled by one round of yes-or-no questions. A sum is taken only where sites lean
different ways, and a line number leaves a site only as part of an error.
"""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Never, Protocol, TypeVar, get_args

import numpy as np

from plait.errors import DataError
from plait.readers.types.cells import Kind
from plait.spec.read import ColumnType

INFINITE = "an infinite number; mend it, or list it under `missing`"

_NUMBERS = (Kind.INTEGER, Kind.FRACTION, Kind.PADDED, Kind.LONG, Kind.AMBIGUOUS)
_WORDS = (Kind.WORD, Kind.ISO_DATE, Kind.OTHER_DATE)
_NOT_NUMBERS = (*_WORDS, Kind.PLACEHOLDER)
_MIN_CELLS_TO_INFER_TYPE = 10
_NUMBERS_PER_STRAY_ZERO = 20
_INTEGER_WIDTHS = range(1, 17)

StoredAs = Literal["number", "text"] | None

_T = TypeVar("_T")
_Verb = Literal["any", "sum", "reveal"]
_Asking = Generator[tuple[_Verb, list[Any]], list[Any], _T]


class Sites(Protocol):
    """The calls that combine one array, or one value, from each site."""

    def any(self, flags: Any, /) -> Any: ...
    def sum(self, counts: Any, /) -> Any: ...
    def reveal(self, what: str, value: Any, /) -> list[Any]: ...


@dataclass(frozen=True)
class CellCounts:
    """One column of one file. It never leaves its site.

    `counts` and the `first` place of each kind are indexed by kind. `stored_as` is set for a
    format that has types. The last two fields are those of `Cells`.
    """

    counts: Sequence[int]
    first: Sequence[str | None]
    declared: ColumnType | None
    stored_as: StoredAs
    has_date_format: bool
    min_digits: tuple[int, int]
    has_point_zero: bool


@dataclass(frozen=True)
class Reading:
    """How a column is to be read: its type, and how its cells become values.

    `form` is "written" unless text is to be respelled: "numbers" makes `2.50` and `2.5` one level,
    and "dates" gives dates one spelling. "stored" lets a 32-bit float keep its rounding error,
    which saves time where nothing compares it.
    """

    type: ColumnType
    form: Literal["written", "numbers", "dates", "stored"] = "written"
    is_declared: bool = False
    warning: str | None = None

    @classmethod
    def of(cls, type: ColumnType) -> "Reading":
        return cls(type, "dates" if type == "date" else "written")


def infer_types(
    cell_counts: Mapping[str, Sequence[CellCounts]], sites: Sites
) -> dict[str, Reading | DataError]:
    """Collective. For each column, how to read it, or the error that names a cell in the way."""
    running = {name: _decide(name, own) for name, own in cell_counts.items()}
    questions = {name: next(column) for name, column in running.items()}
    decided: dict[str, Reading | DataError] = {}
    while questions:
        verb = min((verb for verb, _ in questions.values()), key=get_args(_Verb).index)
        asked = {name: values for name, (own, values) in questions.items() if own == verb}
        answers = iter(_ask(sites, verb, [value for values in asked.values() for value in values]))
        for name, values in asked.items():
            try:
                questions[name] = running[name].send([next(answers) for _ in values])
            except (StopIteration, DataError) as end:
                decided[name] = end if isinstance(end, DataError) else end.value
                del questions[name]
    return decided


def _ask(sites: Sites, verb: _Verb, values: list[Any]) -> Iterable[Any]:
    if verb == "reveal":
        told = sites.reveal("the lines at which a column's cells conflict", values)
        return [next(filter(None, places)) for places in zip(*told, strict=True)]
    pooled = sites.any(np.array(values, bool)) if verb == "any" else sites.sum(np.array(values))
    return list(np.asarray(pooled).tolist())


def _any(**flags: object) -> _Asking[set[str]]:
    """The names of the flags that are true at some site."""
    answers = yield "any", [bool(flag) for flag in flags.values()]
    return {name for name, answer in zip(flags, answers, strict=True) if answer}


def _decide(name: str, cell_counts: Sequence[CellCounts]) -> _Asking[Reading]:
    own = {file.declared for file in cell_counts}
    files = [file for file in cell_counts if any(file.counts[Kind.NO_NUMBER :])]
    inferred = [] if own & {"text", "date"} else files
    # Among words, `true`, `inf` or the odd date is one more word, and a site need not tell of it.
    words, not_numbers = _count(inferred, _WORDS), _count(inferred, _NOT_NUMBERS)
    dated = [file for file in inferred if _count([file], _WORDS) >= 2 * file.counts[Kind.WORD]]
    seen = yield from _any(
        **{type: type in own for type in get_args(ColumnType)},
        numbers=_count(inferred, _NUMBERS),
        not_numbers=not_numbers,
        booleans=_count(inferred, [Kind.BOOLEAN]) and not words,
        padded=_count(inferred, [Kind.PADDED]),
        long=_count(inferred, [Kind.LONG]),
        ambiguous=_count(inferred, [Kind.AMBIGUOUS]),
        infinite=_count(inferred, [Kind.INFINITE]) and not not_numbers,
        iso_dates=_count(dated, [Kind.ISO_DATE]),
        other_dates=_count(dated, [Kind.OTHER_DATE]),
        stored_as_text=any(file.stored_as == "text" for file in files),
        stored_as_number=any(file.stored_as == "number" for file in files),
        point_zero=any(file.has_point_zero for file in files),
        bare_integers=any(file.min_digits[0] for file in files),
        untyped=any(file.stored_as is None for file in files),
    )
    declared = [type for type in get_args(ColumnType) if type in seen]
    if len(declared) > 1:
        raise DataError(f"`types` makes column {name!r} {' and '.join(sorted(declared))} at once")
    if declared:
        type = declared[0]
    elif "stored_as_text" in seen and not seen & {"stored_as_number", "untyped"}:
        return Reading("text")
    else:
        type = yield from _infer(name, files, seen)
    if type == "date" or (not declared and {"iso_dates", "other_dates"} <= seen and type == "text"):
        return Reading(type, "dates", bool(declared))
    if type != "text":
        yield from _check_numbers(name, type, files, seen)
        return Reading(type)
    warning = None
    if {"point_zero", "bare_integers"} <= seen:
        warning = f"column {name!r} has codes such as 1 and 1.0, which are read as one level, 1"
    form: Any = "numbers" if "stored_as_number" in seen else "written"
    return Reading(type, form, bool(declared), warning)


def _infer(name: str, files: Sequence[CellCounts], seen: set[str]) -> _Asking[ColumnType]:
    as_text = f"`types: {{{name}: text}}`"
    if {"iso_dates", "other_dates"} <= seen:
        mixed = [
            file
            for file in files
            if file.counts[Kind.ISO_DATE] and file.counts[Kind.OTHER_DATE]
            if not file.has_date_format
        ]
        if (yield from _any(mixed=mixed)):
            reason = "a date that is not YYYY-MM-DD, as others are; rewrite it, or set "
            reason += f"`date_format` or {as_text}"
            yield from _refuse(name, mixed, [Kind.OTHER_DATE], reason)
    numbers, words = _count(files, _NUMBERS), _count(files, _WORDS)
    fractions = _count(files, [Kind.FRACTION])
    if "numbers" not in seen:
        if "booleans" in seen and not ("not_numbers" in seen and (yield from _any(words=words))):
            return "boolean"
        return "text" if "not_numbers" in seen else "number"
    if "padded" in seen:
        if (yield from _is_positive(fractions - words)) or (yield from _has_stray_zeros(files)):
            reason = f"a leading zero among numbers; set {as_text} for codes, or else `number`"
            yield from _refuse(name, files, [Kind.PADDED], reason)
        return "text"
    if "long" in seen and not (yield from _any(fractions=fractions)):
        return "text"
    if "not_numbers" not in seen:
        return "number"
    numeric = [file for file in files if _is_all(file, _NUMBERS, rather_than=_WORDS)]
    worded = [file for file in files if _is_all(file, _WORDS, rather_than=_NUMBERS)]
    found = yield from _any(numeric=numeric, worded=worded, **_signs(words - numbers))
    has_more_words = yield from _is_positive(words - numbers, found)
    if "numeric" in found and ("worded" in found or has_more_words):
        (elsewhere,) = yield "reveal", [_first(worded if "worded" in found else files, _WORDS)]
        reason = f"numbers here, but words or dates at {elsewhere}; recode them, or set {as_text}"
        yield from _refuse(name, numeric, _NUMBERS, reason)
    return "text" if has_more_words else "number"


def _signs(margin: int) -> dict[str, bool]:
    return {"positive": margin > 0, "negative": margin < 0}


def _is_positive(margin: int, signs: set[str] | None = None) -> _Asking[bool]:
    """Whether the sites' margins add up to more than 0. They are added only if signs differ."""
    if signs is None:
        signs = yield from _any(**_signs(margin))
    if {"positive", "negative"} <= signs:
        (total,) = yield "sum", [margin]
        return bool(total > 0)
    return "positive" in signs


def _is_all(file: CellCounts, kinds: Sequence[Kind], rather_than: Sequence[Kind]) -> bool:
    return _count([file], kinds) >= _MIN_CELLS_TO_INFER_TYPE and not _count([file], rather_than)


def _has_stray_zeros(files: Sequence[CellCounts]) -> _Asking[bool]:
    """Whether a few cells have leading zeros while shorter ones do without, unlike postcodes."""
    margin = _count(files, _NUMBERS) - _NUMBERS_PER_STRAY_ZERO * _count(files, [Kind.PADDED])
    # The least number of digits at any site follows from asking "this many or fewer?" of each.
    fits = [
        any(0 < file.min_digits[which] <= width for file in files)
        for width in _INTEGER_WIDTHS
        for which in (0, 1)
    ]
    answers = yield "any", fits
    plain, padded = sum(answers[::2]), sum(answers[1::2])
    return (plain > padded or not plain) and (yield from _is_positive(margin))


def _check_numbers(
    name: str, type: ColumnType, files: Sequence[CellCounts], seen: set[str]
) -> _Asking[None]:
    if "not_numbers" in seen:
        (strays,) = yield "sum", [_count(files, _NOT_NUMBERS)]
        others = f", like {int(strays) - 1:,} more" if strays > 1 else ""
        reason = (
            f"not a number{others}; mend it, list it under `missing`, "
            f"or set `types: {{{name}: text}}` if the column holds categories"
        )
        yield from _refuse(name, files, _NOT_NUMBERS, reason)
    if "ambiguous" in seen:
        reason = (
            "the file does not show clearly whether this mark sets off decimals; "
            f'set `decimal` to "." or ",", or `types: {{{name}: text}}` if the column holds codes'
        )
        yield from _refuse(name, files, [Kind.AMBIGUOUS], reason)
    if "infinite" in seen:
        yield from _refuse(name, files, [Kind.INFINITE], INFINITE)
    fractions = _count(files, [Kind.FRACTION])
    if type == "boolean" and "numbers" in seen and (yield from _any(fractions=fractions)):
        yield from _refuse(name, files, [Kind.FRACTION], "neither true nor false; change `types`")


def _count(files: Sequence[CellCounts], kinds: Iterable[Kind]) -> int:
    return sum(file.counts[kind] for kind in kinds for file in files)


def _first(files: Sequence[CellCounts], kinds: Sequence[Kind]) -> str | None:
    return next((place for file in files for kind in kinds if (place := file.first[kind])), None)


def _refuse(
    name: str, files: Sequence[CellCounts], kinds: Sequence[Kind], reason: str
) -> _Asking[Never]:
    (place,) = yield "reveal", [_first(files, kinds)]
    raise DataError(f"{place}, column {name!r}: {reason}")
