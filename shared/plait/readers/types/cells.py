"""Classifies each cell as an integer, a word, a date and so on, and finds its value.

A column's type is inferred later, from the kinds of its cells at all sites.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import polars as pl
from numpy.typing import NDArray

DEFAULT_MISSING = frozenset(
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"]
)
_NO_NUMBER = {marker.lower() for marker in DEFAULT_MISSING}
_PLACEHOLDER = re.compile(
    r"[\W\d_]+|#.*|n\.?[ad]\.?|miss(ing)?|unk(nown)?|not \w+|[<>≤≥~]=?\s*[\d.,]+", re.IGNORECASE
)
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
DECIMAL_OR_THOUSANDS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{groups} '\u2019]\d{{3}})+([{mark}]\d*)?", re.ASCII)
    for mark, groups in ((".", ","), (",", "."))
}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T].*)?")
_OTHER_DATE = re.compile(
    r"(\d\d?([./ -])(\d\d?|[A-Za-z]{3})\2\d{4}|\d\d?/\d\d?/\d\d|\d{4}[./]\d\d?[./]\d\d?)( .*)?"
)
_MAX_EXACT_INTEGER = 2.0**53
_BATCH_CELLS = 1 << 20


class Kind(IntEnum):
    MISSING = 0
    NO_NUMBER = 1  # such as None: missing among numbers, a level among words
    INTEGER = 2
    FRACTION = 3
    PADDED = 4  # digits with a leading zero
    LONG = 5  # an integer that a float would round
    BOOLEAN = 6
    INFINITE = 7
    AMBIGUOUS = 8  # such as 1,234 where nothing tells the decimal mark
    PLACEHOLDER = 9  # such as ? or <5: what people write where a number belongs
    WORD = 10
    ISO_DATE = 11
    OTHER_DATE = 12


@dataclass(frozen=True)
class Notation:
    """How a file writes numbers. `decimal` is None where it shows both marks or neither.

    With `comma_may_list`, a cell such as `1,3` may be a list of codes, and so is ambiguous.
    """

    decimal: str | None = "."
    point_may_group: bool = False
    comma_may_list: bool = False


@dataclass(frozen=True)
class Cells:
    """A column's kinds and values, NaN where a cell has none.

    `min_digits` is the fewest digits among the plain integers and among the padded ones, or 0.
    `has_point_zero` says that some whole number is written like `1.0`.
    """

    kinds: NDArray[np.uint8]
    values: NDArray[np.float64]
    min_digits: tuple[int, int] = (0, 0)
    has_point_zero: bool = False


@dataclass(frozen=True)
class PartlyParsed:
    """A column of text. The cells for which `fractions` has NaN are `rest[which]`."""

    fractions: NDArray[np.float64]
    rest: pl.Series
    which: NDArray[np.int64]

    def parse(self, missing: frozenset[str], notation: Notation) -> Cells:
        """What `parse_text` would give for the whole column."""
        values, is_rest = self.fractions, np.isnan(self.fractions)
        kinds = np.full(len(values), Kind.FRACTION, np.uint8)
        _drop_marked(kinds, values, missing)
        if not len(self.rest):
            return Cells(kinds, values)
        [rest] = parse_text([self.rest], [missing], notation)
        kinds[is_rest], values[is_rest] = rest.kinds[self.which], rest.values[self.which]
        return Cells(kinds, values, rest.min_digits, rest.has_point_zero)


class CellsBuilder:
    """Joins the batches of a column of so many rows, without holding them twice."""

    def __init__(self, rows: int) -> None:
        self._rows, self._filled = rows, 0
        self.cells = Cells(np.empty(0, np.uint8), np.empty(0))

    def add(self, batch: Cells) -> None:
        if len(batch.kinds) == self._rows:
            self.cells = batch
            return
        if not self._filled:
            self.cells = Cells(np.empty(self._rows, np.uint8), np.empty(self._rows))
        whole, rows = self.cells, slice(self._filled, self._filled + len(batch.kinds))
        whole.kinds[rows], whole.values[rows], self._filled = batch.kinds, batch.values, rows.stop
        pairs = zip(whole.min_digits, batch.min_digits, strict=True)
        plain, padded = (min(filter(None, pair), default=0) for pair in pairs)
        has_point_zero = whole.has_point_zero or batch.has_point_zero
        self.cells = Cells(whole.kinds, whole.values, (plain, padded), has_point_zero)


def classify(cell: str, notation: Notation) -> tuple[Kind, float]:
    """The kind and value of one cell, whose surrounding spaces have been removed."""
    if not cell.isascii():
        # Only full-width forms and spaces are folded: NFKC would also turn 10² into 102.
        cell = "".join(
            unicodedata.normalize("NFKC", c) if c.isspace() or "\uff01" <= c <= "\uff5e" else c
            for c in cell.replace("\u2212", "-")
        )
    lower = cell.lower()
    if not cell:
        return Kind.MISSING, math.nan
    if lower in _NO_NUMBER or cell == "None" or lower in ("-nan", "+nan"):
        return Kind.NO_NUMBER, math.nan
    if lower in ("true", "false"):
        return Kind.BOOLEAN, float(lower == "true")
    if lower.lstrip("+-") in ("inf", "infinity"):
        return Kind.INFINITE, -math.inf if cell[0] == "-" else math.inf
    if cell[0].isalpha():
        return (Kind.PLACEHOLDER if _PLACEHOLDER.fullmatch(cell) else Kind.WORD), math.nan
    is_mark_unknown = notation.decimal is None and ("," in cell or notation.point_may_group)
    if is_mark_unknown and re.fullmatch(DECIMAL_OR_THOUSANDS, cell):
        return Kind.AMBIGUOUS, math.nan
    if notation.comma_may_list and re.fullmatch(r"[-+]?\d+,\d+", cell):
        return Kind.AMBIGUOUS, math.nan
    for mark in notation.decimal or ".,":
        plain = re.sub(rf"[^-+\d{mark}]", "", cell) if _GROUPED[mark].fullmatch(cell) else cell
        if (mark == "." or "." not in plain) and _PLAIN.fullmatch(plain.replace(mark, ".")):
            value = float(plain.replace(mark, "."))
            if math.isinf(value):
                return Kind.INFINITE, value
            return (Kind.INTEGER if value.is_integer() else Kind.FRACTION), value
    if _ISO_DATE.fullmatch(cell):
        return Kind.ISO_DATE, math.nan
    if _OTHER_DATE.fullmatch(cell):
        return Kind.OTHER_DATE, math.nan
    return (Kind.PLACEHOLDER if _PLACEHOLDER.fullmatch(cell) else Kind.WORD), math.nan


def parse_text(
    columns: Sequence[pl.Series], missing: Sequence[frozenset[str]], notation: Notation
) -> list[Cells]:
    """Classify columns of text, each with its own markers for a missing value.

    They are joined into one series, since each Polars call has a fixed cost. Cells that are not
    plain numbers are classified in Python, once for each distinct spelling.
    """
    rows = len(columns[0])
    if len(columns) > 1 and rows * len(columns) > _BATCH_CELLS:
        half = len(columns) // 2
        first = parse_text(columns[:half], missing[:half], notation)
        return first + parse_text(columns[half:], missing[half:], notation)
    cells = pl.concat(columns, rechunk=False).str.strip_chars()
    values = _plain_numbers(cells, notation)
    kinds = _number_kinds(values)

    whole = np.flatnonzero(kinds == Kind.INTEGER)
    written = pl.col("cell")
    length, has_zero, ends_in_zero = (
        cells.gather(whole)
        .to_frame("cell")
        .select(
            length=written.str.len_bytes() * written.str.contains("^[0-9]+$"),
            has_zero=written.str.starts_with("0"),
            ends_in_zero=written.str.ends_with(".0"),
        )
    )
    digits = np.zeros(len(cells), np.uint32)
    digits[whole] = length.to_numpy()
    kinds[(digits > 0) & (values >= _MAX_EXACT_INTEGER)] = Kind.LONG
    kinds[whole[(digits[whole] > 1) & has_zero.to_numpy()]] = Kind.PADDED

    point_zero = np.zeros(len(cells), bool)
    point_zero[whole] = ends_in_zero.to_numpy()

    others = np.flatnonzero(np.isnan(values))
    spellings, which = _distinct(cells.gather(others).fill_null(""))
    classified = [classify(spelling, notation) for spelling in spellings]
    kinds[others] = np.array([kind for kind, _ in classified], np.uint8)[which]
    values[others] = np.array([value for _, value in classified])[which]

    marked = {markers: np.array([s in markers for s in spellings], bool) for markers in {*missing}}
    result = []
    for number, markers in enumerate(missing):
        span = slice(number * rows, (number + 1) * rows)
        own = slice(*np.searchsorted(others, [span.start, span.stop]))
        dropped = others[own][marked[markers][which[own]]]
        kinds[dropped], values[dropped] = Kind.MISSING, np.nan
        _drop_marked(kinds[span], values[span], markers)
        widths = [digits[span][kinds[span] == kind] for kind in (Kind.INTEGER, Kind.PADDED)]
        plain_width, padded_width = (int(w[w > 0].min()) if w.any() else 0 for w in widths)
        has_point_zero = bool(kinds[span][point_zero[span]].any())
        result.append(Cells(kinds[span], values[span], (plain_width, padded_width), has_point_zero))
    return result


def _plain_numbers(cells: pl.Series, notation: Notation) -> NDArray[np.float64]:
    """The values of the cells that are plain numbers, and NaN for the others."""
    plain = cell = pl.col("cell")
    if notation.decimal == ",":
        plain = pl.when(~cell.str.contains(".", literal=True)).then(
            cell.str.replace(",", ".", literal=True)
        )
    elif notation.decimal is None and notation.point_may_group:
        plain = pl.when(~cell.str.contains(f"^{DECIMAL_OR_THOUSANDS}$")).then(cell)
    values = cells.to_frame("cell").select(plain.cast(pl.Float64, strict=False))
    return values.to_series().to_numpy(writable=True)


def parse_typed(column: pl.Series, missing: frozenset[str]) -> Cells:
    """Classify a column that the file stores as numbers or booleans."""
    values = typed_numbers(column, missing, exact=False)
    kinds = _number_kinds(values)
    if column.dtype == pl.Boolean:
        kinds[kinds == Kind.INTEGER] = Kind.BOOLEAN
    elif not column.dtype.is_float():
        kinds[values >= _MAX_EXACT_INTEGER] = Kind.LONG
    return Cells(kinds, values)


def typed_numbers(column: pl.Series, missing: frozenset[str], exact: bool) -> NDArray[np.float64]:
    """A column of numbers or booleans, with NaN for what is missing.

    A 32-bit float stands for the shortest decimal that rounds to it: 5.7, and not 5.69999981.
    With `exact`, it and a decimal get the value that the same digits have in a text file.
    """
    column = _without_marked(column, missing)
    if exact and (column.dtype == pl.Float32 or column.dtype.is_decimal()):
        column = column.cast(pl.String)
    # NumPy returns freed memory to the system, unlike Polars.
    chunks = column.cast(pl.Float64).get_chunks()
    return np.concatenate([np.empty(0), *(chunk.to_numpy() for chunk in chunks)])


def _without_marked(column: pl.Series, missing: frozenset[str]) -> pl.Series:
    """A marker matches the value that it has in the column's own precision."""
    markers = marked_numbers(missing)
    if not (markers and column.dtype.is_numeric()):
        return column
    precision = pl.Float32 if column.dtype == pl.Float32 else pl.Float64
    values = column.cast(pl.String) if column.dtype.is_decimal() else column
    is_marked = np.isin(values.cast(precision).to_numpy(), pl.Series(markers).cast(precision))
    return column.set(pl.Series(is_marked), None) if is_marked.any() else column


def as_text(
    column: pl.Series, missing: frozenset[str], notation: Notation | None = None
) -> pl.Series:
    """A column as levels. With a `notation`, numbers that are equal get one spelling."""
    if column.dtype != pl.String:
        notation = Notation()
        column = _without_marked(column, missing)
        column = column.fill_nan(None) if column.dtype.is_float() else column
    spellings, which = _distinct(column.cast(pl.String).fill_null(""))
    levels = [as_level(spelling) for spelling in spellings]
    dropped = {"", *map(as_level, missing)}
    levels = ["" if level in dropped else level for level in levels]
    if notation:
        levels = _spell_by_value(levels, notation, marked_numbers(missing))
    return pl.Series([level or None for level in levels], dtype=pl.String).gather(which)


def as_level(cell: str) -> str:
    """A cell without surrounding spaces, with accents composed, and with `1.0` spelled `1`."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell).replace("\xa0", " ")
    cell = cell.strip()
    return cell[:-2] if cell.endswith(".0") and cell[:-2].removeprefix("-").isdigit() else cell


def _spell_by_value(levels: list[str], notation: Notation, markers: list[float]) -> list[str]:
    """Whole numbers keep their digits, since a float would merge long ones and drop zeros."""
    classified = [classify(level, notation) for level in levels]
    shortest = pl.Series([value + 0.0 for _, value in classified], dtype=pl.Float64).cast(pl.String)
    spelled = []
    for level, (kind, value), number in zip(levels, classified, shortest, strict=True):
        if kind == Kind.BOOLEAN:
            spelled.append(level.lower())
        elif kind not in (Kind.INTEGER, Kind.FRACTION) or re.match(r"0\d", level):
            spelled.append(level)
        elif value in markers:
            spelled.append("")
        elif abs(value) >= _MAX_EXACT_INTEGER and (whole := re.fullmatch(r"(-?\d+)(\.0*)?", level)):
            spelled.append(whole[1])
        else:
            spelled.append(as_level(number))
    return spelled


def _distinct(cells: pl.Series) -> tuple[list[str], NDArray[np.intp]]:
    """The distinct spellings, and which of them each cell has."""
    if len(cells) < 5_000:
        numbers: dict[str, int] = {}
        which = [numbers.setdefault(cell, len(numbers)) for cell in cells.to_list()]
        return list(numbers), np.array(which, np.intp)
    spellings = cells.unique()
    codes = cells.cast(pl.Enum(spellings)).to_physical()
    return spellings.to_list(), codes.to_numpy().astype(np.intp)


def _number_kinds(values: NDArray[np.float64]) -> NDArray[np.uint8]:
    kinds: NDArray[np.uint8] = (values != np.rint(values)).view(np.uint8) + np.uint8(Kind.INTEGER)
    if not np.isfinite(values).all():
        kinds[np.isnan(values)] = Kind.MISSING
        kinds[np.isinf(values)] = Kind.INFINITE
    return kinds


def marked_numbers(markers: frozenset[str]) -> list[float]:
    """The markers that are numbers. They match by value, so that `0` covers `0.0`."""
    values = (classify(marker, Notation(None)) for marker in markers - DEFAULT_MISSING)
    return [value for kind, value in values if kind != Kind.BOOLEAN and not math.isnan(value)]


def _drop_marked(
    kinds: NDArray[np.uint8], values: NDArray[np.float64], markers: frozenset[str]
) -> None:
    if numbers := marked_numbers(markers):
        dropped = np.isin(values, numbers) & (kinds != Kind.BOOLEAN)
        kinds[dropped], values[dropped] = Kind.MISSING, np.nan
