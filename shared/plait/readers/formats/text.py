"""Turning a file's bytes into UTF-8 in which every line ends with one line feed."""

import os
import re
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

import chardet
from xopen import xopen

from plait.errors import DataError
from plait.readers.limits import MAX_LINE_BYTES, MAX_TEXT_BYTES

_BLOCK_BYTES = 1 << 20
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
# A table has too few words to tell code pages apart, so no other is ever guessed.
_ENCODINGS = (*_MARKED, "ascii", "utf-8", "utf-16-le", "utf-16-be", "cp1252")
# Whole words of high bytes, a UTF-8 accent, or a byte that Windows-1252 does not have.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|\xc3[\xa0-\xbf]|[\x81\x8d\x8f\x90\x9d]")
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or a zip archive",
    (b"PAR1", b"\x93NUMPY"): "a Parquet or NumPy file, compressed or with the wrong `format`",
}


def read_text(path: Path, encoding: str | None, where: str) -> tuple[bytes, str]:
    """A file's text and the encoding that it had. A byte-order mark overrides `encoding`."""
    data = _decompress(path, where)
    for starts, what in _NOT_TEXT.items():
        if data.startswith(starts):
            raise DataError(f"{where}: this is {what}; save it as CSV or plain Parquet")
    size = 4096 if encoding or data.isascii() else len(data) + 1  # An accent may come late.
    found = chardet.detect(data, max_bytes=size, include_encodings=_ENCODINGS, compat_names=False)
    if not encoding or found["encoding"] in _MARKED:
        encoding = (found["encoding"] or "utf-8").removesuffix("-sig").replace("ascii", "utf-8")
        if encoding == "cp1252" and (foreign := _NOT_WESTERN.search(data)):
            raise DataError(
                f"{where}, line {line_at(data, foreign.start())}: the file is neither UTF-8 nor "
                "Latin-1 throughout; set `encoding`"
            )
    is_binary = len(re.findall(rb"[\x01-\x08\x0e-\x19]", data[:4096])) > 8
    if is_binary and not re.match(r"utf.?(16|32)", encoding, re.IGNORECASE):
        raise DataError(f"{where}: not a text file; Plait reads CSV, Parquet, .npy and LIBSVM")
    if encoding != "utf-8" or not data.isascii():
        try:
            data = data.decode(encoding).removeprefix("\ufeff").encode()
        except UnicodeError as error:
            line = line_at(data, getattr(error, "start", 0))
            raise DataError(f"{where}, line {line}: not {encoding}; set `encoding`") from None
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.replace(b"\0", b"").removesuffix(b"\x1a")
    return (data if data.endswith(b"\n") else data + b"\n"), encoding


def _decompress(path: Path, where: str) -> bytes:
    """Limits are checked block by block, so a small archive of endless bytes is refused early."""
    text = BytesIO()  # It grows in place, where joining pieces would hold the file twice.
    line_bytes, stored = 0, path.stat().st_size
    # A file opened by its descriptor has no name, so xopen goes by its content.
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as file:
        while True:
            try:
                piece = file.read(_BLOCK_BYTES)
            except Exception as error:  # Each kind of compression has its own errors.
                reason = getattr(error, "strerror", None)
                reason = reason or "the compressed file is damaged or cut short"
                raise DataError(f"{where}: {reason}") from None
            if not piece:
                return text.getvalue()
            if max(text.tell() + len(piece), stored) > MAX_TEXT_BYTES:
                raise DataError(
                    f"{where}: a text file may hold {MAX_TEXT_BYTES >> 30} GiB at most; "
                    "split it into a folder of files, or use Parquet"
                )
            ends = [at for at in (piece.find(b"\n"), piece.find(b"\r")) if at >= 0]
            line_bytes += min(ends, default=len(piece))
            if line_bytes > MAX_LINE_BYTES:
                line, limit = line_at(text.getvalue(), text.tell()), MAX_LINE_BYTES >> 20
                raise DataError(f"{where}, line {line}: longer than the limit of {limit} MiB")
            if ends:
                line_bytes = len(piece) - 1 - max(piece.rfind(b"\n"), piece.rfind(b"\r"))
            text.write(piece)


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
