"""A hub that serves one model from memory."""

import hashlib

from tests.mock_http import MockServer

NAME = "acme/tiny"
COMMIT = "c" * 40


class MockHub(MockServer):
    def __init__(self):
        super().__init__()
        self.files = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": b"w" * 1000}
        self.token = None  # set: the model is gated
        self.refuse = {}  # a path's ending, and the arguments of the reply to it
        self.requests = []
        self.downloads = []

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
        return exchange.reply(
            self.files[name], 200, {"X-Repo-Commit": COMMIT, "ETag": self._entry(name)["oid"]}
        )

    def _entry(self, name):
        size, digest = len(self.files[name]), hashlib.sha256(self.files[name]).hexdigest()
        entry = {"type": "file", "path": name, "size": size, "oid": digest}
        if name.endswith(".safetensors"):
            entry |= {"lfs": {"oid": digest, "size": size, "pointerSize": 130}, "xetHash": digest}
        return entry
