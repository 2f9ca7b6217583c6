"""The rows of delimited text, found in one pass and parsed later, a batch at a time.

The pass divides the text into *segments*, runs of whole rows of about one block each, and notes
where each lies. A later read loads only the segments that hold its rows.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.readers.formats.records import (
    Dialect,
    OpenQuoteError,
    Records,
    find_records,
    index_plain,
    parse_columns,
)
from plait.readers.formats.text import TextFile
from plait.readers.limits import LARGE_FILE_BYTES, MAX_LINE_BYTES
from plait.readers.types.cells import PartlyParsed

_BATCH_BYTES = 8 << 20
_BATCH_SEGMENTS = 32
# Unpacking or rewriting text is slow, so this much of such text stays in memory.
_KEPT_BYTES = 256 << 20


@dataclass
class _Segment:
    """The text is `trim` of the file's `span`, and starts on `line`.

    `lines` gives each row's line, unless each line is a row.
    """

    span: range
    trim: slice
    line: int
    rows: range
    lines: NDArray[np.int64] | None
    has_quotes: bool
    is_regular: bool
    kept: Records | None


class TextRows:
    """`scan` must come first. Rows are numbered from 0, and blank lines are none."""

    def __init__(self, text: TextFile, dialect: Dialect, widths: range) -> None:
        self.text, self._dialect, self._widths = text, dialect, widths
        self.count, self.has_commas = 0, False
        self._segments: list[_Segment] = []
        self.is_large = text.path.stat().st_size >= LARGE_FILE_BYTES

    def scan(self, body: range, line: int) -> Iterator[Records]:
        """Check and index the text at the offsets `body`, which starts on `line`."""
        kept = 0
        for span, trim, data, records in self._divide(body, line):
            if count := len(records.lines):
                is_regular = records.data is data
                is_slow = not (is_regular and self.text.can_seek)
                kept += len(records.data) * is_slow
                segment = _Segment(
                    span=span,
                    trim=trim,
                    line=line,
                    rows=range(self.count, self.count + count),
                    lines=None if records.next_line - line == count else records.lines,
                    has_quotes=b'"' in records.data,
                    is_regular=is_regular,
                    kept=records if is_slow and kept <= _KEPT_BYTES else None,
                )
                self._segments.append(segment)
                self.count += count
                self.has_commas = self.has_commas or b"," in data
                yield records
            line = records.next_line

    def line(self, row: int) -> int:
        """The line on which a row starts."""
        segment = self._segments[bisect_right(self._segments, row, key=lambda s: s.rows.start) - 1]
        within = row - segment.rows.start
        return segment.line + within if segment.lines is None else int(segment.lines[within])

    def texts(self, only_quoted: bool = False) -> Iterator[tuple[bytes, str]]:
        """The regular text and separator of each segment, or of each that has a quote."""
        return self._texts([s for s in self._segments if s.has_quotes or not only_quoted])

    def columns(self, positions: Sequence[int], rows: range) -> Iterator[list[pl.Series]]:
        """The cells of some columns in some rows, as strings, in batches."""
        segments = self._holding(rows)
        start = segments[0].rows.start if segments else 0
        for texts, separator in _in_batches(self._texts(segments) if positions else ()):
            columns = parse_columns(texts, separator, self._widths[-1], positions)
            yield [column[max(rows.start - start, 0) : rows.stop - start] for column in columns]
            start += len(columns[0])

    def partly_parsed(
        self, positions: Sequence[int], rows: range, mark: str
    ) -> Iterator[list[PartlyParsed]]:
        """The same with the plain fractions parsed already, which is quicker for a large file."""
        from plait.readers.formats.kernels import Piece, join_pieces, split_columns

        def split(segment: _Segment, text: tuple[bytes, str]) -> list[Piece]:
            start = segment.rows.start
            own = range(len(segment.rows))[max(rows.start - start, 0) : rows.stop - start]
            return split_columns(*text, self._widths[-1], positions, own, mark)

        segments = self._holding(rows)
        pieces = map(split, segments, self._texts(segments))
        while batch := list(islice(pieces, _BATCH_SEGMENTS)):
            yield [join_pieces(column) for column in zip(*batch, strict=True)]

    def row_texts(self, rows: range) -> Iterator[pl.Series]:
        """Each of some rows as one text, in batches."""
        segments = self._holding(rows)
        for segment, found in zip(segments, self._load(segments), strict=True):
            records, start = self._records(segment, found), segment.rows.start
            offsets = records.offsets[max(rows.start - start, 0) : rows.stop - start + 1].tolist()
            texts = [records.data[begin:end].decode() for begin, end in pairwise(offsets)]
            yield pl.Series(texts, dtype=pl.String)

    def forget_all_but(self, rows: range) -> None:
        """Free the memory of the other rows."""
        self._segments = self._holding(rows)

    def _divide(self, body: range, line: int) -> Iterator[tuple[range, slice, bytes, Records]]:
        """A block that ends inside a quoted cell is joined with the next."""
        start = skipped = end = 0
        pending, stuck, tried = b"", "", 0
        for span, block, is_last in _with_last(self.text.blocks()):
            offset, end = end, end + len(block)
            if not pending:
                start, skipped = span.start, max(body.start - offset, 0)
            pending += block[max(body.start - offset, 0) : max(body.stop - offset, 0)]
            is_last = is_last or end >= body.stop
            may_wait = not is_last and len(pending) < 2 * MAX_LINE_BYTES
            if not pending or (may_wait and b'"' in pending and pending.count(b'"') % 2):
                continue
            try:
                records = self._find(pending, line)
            except OpenQuoteError as error:
                if str(error) != stuck:
                    stuck, tried = str(error), len(pending)
                if is_last or len(pending) - tried > MAX_LINE_BYTES:  # No cell is that long.
                    raise
                continue
            yield range(start, span.stop), slice(skipped, skipped + len(pending)), pending, records
            pending, line = b"", records.next_line

    def _holding(self, rows: range) -> list[_Segment]:
        return [
            s for s in self._segments if max(s.rows.start, rows.start) < min(s.rows.stop, rows.stop)
        ]

    def _load(self, segments: Sequence[_Segment]) -> Iterator[Records | bytes]:
        loaded = self.text.load(segment.span for segment in segments if not segment.kept)
        return (segment.kept or next(loaded)[segment.trim] for segment in segments)

    def _records(self, segment: _Segment, found: Records | bytes) -> Records:
        if isinstance(found, Records):
            return found
        return self._find(found, segment.line)

    def _find(self, data: bytes, line: int) -> Records:
        plain = self.is_large and index_plain(data, self._dialect, self._widths[-1], line)
        return plain or find_records(data, self._dialect, self._widths, line, self.text.where)

    def _texts(self, segments: Sequence[_Segment]) -> Iterator[tuple[bytes, str]]:
        for segment, found in zip(segments, self._load(segments), strict=True):
            if segment.is_regular and isinstance(found, bytes):
                yield found, self._dialect.separator
            else:
                records = self._records(segment, found)
                yield records.data, records.separator


def _with_last(blocks: Iterator[tuple[range, bytes]]) -> Iterator[tuple[range, bytes, bool]]:
    current = next(blocks, None)
    while current:
        following = next(blocks, None)
        yield *current, following is None
        current = following


def _in_batches(texts: Iterable[tuple[bytes, str]]) -> Iterator[tuple[list[bytes], str]]:
    """Runs of texts that have the same separator. Each call of Polars has a fixed cost."""
    batch, size, shared = list[bytes](), 0, ""
    for text, separator in texts:
        if batch and (separator != shared or size >= _BATCH_BYTES):
            yield batch, shared
            batch, size = [], 0
        batch.append(text)
        size, shared = size + len(text), separator
    if batch:
        yield batch, shared
