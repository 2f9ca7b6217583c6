"""Finding the rows of delimited text, and the line that each came from.

Polars pads a short row with nulls and takes a stray quote for the start of a cell, both without a
word. So it only sees text that is regular: quotes around whole cells, and every row equally wide.
NumPy checks that at the speed of memory, and Python's `csv` rewrites the files that fail.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.errors import DataError
from plait.readers.formats.text import blocks

_QUOTE, _NEWLINE = ord('"'), ord("\n")


@dataclass(frozen=True)
class Dialect:
    """How lines divide into cells. A space as `separator` stands for any run of spaces and tabs."""

    separator: str
    quote: str | None = '"'

    def split(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        """The cells of each row. Except between spaces, a quoted cell may span several lines."""
        if self.separator == " ":
            cell = re.compile(r"{0}([^{0}]*){0}|(\S+)".format(self.quote or "\0"))
            return ([quoted or bare for quoted, bare in cell.findall(line)] for line in lines)
        return csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )


@dataclass(frozen=True)
class Records:
    """Regular text. Row i is `data[offsets[i]:offsets[i + 1]]`, and began on line `lines[i]`."""

    data: bytes
    separator: str
    offsets: NDArray[np.int64]
    lines: NDArray[np.int64]
    width: int

    def columns(self, positions: Sequence[int]) -> list[pl.Series]:
        """The cells of some columns, as text."""
        # The line above the rows keeps Polars from taking their first bytes for a compression mark.
        top = self.separator.join(f'"{at}"' for at in range(self.width))
        frame = pl.read_csv(
            top.encode() + b"\n" + self.data,
            separator=self.separator,
            columns=sorted(set(positions)),
            infer_schema=False,
        )
        return [frame[str(position)] for position in positions]

    def cells(self, row: int) -> list[str]:
        """The cells of one row."""
        text = self.data[self.offsets[row] : self.offsets[row + 1]].decode()
        return next(Dialect(self.separator).split([text]))

    def cut(self, rows: range) -> "Records":
        """Some consecutive rows."""
        offsets = self.offsets[rows.start : rows.stop + 1]
        data = self.data[offsets[0] : offsets[-1]]
        lines = self.lines[rows.start : rows.stop]
        return Records(data, self.separator, offsets - offsets[0], lines, self.width)


def find_records(
    data: bytes, dialect: Dialect, widths: range, first_line: int, where: str
) -> Records:
    """The rows that are not blank. Each must have one of `widths`, and comes out at the largest."""
    is_standard = dialect.separator != " " and dialect.quote == '"'
    found = _index(data, dialect.separator, widths[-1], first_line) if is_standard else None
    return found or _rewrite(data, dialect, widths, first_line, where)


def _index(data: bytes, separator: str, width: int, line: int) -> Records | None:
    """The records of text that is regular already."""
    filler = b" \t" + (b'"' + separator.encode() if width > 1 else b"")
    kept: list[bytes | memoryview] = []
    sizes, lines = [np.zeros(1, np.int64)], [np.zeros(0, np.int64)]
    pending, has_blanks = b"", False
    for start, block in blocks(data):
        stop = start + len(block)
        if pending:
            block = pending + block
        if block.count(b'"') % 2:
            if pending and len(block) > 16 * len(block[len(pending) :]):
                return None
            pending = block
            continue
        pending = b""
        text = np.frombuffer(block, np.uint8)
        is_separator, breaks = text == ord(separator), np.flatnonzero(text == _NEWLINE)
        last_lines = np.arange(len(breaks))
        if b'"' in block:
            is_quote = text == _QUOTE
            quotes = np.flatnonzero(is_quote)
            beside = np.concatenate([text[quotes[::2] - 1], text[quotes[1::2] + 1]])
            if not np.isin(beside, (ord(separator), _NEWLINE, _QUOTE)).all():
                return None
            is_outside = ~np.bitwise_xor.accumulate(is_quote)
            is_separator &= is_outside
            last_lines = last_lines[is_outside[breaks]]
        stops = breaks[last_lines] + 1
        size = np.diff(stops, prepend=0)
        first_lines = np.concatenate([[0], last_lines[:-1] + 1])
        bare = np.flatnonzero(np.frombuffer(block.translate(None, filler), np.uint8) == _NEWLINE)
        is_row = np.diff(bare[last_lines], prepend=-1) > 1
        counts = np.add.reduceat(is_separator, stops - size, dtype=np.int32)
        if (counts[is_row] != width - 1).any():
            return None
        has_blanks |= not is_row.all()
        whole = memoryview(data)[stop - len(block) : stop]
        kept.append(whole if is_row.all() else text[np.repeat(is_row, size)].tobytes())
        sizes.append(size[is_row])
        lines.append(line + first_lines[is_row])
        line += len(breaks)
    if pending:
        return None
    regular = b"".join(kept) if has_blanks else data
    offsets = np.concatenate(sizes).cumsum()
    return Records(regular, separator, offsets, np.concatenate(lines), width)


def _rewrite(data: bytes, dialect: Dialect, widths: range, first_line: int, where: str) -> Records:
    width = widths[-1]
    rows, lines = [], []
    for line, cells in _split(data, dialect, first_line, where):
        if not any(map(str.strip, cells)) and (width > 1 or cells != [""]):
            continue
        if len(cells) < widths[0] or any(map(str.strip, cells[width:])):
            raise DataError(
                f"{where}, line {line}: {len(cells)} cells where the table has {width} columns; "
                "mend the line, or set `separator`, `quote`, `names`, `skip_rows` or `skip_footer`"
            )
        cells = cells[:width] + [""] * (width - len(cells))
        rows.append(('"' + '","'.join([c.replace('"', '""') for c in cells]) + '"\n').encode())
        lines.append(line)
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return Records(b"".join(rows), ",", offsets, np.array(lines, np.int64), width)


def _split(
    data: bytes, dialect: Dialect, first_line: int, where: str
) -> Iterator[tuple[int, list[str]]]:
    lines = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="\n")
    taken: list[str] = []

    def take() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield text

    line = first_line
    try:
        for cells in dialect.split(take()):
            # A lenient reader lets an unclosed quote swallow the rows below it.
            if "\n" in "".join(cells):
                next(dialect.split(taken, strict=True))
            yield line, cells
            line += len(taken)
            taken.clear()
    except csv.Error:
        raise DataError(
            f"{where}, line {line}: a quote is opened and not closed; "
            "mend the line, or set `quote: none` if quotes are part of the text"
        ) from None
