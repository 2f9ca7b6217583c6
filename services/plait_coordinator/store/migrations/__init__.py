"""Brings a database to today's tables.

Alembic is slow to load, so it is called only for a database that another version wrote.
"""

from pathlib import Path

import sqlalchemy as sa

from plait.errors import InputError
from plait_coordinator.store.tables import REVISION, metadata

_version = sa.Table(
    "alembic_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)


def bring_up_to_date(connection: sa.Connection) -> None:
    if not sa.inspect(connection).has_table(_version.name):
        metadata.create_all(connection, checkfirst=False)
        _version.create(connection)
        connection.execute(_version.insert().values(version_num=REVISION))
    elif connection.scalar(_version.select()) != REVISION:
        migrate(connection)


def migrate(connection: sa.Connection, revision: str = "head") -> None:
    """Run the migrations that the database has not had."""
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    try:
        command.upgrade(config, revision)
    except CommandError as error:
        raise InputError(f"a newer version of Plait wrote this database: {error}") from None
