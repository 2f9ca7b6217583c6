"""Finding the rows of delimited text, and the line that each came from.

Polars silently pads a short row with nulls, and takes a stray quote for the start of a cell. So it
is given only regular text: quotes enclose whole cells, and all rows are equally wide. NumPy checks
quickly whether a file is regular, and Python's `csv` rewrites one that is not.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any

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
        # Without a `quotechar`, the reader takes quotes for plain characters.
        style: dict[str, Any] = {"delimiter": self.separator, "quotechar": self.quote}
        return csv.reader(lines, **style, skipinitialspace=True, strict=strict)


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
        # A header keeps Polars from mistaking the rows' first bytes for a compressed file's.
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


def find_records(data: bytes, dialect: Dialect, widths: range, line: int, where: str) -> Records:
    """The non-blank rows of text that starts on `line`. Each must have one of `widths`."""
    is_standard = dialect.separator != " " and dialect.quote == '"'
    found = _index(data, dialect.separator, widths[-1], line) if is_standard else None
    return found or _rewrite(data, dialect, widths, line, where)


def _index(data: bytes, separator: str, width: int, line: int) -> Records | None:
    """The records of text that is regular already, or None if it is not."""
    filler = b" \t" + (b'"' + separator.encode() if width > 1 else b"")
    kept: list[bytes | memoryview] = []
    sizes, lines = [np.zeros(1, np.int64)], [np.zeros(0, np.int64)]
    pending, has_blanks = b"", False
    for start, block in blocks(data):
        stop = start + len(block)
        block = pending + block
        if block.count(b'"') % 2:  # A quoted cell goes on in the next block, or is never closed.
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


def _rewrite(data: bytes, dialect: Dialect, widths: range, line: int, where: str) -> Records:
    """The records of any text, rewritten with commas and with every cell in quotes."""
    width, rows, lines = widths[-1], [], []
    text, again = tee(io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="\n"))
    try:
        for cells in dialect.split(text):
            breaks = "".join(cells).count("\n")
            own_lines = list(islice(again, 1 + breaks))
            if breaks:  # The lenient reader lets an unclosed quote swallow the rows below it.
                next(dialect.split(own_lines, strict=True))
            if any(map(str.strip, cells)) or (width == 1 and cells == [""]):
                if len(cells) < widths[0] or any(map(str.strip, cells[width:])):
                    raise DataError(
                        f"{where}, line {line}: {len(cells)} cells where the table has {width} "
                        "columns; mend the line, or set `separator`, `quote`, `names`, "
                        "`skip_rows` or `skip_footer`"
                    )
                quoted = [cell.replace('"', '""') for cell in cells[:width]]
                rows.append(
                    ('"' + '","'.join(quoted + [""] * (width - len(cells))) + '"\n').encode()
                )
                lines.append(line)
            line += len(own_lines)
    except csv.Error:
        raise DataError(
            f"{where}, line {line}: a quote is opened and not closed; "
            "mend the line, or set `quote: none` if quotes are part of the text"
        ) from None
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return Records(b"".join(rows), ",", offsets, np.array(lines, np.int64), width)
