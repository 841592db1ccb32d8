"""Finds and lists a key's own jobs, files or batches. Another key's look as if they did not exist."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Table, select

from gpupool.protocol.events import TaskError

Record = Row[*tuple[Any, ...]]


class Owned:
    def __init__(self, table: Table, noun: str, *where: ColumnElement[bool]) -> None:
        self._table = table
        self._noun = noun
        self._all = select(table).where(*where)

    def find(self, connection: Connection, key_id: str, name: str, *, lock: bool = False) -> Record:
        """`lock` keeps other servers from changing the row until this transaction ends."""
        query = self._all.filter_by(key_id=key_id, id=name)
        if "\0" not in name and (
            row := connection.execute(query.with_for_update() if lock else query).first()
        ):
            return row
        message = f"This key has no {self._noun} {name[:100]!r}. Check the id; it may have been deleted."
        raise TaskError("not_found", message)

    def page(
        self,
        connection: Connection,
        key_id: str,
        limit: int,
        after: str | None,
        *,
        oldest_first: bool = False,
        **equal: str | None,
    ) -> tuple[Sequence[Record], bool]:
        """The rows, and whether more follow."""
        seq = self._table.c.seq
        query = self._all.filter_by(key_id=key_id, **{name: value for name, value in equal.items() if value})
        if after:
            last = self.find(connection, key_id, after).seq
            query = query.where(seq > last if oldest_first else seq < last)
        rows = connection.execute(query.order_by(seq if oldest_first else seq.desc()).limit(limit + 1)).all()
        return rows[:limit], len(rows) > limit
