"""Hearing that the user, or a service manager, wants this process to stop."""

import asyncio
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform == "win32":
    _STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
else:
    _STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stop_requests(hurry: asyncio.Event | None = None) -> Iterator[asyncio.Event]:
    """An event that Ctrl-C or SIGTERM sets. Ctrl-C, or a second SIGTERM, sets `hurry` too.

    Wrap a program's whole life in it: afterwards both are ignored, so that a second Ctrl-C cannot break
    into the interpreter's exit.
    """
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()

    def hear(number: int) -> None:
        if hurry and (number != signal.SIGTERM or stop.is_set()):
            hurry.set()
        stop.set()

    for number in _STOP_SIGNALS:  # Windows has no `loop.add_signal_handler`
        signal.signal(number, lambda heard, _: loop.call_soon_threadsafe(hear, heard))
    try:
        yield stop
    finally:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
