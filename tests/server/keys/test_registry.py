"""Making, listing, expiring and revoking keys, and the copy of them in memory."""

import asyncio
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec
import pytest
from sqlalchemy import event

from gpupool.protocol.events import TaskError
from gpupool.protocol.keys import AuditEntry, KeyView
from gpupool.server.keys import registry
from tests.api.wire import error_of
from tests.server.store.locks import locked


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(ahead=0)
    moved = SimpleNamespace(time=lambda: time.time() + clock.ahead, monotonic=lambda: clock.ahead)
    monkeypatch.setattr(registry, "time", moved)
    return clock


async def listed(server):
    return msgspec.json.decode((await server.admin.get("/api/v1/keys")).content, type=list[KeyView])


async def test_a_key_outlasts_a_restart_and_its_secret_is_kept_nowhere(start, tmp_path):
    limits = {"requests_per_minute": 9, "max_concurrent": 2, "token_budget": 2**40, "models": ("Org/Small",)}
    async with start() as server:
        key = await server.make_key(name="Zoë <b>", allow_guests=True, **limits)
        replies = [await server.admin.get(f"/api/v1/{route}") for route in ("keys", "audit")]
        assert all(key.key not in reply.text for reply in replies)
    assert all(key.key.encode() not in file.read_bytes() for file in tmp_path.iterdir())
    async with start() as server:
        assert (await server.ask(key)).status_code == 200
        (view,) = await listed(server)
    assert (view.id, view.name, view.status, view.tokens_used) == (key.id, "Zoë <b>", "active", 8)
    assert {limit: getattr(view, limit) for limit in limits} == limits


async def test_only_a_key_that_allows_guests_may_reach_them(server):
    keys = [await server.make_key(allow_guests=True), await server.make_key(), server.admin_key]
    for key in keys:
        await server.ask(key)
    callers = [caller for _, caller in server.dispatcher.runs]
    assert [(each.allow_guests, each.admin) for each in callers] == [
        (True, False),
        (False, False),
        (False, True),
    ]


async def test_a_revocation_takes_effect_at_once_and_is_logged_once(server):
    key, other = await server.make_key(), await server.make_key()
    assert (await server.ask(key)).status_code == 200
    for _ in range(2):
        assert (await server.admin.delete(f"/api/v1/keys/{key.id}")).json()["status"] == "revoked"
        error_of(await server.ask(key), 401)
    assert await server.keys.caller(key.id) is None
    assert (await server.ask(other)).status_code == 200
    log = msgspec.json.decode((await server.admin.get("/api/v1/audit")).content, type=list[AuditEntry])
    actions = [("key.revoke", key.id), ("key.create", other.id), ("key.create", key.id)]
    assert [(entry.action, entry.subject) for entry in log] == actions
    page = await server.admin.get("/api/v1/audit", params={"before": log[0].id, "limit": 1})
    assert [entry["id"] for entry in page.json()] == [log[1].id]


async def test_a_reading_that_began_before_a_revocation_does_not_undo_it(server, monkeypatch):
    key, read = await server.make_key(), server.db.read

    async def overtaken(work):
        stale = await read(work)
        await server.keys.revoke(key.id)
        return stale

    with monkeypatch.context() as patch:
        patch.setattr(server.db, "read", overtaken)
        await server.keys.refresh()
    error_of(await server.ask(key), 401)


async def test_what_is_no_keys_id_cannot_be_revoked_and_is_not_repeated(server):
    key = await server.make_key()
    for wrong in ("key_0", "%00", key.key):
        assert key.key not in error_of(await server.admin.delete(f"/api/v1/keys/{wrong}"), 404)["message"]
    assert "GPUPOOL_ADMIN_KEY" in error_of(await server.admin.delete("/api/v1/keys/admin"), 400)["message"]


async def test_a_key_stops_at_its_expiry_though_it_is_cached(server, clock):
    key = await server.make_key(expires_at=time.time() + 1000)
    assert (await server.ask(key)).status_code == 200
    clock.ahead = 1000
    error_of(await server.ask(key), 401)
    assert await server.keys.caller(key.id) is None
    assert [view.status for view in await listed(server)] == ["expired"]


async def test_an_expiry_is_the_same_moment_however_it_is_written(server):
    seconds = int(datetime(2100, 1, 1, tzinfo=UTC).timestamp())
    for given in ("2100-01-01T00:00:00Z", "2100-01-01T05:30:00+05:30", "2100-01-01T00:00:00", seconds):
        assert (await server.make_key(expires_at=given)).expires_at == "2100-01-01T00:00:00Z"


async def test_a_wrong_field_is_named_and_makes_no_key(server):
    wrong = {
        "name": ["x" * 201, "a\0b", 5],
        "allow_guests": ["no"],
        "requests_per_minute": [0, 1.5, "9"],
        "max_concurrent": [-1],
        "token_budget": [-1, 2**63],
        "models": [[], "Org/Small", [""]],
        "expires_at": [
            "tomorrow",
            "2001-01-01T00:00:00Z",
            0,
            time.time() * 1000,
            "9999-12-31T23:59:59-12:00",
        ],
        "token_budjet": [5],
    }
    for field, values in wrong.items():
        for value in values:
            response = await server.admin.post("/api/v1/keys", json={field: value})
            assert field in error_of(response, 400)["message"]
    assert await listed(server) == []


async def test_servers_on_one_database_learn_of_each_others_keys(start):
    async with start() as one, start() as other, start(interval=0.01) as watchful:
        key = await one.make_key()
        assert (await other.keys.caller(key.id)).key_id == key.id
        assert (await other.ask(key)).status_code == 200
        async with asyncio.timeout(60):
            while (await watchful.ask(key)).status_code != 200:
                pass
            await one.keys.revoke(key.id)
            while (await watchful.ask(key)).status_code != 401:
                pass


async def test_known_keys_cost_no_read_and_junk_one_a_second(server, clock):
    key, reads = await server.make_key(token_budget=10**6), []
    event.listen(server.db.engine, "begin", reads.append)
    assert (await server.ask(key)).status_code == 200
    assert len(reads) == 0
    for second in (1, 2):
        clock.ahead = second
        assert not any(await asyncio.gather(*(server.keys.authenticate(f"gp-{n}") for n in range(1000))))
        assert len(reads) == second


async def test_a_known_key_works_while_the_database_is_locked_or_away(start, monkeypatch):
    async def away(work):
        raise TaskError("unavailable", "It is away.")

    async with start(interval=0.01, patience=0.05) as server:
        key = await server.make_key(token_budget=10**6)
        with locked(server.file), monkeypatch.context() as patch:
            assert "retry-after" in (await server.admin.post("/api/v1/keys", json={})).headers
            assert (await server.ask(key)).status_code == 200
            patch.setattr(server.db, "read", away)
            error_of(await server.ask(SimpleNamespace(key="junk")), 401)
            assert (await server.ask(key)).status_code == 200
