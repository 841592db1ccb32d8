"""Sessions through a real server, on a ring of real workers whose owners pinned its layers."""

import base64
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from gpupool import Client, RefusedError
from gpupool.distributed import (
    DistributedInferenceSession,
    SessionConfig,
    SessionError,
    WorkerSession,
    serialize_tensor,
)
from gpupool.protocol.routes import STEPS_PATH
from tests.distributed.test_session import assert_close
from tests.end_to_end.forking import forking
from tests.end_to_end.pool import pool
from tests.runtime.tiny import reference

EXAMPLE = Path(__file__).parents[2] / "examples" / "hidden_states.py"
PINS = {"head": "0:2", "spare head": "0:2", "tail": "2:4"}


@pytest.fixture(scope="module")
def ring(tmp_path_factory, folder):
    home = tmp_path_factory.mktemp("pool")
    with forking() as engine, pool(home) as it:
        for name, layers in PINS.items():
            (settings := home / f"{name}.yaml").write_text(
                f"engines: {{llm: {{layers: '{layers}', threads: 1}}}}"
            )
            token = it.invite(guest=name == "tail")["token"]
            flags = ["--join", token, "--config", settings, "--model", folder]
            it.lend(name, 1, engine=engine, flags=flags)
        it.settle(len(PINS))
        with Client(it.server.root, it.server.key) as admin:
            it.make_key = lambda **options: admin.create_key(**{"allow_guests": True} | options).key
            it.key = it.make_key()
            yield it


def route_of(ring, folder, key=None):
    with Client(ring.server.root, key or ring.key, max_retries=0) as client:
        return client.route(str(folder))


def test_the_example_answers_as_transformers_does(ring, folder, monkeypatch, capsys):
    monkeypatch.setenv("GPUPOOL_URL", ring.server.root)
    monkeypatch.setenv("GPUPOOL_API_KEY", ring.key)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(folder), "hello world"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("hello world", return_tensors="pt")["input_ids"]
    ids = reference(folder).generate(prompt, max_new_tokens=12, do_sample=False, eos_token_id=None)
    printed = capsys.readouterr().out
    assert "Layers 2:4 run on tail" in printed
    assert printed.endswith(f"{tokenizer.decode(ids[0, prompt.shape[1] :])}\n")


async def test_each_workers_range_in_turn_equals_the_whole(ring, folder, states):
    route, (hidden, expected) = route_of(ring, folder), states
    assert [(each.blocks.start, each.blocks.end, each.guest) for each in route] == [
        (0, 2, False),
        (2, 4, True),
    ]
    for worker in route:
        async with WorkerSession(SessionConfig(), route, worker) as session:
            hidden = torch.cat([await session.forward(hidden[:20]), await session.forward(hidden[20:30])])
    assert_close(hidden, expected[:30])


async def test_a_keys_rules_hold_and_a_bad_tensor_harms_no_session(ring, folder, states):
    inputs, expected = states
    route = route_of(ring, folder)
    async with DistributedInferenceSession(SessionConfig(), route) as session:
        await session.step(inputs[:5])

        def post(data, key=ring.key):
            body = {"model": route.model, "head": route[0].worker_id, "session": "s", "max_length": 9}
            body["states"] = base64.b64encode(data).decode()
            return ring.server.http.post(STEPS_PATH, json=body, headers={"X-API-Key": key})

        good, no_guests = serialize_tensor(inputs[:2]), ring.make_key(allow_guests=False)
        assert "512 bytes, but 511" in post(good[:-1]).json()["error"]["message"]
        assert post(serialize_tensor(inputs[:10])).json()["error"]["code"] == "context_length_exceeded"
        keys = ring.key, "", no_guests, ring.make_key(models="another")
        assert [post(good, key).status_code for key in keys] == [200, 401, 503, 403]
        with pytest.raises(RefusedError, match="guest"):
            route_of(ring, folder, no_guests)
        assert_close(await session.step(inputs[5:7]), expected[5:7])
        assert session.get_stats()["retries"] == 0

    async with DistributedInferenceSession(
        SessionConfig(), route_of(ring, folder, ring.make_key(token_budget=5))
    ) as session:
        await session.step(inputs[:5])
        with pytest.raises(SessionError, match="budget"):
            await session.step(inputs[5:6])


async def test_a_session_outlives_its_head(ring, folder, states):
    inputs, expected = states
    route, other = route_of(ring, folder), route_of(ring, folder)
    async with DistributedInferenceSession(SessionConfig(), route) as session:
        await session.step(inputs[:10])
        lost = route[0].name
        ring.named(lost).kill()
        assert_close(await session.step(inputs[10:12]), expected[10:12])
        assert session.get_stats()["retries"] > 0
    assert lost != route[0].name == (await other.refresh())[0].name
