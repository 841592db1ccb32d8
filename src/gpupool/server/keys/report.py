"""Sums the recorded usage into a report, and writes that as CSV."""

import csv
import io
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from gpupool.protocol.keys import Dimension, UsageRow
from gpupool.server.keys.ledger import COUNTS
from gpupool.server.keys.registry import ADMIN
from gpupool.server.store.schema import api_keys, usage

# For each dimension: what tells its groups apart, then whatever else describes one.
_COLUMNS: dict[Dimension, dict[str, ColumnElement[Any]]] = {
    "key": {
        "key_id": usage.c.key_id,
        "key_name": func.coalesce(func.max(api_keys.c.name), ADMIN.caller.key_id),
    },
    "user": {"user": usage.c.user_id},
    "model": {"model": usage.c.model},
    "lender": {"worker_id": usage.c.worker_id, "worker_name": func.max(usage.c.worker_name)},
}
_FORMULA_STARTS = ("=", "+", "-", "@")


def totals(
    connection: Connection, by: Collection[Dimension], since: float | None, until: float | None
) -> list[UsageRow]:
    """Of the minutes that begin at or after `since`, and before `until`."""
    labels = _labels(by)
    groups = [next(iter(columns.values())) for dimension, columns in _COLUMNS.items() if dimension in by]
    query = (
        select(*labels.values(), *(func.sum(usage.c[count]) for count in COUNTS))
        .select_from(usage.outerjoin(api_keys, api_keys.c.id == usage.c.key_id))
        .group_by(*groups)
        .order_by(*groups)
    )
    if since is not None:
        query = query.where(usage.c.minute >= since)
    if until is not None:
        query = query.where(usage.c.minute < until)
    return [
        UsageRow(
            **{label: text or None for label, text in zip(labels, texts, strict=True)},
            requests=int(requests or 0),  # PostgreSQL sums into decimals, and a sum of no rows is null
            prompt_tokens=int(prompt or 0),
            completion_tokens=int(completion or 0),
            total_tokens=int((prompt or 0) + (completion or 0)),
        )
        for *texts, requests, prompt, completion in connection.execute(query)
    ]


def as_csv(rows: Sequence[UsageRow], by: Collection[Dimension]) -> bytes:
    fields = [*_labels(by), *COUNTS, "total_tokens"]
    sheet = io.StringIO()
    writer = csv.writer(sheet, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(fields)
    writer.writerows([_cell(getattr(row, field)) for field in fields] for row in rows)
    return sheet.getvalue().encode("utf-8-sig")  # without the mark, Excel takes it for a local code page


def _labels(by: Collection[Dimension]) -> dict[str, ColumnElement[Any]]:
    chosen = (columns for dimension, columns in _COLUMNS.items() if dimension in by)
    return {label: column for columns in chosen for label, column in columns.items()}


def _cell(value: str | int | None) -> str | int | None:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
