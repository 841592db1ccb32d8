"""Invites, joining and revocation, against a real server."""

import asyncio
import time

import pytest
from websockets.asyncio.client import connect

from gpupool.protocol.enrolment import JOIN_PATH, InviteToken, Join, shareable_mirror
from gpupool.protocol.frames import PROTOCOL_VERSION, Hello
from gpupool.transport.dial import Refused, Remote
from gpupool.transport.link import encode
from gpupool.worker.uplink import join, resign
from tests.server.rig import MODEL, server

TOKEN, OTHER = "a" * 40, "b" * 40


async def invite(rig, **body):
    return (await rig.http.post("/api/v1/invites", json=body)).raise_for_status().json()


def spend(rig, made, token=TOKEN, name="desk"):
    return join(Remote(rig.url), InviteToken.parse(made["token"]).secret, Join(token, name, "here"))


async def listed(rig):
    return [(each["name"], each["guest"]) for each in (await rig.http.get("/api/v1/workers")).json()]


async def actions(rig):
    return [each["action"] for each in reversed((await rig.http.get("/api/v1/audit")).json())]


async def test_of_many_machines_that_race_for_an_invite_one_joins(tmp_path):
    async with server(tmp_path) as rig:
        made = await invite(rig, guest=True)
        tries = [spend(rig, made, letter * 40, letter) for letter in "abcdef"]
        results = await asyncio.gather(*tries, return_exceptions=True)
        assert sum("has been used" in str(each) for each in results) == 5
        assert [guest for _, guest in await listed(rig)] == [True]


async def test_an_invite_expires_but_the_machine_that_spent_it_may_ask_again(tmp_path, monkeypatch):
    async with server(tmp_path) as rig:
        spent, unspent = await invite(rig), await invite(rig)
        first = await spend(rig, spent)
        monkeypatch.setattr(time, "time", lambda: unspent["expires_at"] + 1)
        assert await spend(rig, spent) == first
        with pytest.raises(Refused, match="expired"):
            await spend(rig, unspent, OTHER)
        assert await listed(rig) == [("desk", False)]


async def test_a_failed_join_does_not_spend_the_invite(tmp_path):
    async with server(tmp_path) as rig:
        made, hello = await invite(rig), encode(Hello(PROTOCOL_VERSION))
        good, weak = encode(Join(OTHER, "x", "y")), encode(Join("short", "x", "y"))
        for messages in ([encode(Hello(PROTOCOL_VERSION + 1)), good], [hello, b"\xc1"], [hello, weak]):
            headers = {"Authorization": f"Bearer {made['token']}"}
            url = f"ws://127.0.0.1:{rig.port}{JOIN_PATH}"
            async with connect(url, additional_headers=headers, proxy=None) as connection:
                for message in messages:
                    await connection.send(message)
                await connection.wait_closed()
        assert (await spend(rig, made)).worker_id == made["worker_id"]


async def test_no_secret_is_stored_and_none_opens_anything_else(tmp_path):
    async with server(tmp_path) as rig:
        made = await invite(rig)
        await spend(rig, made)
        key = (await rig.http.post("/api/v1/keys", json={"name": "k"})).json()["key"]
        for secret, status in ((made["token"], 401), (TOKEN, 401), (key, 403)):
            headers = {"Authorization": f"Bearer {secret}"}
            assert (await rig.http.post("/api/v1/invites", headers=headers)).status_code == status
            path = f"/api/v1/workers/{made['worker_id']}"
            assert (await rig.http.delete(path, headers=headers)).status_code == status
        for secret in (rig.key, TOKEN):
            with pytest.raises(Refused, match="did not make this invite"):
                await join(Remote(rig.url), secret, Join(OTHER, "x", "y"))
        await resign(Remote(rig.url), made["token"])
        assert await listed(rig) == [("desk", False)]
    stored = b"".join(file.read_bytes() for file in (tmp_path / "server").glob("gpupool.db*"))
    assert made["worker_id"].encode() in stored
    assert not any(secret.encode() in stored for secret in (made["token"], TOKEN))


async def test_revoking_and_leaving_are_final_and_logged(tmp_path):
    async with server(tmp_path) as rig:
        first, second, unused = [await invite(rig) for _ in range(3)]
        await spend(rig, first)
        await spend(rig, second, OTHER)
        for made in (first, first, unused):
            assert (await rig.http.delete(f"/api/v1/workers/{made['worker_id']}")).status_code == 200
        await resign(Remote(rig.url), OTHER)
        for made, token, why in (
            (first, TOKEN, "revoked"),
            (second, OTHER, "revoked"),
            (unused, "c" * 40, "expired"),
        ):
            with pytest.raises(Refused, match=why):
                await spend(rig, made, token)
        assert await listed(rig) == []
        assert (await actions(rig))[3:] == [
            *["worker.join"] * 2,
            "worker.revoke",
            "invite.revoke",
            "worker.leave",
        ]
        assert (await rig.http.delete("/api/v1/workers/no%00such")).status_code == 404


@pytest.mark.parametrize(
    ("body", "status"), [(b"", 200), (b'{"guest": null}', 200), (b'{"guest": "no"}', 400), (b"[", 400)]
)
async def test_the_body_is_optional_and_checked(tmp_path, body, status):
    async with server(tmp_path) as rig:
        assert (await rig.http.post("/api/v1/invites", content=body)).status_code == status


async def test_an_invite_names_a_members_hub_model_but_no_folder_and_no_guests(tmp_path):
    async with server(tmp_path) as rig:
        await rig.add_worker("guest", guest=True, model_id="Stranger/Model")
        await rig.add_worker("folder", model_id="/models/mine")
        assert (await invite(rig))["model"] is None
        await rig.add_worker("member")
        assert (await invite(rig))["model"] == MODEL


@pytest.mark.parametrize(
    ("endpoint", "shared"),
    [
        ("https://mirror.example/hf/", "https://mirror.example/hf"),
        ("https://me:p@ss@mirror.example:8443", "https://mirror.example:8443"),
        ("https://mirror.example?token=secret", "https://mirror.example"),
        ("https://me:pa/ss@mirror.example", None),
        ("https://me:pa?ss@mirror.example", None),
        ("", None),
    ],
)
def test_a_mirror_is_shared_without_its_credential(endpoint, shared):
    assert shareable_mirror(endpoint) == shared
