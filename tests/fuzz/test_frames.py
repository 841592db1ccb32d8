"""Whatever a worker says in well-formed frames, the server goes on, and its requests end."""

import asyncio
import itertools
import logging
from contextlib import AsyncExitStack

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpupool.protocol.events import Accepted, Event, Failed, Output
from gpupool.protocol.frames import (
    LINK_PATH,
    Events,
    Lending,
    ModelStatus,
    Status,
    Submit,
    ToServer,
    ToWorker,
)
from gpupool.protocol.models import EngineInfo
from gpupool.transport.dial import Remote, dial
from gpupool.transport.link import Link, encode
from tests.fuzz.test_openapi import LONG
from tests.fuzz.values import values
from tests.server.rig import server, until

VIEWS = ("/api/v1/workers", "/api/v1/queue", "/api/v1/models", "/api/v1/usage", "/v1/models", "/metrics")
CHAT = {"messages": [{"role": "user", "content": "hi"}]}
ASKS = (
    ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}),
    ("/v1/chat/completions", CHAT | {"stream": True, "stream_options": {"include_usage": True}}),
    ("/v1/completions", {"prompt": "hi", "echo": True, "logprobs": 1}),
    ("/v1/responses", {"input": "hi"}),
    ("/v1/messages", CHAT | {"max_tokens": 9, "stream": True}),
)
GIVING_UP = Failed("invalid_request", "That was all.")
_names = (f"worker-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with asyncio.Runner() as runner:
        opened, done = runner.get_loop().create_future(), asyncio.Event()

        async def serve():
            async with server(tmp_path_factory.mktemp("frames"), load_wait=0.1, resume_wait=0.05) as rig:
                opened.set_result(rig)
                await done.wait()

        def run(work):
            runner.run(asyncio.wait_for(work(opened.result()), 60))
            assert not serving.done(), serving.exception()

        serving = runner.get_loop().create_task(serve())
        runner.run(asyncio.wait([opened]))
        yield run
        done.set()
        runner.run(asyncio.wait_for(serving, 60))


@st.composite
def answers(draw):
    """Sound enough to be passed on, as a rule."""
    accepted = draw(values(Accepted))
    if draw(st.integers(0, 9)):
        sampling = replace(accepted.sampling, max_tokens=None, temperature=None, seed=None)
        accepted = replace(accepted, prompts=(*accepted.prompts, ())[:1], sampling=sampling)
    outputs = draw(st.lists(values(Output), max_size=3))
    if draw(st.integers(0, 9)):
        deltas = [replace(each, choice=0, prompt_tokens=0) for output in outputs for each in output.deltas]
        outputs = [Output((delta,), last=bool(delta.finish)) for delta in deltas]
    return [accepted, *outputs, *draw(st.lists(values(Failed), max_size=1))]


@settings(
    max_examples=int(LONG.partition(":")[0]) * 10 if LONG else 25,
    suppress_health_check=list(HealthCheck),
)
@given(
    frames=st.lists(values(Status) | values(ToServer), max_size=3),
    info=values(EngineInfo),
    bodies=answers(),
    ask=st.sampled_from(ASKS),
)
def test_no_frame_breaks_the_server(served, caplog, frames, info, bodies, ask):
    async def converse(rig):
        def hear(frame):
            if isinstance(frame, Submit):
                said = [GIVING_UP] if frame.task.attempt else [*bodies, GIVING_UP]
                link.send(encode(Events([Event(*frame.attempt, *each) for each in enumerate(said)])))

        async def report(status):
            link.send(encode(status := replace(status, boot=next(_names))))
            await until(lambda: rig.dispatcher.is_alive(status.boot))
            for path in VIEWS:
                (await rig.http.get(path)).raise_for_status()

        name = next(_names)
        async with AsyncExitStack() as stack:
            socket = await stack.enter_async_context(
                dial(Remote(rig.url), LINK_PATH, rig.server.enrolment.trust(name))
            )
            link = Link(socket, msgspec.msgpack.Decoder(ToWorker), rig.timing)
            await link.greet("worker", "server")
            stack.callback(asyncio.create_task(link.run(hear)).cancel)
            for frame in frames:
                await report(frame) if isinstance(frame, Status) else link.send(encode(frame))
            model = ModelStatus(name, None, "ready", replace(info, part=None))
            await report(Status(name, "here", (model,), Lending()))
            reply = await rig.http.post(ask[0], json=ask[1] | {"model": name})
            assert "failed unexpectedly" not in reply.text

    caplog.clear()
    served(converse)
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]
