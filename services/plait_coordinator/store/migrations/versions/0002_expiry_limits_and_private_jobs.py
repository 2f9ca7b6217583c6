"""Tokens get an expiry and limits of their own, and a job can be private."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("tokens", sa.Column("expires_at", sa.Double))
    op.add_column("tokens", sa.Column("max_requests", sa.Integer))
    op.add_column("tokens", sa.Column("max_queued_jobs", sa.Integer))
    op.add_column("jobs", sa.Column("private_to", sa.Text))
