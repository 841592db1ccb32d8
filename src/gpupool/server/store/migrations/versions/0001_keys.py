"""Keys, usage and the audit log."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "api_keys",
        Column("id", Text, primary_key=True),
        Column("digest", Text, nullable=False, unique=True),
        Column("name", Text, nullable=False),
        Column("allow_guests", Boolean, nullable=False),
        Column("requests_per_minute", BigInteger),
        Column("max_concurrent", BigInteger),
        Column("token_budget", BigInteger),
        Column("models", JSON),
        Column("created_at", Double, nullable=False),
        Column("expires_at", Double),
        Column("revoked_at", Double),
        Column("tokens_used", BigInteger, nullable=False),
    )
    op.create_table(
        "usage",
        Column("minute", BigInteger, primary_key=True),
        Column("key_id", Text, primary_key=True),
        Column("user_id", Text, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("worker_id", Text, primary_key=True),
        Column("worker_name", Text, nullable=False),
        Column("requests", BigInteger, nullable=False),
        Column("prompt_tokens", BigInteger, nullable=False),
        Column("completion_tokens", BigInteger, nullable=False),
    )
    op.create_table(
        "audit",
        Column("id", Integer, primary_key=True),
        Column("at", Double, nullable=False),
        Column("action", Text, nullable=False),
        Column("subject", Text, nullable=False),
    )
