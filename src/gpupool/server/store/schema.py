"""The metadata that every table joins, and the tables of keys, usage and the audit log.

Times are Unix seconds. A change to any table needs a new revision under `migrations/versions`.
"""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, MetaData, Table, Text

metadata = MetaData(
    naming_convention={  # a later revision can drop only a constraint whose name it knows
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)

# The admin key has no row here, so no column that holds a key's id is a foreign key.
api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("allow_guests", Boolean, nullable=False),
    Column("requests_per_minute", BigInteger),
    Column("max_concurrent", BigInteger),
    Column("token_budget", BigInteger),
    Column("models", JSON(none_as_null=True)),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("revoked_at", Double),
    Column("tokens_used", BigInteger, nullable=False),
)

usage = Table(
    "usage",
    metadata,
    Column("minute", BigInteger, primary_key=True),  # its first second
    Column("key_id", Text, primary_key=True),
    Column("user_id", Text, primary_key=True),  # empty where the request named none
    Column("model", Text, primary_key=True),
    Column("worker_id", Text, primary_key=True),
    Column("worker_name", Text, nullable=False),
    Column("requests", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
)

# That a batch of usage has been added, for a server that did not hear its commit succeed.
usage_receipts = Table("usage_receipts", metadata, Column("id", Text, primary_key=True))

# The next three are filled only on PostgreSQL, where servers may have replicas.
key_charges = Table(  # the latest requests of each key that has a rate
    "key_charges",
    metadata,
    Column("key_id", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("at", Double, nullable=False),
)

key_slots = Table(  # the live requests of each key that has a limit on them
    "key_slots",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key_id", Text, nullable=False, index=True),
    Column("until", Double, nullable=False),  # unless its replica renews it
)

pool_secrets = Table(
    "pool_secrets",
    metadata,
    Column("name", Text, primary_key=True),
    Column("text", Text, nullable=False),
)

audit = Table(
    "audit",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    Column("action", Text, nullable=False),
    Column("subject", Text, nullable=False),
)
