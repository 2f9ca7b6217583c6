"""The connection to SQL, and its transactions."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from plait.errors import InputError
from plait_coordinator.store.migrations import bring_up_to_date

# Queries run on the event loop, so without timeouts an unresponsive server would block it forever.
_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 10_000, "keepalives_idle": 5}


class Database:
    """The database at `url`, or else SQLite in `file`, migrated to today's tables."""

    def __init__(self, url: str | None, file: Path) -> None:
        self._open: sa.Connection | None = None
        self._after_commit: list[Callable[[], None]] = []
        try:
            self._engine = _engine(url or sa.URL.create("sqlite", database=str(file)))
            with self.transaction() as connection:
                bring_up_to_date(connection)
        except sa.exc.DBAPIError as error:
            raise InputError(f"cannot open the database: {error.orig}") from None
        except ImportError as error:
            raise InputError(f"{error}; for PostgreSQL, pip install 'psycopg[binary]'") from None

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


def _parse(url: str | sa.URL) -> sa.URL:
    """Errors never quote the URL, since it may hold a password."""
    try:
        address = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        address = sa.URL.create("")
    if address.drivername in ("postgres", "postgresql"):
        address = address.set(drivername="postgresql+psycopg")
    if address.drivername not in ("sqlite", "postgresql+psycopg") or "@" in (address.host or ""):
        raise InputError(
            "cannot use the database URL; its form is postgresql://USER:PASSWORD@HOST:PORT/NAME, "
            "with the password percent-encoded, or sqlite:///FILE"
        )
    return address


def _to_json(document: object) -> str:
    """PostgreSQL takes only real JSON, so a number that is not finite becomes null."""
    try:
        return json.dumps(document, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None))


def _engine(url: str | sa.URL) -> sa.Engine:
    address = _parse(url)
    create = partial(sa.create_engine, address, hide_parameters=True, json_serializer=_to_json)
    if address.drivername != "sqlite":
        limits = {name: value for name, value in _TIMEOUTS.items() if name not in address.query}
        return create(pool_pre_ping=True, connect_args=limits)
    engine = create()

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # By default the driver runs DDL outside transactions, so a crash could half-migrate.
        connection.isolation_level = None
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
            connection.execute(f"PRAGMA {pragma}")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine
