"""Real workers that take direct calls, and clients of them."""

import json
import re
import socket

import httpx2

from tests.end_to_end.pool import MODEL

OWNER_KEY = "the-owners-key"
QUICK = {"beat": 0.05, "silence": 30}


def add_direct_worker(pool, name="one", *, settings=None, model=None, guest=False, engine=False, **variables):
    """`settings` go into its config.yaml. It gains `url`, and `http`, a client with the owner's key."""
    folder = pool.folder / f"worker-{len(pool.workers)}"
    folder.mkdir()
    (folder / "config.yaml").write_text(json.dumps(settings or {}))
    direct = {"GPU_DIRECT_ENABLED": "true", "GPU_DIRECT_PORT": "0", "GPU_DIRECT_API_KEY": OWNER_KEY}
    worker = pool.add_worker(name, model=model, guest=guest, env=direct | variables, engine=engine)
    worker.url = re.search(r"Taking direct calls at (\S+)", worker.stderr)[1]
    worker.http = httpx2.Client(base_url=worker.url, headers=bearer(OWNER_KEY), trust_env=False, timeout=60)
    return worker


def bearer(credential):
    return {"Authorization": f"Bearer {credential}"}


def chat(model=MODEL, **script):
    """A chat request, or a job's params, with a script for the engine."""
    return {"model": model, "messages": [{"role": "user", "content": json.dumps(script)}]}


def infer(worker, params, credential=OWNER_KEY, **body):
    job = {"type": "llm", "params": params} | body
    return worker.http.post("/inference", json=job, headers=bearer(credential))


def connect(worker):
    url = httpx2.URL(worker.url)
    return socket.create_connection((url.host, url.port), timeout=60)


def send_and_read_nothing(worker, path, body):
    """The open socket of a request that has reached the engine, and its task's id."""
    before, data = len(worker.journal("submitted")), json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: worker\r\nX-API-Key: {OWNER_KEY}\r\nContent-Length: {len(data)}"
    client = connect(worker)
    client.sendall(f"{head}\r\n\r\n{data}".encode())
    worker.wait_for(lambda: len(worker.journal("submitted")) > before)
    return client, worker.journal("submitted")[before]
