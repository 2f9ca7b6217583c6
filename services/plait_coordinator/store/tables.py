"""The tables as they are today. Each change to them needs a migration beside it."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import JSON, BigInteger, Column, Double, ForeignKey, Index, Integer, Table

# The latest migration.
REVISION = "0002"

metadata = sa.MetaData()

# SQLite numbers rows by itself only in a column that is declared INTEGER, which has 64 bits there.
_Serial = BigInteger().with_variant(Integer(), "sqlite")


class Text(sa.TypeDecorator[str]):
    """Text in which NUL and lone surrogates are escaped, since a database cannot store them."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: object) -> str | None:
        return value and value.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def _job(**options: Any) -> Column[str]:
    return Column("job", Text, ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False, **options)


sites = Table(
    "sites",
    metadata,
    Column("name", Text, primary_key=True),
    Column("registration", JSON, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("role", Text, nullable=False),
    Column("site", Text),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("max_requests", Integer),
    Column("max_queued_jobs", Integer),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("registration", JSON, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("idempotency_key", Text, unique=True),
    Column("state", Text, nullable=False),
    Column("submission", JSON, nullable=False),
    Column("lifecycle", JSON, nullable=False),
    Column("private_to", Text),
    Index("jobs_by_state", "state", "number"),
    sqlite_autoincrement=True,
)

events = Table(
    "events",
    metadata,
    Column("id", _Serial, primary_key=True),
    _job(),
    Column("time", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("attempt", Integer),
    Column("rank", Integer),
    Column("site", Text),
    Index("events_by_job", "job", "id"),
)

logs = Table(
    "logs",
    metadata,
    Column("id", _Serial, primary_key=True),
    _job(),
    Column("attempt", Integer, nullable=False),
    Column("rank", Integer, nullable=False),
    Column("number", Integer, nullable=False),
    Column("site", Text, nullable=False),
    Column("time", Double, nullable=False),
    Column("level", Text, nullable=False),
    Column("message", Text, nullable=False),
    Index("logs_by_job", "job", "id"),
    Index("logs_by_task", "job", "attempt", "rank", "number", unique=True),
)

records = Table(
    "records",
    metadata,
    _job(primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("document", JSON, nullable=False),
)

blobs = Table(
    "blobs",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("file", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("sha256", Text, nullable=False),
    Index("blobs_by_file", "file"),
)

datasets = Table(
    "datasets",
    metadata,
    Column("name", Text, primary_key=True),
    Column("job", Text, nullable=False, unique=True),
    Column("document", JSON, nullable=False),
)
