"""A server that answers from a script, in the manner of vLLM, SGLang or a plain OpenAI server.

Run as a program, it stands in for one that is launched, and notes how in the file that MOCK_NOTE names.
"""

import json
import os
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

from tests.mock_http import Exchange, MockServer

MODEL = "acme/chat"
CONTEXT = 64
PROMPT = (1, 2, 3)  # what every prompt tokenises to
FIRST_ID = 100  # of the script's first piece


class MockBackend(MockServer):
    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.pieces = ["One", " two", " three", " four"]  # a token each
        self.chunks = None  # set: OpenAI's routes send these, whatever is asked
        self.models = [{"id": MODEL, "max_model_len": CONTEXT}]
        self.key = None
        self.healthy = True
        self.tokenizer = True
        self.thinks = False
        self.knows_tools = True
        self.incremental = False
        self.unknown_key = None  # a request that has it is refused
        self.refusal = None  # the body and status for any request for an answer
        self.fault = None  # after so many pieces: "cut", "hang", or a frame to end with
        self.requests = []  # each path and body
        self.hung_up = threading.Event()

    def bodies(self, path):
        return [body for each, body in self.requests if each == path]

    def answer(self, exchange):
        path = exchange.path
        body = json.loads(exchange.rfile.read(int(exchange.headers["Content-Length"] or 0)) or "null")
        self.requests.append((path, body))
        if path in ("/health", "/ready"):
            return exchange.reply({}, 200 if self.healthy else 500)
        if self.key and exchange.headers["Authorization"] != f"Bearer {self.key}":
            return exchange.reply({"error": "Unauthorized"}, 401)
        if path == "/v1/models":
            return exchange.reply({"data": self.models})
        if path == "/tokenize" and self.tokenizer:
            return exchange.reply({"tokens": self._tokens(body)})
        if path == "/abort_request":
            return exchange.reply(b"")
        if path not in ("/generate", "/v1/completions", "/v1/chat/completions"):
            return exchange.reply({"detail": "Not Found"}, 404)
        if self.unknown_key in body:
            return exchange.reply({"error": f"Unknown argument: {self.unknown_key}"}, 400)
        if self.refusal:
            return exchange.reply(*self.refusal)
        exchange.begin(200, {"Content-Type": "text/event-stream"})
        fault, self.fault = self.fault, None
        for count, frame in enumerate(self._generate(body) if path == "/generate" else self._chunks(body)):
            if fault and count == fault[0]:
                return self._break(exchange, fault[1])
            self._send(exchange, frame)
        exchange.wfile.write(b"data: [DONE]\n\n")

    def _tokens(self, body):
        if self.thinks and body.get("prompt") == "<think>":
            return [9]
        return PROMPT + (4,) * bool(self.knows_tools and body.get("tools"))

    def _script(self, prompt, cap):
        """Each id, text and finish reason, from where the prompt's own ids leave off."""
        start = len(prompt) - len(PROMPT) if isinstance(prompt, list) else 0
        rest = list(enumerate(self.pieces, FIRST_ID))[start:]
        sent = rest[:cap]
        ending = "length" if len(sent) == cap else "stop"
        return [(*piece, ending if piece == sent[-1] else None) for piece in sent]

    def _chunks(self, body):
        if self.chunks:
            yield from self.chunks
            return
        script = self._script(body.get("prompt"), body.get("max_tokens"))
        for token, text, finish in script:
            choice = {"delta": {"content": text}} if "messages" in body else {"text": text}
            ids = {"token_ids": [token]} if body.get("return_token_ids") else {}
            yield {"choices": [{**choice, **ids, "finish_reason": finish}]}
        usage = {"prompt_tokens": len(PROMPT), "completion_tokens": len(script)}
        yield {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 2}}}

    def _generate(self, body):
        ids, written, cap = [], "", body["sampling_params"]["max_new_tokens"]
        if len(body["input_ids"]) + cap >= CONTEXT or body["sampling_params"]["top_k"] == 0:
            yield {"error": {"message": "refused", "code": 400}}
            return
        for token, text, finish in self._script(body["input_ids"], cap):
            ids, written = [*ids, token], written + text
            meta = {
                "completion_tokens": len(ids),
                "cached_tokens": 2,
                "finish_reason": finish and {"type": finish},
            }
            new = {"text": text, "output_ids": [token]}
            yield {"meta_info": meta, **(new if self.incremental else {"text": written, "output_ids": ids})}

    def _break(self, exchange, how):
        if how == "hang":
            exchange.rfile.read(1)
            self.hung_up.set()
        elif how != "cut":
            self._send(exchange, how)

    def _send(self, exchange, frame):
        exchange.wfile.write(f"data: {json.dumps(frame)}\n\n".encode())


def install(folder, name):
    """Put this program in an environment's `bin`, under a server's name."""
    program = folder / "bin" / name
    program.parent.mkdir(parents=True, exist_ok=True)
    root = Path(__file__).parents[3]
    lines = f"import sys\nsys.path.insert(0, {str(root)!r})\nfrom {__name__} import main\nmain()\n"
    program.write_text(f"#!{sys.executable}\n{lines}")
    program.chmod(0o755)
    return program


def main():
    words = sys.argv[1:]
    flags = dict(zip(words, [*words[1:], None], strict=True))
    config = json.loads(Path(flags["--config"]).read_text()) if "--config" in flags else {}
    key = os.environ.get("VLLM_API_KEY") or config["api-key"]
    if "--fail" in flags:
        print(f"ValueError: the real cause, with {key}", *(f"\x1b[31mline {n}" for n in range(40)), sep="\n")
        sys.exit(3)
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    note = {"words": words, "env": dict(os.environ), "key": key, "pids": [os.getpid(), helper.pid]}
    Path(os.environ["MOCK_NOTE"]).write_text(json.dumps(note))
    print("x" * 2**20, "ready", sep="\n")  # more than a pipe holds
    backend = MockBackend()
    backend.key, backend.fault = key, (1, "hang") if "--hang" in flags else None
    server = ThreadingHTTPServer((flags["--host"], int(flags["--port"])), Exchange)
    server.answer = backend.answer
    server.serve_forever()
