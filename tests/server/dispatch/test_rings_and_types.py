"""Dispatch to the heads of rings, to the pool's models, and by a model's type."""

import pytest
from msgspec.structs import replace

from gpupool.api.service import Caller
from gpupool.protocol.assignments import Download
from gpupool.protocol.events import Failed
from gpupool.protocol.pool_models import MemberView, ModelView, RingView
from gpupool.protocol.rings import BlockRange, Part, RingReport
from gpupool.server.bus import CATALOGUE, RECONCILER, Catalogue
from gpupool.server.terms import LIVE, Terms
from tests.server.dispatch.puppets import settle

HEAD, TAIL = BlockRange(0, 2), BlockRange(2, 4)


def part(layers, ring=None):
    return {"part": Part(layers, 4, 100, "weights"), "status": {"layers": layers, "ring": ring}}


def ring(epoch=1, tail="tail", guest=False, region="here", context=100):
    members = (
        MemberView("head", "head", "here", False, HEAD, False),
        MemberView(tail, tail, region, guest, TAIL, False),
    )
    return RingView(epoch, False, members, context, 8)


async def publish(stage, *rings, state="loading", **fields):
    view = ModelView(model="M", alias="nick", type="llm", state=state, added_at=1.0, context=100, rings=rings)
    stage.bus.publish(CATALOGUE, Catalogue((replace(view, **fields),)))
    await settle()


async def closed(stage, **traits):
    head = await stage.worker("head", **part(HEAD, RingReport(1, "closed")))
    await publish(stage, ring(**traits), needs_guests=traits.get("guest", False))
    return head


async def listed(stage, **caller):
    return {card.id: card.max_model_len for card in await stage.dispatcher.models(Caller("k", **caller))}


async def test_a_head_serves_only_while_the_ring_that_dispatch_knows_is_closed_and_a_stage_never(stage):
    head, tail = await stage.worker("head", **part(HEAD)), await stage.worker("tail", **part(TAIL))
    await publish(stage, ring(2))
    client = await stage.ask()
    for report in (RingReport(1, "closed"), RingReport(2, "joining"), RingReport(2, "broken")):
        await head.change(**part(HEAD, report))
        assert not head.submitted
        assert not client.error
    await head.change(**part(HEAD, RingReport(2, "closed")))
    assert client.stream.route == ("head", "tail")
    assert not (tail.submitted)
    assert not (tail.loads)
    assert not (head.loads)


async def test_an_answer_goes_on_as_soon_as_its_head_has_a_new_ring(stage):
    head, client = await closed(stage), await stage.ask()
    await head.give(client, 1, 2)
    await head.change(**part(HEAD, RingReport(1, "broken")))
    await head.end(client, Failed("interrupted", "Its ring broke."))
    await publish(stage, ring(2, tail="spare"))
    await head.change(**part(HEAD, RingReport(2, "closed")))
    await head.give(client, 3, finish="stop")
    assert (client.tokens, client.stream.route, client.stream.recoveries) == ([1, 2, 3], ("head", "spare"), 1)
    assert head.epochs == [1, 2]  # so that it runs in no other ring than the one that the key may use


async def test_an_answer_waits_for_a_repair_and_ends_in_an_error_where_there_can_be_none(stage):
    head, client = await closed(stage), await stage.ask()
    await head.give(client, 1)
    await publish(stage)
    await head.end(client, Failed("interrupted", "Its ring broke."))
    await stage.pass_seconds(60)
    assert not client.error
    await publish(stage, state="unavailable", problem="2 GB of memory is missing.")
    await stage.pass_seconds(17)
    assert "2 GB of memory is missing" in client.failure.message
    assert "2 GB of memory is missing" in (await stage.ask()).failure.message


async def test_a_ring_with_a_guest_serves_only_keys_that_allow_guests(stage):
    await closed(stage, guest=True)
    assert "does not allow guests" in (await stage.ask()).failure.message
    assert (await stage.ask(allow_guests=True)).route == "head"
    assert await listed(stage) == {}
    assert await listed(stage, allow_guests=True) == {"M": 100, "nick": 100}


async def test_a_ring_that_leaves_the_region_takes_no_task_that_may_not(stage):
    await closed(stage, region="abroad")
    client = await stage.ask(region="here", terms=Terms(cross_region=False))
    assert "No machine in the region 'here'" in client.failure.message


async def test_a_task_for_a_model_that_is_not_loaded_tells_the_reconciler_and_waits_two_minutes(stage):
    heard = []
    await stage.stack.enter_async_context(stage.bus.subscribe(RECONCILER, heard.append))
    await publish(stage, state="idle")
    assert await listed(stage) == {"M": 100, "nick": 100}
    assert stage.dispatcher.outlook("m", Caller("k"), Terms("job")).room == 1
    client = await stage.ask(model="NICK")
    assert [each.models for each in heard] == [{"M": True}]
    await stage.pass_seconds(119)
    assert not client.error
    await stage.pass_seconds(2)
    assert (client.failure.code, client.failure.message) == (
        "unavailable",
        "nick is still loading. Try again.",
    )


async def test_a_key_hears_nothing_of_a_pool_model_that_it_may_not_use(stage):
    await stage.worker(model="other")
    await publish(stage, state="idle")
    failure = (await stage.ask(models=frozenset({"other"}))).failure
    assert failure.code == "model_not_found"
    assert "nick" not in failure.message
    assert await listed(stage, models=frozenset({"other"})) == {"other": 100}


async def test_a_task_for_a_model_of_another_type_is_refused_and_a_vision_model_chats(stage):
    await stage.worker("e", model="E", status={"type": "embedding"})
    await stage.worker("v", model="V", status={"type": "vision"})
    failure = (await stage.ask(model="e")).failure
    assert (failure.code, failure.param) == ("invalid_request", "model")
    assert "embedding" in failure.message
    assert "llm" in failure.message
    assert (await stage.ask(model="v")).route == "v"
    assert stage.dispatcher.outlook("e", Caller("k"), LIVE).room == 8
    assert set(await listed(stage)) == {"E", "V"}


async def test_the_model_may_be_left_out_where_only_one_serves_the_type(stage):
    await stage.worker("e", model="E", status={"type": "embedding"})
    assert (await stage.ask(model="")).failure.code == "model_not_found"
    await stage.worker("v", model="V", status={"type": "vision"})
    assert (await stage.ask(model="")).route == "v"
    await stage.worker("one")
    await stage.worker("stranger", model="G", guest=True)
    assert (await stage.ask(model="")).route == "one"
    assert "Name one of: G, M" in (await stage.ask(model="", allow_guests=True)).failure.message


@pytest.mark.parametrize("name", ["one", "two"])
async def test_a_task_that_is_bound_to_a_worker_goes_nowhere_else(stage, name):
    workers = {each: await stage.worker(each) for each in ("one", "two")}
    assert (await stage.ask(terms=Terms(worker=name))).route == name
    await workers[name].change(online=False)
    for absent in (name, "", "nobody"):
        assert (await stage.ask(terms=Terms(worker=absent))).failure.code == "unavailable"


async def test_a_request_asks_a_worker_that_has_the_files_also_while_another_still_downloads(stage):
    fetching = {"download": Download(1, 4)}
    slow, quick = [await stage.worker(name, state="idle", status=fetching) for name in ("slow", "quick")]
    await quick.change(status={})
    await stage.ask()
    assert (len(slow.loads), len(quick.loads)) == (0, 1)
    await slow.change(state="loading")
    await stage.pass_seconds(1)
    assert (len(slow.loads), len(quick.loads) > 1) == (0, True)


async def test_a_prompt_that_is_too_long_is_refused_although_other_copies_have_never_been_loaded(stage):
    loaded = await stage.worker("loaded")
    loaded.refusal = too_long = Failed("context_length_exceeded", "Shorten it.")
    alike = await stage.worker("alike", state="idle", status={"info": None, "expected_context": 100})
    assert ((await stage.ask()).failure, alike.loads) == (too_long, [])

    unknown = await stage.worker("unknown", state="idle", status={"info": None})
    client = await stage.ask()
    assert (client.error, len(unknown.loads)) == (None, 1)
    await unknown.change(state="ready", status={})
    await stage.pass_seconds(17)
    assert client.failure == too_long
