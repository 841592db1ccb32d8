"""A hub that serves one model from memory."""

import hashlib
import threading

import pytest

from gpupool.errors import ModelError
from tests.mock_http import MockServer

NAME = "acme/tiny"
COMMIT = "c" * 40


def refusal(fetch, name=NAME, **options):
    with pytest.raises(ModelError) as caught:
        fetch(name, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


class MockHub(MockServer):
    def __init__(self):
        super().__init__()
        self.files = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": b"w" * 1000}
        self.token = None  # set: the model is gated
        self.refuse = {}  # a path's ending, and the arguments of the reply to it
        self.requests = []
        self.downloads = []
        self.ranges = True  # False: it sends whole files, whatever is asked for
        self.longest_range = 2**40
        self.sent = 0  # bytes of weights
        self.cut_after = None  # set: it hangs up once it has sent so many more of them
        self.flowing = threading.Event()  # cleared: it stalls there instead, until this is set
        self.flowing.set()
        self._counting = threading.Lock()

    def answer(self, exchange):
        path = exchange.path.split("?")[0]
        self.requests.append(path)
        for ending, reply in self.refuse.items():
            if path.endswith(ending):
                return exchange.reply(*reply)
        if path in (
            f"/api/models/{NAME}",
            *(f"/api/models/{NAME}/revision/{r}" for r in ("main", "v1", COMMIT)),
        ):
            return exchange.reply(
                {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": f} for f in self.files]}
            )
        if path.startswith(f"/api/models/{NAME}/revision/"):
            return exchange.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if path == f"/api/models/{NAME}/tree/{COMMIT}":
            return exchange.reply([self._entry(name) for name in self.files])
        name = path.removeprefix(f"/{NAME}/resolve/{COMMIT}/")
        if name not in self.files:
            return exchange.reply({}, 401, {"X-Error-Code": "RepoNotFound"})
        if self.token and exchange.headers["Authorization"] != f"Bearer {self.token}":
            return exchange.reply({}, 401, {"X-Error-Code": "GatedRepo"})
        if exchange.command == "GET":
            self.downloads.append(name)
        return self.send(exchange, name, {"X-Repo-Commit": COMMIT, "ETag": self._entry(name)["oid"]})

    def send(self, exchange, name, headers):
        data, status = self.files[name], 200
        if self.ranges and (asked := exchange.headers["Range"]):
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            last = min(last, first + self.longest_range - 1)
            headers = headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
            data, status = data[first : last + 1], 206
        exchange.begin(status, headers | {"Content-Length": len(data)})
        if exchange.command == "GET":
            if name.endswith(".safetensors"):
                with self._counting:
                    if self.cut_after is not None:
                        data = data[: self.cut_after]
                        self.cut_after -= len(data)
                    self.sent += len(data)
            exchange.wfile.write(data)
            if name.endswith(".safetensors") and self.cut_after == 0:
                self.flowing.wait()

    def _entry(self, name):
        size, digest = len(self.files[name]), hashlib.sha256(self.files[name]).hexdigest()
        entry = {"type": "file", "path": name, "size": size, "oid": digest}
        if name.endswith(".safetensors"):
            entry |= {"lfs": {"oid": digest, "size": size, "pointerSize": 130}, "xetHash": digest}
        return entry
