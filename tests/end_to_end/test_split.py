"""A real model that no two workers can hold: one `model add`, and the tokens of one machine."""

import json
from itertools import islice

import pytest

from gpupool.engines import LLMEngine
from tests.end_to_end.forking import forking
from tests.end_to_end.pool import patched, pool

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WEIGHTS = 723_674_912  # bytes
CAP = 0.3  # GB
CONTEXT = 512
TOKENS = 48
MESSAGES = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
RELAYED = {"GPU_PEER_ENABLED": "false"}
JSON_LOG = {"GPU_LOG_FORMAT": "json"}


@pytest.fixture(scope="module")
def one_machine():
    engine = LLMEngine({"model_id": MODEL, "context": CONTEXT})
    engine.load_model()
    try:
        result = engine.inference({"messages": MESSAGES, "max_tokens": TOKENS, "temperature": 0})
    finally:
        engine.unload_model()
    assert result["usage"]["completion_tokens"] == TOKENS
    return result["response"]


@pytest.fixture(scope="module")
def engine():
    with forking() as command:
        yield command


@pytest.fixture(scope="module")
def split(tmp_path_factory, engine):
    """The pool, and what `model add` printed. Each test leaves it fit for those after it."""
    with pool(tmp_path_factory.mktemp("split"), "--log-format", "json", resume_wait=300, load_wait=300) as it:
        engines = {"a": False, "b": engine, "c": engine}
        for worker in [it.lend(name, CAP, env=JSON_LOG, engine=each) for name, each in engines.items()]:
            worker.wait_ready()
        added = it.command("model", "add", MODEL, "--alias", "smol", "--context", CONTEXT, "--json")
        assert added.returncode == 0, added.stderr
        yield it, json.loads(added.stdout)


def come_back_relayed(worker, engine):
    worker.kill()
    worker.env, worker.program = worker.env | RELAYED, patched("lender", worker.pool.timing, engine)
    worker.start()


def story(it):
    create = it.server.sdk.with_options(timeout=300).chat.completions.create
    return create(model="smol", messages=MESSAGES, max_tokens=TOKENS, temperature=0, stream=True)


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def relayed(it):
    return [member["relayed"] for member in it.placement["rings"][0]["members"]]


def test_three_workers_each_fetch_their_own_layers_and_give_one_machines_tokens(split, one_machine):
    it, plan = split
    assert 2 * CAP * 2**30 < WEIGHTS
    stream = story(it)
    chunks, route = list(stream), [part["worker"] for part in plan["parts"]]
    assert text_of(chunks) == one_machine
    assert sorted(route) == ["a", "b", "c"]
    assert stream.response.headers["X-Gpupool-Route"] == ",".join(route)
    assert chunks[-1].gpupool == {"route": route, "recoveries": 0}
    assert relayed(it) == [False] * 3

    files = [
        {file.resolve() for file in (each.folder / "models").rglob("*.safetensors")} for each in it.workers
    ]
    fetched = [sum(file.stat().st_size for file in each) for each in files]
    assert max(fetched) < CAP * 2**30
    assert sum(fetched) == pytest.approx(WEIGHTS, rel=0.001)
    assert [each.view["loaded_models"] for each in it.workers] == [[MODEL]] * 3
    assert " > ".join(
        f"{p['worker']} {p['layers']['start']}:{p['layers']['end']}" for p in plan["parts"]
    ) in (it.command("status").stdout)


def test_a_requests_id_is_in_the_json_log_of_the_server_and_of_every_stage(split):
    def about_it(program):
        lines = map(json.loads, program.stderr.splitlines())
        return [line for line in lines if line.get("request_id") == "follow-me"]

    it, plan = split
    it.server.sdk.chat.completions.create(
        model="smol", messages=MESSAGES, max_tokens=2, extra_headers={"X-Request-Id": "follow-me"}
    )
    it.server.wait_for(lambda: len(about_it(it.server)) == 3)
    head, *stages = plan["parts"]
    assert about_it(it.server)[0]["route"] == [part["worker"] for part in plan["parts"]]
    assert [line["message"] for line in about_it(it.named(head["worker"]))] == [
        "worker.started",
        "worker.ended",
    ]
    for part in stages:
        [line] = about_it(it.named(part["worker"]))
        assert (line["message"], line["layers"]) == ("stage.started", [*part["layers"].values()])
    assert not any("lighthouse" in each.stderr for each in (it.server, *it.workers))


@pytest.mark.parametrize("index", range(3), ids=["first", "middle", "last"])
def test_killing_a_stage_at_token_ten_changes_no_token(split, one_machine, engine, index):
    """The machine that was killed comes back as the next spare, with no listener for peers."""
    it, _ = split
    if len(it.workers) == 3:
        it.lend("d", CAP, env=RELAYED, engine=engine)
    route = it.settle(parts=4)
    (spare,) = {"a", "b", "c", "d"} - set(route)
    stream, victim = story(it), it.named(route[index])
    opening = list(islice(stream, 1 + 10))  # the role, and then ten tokens
    victim.kill()
    chunks = [*opening, *stream]
    come_back_relayed(victim, engine)

    assert text_of(chunks) == one_machine
    assert stream.response.headers["X-Gpupool-Route"] == ",".join(route)
    assert chunks[-1].gpupool == {"route": [*route[:index], spare, *route[index + 1 :]], "recoveries": 1}


def test_relayed_hops_give_the_same_tokens(split, one_machine, engine):
    it, _ = split
    for worker in it.workers:
        if not RELAYED.items() <= worker.env.items():
            come_back_relayed(worker, engine)
    it.settle(parts=len(it.workers))
    assert text_of(story(it)) == one_machine
    assert relayed(it) == [True] * 3
