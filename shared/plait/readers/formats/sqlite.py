"""A table or view of an SQLite file. The file is never written to."""

import sqlite3
from contextlib import closing
from pathlib import Path

from plait.errors import DataError
from plait.readers.formats.table import choose_name, name_columns
from plait.readers.formats.values import BATCH_CELLS, Column, ValueTable
from plait.readers.paths import companions
from plait.spec.read import ReadOptions
from plait.spec.strict import listed

_NAMES = r"""SELECT name FROM sqlite_master
WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\' ORDER BY name"""


def open_sqlite(path: Path, options: ReadOptions, where: str) -> ValueTable:
    """The table or view that the options name, or else the only one."""
    # As `immutable` it needs no lock file, so its folder may be read-only. But that would ignore
    # the changes that a journal holds.
    uri = f"{path.as_uri()}?{'mode=ro' if companions(path) else 'immutable=1'}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as database:
            names = [name for (name,) in database.execute(_NAMES)]
            if options.table is None and len(names) != 1:
                raise DataError(f"{where}: set `table` to one of {listed(names) or 'its tables'}")
            name = choose_name("table", options.table or names[0], names, where)
            where = f"{where}, table {name!r}"
            cursor = database.execute('SELECT * FROM "{}"'.format(name.replace('"', '""')))
            found = [column[0] for column in cursor.description]
            columns = [Column() for _ in found]
            while rows := cursor.fetchmany(BATCH_CELLS // len(found)):
                for column, cells in zip(columns, zip(*rows, strict=True), strict=True):
                    column.extend(cells)
    except sqlite3.Error:  # Its message may quote a cell.
        raise DataError(
            f"{where}: not a readable SQLite database, or locked or cut short"
        ) from None
    positions = name_columns(found, options.names, where)
    numbers = range(1, columns[0].length + 1)
    detected = {"format": "sqlite", "table": name}
    return ValueTable(columns, positions, numbers, options, where, detected)
