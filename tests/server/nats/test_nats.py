"""What is particular to NATS: large messages, outages, and a broker that others share."""

import asyncio
import random
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from nats import connect

from gpupool.cli.hosting import _open_bus
from gpupool.config import ConfigError
from gpupool.protocol.frames import Submit
from gpupool.protocol.media import SpeechTask
from gpupool.protocol.tasks import GenerateTask, TextPrompt
from gpupool.protocol.timing import Timing
from gpupool.server.bus import UNSENDABLE, Edited, Order, Revoked
from gpupool.server.nats import open_nats
from tests.server.rig import QUICK, until
from tests.services import Nats, free_port


@asynccontextmanager
async def listening(bus, subject, sender):
    """Gives the list of what it hears, once it hears `sender`."""
    heard, probes = [], []
    async with bus.subscribe(subject, lambda each: (probes if each == Edited() else heard).append(each)):
        await until(lambda: sender.publish(subject, Edited()) or probes)
        yield heard


@asynccontextmanager
async def buses(url, timing=QUICK):
    key = random.randbytes(32)
    async with open_nats(url, key, timing) as one, open_nats(url, key, timing) as other:
        yield one, other


async def test_a_message_past_the_brokers_backlog_keeps_its_place_and_holds_up_no_other_subject(nats):
    audio = random.randbytes(2**20) * 80
    large = Order("me", Submit(SpeechTask(audio, id="it", model="m")))
    async with (
        buses(nats.url, Timing(0.02, silence=60)) as (one, other),
        listening(other, "link.a", one) as heard,
        listening(other, "link.b", one) as beside,
    ):
        for message in (sent := [Revoked("before"), large]):
            one.publish("link.a", message)
        await asyncio.sleep(0)
        one.publish("link.a", Revoked("after"))
        one.publish("link.b", Revoked("beside"))
        await until(lambda: beside)
        assert len(heard) < 2
        await until(lambda: len(heard) == 3)
        assert (heard == [*sent, Revoked("after")]) is True  # a failure should not print 80 MiB


@pytest.mark.parametrize("fault", [Nats.kill, Nats.freeze])
async def test_a_replica_hears_itself_while_the_broker_is_away_and_the_others_afterwards(nats, fault):
    async with buses(nats.url, Timing(0.02, silence=1)) as (one, other), AsyncExitStack() as stack:
        own, far = [await stack.enter_async_context(listening(bus, "all", one)) for bus in (one, other)]
        fault(nats)
        await until(lambda: not (one.connected or other.connected))
        one.publish("all", Revoked("meanwhile"))
        await until(lambda: own)
        await asyncio.to_thread(nats.start)
        await until(lambda: one.publish("all", Revoked("afterwards")) or far)
        assert (own[0], set(far)) == (Revoked("meanwhile"), {Revoked("afterwards")})


async def test_the_broker_sees_no_text_and_pools_do_not_hear_each_other(nats):
    async with (
        await connect(nats.url) as onlooker,
        buses(nats.url) as (one, other),
        buses(nats.url) as (stranger, _),
        listening(stranger, "all", stranger) as overheard,
        listening(other, "all", one) as heard,
    ):
        everything = await onlooker.subscribe(">")
        await until(lambda: one.publish("all", Edited()) or everything.pending_msgs)
        one.publish("all", Revoked("a private prompt" * 100))
        while len((seen := await everything.next_msg(60)).data) < 1600:
            pass
        await until(lambda: heard)
        assert (b"private" in seen.data, overheard) == (False, [])


async def test_a_task_that_cannot_be_encoded_is_refused_as_its_link_would(nats):
    async with buses(nats.url) as (one, _), listening(one, "dispatch.it", one) as heard:
        one.publish("link.far", Order("dispatch.it", Submit(GenerateTask("t", "m", (TextPrompt("\ud800"),)))))
        await until(lambda: heard)
        assert (heard[0].link, heard[0].frame.events[0].body) == ("link.far", UNSENDABLE)


async def refusal(url):
    with pytest.raises(ConfigError) as raised:
        async with _open_bus(url, b"key", QUICK):
            pass
    assert "hunter2" not in str(raised.value)
    return str(raised.value)


async def test_a_password_is_checked_and_never_shown_and_any_of_several_brokers_will_do():
    with Nats("--user", "me", "--pass", "right") as guarded:
        absent = f"nats://me:hunter2@127.0.0.1:{free_port()}"
        assert "Authorization Violation" in await refusal(guarded.url.replace("//", "//me:hunter2@"))
        assert absent.rpartition("@")[2] in await refusal(absent)
        async with open_nats(f"{absent}, {guarded.url.replace('//', '//me:right@')}", b"key", QUICK) as bus:
            assert bus.connected


@pytest.mark.parametrize(
    ("flags", "user"), [(["--user", "me", "--pass"], "me:"), (["--auth"], "")], ids=["password", "token"]
)
async def test_a_secret_with_signs_is_given_percent_encoded(flags, user):
    with Nats(*flags, "a/b,c@d") as guarded:
        async with open_nats(guarded.url.replace("//", f"//{user}a%2Fb%2Cc%40d@"), b"key", QUICK) as bus:
            assert bus.connected


@pytest.mark.parametrize(
    "url", ["127.0.0.1", "http://127.0.0.1", "nats://", "nats://me:hunter2@127.0.0.1:port"]
)
async def test_a_bad_url_is_told_the_right_form(url):
    assert "nats://USER:PASSWORD@HOST" in await refusal(url)


async def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpupool.server.nats", None)
    assert "[scale]" in await refusal("nats://127.0.0.1")
