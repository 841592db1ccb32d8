"""The log of what the admin has done."""

import time
from datetime import UTC, datetime

from sqlalchemy import Connection, insert, select

from gpupool.protocol.keys import AuditEntry
from gpupool.server.store.schema import audit


def record(connection: Connection, action: str, subject: str) -> None:
    """Call it in the action's own transaction. `action` reads like "key.create"; `subject` is an id."""
    connection.execute(insert(audit).values(at=time.time(), action=action, subject=subject))


def entries(connection: Connection, limit: int, before: int | None = None) -> list[AuditEntry]:
    """The newest first, from below the id `before`."""
    query = select(audit).order_by(audit.c.id.desc()).limit(limit)
    if before is not None:
        query = query.where(audit.c.id < before)
    return [
        AuditEntry(row.id, datetime.fromtimestamp(row.at, UTC), row.action, row.subject)
        for row in connection.execute(query)
    ]
