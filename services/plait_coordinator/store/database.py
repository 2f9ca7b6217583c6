"""The connection to SQL, its migrations and its transactions."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from plait.errors import InputError

_MIGRATIONS = Path(__file__).with_name("migrations")


class Database:
    """The database at `url`, or else SQLite in `file`, migrated to today's tables."""

    def __init__(self, url: str | None, file: Path) -> None:
        self._open: sa.Connection | None = None
        self._after_commit: list[Callable[[], None]] = []
        try:
            self._engine = _engine(url or sa.URL.create("sqlite", database=str(file)))
            self._migrate()
        except CommandError as error:
            raise InputError(f"a newer version of Plait wrote this database: {error}") from None
        except sa.exc.DBAPIError as error:
            raise InputError(f"cannot open the database: {error.orig}") from None
        except (sa.exc.ArgumentError, ImportError) as error:
            raise InputError(f"cannot use the database URL: {error}") from None

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """A new transaction, or the one that is open already."""
        if self._open is not None:
            yield self._open
            return
        try:
            with self._engine.begin() as self._open:
                yield self._open
        finally:
            self._open = None
            callbacks, self._after_commit = self._after_commit, []
        for callback in callbacks:
            callback()

    def after_commit(self, callback: Callable[[], None]) -> None:
        """Call `callback` if and when the open transaction commits."""
        self._after_commit.append(callback)

    def rows(self, query: sa.Executable) -> list[sa.Row[Any]]:
        with self.transaction() as connection:
            return list(connection.execute(query))

    def write(self, statement: sa.Executable) -> int:
        """Run a statement, and count the rows that it touched."""
        with self.transaction() as connection:
            return connection.execute(statement).rowcount

    def put(self, table: sa.Table, row: Mapping[str, Any]) -> None:
        """Insert a row, or replace the one with its primary key."""
        same_key = [column == row[column.name] for column in table.primary_key]
        with self.transaction():
            if not self.write(table.update().where(*same_key).values(row)):
                self.write(table.insert().values(row))

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        with self.transaction() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")


def _engine(url: str | sa.URL) -> sa.Engine:
    if sa.make_url(url).get_backend_name() != "sqlite":
        return sa.create_engine(url, pool_pre_ping=True, hide_parameters=True)
    engine = sa.create_engine(url, hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # Left to itself the driver begins no transaction for DDL, so a kill tears a migration.
        connection.isolation_level = None
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
            connection.execute(f"PRAGMA {pragma}")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine
