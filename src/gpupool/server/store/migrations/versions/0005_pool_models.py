"""The pool's models."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "pool_models",
        Column("name", Text, primary_key=True),
        Column("model", Text, nullable=False),
        Column("alias", Text),
        Column("files", Text),
        Column("quantization", Text),
        Column("context", BigInteger),
        Column("keep_loaded", Boolean, nullable=False),
        Column("outline", Text, nullable=False),
        Column("added_at", Double, nullable=False),
        Column("unloaded_at", Double),
    )
