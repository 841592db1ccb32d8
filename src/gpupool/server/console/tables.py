"""The table of sign-in links that were used, and of sessions that were signed out."""

from sqlalchemy import Column, Double, Table, Text

from gpupool.server.store.schema import metadata

spent_passes = Table(
    "spent_passes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("expires_at", Double, nullable=False),  # after which the pass is void anyway, and its row can go
)
