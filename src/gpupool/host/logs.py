"""A process's log: on stderr, as text or JSON, with the id of the request that a line is about."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]

request_id: ContextVar[str] = ContextVar("request_id", default="")  # of the request in hand

_trace = logging.getLogger("gpupool.trace")


def log_to_stderr(level: int, form: LogFormat = "text") -> None:
    """`level` is for gpupool alone: at their lower levels, libraries log URLs, headers and payloads."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JSON() if form == "json" else _Text())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(form == "json")
    logging.getLogger("gpupool").setLevel(level)
    # Several lines for each request would bury what a person at a terminal needs to see.
    _trace.disabled = form == "text" and level > logging.DEBUG


def log_format() -> LogFormat:
    """The one in force, for a child process to follow."""
    return "json" if any(isinstance(each.formatter, _JSON) for each in logging.root.handlers) else "text"


def announce(line: str, level: int = logging.INFO) -> None:
    """For a person at the terminal, even where no log is set up. A JSON log takes it as one of its lines."""
    if log_format() == "json":
        logging.getLogger("gpupool").log(level, "%s", line)
    else:
        print(line, file=sys.stderr, flush=True)


def trace(event: str, request: str, **fields: object) -> None:
    """Notes a point on a request's way. No field may hold a prompt, an answer or a secret."""
    _trace.info(event, extra={"fields": {"request_id": request, **fields}})


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields = {"request_id": request_id.get() or None, **getattr(record, "fields", {})}
    return {name: value for name, value in fields.items() if value not in (None, "")}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={json.dumps(value)}" for name, value in _fields(record).items())
        return " ".join((self.formatTime(record, "%H:%M:%S"), record.levelname, record.message, *fields))


class _JSON(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
