"""The tables of the job queue. A batch's lines are jobs too."""

from sqlalchemy import JSON, BigInteger, Column, Double, Index, Integer, LargeBinary, Table, Text

from gpupool.server.store.schema import metadata

SERIAL = BigInteger().with_variant(Integer, "sqlite")  # SQLite numbers only an INTEGER key by itself

# Jobs that the same workers could take: one key's for a model and region, or one batch's lines.
# A row lasts while it has open jobs, so what can start is found without reading any job.
queues = Table(
    "queues",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key_id", Text, nullable=False, index=True),
    Column("lane", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("only_region", Text),
    Column("open_jobs", BigInteger, nullable=False),  # queued or running
    Column("open_bytes", BigInteger, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("seq", SERIAL, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("queue", Text, nullable=False),
    Column("key_id", Text, nullable=False),
    Column("user_id", Text),
    Column("lane", Text, nullable=False),
    Column("type", Text, nullable=False),  # of a batch's line: its endpoint
    Column("model", Text, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("region", Text),
    Column("timeout_seconds", Double),
    Column("seed", BigInteger, nullable=False),  # where the request has none, so that a rerun is equal
    Column("idempotency_key", Text),
    Column("digest", Text),  # of the request, to tell a repeat from another use of the idempotency key
    Column("custom_id", Text),
    Column(
        "file_id", Text
    ),  # a line is in this file at `input_offset`; a job is in `job_inputs`, and may name one
    Column("input_offset", BigInteger),
    Column("input_bytes", BigInteger, nullable=False),
    Column("status", Text, nullable=False),
    Column("attempt", Integer, nullable=False),  # each claim adds one, which fences off earlier claims
    Column("lease_until", Double, index=True),  # null unless running
    Column("vanished", JSON(none_as_null=True)),  # the boots of the workers that were lost under it
    Column("worker_id", Text),
    Column("worker_region", Text),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("completed_at", Double),
    Column("outcome", LargeBinary),  # JSON: the result if it completed, else a `JobError`
    Index("ix_jobs_contents", "queue", "seq"),
    Index("ix_jobs_pace", "queue", "status", "completed_at"),
    Index("ix_jobs_listing", "key_id", "lane", "seq"),
    Index("ix_jobs_idempotency", "key_id", "idempotency_key", unique=True),
)
Index("ix_jobs_order", jobs.c.queue, jobs.c.status, jobs.c.priority.desc(), jobs.c.seq)

# Apart from `jobs`, so that renewing a lease rewrites no prompt. A row goes when its job ends.
job_inputs = Table(
    "job_inputs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("input", LargeBinary, nullable=False),
)

served_models = Table(
    "served_models",
    metadata,
    Column("name", Text, primary_key=True),  # an id or an alias, as a worker spells it
    Column("model", Text, nullable=False),
    Column("type", Text, nullable=False, server_default="llm"),
)
