"""The tables of invites and workers. Only the digests of secrets are stored."""

from sqlalchemy import Boolean, Column, Double, Table, Text

from gpupool.server.store.schema import metadata

invites = Table(
    "invites",
    metadata,
    Column("id", Text, primary_key=True),  # which the worker that spends it takes as its own
    Column("digest", Text, nullable=False, unique=True),
    Column("guest", Boolean, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("used_at", Double),
)

# A revoked worker keeps its row, so that it can be told why it is refused.
workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("region", Text, nullable=False),
    Column("guest", Boolean, nullable=False),
    Column("joined_at", Double, nullable=False),
    Column("revoked_at", Double),
)
