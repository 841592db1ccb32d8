"""The disk tier: a folder of pages, and the thread that writes them so that no step has to."""

import logging
import threading
from contextlib import suppress

from filelock import Timeout

from gpupool.runtime.tiers.folder import PageFolder
from gpupool.runtime.tiers.transfer import Saved, Words

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 2.0  # for the pages that still wait


class DiskTier:
    def __init__(self, folder: PageFolder, backlog: int) -> None:
        """`backlog` is how many pages may wait in RAM to be written."""
        self.folder = folder
        self.on = True
        self.dropped = 0  # pages that came faster than the disk took them
        self._backlog = backlog
        self._changed = threading.Condition()  # guards `on` and the next two
        self._waiting: dict[bytes, Saved] = {}  # oldest first. A page stays until it is written
        self._opened = False
        self._thread = threading.Thread(target=self._main, name="page writer", daemon=True)
        self._thread.start()

    def holds(self, name: bytes) -> bool:
        return self.on and (name in self._waiting or self.folder.holds(name))

    def get(self, name: bytes) -> Words | None:
        if saved := self._waiting.get(name):
            return saved.read()
        return self.folder.read(name) if self.on else None

    def put(self, name: bytes, saved: Saved, patience: float = 0) -> None:
        """If the backlog stays full for `patience` seconds, the page is lost."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._waiting) < self._backlog, patience):
                self.dropped += 1
            elif self.on:
                self._waiting[name] = saved
                self._changed.notify_all()

    def flush(self, seconds: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.on or (self._opened and not self._waiting), seconds)

    def close(self) -> None:
        self.flush(_CLOSING_SECONDS)
        self._turn_off()

    def _main(self) -> None:
        try:
            with suppress(Timeout):  # another engine has the folder, and keeps it within the cap
                self.folder.open()
            while name_and_page := self._next():
                name, saved = name_and_page
                with suppress(Timeout, FileNotFoundError):  # or the owner has just deleted the folder
                    self.folder.write(name, saved.read())
                with self._changed:
                    self._waiting.pop(name, None)
        except Exception as error:  # noqa: BLE001 (whatever it was, answers go on without the tier)
            log.warning(
                "The KV cache's disk tier is off until the model is loaded again: %s cannot be written (%s). "
                "Make room there, or lower kv_disk_gb.",
                self.folder.path,
                getattr(error, "strerror", None) or error,
            )
            self._turn_off()

    def _next(self) -> tuple[bytes, Saved] | None:
        with self._changed:
            self._opened = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or not self.on)
            return next(iter(self._waiting.items()), None)

    def _turn_off(self) -> None:
        with self._changed:
            self.on = False
            self._waiting.clear()
            self._changed.notify_all()
