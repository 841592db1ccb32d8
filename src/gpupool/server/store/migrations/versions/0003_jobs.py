"""The job queue, files and batches."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Integer, LargeBinary, Text, desc

revision = "0003"
down_revision = "0002"

_SERIAL = BigInteger().with_variant(Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "queues",
        Column("id", Text, primary_key=True),
        Column("key_id", Text, nullable=False, index=True),
        Column("lane", Text, nullable=False),
        Column("model", Text, nullable=False),
        Column("only_region", Text),
        Column("open_jobs", BigInteger, nullable=False),
        Column("open_bytes", BigInteger, nullable=False),
    )
    op.create_table(
        "jobs",
        Column("seq", _SERIAL, primary_key=True),
        Column("id", Text, nullable=False, unique=True),
        Column("queue", Text, nullable=False),
        Column("key_id", Text, nullable=False),
        Column("user_id", Text),
        Column("lane", Text, nullable=False),
        Column("type", Text, nullable=False),
        Column("model", Text, nullable=False),
        Column("priority", Integer, nullable=False),
        Column("region", Text),
        Column("timeout_seconds", Double),
        Column("seed", BigInteger, nullable=False),
        Column("idempotency_key", Text),
        Column("digest", Text),
        Column("custom_id", Text),
        Column("file_id", Text),
        Column("input_offset", BigInteger),
        Column("input_bytes", BigInteger, nullable=False),
        Column("status", Text, nullable=False),
        Column("attempt", Integer, nullable=False),
        Column("lease_until", Double, index=True),
        Column("vanished", JSON),
        Column("worker_id", Text),
        Column("worker_region", Text),
        Column("created_at", Double, nullable=False),
        Column("started_at", Double),
        Column("completed_at", Double),
        Column("outcome", LargeBinary),
    )
    op.create_index("ix_jobs_order", "jobs", ["queue", "status", desc("priority"), "seq"])
    op.create_index("ix_jobs_contents", "jobs", ["queue", "seq"])
    op.create_index("ix_jobs_pace", "jobs", ["queue", "status", "completed_at"])
    op.create_index("ix_jobs_listing", "jobs", ["key_id", "lane", "seq"])
    op.create_index("ix_jobs_idempotency", "jobs", ["key_id", "idempotency_key"], unique=True)
    op.create_table(
        "job_inputs",
        Column("id", Text, primary_key=True),
        Column("input", LargeBinary, nullable=False),
    )
    op.create_table(
        "served_models",
        Column("name", Text, primary_key=True),
        Column("model", Text, nullable=False),
    )
    op.create_table(
        "files",
        Column("seq", _SERIAL, primary_key=True),
        Column("id", Text, nullable=False, unique=True),
        Column("key_id", Text, nullable=False, index=True),
        Column("filename", Text, nullable=False),
        Column("purpose", Text, nullable=False),
        Column("bytes", BigInteger, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_table(
        "batches",
        Column("seq", _SERIAL, primary_key=True),
        Column("id", Text, nullable=False, unique=True),
        Column("key_id", Text, nullable=False),
        Column("idempotency_key", Text),
        Column("digest", Text),
        Column("endpoint", Text, nullable=False),
        Column("model", Text),
        Column("input_file_id", Text, nullable=False, index=True),
        Column("completion_window", Text, nullable=False),
        Column("labels", JSON),
        Column("errors", LargeBinary),
        Column("edition", Integer, nullable=False),
        Column("output_file_id", Text),
        Column("error_file_id", Text),
        Column("created_at", Double, nullable=False),
        Column("cancelling_at", Double),
        Column("ended_at", Double, index=True),
    )
    op.create_index("ix_batches_idempotency", "batches", ["key_id", "idempotency_key"], unique=True)
