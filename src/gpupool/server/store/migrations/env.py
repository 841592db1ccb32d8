"""What Alembic runs to apply revisions, on the connection that `upgrade` hands it."""

from alembic import context

from gpupool.server.store.migrations import VERSION_TABLE
from gpupool.server.store.schema import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,  # for its naming convention
    version_table=VERSION_TABLE,
)
context.run_migrations()
