"""What replicas share: secrets, the contents of files, and what keys have under way."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, LargeBinary, Text

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "pool_secrets",
        Column("name", Text, primary_key=True),
        Column("text", Text, nullable=False),
    )
    op.create_table(
        "blob_parts",
        Column("name", Text, primary_key=True),
        Column("start", BigInteger, primary_key=True),
        Column("data", LargeBinary, nullable=False),
        Column("written_at", Double, nullable=False),
    )
    if op.get_context().dialect.name == "postgresql":
        # Uncompressed, so that a batch's line is read without the rest of its part.
        op.execute("ALTER TABLE blob_parts ALTER COLUMN data SET STORAGE EXTERNAL")
    op.create_table(
        "key_charges",
        Column("key_id", Text, primary_key=True),
        Column("number", BigInteger, primary_key=True),
        Column("at", Double, nullable=False),
    )
    op.create_table(
        "key_slots",
        Column("id", Text, primary_key=True),
        Column("key_id", Text, nullable=False, index=True),
        Column("until", Double, nullable=False),
    )
    op.create_table("usage_receipts", Column("id", Text, primary_key=True))
