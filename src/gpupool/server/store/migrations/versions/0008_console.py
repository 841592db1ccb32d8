"""The console's used links and ended sessions."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "spent_passes",
        Column("id", Text, primary_key=True),
        Column("expires_at", Double, nullable=False),
    )
