"""Holds an SQLite database's write lock from outside, as a backup or an admin's shell might."""

import sqlite3
from contextlib import closing, contextmanager


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path, isolation_level=None, timeout=60)) as outsider:
        outsider.execute("BEGIN EXCLUSIVE")
        yield
