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


class OpenQuoteError(DataError):
    """A quote is not closed, or not within the text that has been read so far."""


@dataclass(frozen=True)
class Records:
    """Regular text. Row i is `data[offsets[i]:offsets[i + 1]]`, and began on line `lines[i]`.

    `next_line` is the line after the text that the rows were found in.
    """

    data: bytes
    separator: str
    offsets: NDArray[np.int64]
    lines: NDArray[np.int64]
    next_line: int

    def cells(self, row: int) -> list[str]:
        """The cells of one row."""
        text = self.data[self.offsets[row] : self.offsets[row + 1]].decode()
        return next(Dialect(self.separator).split([text]))


def parse_columns(
    texts: Sequence[bytes], separator: str, width: int, positions: Sequence[int]
) -> list[pl.Series]:
    """The cells of some columns of regular text, as strings."""
    # A header keeps Polars from mistaking the rows' first bytes for a compressed file's.
    top = separator.join(f'"{at}"' for at in range(width))
    frame = pl.read_csv(
        b"".join([top.encode(), b"\n", *texts]),
        separator=separator,
        columns=sorted(set(positions)),
        infer_schema=False,
    )
    return [frame[str(position)] for position in positions]


def find_records(data: bytes, dialect: Dialect, widths: range, line: int, where: str) -> Records:
    """The non-blank rows of text that starts on `line`. Each must have one of `widths`."""
    is_standard = dialect.separator != " " and dialect.quote == '"'
    found = _index(data, dialect.separator, widths[-1], line) if is_standard and data else None
    return found or _rewrite(data, dialect, widths, line, where)


def index_plain(data: bytes, dialect: Dialect, width: int, line: int) -> Records | None:
    """A compiled shortcut for regular text without quotes or blank lines. None for any other."""
    from plait.readers.formats.kernels import line_ends

    if dialect.separator == " " or dialect.quote != '"' or b'"' in data:
        return None
    ends = line_ends(np.frombuffer(data, np.uint8), ord(dialect.separator), width)
    if not len(ends):
        return None
    offsets, lines = np.concatenate([[0], ends + 1]), np.arange(line, line + len(ends))
    return Records(data, dialect.separator, offsets, lines, line + len(ends))


def _index(data: bytes, separator: str, width: int, line: int) -> Records | None:
    """The records of text that is regular already, or None if it is not."""
    text = np.frombuffer(data, np.uint8)
    is_separator, breaks = text == ord(separator), np.flatnonzero(text == _NEWLINE)
    last_lines = np.arange(len(breaks))
    if b'"' in data:
        is_quote = text == _QUOTE
        quotes = np.flatnonzero(is_quote)
        beside = np.concatenate([text[quotes[::2] - 1], text[quotes[1::2] + 1]])
        if len(quotes) % 2 or not np.isin(beside, (ord(separator), _NEWLINE, _QUOTE)).all():
            return None
        is_outside = ~np.bitwise_xor.accumulate(is_quote)
        is_separator &= is_outside
        last_lines = last_lines[is_outside[breaks]]
    ends = breaks[last_lines]
    size = np.diff(ends, prepend=-1)
    filler = b" \t" + (b'"' + separator.encode() if width > 1 else b"")
    is_filler = np.zeros(256, bool)
    is_filler[[*filler, _NEWLINE]] = True
    starts = ends + 1 - size
    # A few bytes of each row nearly always show that it is not blank.
    probes = np.clip([starts, starts + 1, starts + size // 2, ends - 2, ends - 1], starts, ends)
    is_row = ~is_filler[text[probes]].all(axis=0)
    if not is_row.all():
        bare = np.flatnonzero(np.frombuffer(data.translate(None, filler), np.uint8) == _NEWLINE)
        is_row = np.diff(bare[last_lines], prepend=-1) > 1
    if (np.diff(_count_before(is_separator, ends), prepend=0)[is_row] != width - 1).any():
        return None
    regular = data if is_row.all() else text[np.repeat(is_row, size)].tobytes()
    offsets = np.concatenate([[0], size[is_row].cumsum()])
    lines = line + np.concatenate([[0], last_lines[:-1] + 1])[is_row]
    return Records(regular, separator, offsets, lines, line + len(breaks))


def _count_before(flags: NDArray[np.bool_], positions: NDArray[np.intp]) -> NDArray[np.int64]:
    """How many flags are set before each position. They are counted 64 at a time."""
    words = np.zeros(len(flags) // 64 + 1, "<u8")
    packed = np.packbits(flags, bitorder="little")
    words.view(np.uint8)[: len(packed)] = packed
    through_word = np.bitwise_count(words).cumsum(dtype=np.int64)
    word, bit = np.divmod(positions, 64)
    counts: NDArray[np.int64] = through_word[word] - np.bitwise_count(
        words[word] >> bit.astype("<u8")
    )
    return counts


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
        raise OpenQuoteError(
            f"{where}, line {line}: a quote is opened and not closed; "
            "mend the line, or set `quote: none` if quotes are part of the text"
        ) from None
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return Records(b"".join(rows), ",", offsets, np.array(lines, np.int64), line)
