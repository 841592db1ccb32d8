"""Stages that die, hang and lie: real processes, on a tiny random model that is a folder on the server."""

import json
from itertools import islice
from pathlib import Path

import pytest

from tests.end_to_end.pool import pool
from tests.engines.tiny import PIECES, sentencepiece
from tests.runtime.tiny import save_tiny

ENGINE = Path(__file__).with_name("faulty_engine.py")
SHAPE = {"vocab_size": len(PIECES), "num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 1024}
CAP = 0.0105  # GB: two layers and the head, and not three layers
NAMES = set("abcde")
TOKENS = 100
MESSAGES = [{"role": "user", "content": "Hello world"}]
SAMPLING = {"max_tokens": TOKENS, "temperature": 0.9, "seed": 7}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = save_tiny(tmp_path_factory.mktemp("tiny"), "llama", SHAPE | {"tie_word_embeddings": True})
    sentencepiece().save_pretrained(made)
    return made


@pytest.fixture(scope="module")
def ring(tmp_path_factory, folder):
    """Three stages and two spare workers, and an undisturbed answer's tokens."""
    with pool(tmp_path_factory.mktemp("faults"), resume_wait=300, load_wait=300) as it:
        for worker in [it.lend(name, CAP, engine=ENGINE) for name in sorted(NAMES)]:
            worker.wait_ready()
        assert it.command("model", "add", folder, "--alias", "tiny", "--keep-loaded").returncode == 0
        assert len(it.settle(parts=5)) == 3
        undisturbed = tokens_of(answer(it))
        assert len(undisturbed) == TOKENS
        yield it, undisturbed


def answer(it):
    create = it.server.sdk.with_options(timeout=300).chat.completions.create
    extra = {"ignore_eos": True}
    return create(model="tiny", messages=MESSAGES, stream=True, logprobs=True, extra_body=extra, **SAMPLING)


def tokens_of(chunks):
    scored = (choice.logprobs for chunk in chunks for choice in chunk.choices if choice.logprobs)
    return [(entry.bytes, round(entry.logprob, 3)) for each in scored for entry in each.content or ()]


def covered(it):
    """The ring, and a member of it after the head whose layers a spare worker has loaded."""
    route = it.settle(parts=5)
    parts = it.placement["parts"]
    warm = [each["layers"] for each in parts if each["stand_in"]]
    names = [each["worker"] for each in parts if not each["stand_in"] and each["layers"] in warm]
    return route, it.named(next(name for name in names if name != route[0]))


def test_a_restarted_server_forms_the_ring_again_from_the_engines_that_are_loaded(ring):
    it, undisturbed = ring
    it.settle(parts=5)
    engines = [worker.children() for worker in it.workers]
    it.server.restart()
    assert tokens_of(answer(it)) == undisturbed
    it.settle(parts=5)
    assert [worker.children() for worker in it.workers] == engines


@pytest.mark.parametrize(("fault", "cause"), [("nan", "NaN"), ("block", "deadline")])
def test_a_stage_that_returns_nan_or_blocks_is_named_and_routed_around(ring, fault, cause):
    it, undisturbed = ring
    _, victim = covered(it)
    stream = answer(it)
    opening = list(islice(stream, 1 + 10))
    (victim.folder / "fault.new").write_text(fault)
    (victim.folder / "fault.new").rename(victim.folder / "fault")
    chunks = [*opening, *stream]
    (victim.folder / "fault").unlink()

    assert tokens_of(chunks) == undisturbed
    assert chunks[-1].gpupool["recoveries"] == 1
    assert victim.name not in chunks[-1].gpupool["route"]
    assert victim.view["status"] == "online"
    assert any(victim.id in line and cause in line for line in it.server.stderr.splitlines())


def test_a_middle_stage_dies_at_token_ten_and_then_its_replacement_during_the_replay(ring):
    it, undisturbed = ring
    route = it.settle(parts=5)
    spares = [it.named(name) for name in NAMES - set(route)]
    for spare in spares:  # one file between them, so that only the first to be given a step dies
        (spare.folder / "fault").symlink_to(it.folder / "fault")
    (it.folder / "fault").write_text("die")
    stream = answer(it)
    opening = list(islice(stream, 1 + 10))
    it.named(route[1]).kill()
    chunks = [*opening, *stream]

    (heir,) = [each.name for each in spares if each.process.poll() is None]
    assert tokens_of(chunks) == undisturbed
    assert chunks[-1].gpupool == {"route": [route[0], heir, route[2]], "recoveries": 2}


def test_pinned_ranges_show_a_gap_refuse_another_dtype_and_resume_on_other_boundaries(tmp_path, folder):
    with pool(tmp_path, resume_wait=300, load_wait=300) as it:

        def pin(name, layers, **keys):
            llm = {"model_id": str(folder), "alias": "tiny", "layers": layers, **keys}
            (file := tmp_path / f"{name}.yaml").write_text(json.dumps({"engines": {"llm": llm}}))
            return it.lend(name, 1, engine=ENGINE, flags=["--config", file])

        for worker in [pin("head", "0:2"), pin("last", "4:6"), (odd := pin("odd", "2:4", dtype="bfloat16"))]:
            worker.wait_ready()
        it.server.wait_for(lambda: "odd holds layers 2:4 of another" in (it.placement["problem"] or ""))
        odd.kill()
        it.server.wait_for(lambda: it.placement["gaps"])
        assert "Missing layers: 2:4" in it.command("status").stdout

        rest = pin("rest", "2:6")
        assert it.settle(parts=3) == ["head", "rest"]
        pin("middle", "2:4")
        undisturbed = tokens_of(answer(it))
        it.settle(parts=4)
        stream = answer(it)
        opening = list(islice(stream, 1 + 10))
        rest.kill()
        chunks = [*opening, *stream]
        assert tokens_of(chunks) == undisturbed
        assert chunks[-1].gpupool == {"route": ["head", "middle", "last"], "recoveries": 1}
