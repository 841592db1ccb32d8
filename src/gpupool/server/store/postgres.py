"""What is particular to PostgreSQL's connections: their settings, and noticing a frozen server."""

import time
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from sqlalchemy import Connection, Engine, ExceptionContext, event

T = TypeVar("T")

_QUIET = 2.0  # seconds of silence after which the server is asked whether it is still at work
# A replica that is frozen or cut off in a transaction keeps its locks from the others for this long.
_ABANDONED_MILLISECONDS = 10_000
_DEFAULTS: dict[str, Any] = {  # libpq's own are to wait for ever, or for two hours. The URL may set others
    "application_name": "gpupool",
    "client_encoding": "utf8",
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
}
_SETTINGS = """
    SELECT pg_backend_pid(),
        set_config('lock_timeout', %s, false),
        set_config('idle_in_transaction_session_timeout', %s, false),
        CASE current_setting('synchronous_commit')
            WHEN 'off' THEN set_config('synchronous_commit', 'on', false)
        END
"""
_AT_WORK = "SELECT FROM pg_stat_activity WHERE pid = %s AND state = 'active'"


class _WatchedConnection(psycopg.Connection[Any]):
    """A frozen server's machine still acknowledges packets, so that no timeout of TCP's would end a wait."""

    options: dict[str, Any] | None = None  # for a second connection. None: this is one, and asks no third
    backend = 0  # its process on the server. Behind a pooler, `info.backend_pid` is a made-up number

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._watched(gen), *args, **kwargs)

    def _watched(self, steps: PQGen[T]) -> PQGen[T]:
        heard_at, given_up = time.monotonic(), False
        try:
            awaited = next(steps)
            while True:
                if ready := (yield awaited):
                    heard_at, given_up = time.monotonic(), False
                    awaited = steps.send(ready)
                elif given_up:  # a turn later, since the answer may have come while the server was asked
                    self.pgconn.finish()
                    raise psycopg.OperationalError("the server does not answer")
                elif time.monotonic() - heard_at > _QUIET:
                    given_up, heard_at = not self._is_at_work(), time.monotonic()
        except StopIteration as end:
            result: T = end.value
            return result

    def _is_at_work(self) -> bool:
        if self.options is None:
            return False
        try:
            with _WatchedConnection.connect(**self.options, autocommit=True) as second:
                return second.execute(_AT_WORK, [self.backend]).rowcount > 0
        except psycopg.OperationalError:
            return False


def configure(engine: Engine, patience: float) -> None:
    """Sets up each connection. A commit waits for the disk, even on a server whose default is not to."""

    @event.listens_for(engine, "do_connect")
    def connect(_: object, __: object, ___: object, given: dict[str, Any]) -> _WatchedConnection:
        driver = _WatchedConnection.connect(**_DEFAULTS | given, autocommit=True)
        driver.options = _DEFAULTS | given
        timeouts = [str(round(patience * 1000)), str(_ABANDONED_MILLISECONDS)]
        driver.backend = driver.execute(_SETTINGS, timeouts).fetchall()[0][0]
        driver.autocommit = False
        return driver

    @event.listens_for(engine, "handle_error")
    def hide_values(context: ExceptionContext) -> None:
        """An error's detail can quote a whole row, which would put a job's prompt in the log."""
        cause = context.original_exception
        if isinstance(cause, psycopg.Error) and (summary := cause.diag.message_primary):
            for error in filter(None, (cause, context.sqlalchemy_exception)):
                error.args = (summary,)


def obstacle(connection: Connection) -> str | None:
    """Why this server or database will not do, and what to do about it."""
    if (connection.dialect.server_version_info or ()) < (14,):
        return "its server is older than PostgreSQL 14. Upgrade that"
    if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar()) != "UTF8":
        return f"its encoding is {encoding}. Create one with `createdb -E UTF8 -T template0`"
    return None
