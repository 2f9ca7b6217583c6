"""The SQLite file in which a site keeps its decisions on jobs and its ledger of rows.

All of a site's workers and tasks use the one file, and so does `plait approve`.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from plait.errors import InputError

SUFFIX = ".site.db"
_LOCK_SECONDS = 120.0
_TABLES = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS requests (
    job TEXT, digest TEXT, review TEXT, note TEXT, asked_at REAL, is_withdrawn INTEGER,
    PRIMARY KEY (job, digest)
);
CREATE TABLE IF NOT EXISTS decisions (
    digest TEXT PRIMARY KEY, is_approved INTEGER, decided_at REAL
);
CREATE TABLE IF NOT EXISTS salt (value BLOB);
INSERT INTO salt SELECT randomblob(32) WHERE NOT EXISTS (SELECT * FROM salt);
CREATE TABLE IF NOT EXISTS arrays (digest BLOB PRIMARY KEY, content BLOB);
CREATE TABLE IF NOT EXISTS uses (
    id BLOB, job TEXT, name TEXT, size INTEGER, rows BLOB, people BLOB, present BLOB
);
CREATE INDEX IF NOT EXISTS uses_by_size ON uses (name, size);
CREATE TABLE IF NOT EXISTS site_sets (rows BLOB, sites TEXT, job TEXT, PRIMARY KEY (rows, sites));
CREATE TABLE IF NOT EXISTS parts (id BLOB PRIMARY KEY, stored_at REAL, content BLOB);
PRAGMA user_version = 1;
COMMIT;
"""


def default_state_folder() -> Path:
    """Where a worker keeps its files unless it is told otherwise."""
    # A container's user may have no home, which matters only to a site that writes there.
    home = os.path.expanduser("~")  # noqa: PTH111
    return Path(os.environ.get("XDG_STATE_HOME") or Path("/", home, ".local/state"), "plait")


class SiteDatabase:
    """Each use opens the file anew, so an instance may be shared by threads and forked."""

    def __init__(self, folder: Path, site: str) -> None:
        self.site, self.path = site, Path(folder).absolute() / f"{site}{SUFFIX}"

    def create(self) -> None:
        """Make the file if there is none, and check that it can be written."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.touch(mode=0o600)
            with closing(self._connect()) as connection:
                connection.executescript(_TABLES)
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"cannot write {self.path}: {getattr(error, 'strerror', error)}; "
                "--state names the folder for the site's ledger and decisions"
            ) from None

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[sqlite3.Connection]:
        """Writers take turns. A missing file is an error, since an empty ledger allows anything."""
        try:
            with closing(self._connect()) as connection, connection:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
        except sqlite3.Error as error:
            raise InputError(
                f"site {self.site!r} cannot use the file of its ledger and decisions: {error}"
            ) from None

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self.path.as_uri()}?mode=rw"
        return sqlite3.connect(uri, _LOCK_SECONDS, isolation_level=None, uri=True)
