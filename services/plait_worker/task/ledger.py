"""A site's record of which rows its jobs have used, and together with which other sites.

Subtracting two jobs' sums gives the sums over the rows by which they differ. The ledger is what a
new job's rows are compared with. It holds tags of rows, and no cell's value.

A *use* is one moment at which a task fixes its rows. It has an entry for those rows, and one for
each column that it sums, which stands for those of the rows that have a value in that column.
"""

import hashlib
import sqlite3
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.federation.schema.columns import MADE_INTO
from plait_worker.site_database import SiteDatabase
from plait_worker.task.row_sets import RowSet

_WHOLE_ROWS = ""
_KEEP_PARTS_SECONDS = 86_400


class Conflict(NamedTuple):
    """The earlier job that is too close, and the column in which it is, if only in one."""

    job: str
    column: str


class _Entry(NamedTuple):
    """The digests of an entry's arrays. One that it lacks has the empty digest."""

    rows: bytes
    people: bytes
    present: bytes


class Ledger:
    """Each method is one transaction, so of two jobs at the same time, one sees the other."""

    def __init__(self, database: SiteDatabase) -> None:
        self._database = database

    @cached_property
    def salt(self) -> bytes:
        """The site's secret for making tags."""
        with self._database.transaction(write=False) as db:
            return bytes(db.execute("SELECT value FROM salt").fetchone()[0])

    def enter(self, use: bytes, job: str, sets: Sequence[RowSet], fewest: int) -> Conflict | None:
        """Record sets of rows, unless one differs from an earlier one by fewer than `fewest`."""
        with self._database.transaction() as db:
            for rows in sets:
                whole = _Entry(_store(db, rows.rows), _store(db, rows.people), b"")
                for label, mask in {_WHOLE_ROWS: None, **rows.present}.items():
                    name = label.partition(MADE_INTO)[0]
                    own = rows.only(mask)
                    present = _store(db, None if mask is None else np.packbits(mask))
                    entry, size = whole._replace(present=present), own.size
                    if earlier := _too_close(db, name, entry, own, size, fewest):
                        db.rollback()
                        return Conflict(earlier, name)
                    values = (use, job, name, size, *entry)
                    db.execute("INSERT INTO uses VALUES (?, ?, ?, ?, ?, ?, ?)", values)
        return None

    def withdraw(self, use: bytes) -> None:
        """Forget a use of which nothing was sent."""
        with self._database.transaction() as db:
            db.execute("DELETE FROM uses WHERE id = ?", (use,))
            db.execute(
                "DELETE FROM arrays WHERE digest NOT IN (SELECT rows FROM uses"
                " UNION SELECT people FROM uses UNION SELECT present FROM uses)"
            )

    def enter_sites(self, job: str, rows: RowSet, sites: str, *, force: bool) -> str | None:
        """Record the sites with which rows are used. If they were only ever used with others, and
        not `force`, give the id of such a job instead.
        """
        digest = _digest(rows.rows)
        with self._database.transaction() as db:
            query = "SELECT sites, job FROM site_sets WHERE rows = ?"
            known: dict[str, str] = dict(db.execute(query, (digest,)))
            if known and sites not in known and not force:
                return next(iter(known.values()))
            db.execute("INSERT OR IGNORE INTO site_sets VALUES (?, ?, ?)", (digest, sites, job))
        return None

    def put_part(self, use: bytes, rows: RowSet) -> None:
        """Leave a task's rows for the site's other tasks of the same job."""
        with self._database.transaction() as db:
            now = time.time()
            db.execute("DELETE FROM parts WHERE stored_at < ?", (now - _KEEP_PARTS_SECONDS,))
            db.execute("INSERT INTO parts VALUES (?, ?, ?)", (use, now, rows.pack()))

    def get_part(self, use: bytes) -> RowSet | None:
        with self._database.transaction(write=False) as db:
            found = db.execute("SELECT content FROM parts WHERE id = ?", (use,)).fetchone()
        return RowSet.unpack(found[0]) if found else None

    def remove_part(self, use: bytes) -> None:
        with self._database.transaction() as db:
            db.execute("DELETE FROM parts WHERE id = ?", (use,))


def _too_close(
    db: sqlite3.Connection, name: str, entry: _Entry, own: RowSet, size: int, fewest: int
) -> str | None:
    """An earlier job whose entry under `name` differs from this one by too little."""
    # Sets differ by at least as much as their sizes do, if both count rows or both count people.
    found = db.execute(
        """SELECT rows, people, present, min(job) FROM uses
        WHERE name = ? AND (abs(size - ?) < ? OR length(people) != ?)
        GROUP BY rows, people, present""",
        (name, size, fewest, len(entry.people)),
    )
    earlier = {_Entry(*digests): str(job) for *digests, job in found}
    if entry in earlier:
        return None
    return next(
        (job for e, job in earlier.items() if 0 < own.difference(_load(db, e)) < fewest), None
    )


def _digest(array: NDArray[Any]) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


def _store(db: sqlite3.Connection, array: NDArray[Any] | None) -> bytes:
    if array is None:
        return b""
    digest = _digest(array)
    db.execute("INSERT OR IGNORE INTO arrays VALUES (?, ?)", (digest, array.tobytes()))
    return digest


def _load(db: sqlite3.Connection, entry: _Entry) -> RowSet:
    def array(digest: bytes, dtype: str) -> NDArray[Any]:
        (content,) = db.execute("SELECT content FROM arrays WHERE digest = ?", (digest,)).fetchone()
        return np.frombuffer(content, dtype)

    rows = RowSet(array(entry.rows, "<u8"), array(entry.people, "<u8") if entry.people else None)
    if not entry.present:
        return rows
    return rows.only(np.unpackbits(array(entry.present, "u1"), count=len(rows.rows)).view(bool))
