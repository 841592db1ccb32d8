"""Keys and the database in the server as it is really assembled."""

import asyncio
import json
import re
import signal
import time

import httpx2
import pytest
from fastapi.routing import iter_route_contexts
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from gpupool.api import create_app
from gpupool.config.datadir import DataDir
from gpupool.protocol.enrolment import JOIN_PATH
from gpupool.protocol.keys import KeyRequest
from gpupool.protocol.timing import Timing
from gpupool.server import serve
from gpupool.server.bus import LocalBus
from gpupool.server.site import open_site
from gpupool.server.store.place import DATABASE_FILE
from tests.api.wire import chunks
from tests.end_to_end.launch import Server
from tests.end_to_end.pool import MODEL, pool
from tests.server.store.locks import locked

# Any other route must be the admin's alone.
FOR_CLIENTS = ("/v1/", "/api/v1/jobs", "/api/v1/batches", "/api/v1/routes")
PUBLIC = {"/", "/static/icon.svg", "/health", "/ready", "/openapi.json", "/docs"}


async def test_every_route_refuses_no_key_and_each_wrong_kind(tmp_path, monkeypatch):
    apps = []
    monkeypatch.setattr(
        serve, "create_app", lambda *parts, **more: apps.append(create_app(*parts, **more)) or apps[0]
    )
    data = DataDir(tmp_path)
    with open_site(data) as site:
        async with (
            serve.serve(site, data, LocalBus(), Timing()) as server,
            httpx2.AsyncClient(base_url=site.url, trust_env=False, timeout=60) as http,
        ):
            client, revoked = [await server.keys.create(KeyRequest()) for _ in range(2)]
            await server.keys.revoke(revoked.id)
            _, invite = await server.enrolment.invite(False, time.time() + 600)
            worker = server.enrolment.trust("one")
            nobody = [None, "gp-wrong", client.id, revoked.key]

            def bearing(secret):
                return {"Authorization": f"Bearer {secret}"} if secret else {}

            async def status(method, path, secret):
                return (await http.request(method, path, headers=bearing(secret))).status_code

            seen = set()
            for route in iter_route_contexts(apps[0].routes):
                path = re.sub(r"\{.*?\}", "x", route.path).replace("/static/x", "/static/icon.svg")
                seen.add(path)
                if route.methods is None:
                    other = worker if path == JOIN_PATH else invite
                    for secret in (*nobody, client.key, server.admin_key, other):
                        url = site.url.replace("http", "ws") + path
                        with pytest.raises(InvalidStatus, match="403"):
                            await connect(url, additional_headers=bearing(secret), proxy=None)
                    continue
                for method in route.methods:
                    if path in PUBLIC:
                        assert await status(method, path, None) in (200, 503), path
                        continue
                    for secret in (*nobody, invite, worker):
                        assert await status(method, path, secret) == 401, path
                    refused = await status(method, path, client.key) in (401, 403)
                    assert refused == (not path.startswith(FOR_CLIENTS)), path
                    assert await status(method, path, server.admin_key) not in (401, 403, 500), path
    assert {*PUBLIC, JOIN_PATH, "/api/v1/keys/x", "/api/v1/workers", "/api/v1/jobs", "/v1/files"} <= seen


async def test_fifty_streams_run_while_the_database_is_locked_and_all_are_counted(tmp_path):
    body = {"model": MODEL, "prompt": json.dumps({"tokens": 20, "delay": 0.01}), "stream": True}
    with pool(tmp_path) as it:
        worker = it.add_worker(env={"SCRIPTED_MAX_BATCH": "64"})
        limits = {"token_budget": 10**6, "max_concurrent": 50, "requests_per_minute": 50}
        key = it.server.admin.post("/api/v1/keys", json=limits).json()
        options = {"base_url": it.server.url, "headers": {"X-API-Key": key["key"]}, "timeout": 120}
        async with httpx2.AsyncClient(**options, trust_env=False) as http:
            with locked(it.server.data / DATABASE_FILE):  # until every stream has ended, and 2 s at least
                streams = (http.post("completions", json=body) for _ in range(50))
                *replies, _ = await asyncio.gather(*streams, asyncio.sleep(2))
                assert worker.view["status"] == "online"
        for reply in replies:
            text = "".join(chunk["choices"][0]["text"] for chunk in chunks(reply))
            assert text.split() == list(map(str, range(20)))
            assert chunks(reply)[-1]["gpupool"]["recoveries"] == 0

        it.server.sdk.chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": '{"tokens": 3}'}]
        )
        assert it.server.stop(signal.SIGTERM) == 0
        usage = it.server.restart().admin.get("/api/v1/usage").json()
    totals = [(row["key_id"], row["worker_id"], row["requests"], row["completion_tokens"]) for row in usage]
    assert totals == [("admin", worker.id, 1, 3), (key["id"], worker.id, 50, 1000)]


def test_a_guest_serves_only_keys_that_allow_it_and_never_the_admins(tmp_path):
    with pool(tmp_path) as it:
        guest, admin = it.add_worker(guest=True), it.server.admin
        wary, willing = (admin.post("/api/v1/keys", json={"allow_guests": b}).json() for b in (False, True))
        for secret, status in ((it.server.key, 503), (wary["key"], 503), (willing["key"], 200)):
            body, headers = {"model": MODEL, "prompt": "Once"}, {"X-API-Key": secret}
            assert it.server.http.post("/v1/completions", json=body, headers=headers).status_code == status
        assert len(guest.journal("submitted")) == 1


def test_two_keys_share_no_cached_prefix(tmp_path, smol):
    body = {"model": str(smol), "prompt": list(range(1000, 1200)), "max_tokens": 1}
    with pool(tmp_path) as it:
        it.add_worker(model=smol)
        one, other = (it.server.admin.post("/api/v1/keys", json={}).json()["key"] for _ in range(2))
        replies = [
            it.server.http.post("/v1/completions", json=body, headers={"X-API-Key": key}).json()
            for key in (one, other, one)
        ]
    hits = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
    assert hits == [False, False, True]


def test_a_server_with_a_damaged_database_says_so_in_one_line(tmp_path):
    database = tmp_path / "data" / DATABASE_FILE
    database.parent.mkdir()
    database.write_bytes(b"not a database" * 100)
    assert "damaged" in Server(tmp_path, ["server", "--port", "0"]).refusal()
    assert database.read_bytes() == b"not a database" * 100
