"""Writes CSV that is safe to open in a spreadsheet. Every CSV that Plait writes is made here."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import chain

__all__ = ["to_csv"]

_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def to_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """The table as CSV, in which None is an empty cell.

    Names and labels come from other people's data. Text that a spreadsheet would run as a formula
    gets an apostrophe in front, so `=1+1` is written as `'=1+1`. Numbers are left as they are.
    """
    return "".join(map(_line, chain([header], rows)))


def _line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    # Some Python versions quote a cell's carriage return only if the line ending holds one.
    csv.writer(line, lineterminator="\r\n").writerow(map(_escape, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _escape(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
