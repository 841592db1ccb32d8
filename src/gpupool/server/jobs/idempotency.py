"""Makes a request that is sent twice with one `Idempotency-Key` count once."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from fastapi import Header
from sqlalchemy import Connection, Table, select

from gpupool.protocol.events import TaskError
from gpupool.server.store.upsert import upsert

IdempotencyKey = Annotated[str | None, Header(max_length=256)]


class Once:
    """For a table with a unique index on `key_id` and `idempotency_key`."""

    def __init__(self, table: Table, key_id: str, idempotency_key: str | None, request: object) -> None:
        self._table = table
        self._names = {"key_id": key_id, "idempotency_key": idempotency_key or None}
        self._digest = None
        if idempotency_key:
            self._digest = hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest()

    def earlier(self, connection: Connection) -> str | None:
        """The id of what this request has already made. Raises `TaskError` if another request made it."""
        if self._digest is None:
            return None
        row = connection.execute(select(*self._table.c["id", "digest"]).filter_by(**self._names)).first()
        if row and row.digest != self._digest:
            message = f"This Idempotency-Key made {row.id}, from another body. Use a new one for new work."
            raise TaskError("conflict", message, "Idempotency-Key")
        return row.id if row else None

    def insert(self, connection: Connection, values: Mapping[str, Any]) -> str | None:
        """Adds the row, unless a repeat of the request came first. Then it gives the id of that one's."""
        statement = (
            upsert(connection, self._table)
            .values({**values, **self._names, "digest": self._digest})
            .on_conflict_do_nothing(index_elements=list(self._names))
            .returning(self._table.c.id)
        )
        while connection.scalar(statement) is None:
            if earlier := self.earlier(connection):  # unless it was erased in between
                return earlier
        return None
