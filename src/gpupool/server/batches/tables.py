"""The tables of files and batches."""

from sqlalchemy import JSON, BigInteger, Column, Double, Index, Integer, LargeBinary, Table, Text

from gpupool.server.jobs.tables import SERIAL
from gpupool.server.store.schema import metadata

files = Table(
    "files",
    metadata,
    Column("seq", SERIAL, primary_key=True),
    Column("id", Text, nullable=False, unique=True),  # also the name of its blob
    Column("key_id", Text, nullable=False, index=True),
    Column("filename", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
)

# The contents of files, on PostgreSQL. Beside SQLite they are in a folder.
blob_parts = Table(
    "blob_parts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),
    Column("written_at", Double, nullable=False),
)

batches = Table(
    "batches",
    metadata,
    Column("seq", SERIAL, primary_key=True),
    Column("id", Text, nullable=False, unique=True),  # also the id of its lines' queue
    Column("key_id", Text, nullable=False),
    Column("idempotency_key", Text),
    Column("digest", Text),
    Column("endpoint", Text, nullable=False),
    Column("model", Text),
    Column("input_file_id", Text, nullable=False, index=True),
    Column("completion_window", Text, nullable=False),
    Column("labels", JSON(none_as_null=True)),  # the API's `metadata`
    Column("errors", LargeBinary),  # JSON: the bad lines, for which it failed
    Column("edition", Integer, nullable=False),  # each retry adds one, which outdates files being written
    Column("output_file_id", Text),
    Column("error_file_id", Text),
    Column("created_at", Double, nullable=False),
    Column("cancelling_at", Double),
    Column("ended_at", Double, index=True),  # null until its files are written
    Index("ix_batches_idempotency", "key_id", "idempotency_key", unique=True),
)
