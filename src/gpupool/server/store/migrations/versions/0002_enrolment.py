"""Invites and workers."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "invites",
        Column("id", Text, primary_key=True),
        Column("digest", Text, nullable=False, unique=True),
        Column("guest", Boolean, nullable=False),
        Column("expires_at", Double, nullable=False),
        Column("used_at", Double),
    )
    op.create_table(
        "workers",
        Column("id", Text, primary_key=True),
        Column("digest", Text, nullable=False, unique=True),
        Column("name", Text, nullable=False),
        Column("region", Text, nullable=False),
        Column("guest", Boolean, nullable=False),
        Column("joined_at", Double, nullable=False),
        Column("revoked_at", Double),
    )
