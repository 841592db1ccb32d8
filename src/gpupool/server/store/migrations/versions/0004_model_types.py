"""Remember the type of each model that the pool has served."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("served_models", sa.Column("type", sa.Text, nullable=False, server_default="llm"))
