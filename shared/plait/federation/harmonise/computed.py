"""Computes a part's recoded and derived columns, at its site and without communication.

Each becomes a table of one column, so that the sites agree on its type as on any other's.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
import polars as pl

from plait.errors import DataError, InputError
from plait.federation.design.comparisons import respell_literals, with_dates
from plait.federation.harmonise.derivations import SITE, SITE_TYPE
from plait.federation.pooling.levels import level_name
from plait.formula.evaluate import Values, branches, evaluate, is_missing, type_of, values_of
from plait.formula.expression import Expression, Name
from plait.readers.contents import Contents
from plait.readers.formats.typed import FrameTable
from plait.readers.names import fold
from plait.readers.single import infer_readings
from plait.readers.types.cells import Kind, Notation, as_level, as_text, classify
from plait.readers.types.inference import Reading
from plait.spec.harmonising import Codes
from plait.spec.read import ColumnType, ReadOptions

Column = tuple[Contents, str]
"""Where a column's cells are, and its name there."""

_WORDS = (Kind.PLACEHOLDER, Kind.WORD, Kind.ISO_DATE, Kind.OTHER_DATE)
_YAML_BOOLEANS = {"true": ["yes", "on"], "false": ["no", "off"]}


class _ComputedTable(FrameTable):
    """Its rows have the places of those that they are computed from."""

    def __init__(self, values: pl.Series, place: Callable[[int], str]) -> None:
        super().__init__(values.to_frame().lazy(), None, "a computed column", "memory")
        self._place = place

    def place(self, position: int) -> str:
        return self._place(position)


def recode(contents: Contents, name: str, label: str, codes: Codes) -> Column:
    """A stored column with some values replaced. Codes that are numbers match by value."""
    forms = {"written": (name, Reading("text")), "numbers": (name, Reading("text", "numbers"))}
    written, by_value = contents.frame(forms)
    new = {code: None if value is None else level_name(value) for code, value in codes.items()}
    exact = {as_level(code): value for code, value in new.items()}
    spelled = as_text(pl.Series(list(new), dtype=pl.String), frozenset(), Notation())
    _check_yes_and_no(contents, written, label, exact)
    is_exact, is_equal = written.is_in(list(exact)), by_value.is_in(spelled.to_list())
    is_left = ~(is_exact | is_equal).fill_null(True)

    files, declared = contents.cell_counts([name])[name], _option(contents.options.types, name)
    words = [v for v in by_value.filter(is_left).unique() if classify(v, Notation())[0] in _WORDS]
    is_word = is_left & by_value.is_in(words).fill_null(False)
    targets = {type(value) for value in codes.values() if value is not None}
    is_text = declared in ("text", "date") or str in targets
    if not targets:
        is_stored_text = any("text" in (file.stored_as, file.declared) for file in files)
        is_text = is_text or is_stored_text or 2 * is_word.sum() > is_left.sum()
    elif not is_text and words:
        raise DataError(
            f"{contents.place(int(is_word.arg_true()[0]))}, column {label!r}: a value that "
            "`recode` does not list, and that is no number; give it a code, or null"
        )
    values = pl.select(
        pl.when(is_exact)
        .then(_replaced(written, exact))
        .when(is_equal)
        .then(_replaced(by_value, dict(zip(spelled, new.values(), strict=True))))
        .otherwise(written if is_text else by_value)
        .alias(label)
    )
    table = _ComputedTable(values.to_series(), contents.place)
    table.is_typed = is_text  # Other cells get their type as those of a text file do.
    if any(file.counts[Kind.AMBIGUOUS] for file in files):
        table.notation = Notation(None, point_may_group=True, comma_may_list=True)
    return _as_column(table, declared, _date_format(contents, name))


def derive(
    contents: Contents, label: str, expression: Expression, inputs: Mapping[str, Column], site: str
) -> Column:
    """An expression's values. A name that is not among the `inputs` is the row's site."""
    readings = _readings(expression, inputs)
    kind = type_of(expression, SITE_TYPE | {n: r.type for n, r in readings.items()})
    columns: dict[str, Values] = {
        name: values_of(held.frame({own: (own, readings[name])}).to_series())
        for name, (held, own) in inputs.items()
    }
    gaps = np.any([is_missing(column) for column in columns.values()], axis=0)
    columns.setdefault(SITE, pl.repeat(site, contents.rows, dtype=pl.String, eager=True))
    values = evaluate(respell_literals(expression, readings), columns, contents.rows)
    faults = is_missing(values) & ~gaps
    if not isinstance(values, pl.Series):
        faults |= np.isinf(values)
        values = pl.Series(values, nan_to_null=True)
    if faults.any():
        raise DataError(
            f"{contents.place(int(faults.argmax()))}: the derived column {label!r} is not a "
            "finite number; list the cause under `missing`, or use ifelse()"
        )
    values = values.cast(pl.Boolean) if kind == "boolean" else values
    is_new = fold(label) not in map(fold, contents.names)
    declared = _option(contents.options.types, label) if is_new else None
    return _as_column(_ComputedTable(values.alias(label), contents.place), declared, None)


def _readings(expression: Expression, inputs: Mapping[str, Column]) -> dict[str, Reading]:
    """How to read the inputs, by this part's cells. An empty one has the type that fits."""
    counts = {name: held.cell_counts([own])[own] for name, (held, own) in inputs.items()}
    readings = infer_readings(counts)
    empty = [name for name, files in counts.items() if not any(any(f.counts) for f in files)]
    for as_words in ([], empty, *([name] for name in empty)):
        tried = readings | dict.fromkeys(as_words, Reading("text"))
        with suppress(InputError):
            type_of(expression, SITE_TYPE | {n: r.type for n, r in tried.items()})
            readings = tried
            break

    def holds_dates(names: list[str]) -> list[bool]:
        return [held.holds_dates(own) for held, own in map(inputs.__getitem__, names)]

    # Dates that are passed on get the standard spelling, as the result has no `date_format`.
    passed = [b.name for b in branches(expression) if isinstance(b, Name) and b.name in inputs]
    passed = [name for name in passed if readings[name].type == "text"]
    for name, is_dated in zip(passed, holds_dates(passed), strict=True):
        if is_dated:
            readings[name] = Reading("text", "dates")
    return with_dates([expression], readings, holds_dates)


def _replaced(cells: pl.Series, codes: Mapping[str, str | None]) -> pl.Series:
    old, new = (pl.Series(list(each), dtype=pl.String) for each in (codes, codes.values()))
    return cells.replace(old, new)


def _check_yes_and_no(
    contents: Contents, cells: pl.Series, label: str, codes: Mapping[str, str | None]
) -> None:
    """By the time that a job arrives as JSON, a bare `yes` in YAML may be the code `true`."""
    for code in sorted(_YAML_BOOLEANS.keys() & codes.keys()):
        is_meant = cells.str.to_lowercase().is_in(_YAML_BOOLEANS[code]) & ~cells.is_in(list(codes))
        if is_meant.any():
            raise DataError(
                f"{contents.place(int(is_meant.arg_true()[0]))}, column {label!r}: `recode` has "
                f"the code {code}, as which YAML may read a bare yes or no; put codes in quotes"
            )


def _option(by_column: Mapping[str, ColumnType] | None, name: str) -> ColumnType | None:
    return next(
        (value for key, value in (by_column or {}).items() if fold(key) == fold(name)), None
    )


def _date_format(contents: Contents, name: str) -> str | None:
    given = contents.options.date_format
    formats = {fold(k): v for k, v in given.items()} if isinstance(given, dict) else {"*": given}
    return formats.get(fold(name)) or formats.get("*")


def _as_column(table: _ComputedTable, declared: ColumnType | None, format: str | None) -> Column:
    [name] = table.names
    options = ReadOptions(missing=[], types=declared and {name: declared}, date_format=format)
    return Contents([table], options), name
