"""Watching for the owner's own programs: by name, and by their use of the card. Its calls block."""

import logging
import os
import time
from collections.abc import Collection, Sequence
from typing import Literal

import psutil

from gpupool.worker.cards import Card, CardError, find_cards, total_use, use_by_others, use_by_process
from gpupool.worker.rules import Pressure, find_rival

log = logging.getLogger(__name__)


Activity = Literal["none", "loading", "serving"]  # of our own engines, in the last few seconds


class Lookout:
    def __init__(self, yield_to: Sequence[str], yield_when_busy: bool, lent: Collection[int] | None) -> None:
        self.cards: list[Card] = []
        self.rival: str | None = None
        self.pressure = Pressure()
        self._yield_to = yield_to
        self._measuring = yield_when_busy
        self._lent = lent
        self._warned = False

    def start(self) -> None:
        """Find the cards, say what cannot be measured, and take a first look."""
        try:
            self.cards = find_cards(self._lent)
            if not self.cards:
                raise CardError("none is lent")
            if self._measuring:
                total_use(self.cards)
        except CardError as error:
            if self._measuring:
                log.warning(
                    "load_control.yield_when_busy does nothing here: it measures only NVIDIA's cards (%s). "
                    "Name your programs in load_control.yield_to instead",
                    error,
                )
            self._measuring = False
        if self._measuring:
            try:
                use_by_process(self.cards[0])
            except CardError as error:
                self._warn_of_blindness(error)
        self.look("none")

    def look(self, activity: Activity) -> None:
        if not self._yield_to and not self._measuring:
            return
        ours = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
        if self._yield_to:
            processes = (
                each.info for each in psutil.process_iter(["name", "status"]) if each.pid not in ours
            )
            names = (each["name"] or "" for each in processes if each["status"] != psutil.STATUS_ZOMBIE)
            self.rival = find_rival(self._yield_to, names)
        if self._measuring:
            self.pressure = self.pressure.after(self._foreign_use(ours, activity), time.monotonic())

    def _foreign_use(self, ours: Collection[int], activity: Activity) -> float | None:
        try:
            use = total_use(self.cards) if activity == "none" else use_by_others(self.cards, ours)
        except CardError as error:
            self._warn_of_blindness(error)
            return None
        if use is None and activity == "serving":  # one that is loading may not have reached the card yet
            self._warn_of_blindness("the driver does not list its engines, as happens in containers")
        return use

    def _warn_of_blindness(self, cause: object) -> None:
        if not self._warned:
            log.warning(
                "load_control.yield_when_busy sees other programs only while this worker is idle (%s)", cause
            )
        self._warned = True
