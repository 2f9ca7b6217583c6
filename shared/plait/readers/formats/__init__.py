"""The file formats. To add one, write a module that opens a `Table` and list it in `FORMATS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from plait.errors import DataError
from plait.readers.formats.delimited import DelimitedTable
from plait.readers.formats.sparse import looks_like_libsvm, read_libsvm
from plait.readers.formats.table import Table
from plait.readers.formats.text import read_text
from plait.readers.formats.typed import open_npy, open_parquet
from plait.readers.paths import DataFile
from plait.spec.read import Format, ReadOptions


@dataclass(frozen=True)
class FileFormat:
    """How to open a format, and the first bytes or the endings by which its files are known.

    A table that `is_lazy` goes back to its file whenever columns are read.
    """

    open: Callable[[Path, ReadOptions, str], Table]
    signatures: tuple[bytes, ...] = ()
    suffixes: tuple[str, ...] = ()
    is_lazy: bool = False


def _open_text(path: Path, options: ReadOptions, where: str) -> Table:
    if options.format == "edges":
        raise DataError(f"{where}: an edge list is not a table; leave `format` out to read columns")
    data, encoding = read_text(path, options.encoding, where)
    is_described = (
        options.format or options.names or options.separator or options.header is not None
    )
    is_libsvm = options.format == "libsvm" or (not is_described and looks_like_libsvm(data))
    table = read_libsvm(data, where) if is_libsvm else DelimitedTable(data, options, where)
    table.detected["encoding"] = encoding
    return table


TEXT = FileFormat(_open_text)
FORMATS: dict[Format, FileFormat] = {
    "parquet": FileFormat(open_parquet, (b"PAR1",), (".parquet",), is_lazy=True),
    "npy": FileFormat(open_npy, (b"\x93NUMPY",), is_lazy=True),
    "csv": TEXT,
    "libsvm": TEXT,
    "edges": TEXT,
}


def find_format(file: DataFile, options: ReadOptions) -> FileFormat:
    """The format that the options name, or else the first that matches the file, or else text."""
    if options.format:
        return FORMATS[options.format]
    with file.reading(), file.path.open("rb") as stream:
        head = stream.read(64)
    for format in FORMATS.values() if head else ():
        if head.startswith(format.signatures) or file.path.suffix.lower() in format.suffixes:
            return format
    return TEXT


def open_table(file: DataFile, options: ReadOptions) -> Table:
    """Open a file of any format. Every read of it, now or later, checks that it is unchanged."""
    format = find_format(file, options)
    with file.reading():
        table = format.open(file.path, options, file.where)
    table.detected = {"file": file.name, **table.detected}
    opened, read = file.version, table.read

    def checked_read(names: Sequence[str]) -> list[pl.Series]:
        with file.reading():
            if file.version == opened:
                return read(names)
            # The path has the same bytes as before, but the table may hold on to a replaced file.
            reopened = format.open(file.path, options, file.where)
            reopened.narrow(table.rows)
            return reopened.read(names)

    if format.is_lazy:
        table.read = checked_read  # type: ignore[method-assign]
    return table
