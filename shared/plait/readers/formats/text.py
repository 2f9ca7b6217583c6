"""Turning a file's bytes into UTF-8 in which every line ends with one line feed."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO

import chardet
from xopen import xopen

from plait.errors import DataError
from plait.readers.formats.signatures import SAS, SPSS, SQLITE, STATA, WORKBOOK
from plait.readers.limits import MAX_LINE_BYTES, MAX_TEXT_BYTES

_BLOCK_BYTES = 1 << 20
_HEAD_BYTES = 1 << 20
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
# A table has too few words to tell code pages apart, so no other is ever guessed.
_ENCODINGS = (*_MARKED, "ascii", "utf-8", "utf-16-le", "utf-16-be", "cp1252")
# Whole words of high bytes, a UTF-8 accent, or a byte that Windows-1252 does not have.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|\xc3[\xa0-\xbf]|[\x81\x8d\x8f\x90\x9d]")
_NOT_TEXT = {
    WORKBOOK: "a workbook or a zip archive",
    (b"PAR1", b"\x93NUMPY"): "a Parquet or NumPy file",
    (*STATA, *SPSS, *SAS): "a file of Stata, SPSS or SAS",
    SQLITE: "an SQLite database",
}


class TextFile:
    """A text file that is read in blocks of whole lines, as often as needed.

    A block's *span* is its range of bytes, once the file is unpacked and any encoding of several
    bytes a character has been changed to UTF-8. A byte-order mark overrides `encoding`.
    """

    def __init__(self, path: Path, encoding: str | None, where: str) -> None:
        self.path, self.where = path, where
        self._whole: bytes | None = None
        self._is_clean = False
        with self._open() as file:
            head = self._read(file, _HEAD_BYTES)
        if len(head) < _HEAD_BYTES:
            self._whole = head
        for starts, what in _NOT_TEXT.items():
            if head.startswith(starts):
                raise DataError(f"{where}: this is {what}; unpack it, or leave `format` out")
        if not self.is_in_memory and b"\0" not in head:  # The last character may be cut in two.
            head = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1] or head
        found = _detect(head, 4096 if encoding or head.isascii() else len(head) + 1)
        self._is_guessed = not encoding or found in _MARKED
        self.encoding = found.removesuffix("-sig") if self._is_guessed else str(encoding)
        # An accent may come late.
        self._is_undecided = self._is_guessed and self.encoding == "utf-8" and head.isascii()
        is_binary = len(re.findall(rb"[\x01-\x08\x0e-\x19]", head[:4096])) > 8
        if is_binary and not re.match(r"utf.?(16|32)", self.encoding, re.IGNORECASE):
            raise DataError(f"{where}: not a text file, nor of another format that Plait reads")
        self._is_recoded = codecs.lookup(self.encoding).name not in ("utf-8", "cp1252", "iso8859-1")
        with path.open("rb") as stored:
            is_packed = stored.read(64) != head[:64]
        self.can_seek = not (is_packed or self._is_recoded)

    @property
    def is_in_memory(self) -> bool:
        """Whether the file is so small that it was read at once."""
        return self._whole is not None

    def blocks(self) -> Iterator[tuple[range, bytes]]:
        """The whole text, with each block's span."""
        start, rest, is_clean = 0, b"", True
        for piece in self._pieces():
            if len(rest) + len(piece) > MAX_LINE_BYTES:
                self._check_line_length(start, len(rest), piece)
            stop = piece.rfind(b"\n") + 1
            stop = piece.rfind(b"\r", stop, -1) + 1 or stop  # A line feed may follow the last one.
            if stop:
                block, rest = b"".join([rest, memoryview(piece)[:stop]]), piece[stop:]
                cleaned = self._clean(block, start)
                is_clean = is_clean and cleaned is block
                yield range(start, start + len(block)), cleaned
                start += len(block)
            else:
                rest += piece
        if rest:
            yield range(start, start + len(rest)), self._clean(rest, start)
        self._is_clean = is_clean and not rest

    def load(self, spans: Iterable[range]) -> Iterator[bytes]:
        """The text of some spans, which are in order. Each is one block or several in a row."""
        if self.can_seek:
            with self._open(is_packed=False) as file:
                for span in spans:
                    file.seek(span.start)
                    block = self._read(file, len(span))
                    yield block if self._is_clean else self._clean(block, span.start)
            return
        pieces, start, held = self._pieces(), 0, b""
        for span in spans:
            while start + len(held) < span.stop and (piece := next(pieces, None)) is not None:
                passed = min(max(span.start - start, 0), len(held))
                start, held = start + passed, held[passed:] + piece
            yield self._clean(held[span.start - start : span.stop - start], span.start)

    def read(self) -> bytes:
        """All of the text at once, for the formats that are not read in batches."""
        text = BytesIO()  # It grows in place, where joining pieces would hold the file twice.
        stored = self.path.stat().st_size
        for span, block in self.blocks():
            if max(span.stop, stored) > MAX_TEXT_BYTES:
                raise DataError(
                    f"{self.where}: an edge list or a LIBSVM file may hold "
                    f"{MAX_TEXT_BYTES >> 30} GiB at most; split it into a folder of files"
                )
            text.write(block)
        return text.getvalue() or b"\n"

    def head(self, skipped: int = 0) -> bytes:
        """The first lines: so many, and then enough to show the format and the layout."""
        text, lines, enough = BytesIO(), 0, 0
        for _, block in self.blocks():
            text.write(block)
            below = block[offset_of_line(block, max(skipped - lines, 0)) :]
            lines += block.count(b"\n") if lines < skipped else 0
            enough += len(re.findall(rb'[^\s,;"][^\n]*\n', below[: offset_of_line(below, 1000)]))
            if enough >= 100 or (enough >= 10 and len(below) >= _HEAD_BYTES // 2):
                break
        return text.getvalue() or b"\n"

    @contextmanager
    def _open(self, is_packed: bool = True) -> Iterator[IO[bytes]]:
        if self._whole is not None:
            yield BytesIO(self._whole)
            return
        with ExitStack() as stack:
            # A file opened by its descriptor has no name, so xopen goes by its content.
            raw = stack.enter_context(os.fdopen(os.open(self.path, os.O_RDONLY), "rb"))
            yield stack.enter_context(xopen(raw, "rb", threads=0)) if is_packed else raw

    def _read(self, file: IO[bytes], size: int) -> bytes:
        try:
            return file.read(size)
        except Exception as error:  # Each kind of compression has its own errors.
            reason = getattr(error, "strerror", None)
            reason = reason or "the compressed file is damaged or cut short"
            raise DataError(f"{self.where}: {reason}") from None

    def _pieces(self) -> Iterator[bytes]:
        """The bytes that spans count, cut anywhere."""
        decoder, lines = codecs.getincrementaldecoder(self.encoding)(), 0
        with self._open() as file:
            while (piece := self._read(file, _BLOCK_BYTES)) and not self._is_recoded:
                yield piece
            while self._is_recoded:
                try:
                    text = decoder.decode(piece, final=not piece).encode()
                except UnicodeError as error:
                    raise self._not_encoded(
                        lines + line_at(piece, getattr(error, "start", 0))
                    ) from None
                yield text
                if not piece:
                    return
                lines, piece = lines + text.count(b"\n"), self._read(file, _BLOCK_BYTES)

    def _clean(self, block: bytes, start: int) -> bytes:
        if not block.isascii():
            block = self._as_utf8(block, start)
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        block = block.replace(b"\0", b"").removesuffix(b"\x1a")
        return block if block.endswith(b"\n") or not block else block + b"\n"

    def _as_utf8(self, block: bytes, start: int) -> bytes:
        if self._is_undecided:
            is_western = _detect(block, len(block) + 1) == "cp1252"
            self.encoding, self._is_undecided = "cp1252" if is_western else "utf-8", False
        is_western = self._is_guessed and self.encoding == "cp1252"
        if is_western and (foreign := _NOT_WESTERN.search(block)):
            raise DataError(
                f"{self.where}, line {self._line_at(start + foreign.start())}: the file is neither "
                "UTF-8 nor Latin-1 throughout; set `encoding`"
            )
        try:
            text = block.decode("utf-8" if self._is_recoded else self.encoding)
        except UnicodeDecodeError as error:
            raise self._not_encoded(self._line_at(start + error.start)) from None
        return (text if start else text.removeprefix("\ufeff")).encode()

    def _not_encoded(self, line: int) -> DataError:
        return DataError(f"{self.where}, line {line}: not {self.encoding}; set `encoding`")

    def _check_line_length(self, start: int, length: int, piece: bytes) -> None:
        """So a small archive of endless bytes is refused early."""
        ends = [at for at in (piece.find(b"\n"), piece.find(b"\r")) if at >= 0]
        if length + min(ends, default=len(piece)) > MAX_LINE_BYTES:
            line, limit = self._line_at(start), MAX_LINE_BYTES >> 20
            raise DataError(f"{self.where}, line {line}: longer than the limit of {limit} MiB")

    def _line_at(self, offset: int) -> int:
        """Lines are counted only for an error, by reading the file again."""
        line = 1
        for piece in self._pieces():
            line, offset = line + piece.count(b"\n", 0, offset), offset - len(piece)
            if offset <= 0:
                break
        return line


def _detect(data: bytes, size: int) -> str:
    found = chardet.detect(data, max_bytes=size, include_encodings=_ENCODINGS, compat_names=False)
    return (found["encoding"] or "utf-8").replace("ascii", "utf-8")


def keeps_ascii(encoding: str) -> bool:
    """Whether plain letters, digits and marks mean in an encoding what they do in ASCII."""
    sample = bytes([9, 10, 13, *range(32, 92), *range(93, 126)])
    return sample.decode(encoding, "ignore") == sample.decode()


def line_at(data: bytes, offset: int) -> int:
    """The number of the line that holds a byte."""
    return data.count(b"\n", 0, offset) + 1


def offset_of_line(data: bytes, lines: int) -> int:
    """The offset after so many lines, or the end."""
    offset = 0
    for _ in range(lines):
        offset = data.find(b"\n", offset) + 1
        if not offset:
            return len(data)
    return offset


def offset_of_footer(data: bytes, lines: int) -> int:
    """The offset at which the last so many lines start. Blank lines do not count."""
    stop = len(data)
    while lines and stop:
        start = data.rfind(b"\n", 0, stop - 1) + 1
        lines -= bool(data[start:stop].strip(b' \t\n,;"'))
        stop = start
    return stop


def blocks(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines with their offsets, small enough to take apart with NumPy."""
    start = 0
    while start < len(data):
        stop = data.find(b"\n", start + _BLOCK_BYTES) + 1 or len(data)
        yield start, data[start:stop]
        start = stop
