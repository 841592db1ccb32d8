"""An OpenAI server whose tokens are words."""

import json
import queue

from tests.mock_http import MockServer

TEMPLATE_TOKENS = 30


def chunk(text=None, finish=None):
    return {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish}]}


class MockOpenAI(MockServer):
    def __init__(self):
        super().__init__()
        self.models = ["first", "second"]
        self.script = self.obey  # from a request: events to stream, or the arguments of a whole reply
        self.requests = []
        self.keys = set()
        self.hangups = queue.Queue()

    def obey(self, request, *, tokens=None, per_word=1):
        tokens = tokens or request.get("max_tokens", 2)
        words = sum(len(message["content"].split()) for message in request["messages"])
        usage = {"prompt_tokens": TEMPLATE_TOKENS + words * per_word, "completion_tokens": tokens}
        return [chunk(""), *[chunk("w ")] * tokens, chunk(finish="stop"), {"choices": [], "usage": usage}]

    def answer(self, exchange):
        self.keys.add(exchange.headers["Authorization"])
        if exchange.path == "/v1/models":
            return exchange.reply({"data": [{"id": model} for model in self.models]})
        if exchange.path != "/v1/chat/completions":
            return exchange.reply(b"<html>Not found</html>", 404)
        request = json.loads(exchange.rfile.read(int(exchange.headers["Content-Length"])))
        self.requests.append(request)
        events = self.script(request)
        if isinstance(events, tuple):
            return exchange.reply(*events)
        exchange.begin(200, {"Content-Type": "text/event-stream"})
        for event in events:
            if event == "wait for a hang-up":
                exchange.rfile.read(1)
                return self.hangups.put(request)
            exchange.wfile.write(f": ping\n\ndata: {json.dumps(event)}\n\n".encode())
        return exchange.wfile.write(b"data: [DONE]\n\n")
