"""Signing in and out, the throttle, and the files that need no key."""

import asyncio
import re

import httpx2
import pytest

from gpupool.server.console.door import SESSION_PATH
from gpupool.server.console.files import FOLDER
from gpupool.server.console.passes import LIFETIMES, Passes
from gpupool.server.console.throttle import IN_ALL, PER_ADDRESS, WINDOW, Throttle
from tests.server.rig import replicas, server


def bearer(credential):
    return {"Authorization": f"Bearer {credential}"}


async def sign_in(rig, credential):
    return await rig.http.post(SESSION_PATH, headers=bearer(credential))


async def status(rig, credential, path="/api/v1/workers"):
    return (await rig.http.get(path, headers=bearer(credential))).status_code


def link(rig):
    return rig.server.console.link("").partition("=")[2]


async def test_a_session_stands_for_the_admin_key_until_it_is_signed_out(tmp_path):
    async with server(tmp_path) as rig:
        token, other = [(await sign_in(rig, rig.key)).json()["token"] for _ in range(2)]
        assert (await status(rig, token), await status(rig, token, "/v1/models")) == (200, 200)
        forged = token[:20] + "ffff" + token[24:]  # a later expiry
        assert (await status(rig, forged), await status(rig, link(rig))) == (401, 401)
        key = (await rig.http.post("/api/v1/keys", json={})).json()["key"]
        assert [(await sign_in(rig, each)).status_code for each in (token, key)] == [401, 401]

        (await rig.http.delete(SESSION_PATH, headers=bearer(token))).raise_for_status()
        assert (await status(rig, token), await status(rig, other)) == (401, 200)
    async with server(tmp_path) as rig:
        assert (await status(rig, token), await status(rig, other)) == (401, 200)


async def test_sessions_links_and_sign_outs_hold_across_replicas(tmp_path, postgres, nats):
    async with replicas(tmp_path, postgres, nats) as (a, b):
        once = link(a)
        replies = await asyncio.gather(*(sign_in(rig, once) for rig in (a, b, a, b)))
        (token,) = (reply.json()["token"] for reply in replies if reply.is_success)
        assert (await status(a, token), await status(b, token)) == (200, 200)
        (await b.http.delete(SESSION_PATH, headers=bearer(token))).raise_for_status()
        async with asyncio.timeout(60):
            while await status(a, token) != 401:  # noqa: ASYNC110 (the condition is another server's)
                await asyncio.sleep(0.1)


@pytest.mark.parametrize("kind", LIFETIMES)
def test_a_pass_ends_with_its_lifetime_or_the_admin_key(kind):
    text = Passes(None, "key", lambda: 1000).issue(kind)
    assert Passes(None, "key", lambda: 999 + LIFETIMES[kind]).read(text, kind)
    assert not Passes(None, "key", lambda: 1000 + LIFETIMES[kind]).read(text, kind)
    assert not Passes(None, "new key", lambda: 1000).read(text, kind)


async def test_a_burst_of_wrong_keys_bars_even_the_right_one_but_no_link_or_session(tmp_path):
    async with server(tmp_path) as rig:
        for _ in range(PER_ADDRESS):  # all that another origin's page could send
            assert (await sign_in_bare(rig)).status_code == 401
        token = (await sign_in(rig, rig.key)).json()["token"]
        replies = await asyncio.gather(*(sign_in(rig, f"guess-{each}") for each in range(20)))
        assert sorted(each.status_code for each in replies) == [401] * PER_ADDRESS + [429] * (
            20 - PER_ADDRESS
        )
        barred = await sign_in(rig, rig.key)
        assert barred.status_code == 429
        assert 0 < int(barred.headers["Retry-After"]) <= WINDOW
        assert (await status(rig, token), (await sign_in(rig, link(rig))).status_code) == (200, 200)


async def sign_in_bare(rig):
    return await rig.http.send(httpx2.Request("POST", rig.url + SESSION_PATH, data={"key": rig.key}))


def test_the_throttle_counts_by_address_and_in_all_and_forgets():
    throttle = Throttle()
    for second in range(PER_ADDRESS):
        assert throttle.wait("one", second) == 0
        throttle.fail("one", second)
    assert (throttle.wait("one", 10), throttle.wait("other", 10)) == (WINDOW - 10, 0)
    for each in range(IN_ALL - PER_ADDRESS):
        throttle.fail(f"many {each}", 10)
    assert throttle.wait("other", 20) == WINDOW - 20
    assert throttle.wait("one", WINDOW) == throttle.wait("other", WINDOW) == 0


async def test_the_page_and_its_files_need_no_key_and_nothing_else_is_given(tmp_path):
    async with server(tmp_path) as rig:
        del rig.http.headers["Authorization"]
        page = await rig.http.get("/")
        policy = page.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'; script-src 'self'; style-src 'self';")
        assert "frame-ancestors 'none'" in policy
        assert not re.search(r"unsafe|\*|http", policy)
        kinds = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
        for path in re.findall(r'"(static/.*?)"', page.text):
            reply = await rig.http.get(f"/{path}")
            assert reply.headers["Content-Type"].startswith(kinds[path.rpartition(".")[2]])
        outside = re.findall(r"<script src=.*?>", (await rig.http.get("/docs")).text)
        assert [' integrity="sha384-' in each for each in outside] == [True]
        again = await rig.http.get("/", headers={"If-None-Match": page.headers["ETag"]})
        assert (again.status_code, again.headers["Cache-Control"]) == (304, "no-cache")
        for path in ("", "js", "..%2Fdoor.py", str(FOLDER.parent / "door.py"), "a%00", "a" * 5000):
            assert (await rig.http.get(f"/static/{path}")).status_code == 404, path[:50]
