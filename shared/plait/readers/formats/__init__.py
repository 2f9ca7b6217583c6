"""The file formats. To add one, write a module that opens a `Table` and list it in `FORMATS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import polars as pl

from plait.errors import DataError
from plait.readers.formats import signatures
from plait.readers.formats.delimited import DelimitedTable
from plait.readers.formats.excel import open_excel
from plait.readers.formats.jsonl import JsonTable, looks_like_json
from plait.readers.formats.labelled import LabelledTable
from plait.readers.formats.sparse import SparseTable, looks_like_libsvm, read_libsvm
from plait.readers.formats.sqlite import open_sqlite
from plait.readers.formats.table import Table
from plait.readers.formats.text import TextFile
from plait.readers.formats.typed import open_npy, open_parquet
from plait.readers.names import fold, tidy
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
    text = TextFile(path, options.encoding, where)
    head = text.head(options.skip_rows or 0)
    is_described = (
        options.format or options.names or options.separator or options.header is not None
    )
    table: Table
    if options.format == "jsonl" or (not options.format and looks_like_json(head)):
        table = JsonTable(text, options, where)
    elif options.format == "libsvm" or (not is_described and looks_like_libsvm(head)):
        table = read_libsvm(text.read(), where)
    else:
        table = DelimitedTable(text, head, options, where)
    table.detected["encoding"] = text.encoding
    return table


TEXT = FileFormat(_open_text)
FORMATS: dict[Format, FileFormat] = {
    "parquet": FileFormat(open_parquet, (b"PAR1",), (".parquet",), is_lazy=True),
    "npy": FileFormat(open_npy, (b"\x93NUMPY",), is_lazy=True),
    "excel": FileFormat(open_excel, signatures.WORKBOOK),
    "stata": FileFormat(partial(LabelledTable, program="stata"), signatures.STATA),
    "spss": FileFormat(partial(LabelledTable, program="spss"), signatures.SPSS),
    "sas": FileFormat(partial(LabelledTable, program="sas"), signatures.SAS),
    "sqlite": FileFormat(open_sqlite, signatures.SQLITE),
    "csv": TEXT,
    "jsonl": TEXT,
    "libsvm": TEXT,
    "edges": TEXT,
    "files": TEXT,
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
    table.reading = file.reading
    if options.folder_columns:
        table.constants = _folder_values(file, table)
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


def _folder_values(file: DataFile, table: Table) -> dict[str, str | None]:
    """The columns that folders such as `year=2024` name, but for those that the file stores."""
    if isinstance(table, SparseTable):
        raise DataError(f"{file.where}: sparse data cannot have `folder_columns`")
    stored, values = {fold(name) for name in table.names}, dict[str, str | None]()
    for folder in PurePosixPath(file.name).parts[:-1]:
        name, mark, value = map(unquote, folder.partition("="))
        if mark and tidy(name) and fold(name) not in stored:
            values[tidy(name)] = None if value == "__HIVE_DEFAULT_PARTITION__" else value
    return values
