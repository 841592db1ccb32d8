"""The line for a server's seats. It waits here, not there, so that a live request can go first."""

import asyncio
import bisect
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import get_args

from gpupool.engines.servers.call import Call
from gpupool.protocol.lanes import Lane


@dataclass(eq=False)
class _Ticket:
    rank: int
    tokens: int
    seated: asyncio.Event = field(default_factory=asyncio.Event)


class Seats:
    def __init__(self, count: int, tokens: float = math.inf) -> None:
        """`tokens` bounds the prompts of those that are seated together."""
        self.count = count
        self._tokens = tokens
        self._singly = 0  # how many more must have the server to themselves
        self._seated: list[_Ticket] = []
        self._waiting: list[_Ticket] = []

    @asynccontextmanager
    async def take(self, call: Call) -> AsyncIterator[None]:
        ticket = _Ticket(get_args(Lane).index(call.task.lane), len(call.ids))
        bisect.insort(self._waiting, ticket, key=lambda each: each.rank)
        try:
            self._admit()
            await ticket.seated.wait()
            yield
        finally:
            (self._seated if ticket.seated.is_set() else self._waiting).remove(ticket)
            self._admit()

    def overflowed(self) -> None:
        """The answers outgrew the memory that they share, so they will come back one at a time."""
        self._singly = max(self._singly, len(self._seated))

    def _admit(self) -> None:
        while self._waiting and (not self._seated or self._fits(self._waiting[0])):
            self._seated.append(self._waiting.pop(0))
            self._seated[-1].seated.set()
            self._singly = max(self._singly - 1, 0)

    def _fits(self, ticket: _Ticket) -> bool:
        tokens = ticket.tokens + sum(each.tokens for each in self._seated)
        return not self._singly and len(self._seated) < self.count and tokens < self._tokens
