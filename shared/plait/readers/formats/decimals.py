"""Deciding whether a delimited file's decimal mark is the point or the comma.

A cell such as `2,5` or `1.234,5` proves the mark. One such as `1,234` proves nothing, and is read
as the rest of the file suggests. Where the file contradicts itself, the cells in doubt are marked
ambiguous, so that a job which uses their column is refused. The whole file counts, so that all of
its shares come to the same answer.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import polars as pl

from plait.readers.formats.segments import TextRows
from plait.readers.types.cells import Notation

_OTHER = {".": ",", ",": "."}
# Each of these has a pattern for either mark.
_GROUPED = {m: rf"[1-9]\d{{0,2}}([{g}]\d{{3}})+([{g}]\d{{3}}|[{m}]\d+)" for m, g in _OTHER.items()}
_PROOF = {
    m: rf"\d*[{m}](\d\d?|\d{{4,}}|\d+[eE][-+]?\d+)|(0|\d{{4,}})?[{m}]\d{{3}}|{_GROUPED[m]}"
    for m in _OTHER
}
_THREE_DIGITS = {m: rf"[1-9]\d{{0,2}}[{m}]\d{{3}}" for m in _OTHER}


@dataclass(frozen=True)
class _Column:
    """The distinct cells of a column that mostly holds numbers."""

    name: str
    cells: pl.Series

    def has(self, number: str) -> bool:
        return bool(self.cells.str.contains(f"^[-+]?({number})$").any())

    def looks_like_choices(self) -> bool:
        """Whether it has single codes and rising lists of codes, such as `2` and `1,3`."""
        if not self.has(r"\d\d?") or self.has(r".*\..*|\d+,0\d*|.*\d{3}.*"):
            return False
        lists = self.cells.filter(self.cells.str.contains(r"^[0-9]+(,[0-9]+)+$"))
        codes = [[*map(int, cell.split(","))] for cell in lists]
        return bool(codes) and all(chosen == sorted({*chosen}) for chosen in codes)

    def contradicts(self, mark: str) -> bool:
        """Whether it has `2.125` beside `2,5` or `2125`, and no cell that proves thousands."""
        return (
            self.has(_THREE_DIGITS[_OTHER[mark]])
            and self.has(rf"{_PROOF[mark]}|{_THREE_DIGITS[mark]}|[1-9]\d{{3,}}")
            and not self.has(_GROUPED[mark])
        )


def detect_notation(
    rows: TextRows, separator: str, positions: Mapping[str, int]
) -> tuple[Notation, list[str]]:
    """How the columns at `positions` write numbers, and which of them hold lists of codes."""
    undecided = Notation(None, point_may_group=separator == ";")

    def holds(number: str) -> bool:
        return any(_holds(*text, number) for text in rows.texts(only_quoted=separator == ","))

    def uses(mark: str) -> bool:
        return holds(f"{_PROOF[mark]}|{_THREE_DIGITS[mark]}")

    if not uses(","):
        return Notation(".") if separator == "," or holds(_PROOF["."]) else undecided, []
    if separator != "," and not uses("."):
        return Notation(",") if holds(_PROOF[","]) else undecided, []
    batches = rows.columns([*positions.values()], range(rows.count))
    columns = _numeric_columns(dict(zip(positions, batch, strict=True)) for batch in batches)
    return _choose_mark(columns, separator, undecided)


def notation_of_columns(columns: Mapping[str, pl.Series]) -> tuple[Notation, list[str]]:
    """The same for the text cells of a format that has no separator."""
    sign_of_comma = r",[0-9]|\.[0-9]{3}\."
    with_commas = any(column.str.contains(sign_of_comma).any() for column in columns.values())
    return _choose_mark(_numeric_columns([columns]) if with_commas else [], "", Notation(None))


def _choose_mark(
    columns: list[_Column], separator: str, undecided: Notation
) -> tuple[Notation, list[str]]:
    """The notation of a file in which either mark may be the decimal one."""
    choices = [column.name for column in columns if column.looks_like_choices()]
    others = [column for column in columns if column.name not in choices]
    point, comma = (any(column.has(_PROOF[mark]) for column in others) for mark in ".,")
    may_be_point = any(column.has(_THREE_DIGITS["."]) for column in others)
    if choices and not comma and separator == ",":
        point = point or may_be_point
    if (point and comma) or (choices and not point and not comma):
        return Notation(None, point_may_group=True, comma_may_list=True), []
    if not point and not comma:
        return undecided, []
    mark, lists = (".", choices) if point else (",", [])
    numbers = [column for column in columns if column.name not in lists]
    # Only files with semicolons commonly set off thousands with a point.
    is_unproven = comma and may_be_point and separator != ";"
    if any(column.contradicts(mark) for column in numbers) or (
        is_unproven and not any(column.has(_GROUPED[mark]) for column in numbers)
    ):
        return Notation(None, point_may_group=comma), lists
    return Notation(mark), lists


def _numeric_columns(batches: Iterable[Mapping[str, pl.Series]]) -> list[_Column]:
    examples: dict[str, pl.Series] = {}
    margins = Counter[str]()
    for batch in batches:
        for name, column in batch.items():
            cells = column.drop_nulls().unique().str.strip_chars()
            numbers = cells.filter(cells.str.contains(r"^[-+]?[.,]?[0-9][-+0-9.,eE]*$"))
            # One spelling may stand for missing.
            margins[name] += 2 * len(numbers) - int((cells != "").sum()) + 1
            if name in examples:
                numbers = _one_of_each_shape(pl.concat([examples[name], numbers]))
            examples[name] = numbers
    return [_Column(name, cells) for name, cells in examples.items() if margins[name] >= 0]


def _one_of_each_shape(numbers: pl.Series) -> pl.Series:
    """Beyond short lists of codes, only the count of digits and the leading zeros matter here."""
    shapes = numbers.str.replace_all(r"\B[0-9]|[1-9]", "1")
    is_list = numbers.str.contains(r"^[0-9]{1,2}(,[0-9]{1,2})+$")
    return numbers.filter(shapes.is_first_distinct() | is_list).unique()


def _holds(data: bytes, separator: str, number: str) -> bool:
    """Whether some cell is such a number. This searches the text, which is quicker than parsing."""
    edge = rf"[\x{ord(separator):02x}\n]"
    pattern = rf'({edge}|\A)[ "]*[-+]?({number})[ "]*{edge}'
    if separator == ",":  # Every cell that matters here is then in quotes.
        pattern = rf'" *[-+]?({number}) *"'
    if len(data) < 1 << 16:  # Polars is slower to start than Python, and then far faster.
        return re.search(pattern.encode(), data) is not None
    return bool(pl.Series([data.decode()]).str.contains(pattern.replace(r"\d", "[0-9]"))[0])
