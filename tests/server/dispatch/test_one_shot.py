"""Tasks that have one result, and answers that carry media or cannot move."""

import asyncio
import math

import pytest
from msgspec.structs import replace

from gpupool.api.service import Caller
from gpupool.protocol.events import Accepted, Delta, Output
from gpupool.protocol.frames import Submit
from gpupool.protocol.media import (
    Embeddings,
    EmbedTask,
    HiddenStates,
    HiddenTask,
    Images,
    ImageTask,
    Relevance,
    RerankTask,
    Segment,
    SpeechTask,
    Transcript,
)
from gpupool.protocol.task_types import needed_type
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Message, Picture, Sampling
from gpupool.server.bus import POOL
from gpupool.server.dispatch import stream
from gpupool.server.terms import LIVE
from tests.server.dispatch.puppets import PROMPT, Client, Puppet, presence, settle

NAMES = {"id": "task", "model": "M"}
EMBED, RERANK = EmbedTask(("a", "b"), **NAMES), RerankTask("q", ("a",), **NAMES)
IMAGE, SPEECH = ImageTask("a", 1, n=2, **NAMES), SpeechTask(b"sound", **NAMES)
HIDDEN = HiddenTask("session", 0, 8, b"states", **NAMES)
VECTORS = Embeddings((bytes(8), bytes(8)), 5)


class Typed(Puppet):
    """It serves a model of the type that `task` needs, and answers each `Submit` with `accepted`."""

    def hear(self, order):
        if self.frozen or not isinstance(order.frame, Submit):
            return super().hear(order)
        task, self.owner = order.frame.task, order.reply_to
        self.held[task.id], self.indexes[task.id] = task, 0
        self.submitted.append(task)
        self.say(task.id, self.accepted)

    def announce(self, **traits):
        self.traits |= traits
        news = presence(self.name, **self.traits)
        models = (replace(news.status.models[0], type=self.type),)
        self.bus.publish(POOL, replace(news, status=replace(news.status, models=models)))


async def worker(stage, name, task, accepted=None):
    stage.puppets.append(puppet := Typed(stage.bus, name, {}))
    puppet.type, puppet.accepted = needed_type(task), accepted or Accepted()
    await stage.stack.enter_async_context(stage.bus.subscribe(f"link.{name}", puppet.hear))
    await puppet.change()
    return puppet


async def ask(stage, task):
    client = Client(stage.dispatcher, task, Caller("k"), LIVE)
    stage.stack.callback(client.reading.cancel)
    await settle()
    return client


@pytest.mark.parametrize(
    ("task", "result", "tokens"),
    [
        (EMBED, VECTORS, (5, 0)),
        (RERANK, Relevance((0.5,), 9), (9, 0)),
        (IMAGE, Images((b"", b""), 64, 32), (0, 4)),
        (SPEECH, Transcript("en", 1, (Segment(0, 1, "hi", (4, 5, 6)),)), (0, 3)),
        (HIDDEN, HiddenStates(b"out"), (0, 0)),
    ],
)
async def test_it_starts_again_on_another_worker_and_is_counted_once(stage, task, result, tokens):
    first = await worker(stage, "first", task)
    client = await ask(stage, task)
    await first.end(client, Output(()))
    second = await worker(stage, "second", task)
    await first.change(online=False)
    assert second.submitted == [replace(task, attempt=1)]
    await second.end(client, Output((), True, result))
    assert (client.done, client.route, client.stream.recoveries) == (True, "second", 1)
    assert (client.stream.prompt_tokens, client.stream.shares.total()) == tokens


@pytest.mark.parametrize(
    ("task", "result"),
    [
        (EMBED, None),
        (EMBED, Relevance((0.5, 0.5), 1)),
        (EMBED, Embeddings((bytes(8),), 1)),
        (EMBED, Embeddings((bytes(8), bytes(4)), 1)),
        (EMBED, Embeddings((bytes(3), bytes(3)), 1)),
        (EMBED, replace(VECTORS, tokens=-1)),
        (RERANK, Relevance((math.nan,), 1)),
        (IMAGE, Images((b"",), 8, 8)),
        (SPEECH, Transcript("en", math.inf, ())),
    ],
)
async def test_a_result_that_does_not_answer_the_task_is_asked_of_another_worker(stage, task, result):
    first = await worker(stage, "first", task)
    client = await ask(stage, task)
    second = await worker(stage, "second", task)
    await first.end(client, Output((), True, result))
    assert (client.reading.done(), len(second.submitted)) == (False, 1)


async def test_progress_does_not_excuse_a_task_under_which_workers_keep_vanishing(stage):
    client = None
    for number in range(stream.MAX_VANISHED):
        puppet = await worker(stage, f"w{number}", IMAGE)
        client = client or await ask(stage, IMAGE)
        await puppet.end(client, Output(()))
        await puppet.change(online=False)
    assert "workers in a row were lost" in client.failure.message


async def test_media_that_no_link_carries_is_refused_at_once(stage, monkeypatch):
    monkeypatch.setattr(stream, "MAX_MEDIA_BYTES", 4)
    puppet = await worker(stage, "w", SPEECH)
    assert ((await ask(stage, SPEECH)).failure.code, puppet.submitted) == ("invalid_request", [])


async def test_the_wait_to_be_accepted_grows_with_the_media(stage, monkeypatch):
    monkeypatch.setattr(stage.dispatcher.seating, "patience", lambda claim: 0.0)
    (await worker(stage, "w", SPEECH)).frozen = True
    large = await ask(stage, replace(SPEECH, id="large", audio=bytes(2**24)))
    small = await ask(stage, SPEECH)
    await asyncio.wait_for(small.reading, 60)
    assert "No worker accepted" in small.failure.message
    assert not large.reading.done()


async def test_a_resumed_chat_keeps_its_pictures_in_order(stage):
    messages = tuple(Message("user", "?", pictures=(Picture(data, 0),)) for data in (b"one", b"two"))
    task = GenerateTask("task", "M", (ChatPrompt(messages),))
    accepted = Accepted((PROMPT,), Sampling(20), "build")
    first = await worker(stage, "first", task, accepted)
    await first.give(client := await ask(stage, task), 1)
    second = await worker(stage, "second", task, accepted)
    await first.change(online=False)
    assert (second.submitted[0].prompts[0].pictures, client.error) == ((b"one", b"two"), None)


@pytest.mark.parametrize("begun", [True, False])
async def test_an_answer_that_cannot_resume_moves_only_before_its_first_output(stage, begun):
    first = await stage.worker("first")
    first.refusal = Accepted(((),), Sampling(20), "build", resumable=False)
    client = await stage.ask()
    if begun:
        await first.give(client, 1)
    second = await stage.worker("second")
    await first.change(online=False)
    assert len(second.submitted) == (not begun)
    if begun:
        assert client.failure.code == "unavailable"
        assert "Its worker was lost. Its backend cannot go on" in client.failure.message


async def test_a_prompt_whose_length_comes_with_the_end_is_counted_once(stage):
    puppet = await stage.worker()
    puppet.refusal = Accepted(((),), Sampling(20), "build")
    client = await stage.ask(n=2)
    endings = tuple(Delta(choice, (1,), finish="stop", prompt_tokens=11) for choice in range(2))
    await puppet.end(client, Output(endings, True))
    assert client.stream.prompt_tokens == 11
