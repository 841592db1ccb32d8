"""The table of the pool's models. Where they are placed is not stored: the workers report that."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Table, Text

from gpupool.server.store.schema import metadata

pool_models = Table(
    "pool_models",
    metadata,
    Column("name", Text, primary_key=True),  # `model`, casefolded
    Column("model", Text, nullable=False),
    Column("alias", Text),
    Column("files", Text),  # JSON: those of a folder on the server. Null for a hub id
    Column("quantization", Text),
    Column("context", BigInteger),
    Column("keep_loaded", Boolean, nullable=False),
    Column("outline", Text, nullable=False),  # JSON, so that a server starts without the hub
    Column("added_at", Double, nullable=False),
    Column("unloaded_at", Double),
    Column("draft", Text),  # JSON: the draft model's id or folder, and its `files`
)
