"""Sites, tokens, workers, jobs with all that they leave behind, and datasets."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _job() -> sa.Column[str]:
    return sa.Column("job", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False)


def upgrade() -> None:
    op.create_table(
        "sites",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("registration", sa.JSON, nullable=False),
    )
    op.create_table(
        "tokens",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("site", sa.Text),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("registration", sa.JSON, nullable=False),
    )
    op.create_table(
        "jobs",
        sa.Column("number", _Serial, primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("idempotency_key", sa.Text, unique=True),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("submission", sa.JSON, nullable=False),
        sa.Column("lifecycle", sa.JSON, nullable=False),
        sa.Index("jobs_by_state", "state", "number"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "events",
        sa.Column("id", _Serial, primary_key=True),
        _job(),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.Column("attempt", sa.Integer),
        sa.Column("rank", sa.Integer),
        sa.Column("site", sa.Text),
        sa.Index("events_by_job", "job", "id"),
    )
    op.create_table(
        "logs",
        sa.Column("id", _Serial, primary_key=True),
        _job(),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("rank", sa.Integer, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("site", sa.Text, nullable=False),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("level", sa.Text, nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.Index("logs_by_job", "job", "id"),
        sa.Index("logs_by_task", "job", "attempt", "rank", "number", unique=True),
    )
    op.create_table(
        "records",
        _job(),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("document", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("job", "kind", "name"),
    )
    op.create_table(
        "blobs",
        sa.Column("owner", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("file", sa.Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Index("blobs_by_file", "file"),
    )
    op.create_table(
        "datasets",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("job", sa.Text, nullable=False, unique=True),
        sa.Column("document", sa.JSON, nullable=False),
    )
