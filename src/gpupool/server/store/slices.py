"""Cuts a list of any length into parts that one statement can name."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

SLICE = 1000  # rows. SQLite takes 32,766 values in a statement, and PostgreSQL 65,535


def slices(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while part := list(islice(rest, SLICE)):
        yield part
