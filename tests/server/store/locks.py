"""Keeps every writer out of a database from outside, as a backup or an admin's shell might."""

import sqlite3
from contextlib import closing, contextmanager

import psycopg

from gpupool.server.store.schema import metadata


@contextmanager
def locked(place):
    """`place` is an SQLite file, or a PostgreSQL URL."""
    if str(place).startswith("postgresql:"):
        with psycopg.connect(place) as outsider:
            outsider.execute(f"LOCK {', '.join(metadata.tables)} IN EXCLUSIVE MODE")
            yield
    else:
        with closing(sqlite3.connect(place, isolation_level=None, timeout=60)) as outsider:
            outsider.execute("BEGIN EXCLUSIVE")
            yield
