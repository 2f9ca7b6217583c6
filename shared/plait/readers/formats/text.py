"""From a file's bytes to UTF-8 in which every line ends with one line feed."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from io import BufferedIOBase, BytesIO
from pathlib import Path

from plait.errors import DataError
from plait.readers.limits import MAX_LINE_BYTES, MAX_TEXT_BYTES

_BLOCK_BYTES = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or a zip archive",
    (b"\x28\xb5\x2f\xfd",): "compressed with Zstandard",
    (b"PAR1", b"\x93NUMPY"): "a Parquet or NumPy file, compressed or with the wrong `format`",
}


def read_text(path: Path, encoding: str | None, where: str) -> tuple[bytes, str]:
    """A file's text, unpacked if need be, and the encoding that it had."""
    data = _read_bytes(path, where)
    for starts, what in _NOT_TEXT.items():
        if data.startswith(starts):
            raise DataError(f"{where}: this is {what}; save it as CSV or plain Parquet")
    marked = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    encoding = marked or encoding or _detect_encoding(data, where)
    if encoding != "utf-8" or not data.isascii():
        try:
            data = data.decode(encoding).removeprefix("\ufeff").encode()
        except UnicodeError as error:
            line = line_at(data, getattr(error, "start", 0))
            raise DataError(f"{where}, line {line}: not {encoding}; set `encoding`") from None
    if len(re.findall(rb"[\x01-\x08\x0e-\x19]", data[:4096])) > 8:
        raise DataError(f"{where}: not a text file; Plait reads CSV, Parquet, .npy and LIBSVM")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.replace(b"\0", b"").removesuffix(b"\x1a")
    return (data if data.endswith(b"\n") else data + b"\n"), encoding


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


def _open(path: Path) -> BufferedIOBase:
    with path.open("rb") as file:
        head = file.read(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if head.startswith(b"BZh") and head[4:] == b"1AY&SY":
        return bz2.open(path)
    return lzma.open(path) if head.startswith(b"\xfd7zXZ\0") else path.open("rb")


def _read_bytes(path: Path, where: str) -> bytes:
    """Limits are checked block by block, so a small archive of endless bytes is refused early."""
    text = BytesIO()  # It grows in place, where joining pieces would hold the file twice.
    size = unbroken = 0
    try:
        with _open(path) as file:
            while piece := file.read(_BLOCK_BYTES):
                size += len(piece)
                if max(size, path.stat().st_size) > MAX_TEXT_BYTES:
                    raise DataError(
                        f"{where}: a text file may hold {MAX_TEXT_BYTES >> 30} GiB at most; "
                        "split it into a folder of files, or use Parquet"
                    )
                ends = [at for at in (piece.find(b"\n"), piece.find(b"\r")) if at >= 0]
                unbroken += min(ends, default=len(piece))
                if unbroken > MAX_LINE_BYTES:
                    line = text.getvalue().count(b"\n") + 1
                    raise DataError(
                        f"{where}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
                    )
                if ends:
                    unbroken = len(piece) - 1 - max(piece.rfind(b"\n"), piece.rfind(b"\r"))
                text.write(piece)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or "the compressed file is damaged or cut short"
        raise DataError(f"{where}: {reason}") from None
    return text.getvalue()


def _detect_encoding(data: bytes, where: str) -> str:
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError:
        # Western text has an accent here and there. Whole words of high bytes are another script,
        # and a UTF-8 accent among them means that the file mixes two encodings.
        foreign = re.search(rb"[\x80-\xff]{4}|\xc3[\xa0-\xbf]|[\x81\x8d\x8f\x90\x9d]", data)
        if foreign and b"\0" not in head:
            raise DataError(
                f"{where}, line {line_at(data, foreign.start())}: the file is neither UTF-8 nor "
                "Latin-1 throughout; set `encoding`"
            ) from None
        return "latin-1" if foreign else "cp1252"
    return "utf-8"
