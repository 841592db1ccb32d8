"""Loads a model on a thread that ends with the load."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def on_passing_thread(load: Callable[[], T]) -> T:
    """Each thread that uses torch keeps a team of OpenMP threads until it ends.

    With more of those than cores, GNU's OpenMP lets them sleep between operations, which slows the model.
    """
    with ThreadPoolExecutor(1, "load") as thread:
        return thread.submit(load).result()
