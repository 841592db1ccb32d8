"""A bounded set of sessions, from which dead and idle ones go."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from gpupool.distributed.session import DistributedInferenceSession, SessionConfig, SessionState
from gpupool.protocol.routes import Route, SessionError


class SessionManager:
    """It runs no task of its own: sessions expire when it is next asked for one."""

    def __init__(self, max_sessions: int = 100, idle_seconds: float = 600.0) -> None:
        self.max_sessions = max_sessions
        self.idle_seconds = idle_seconds
        self._sessions: dict[str, DistributedInferenceSession] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_all()

    def __len__(self) -> int:
        return len(self._sessions)

    async def create_session(self, config: SessionConfig, route: Route) -> DistributedInferenceSession:
        """One that is set up. Raises `SessionError`, also when all places are taken by live sessions."""
        await self._close(self._is_spent)
        if len(self._sessions) >= self.max_sessions:
            raise SessionError(
                f"All {self.max_sessions} sessions are in use. Close one, or raise max_sessions.",
                "overloaded",
            )
        session = DistributedInferenceSession(config, route)
        self._sessions[session.session_id] = session  # before the wait, so that it holds its place
        try:
            await session.setup()
        except BaseException:
            self._sessions.pop(session.session_id, None)
            raise
        session.last_used = time.monotonic()
        return session

    async def get_session(self, session_id: str) -> DistributedInferenceSession | None:
        """None if it is unknown, closed, broken or has expired."""
        await self._close(self._is_spent)
        return self._sessions.get(session_id)

    async def close_session(self, session_id: str) -> None:
        await self._close(lambda session: session.session_id == session_id)

    async def close_all(self) -> None:
        await self._close(lambda session: True)

    def _is_spent(self, session: DistributedInferenceSession) -> bool:
        if session.state == SessionState.READY:
            return time.monotonic() - session.last_used > self.idle_seconds
        return session.state in (SessionState.ERROR, SessionState.CLOSED)

    async def _close(self, chosen: Callable[[DistributedInferenceSession], bool]) -> None:
        going = [self._sessions.pop(key) for key, each in list(self._sessions.items()) if chosen(each)]
        await asyncio.gather(*(session.close() for session in going))
