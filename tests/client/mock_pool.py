"""A server or a worker that gives scripted replies, and the two clients behind one interface."""

import asyncio
import inspect
import json
from contextlib import contextmanager
from types import SimpleNamespace

from gpupool import AsyncClient, Client
from tests.mock_http import Exchange, MockServer

RESULT = {
    "response": "Hello",
    "finish_reason": "stop",
    "usage": {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3, "cached_tokens": 0},
}


def job(status="queued", **fields):
    known = {"job_id": "job-1", "type": "llm", "model": "m", "priority": 0, "status": status}
    result = {"result": RESULT} if status == "completed" else {}
    return (known | {"created_at": "2030-01-01T00:00:00Z"} | result | fields,)


def refusal(status, code, **headers):
    body = {"error": {"message": f"Because of {code}.", "type": "server_error", "code": code, "param": None}}
    return body, status, {name.replace("_", "-"): value for name, value in headers.items()}


class _Exchange(Exchange):
    do_DELETE = Exchange.do_GET


class Scripted(MockServer):
    """Gives its `replies` in turn, and the last one from then on. Each is "drop", "hang" or a whole reply."""

    def __init__(self, *replies):
        super().__init__()
        self.RequestHandlerClass = _Exchange
        self.replies = list(replies)
        self.requests = []

    def answer(self, exchange):
        body = exchange.rfile.read(int(exchange.headers["Content-Length"] or 0))
        is_json = exchange.headers["Content-Type"] == "application/json"
        self.requests.append(
            SimpleNamespace(
                method=exchange.command,
                path=exchange.path.partition("?")[0],
                query=exchange.path.partition("?")[2],
                headers=exchange.headers,
                body=json.loads(body) if is_json else body,
            )
        )
        reply = self.replies.pop(0) if self.replies[1:] else self.replies[0]
        if reply == "hang":
            exchange.rfile.read(1)
        elif reply != "drop":
            exchange.reply(*reply)


class _Awaited:
    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        found = getattr(self._client, name)
        if inspect.iscoroutinefunction(found):
            return lambda *args, **kwargs: self._runner.run(found(*args, **kwargs))
        return found


@contextmanager
def opened(kind, *args, **options):
    """A `Client`, or an `AsyncClient` that is called like one."""
    if kind == "blocking":
        with Client(*args, **options) as client:
            yield client
        return
    with asyncio.Runner() as runner:
        client = _Awaited(AsyncClient(*args, **options), runner)
        try:
            yield client
        finally:
            client.close()
