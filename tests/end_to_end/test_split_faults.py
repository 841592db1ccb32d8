"""Stages that die, hang and lie: real processes, on a tiny random model that is a folder on the server.

The tests of `ring` share its workers. Those that leave it with fewer come last.
"""

import json
import ssl

import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.end_to_end.forking import forking
from tests.end_to_end.pool import pool
from tests.engines.tiny import PIECES, sentencepiece
from tests.runtime.tiny import random_ids, save_tiny

SHAPE = {"vocab_size": len(PIECES), "num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 1024}
CAP = 0.0105  # GB: two layers and the head, and not three layers
NAMES = set("abcde")
PROMPT, TOKENS = random_ids(50, seed=1), 40
SAMPLING = {"max_tokens": TOKENS, "temperature": 0.9, "seed": 7, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def engine():
    with forking("tests.end_to_end.faulty_engine:faulty") as command:
        yield command


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = save_tiny(tmp_path_factory.mktemp("tiny"), "llama", SHAPE | {"tie_word_embeddings": True})
    sentencepiece().save_pretrained(made)
    return made


@pytest.fixture(scope="module")
def ring(tmp_path_factory, engine, folder):
    """Three stages and two spare workers, and an undisturbed answer's tokens."""
    with pool(tmp_path_factory.mktemp("faults"), resume_wait=300, load_wait=300) as it:
        for worker in [it.lend(name, CAP, engine=engine) for name in sorted(NAMES)]:
            worker.wait_ready()
        assert it.command("model", "add", folder, "--alias", "tiny", "--keep-loaded").returncode == 0
        assert len(it.settle(parts=5)) == 3
        yield it, expected(it)


def answer(it, **options):
    create = it.server.sdk.with_options(timeout=300).completions.create
    return create(model="tiny", prompt=PROMPT, stream=True, logprobs=0, **SAMPLING, **options)


def tokens_of(chunks):
    scored = [choice.logprobs for chunk in chunks for choice in chunk.choices if choice.logprobs]
    return [pair for each in scored for pair in zip(each.tokens, each.token_logprobs, strict=True)]


def expected(it):
    tokens = tokens_of(answer(it))
    assert len(tokens) == TOKENS
    return [(token, pytest.approx(score, abs=1e-3)) for token, score in tokens]


def disturbed(it, fault):
    """The tokens of an answer that meets the fault at about its tenth, and its last chunk's `gpupool`."""
    (hold := it.folder / "hold").write_text(str(len(PROMPT) + 10))
    stream, chunks = answer(it), []
    while len(tokens_of(chunks)) < 10:
        chunks.append(next(stream))
    fault()
    hold.unlink()
    chunks += stream
    return tokens_of(chunks), chunks[-1].gpupool


def covered(it):
    """A member of the ring, after the head, whose layers a spare worker has loaded."""
    route = it.settle(parts=5)
    parts = it.placement["parts"]
    warm = [each["layers"] for each in parts if each["stand_in"]]
    names = [each["worker"] for each in parts if not each["stand_in"] and each["layers"] in warm]
    return it.named(next(name for name in names if name != route[0]))


def test_the_prefix_cache_spans_the_workers(ring):
    it, undisturbed = ring
    list(answer(it))
    chunks = list(answer(it, stream_options={"include_usage": True}))
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == 48
    assert tokens_of(chunks) == undisturbed


def test_each_stages_lender_is_credited_with_its_part_of_the_tokens(ring):
    it, _ = ring
    rows = it.server.admin.get("/api/v1/usage", params={"group_by": "lender"}).json()
    assert {row["worker_name"] for row in rows} == set(it.settle(parts=5))
    made = [row["completion_tokens"] for row in rows]
    assert sum(made) % TOKENS == 0
    assert made == pytest.approx([sum(made) / 3] * 3, rel=0.11)


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer " + "0" * 32}], ids=["none", "wrong"])
def test_a_stage_opens_no_socket_without_the_rings_credential(ring, headers):
    it, _ = ring
    stage = it.named(it.settle(parts=5)[1])
    control = int((stage.data / "control").read_text().split()[0])
    sockets = psutil.Process(stage.process.pid).net_connections()
    ((host, port),) = {each.laddr for each in sockets if each.status == "LISTEN"} - {("127.0.0.1", control)}
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    assert host == "127.0.0.1"
    with pytest.raises(InvalidStatus, match="401"):
        connect(f"wss://{host}:{port}/hops", ssl=trusting, additional_headers=headers, proxy=None)


def test_a_family_that_cannot_be_split_is_refused_by_name(ring, tmp_path):
    it, _ = ring
    sentencepiece().save_pretrained(save_tiny(tmp_path, "gpt_neox", SHAPE))
    printed = it.command("plan", tmp_path).stdout
    assert "It does not fit now" in printed
    assert "gpt_neox" in printed


def test_a_restarted_server_forms_the_ring_again_from_the_engines_that_are_loaded(ring):
    it, undisturbed = ring
    it.settle(parts=5)
    engines = [worker.children() for worker in it.workers]
    it.server.restart()
    assert tokens_of(answer(it)) == undisturbed
    it.settle(parts=5)
    assert [worker.children() for worker in it.workers] == engines
    assert "broke its ring" not in it.server.stderr


def test_an_owners_pause_frees_a_stage_and_changes_no_token(ring):
    it, undisturbed = ring
    stage = covered(it)
    tokens, ending = disturbed(it, lambda: stage.command("pause").check_returncode())
    assert not stage.children()
    stage.command("resume").check_returncode()
    assert (tokens, ending["recoveries"]) == (undisturbed, 1)
    assert stage.name not in ending["route"]


@pytest.mark.parametrize(("fault", "cause"), [("nan", "not finite"), ("block", "deadline")])
def test_a_stage_that_returns_nan_or_blocks_is_named_and_routed_around(ring, fault, cause):
    it, undisturbed = ring
    stage = covered(it)
    tokens, ending = disturbed(it, lambda: (stage.folder / "fault").write_text(fault))
    (stage.folder / "fault").unlink()
    assert (tokens, ending["recoveries"]) == (undisturbed, 1)
    assert stage.name not in ending["route"]
    assert stage.view["status"] == "online"
    assert any(stage.id in line and cause in line for line in it.server.stderr.splitlines())


def test_a_middle_stage_dies_at_token_ten_and_then_its_replacement_during_the_replay(ring):
    it, undisturbed = ring
    route = it.settle(parts=5)
    spares = [it.named(name) for name in NAMES - set(route)]
    for spare in spares:  # one file between them, so that only the first to be given a step dies
        (spare.folder / "fault").symlink_to(it.folder / "fault")
    (it.folder / "fault").write_text("die")
    tokens, ending = disturbed(it, it.named(route[1]).kill)
    (heir,) = [each.name for each in spares if each.process.poll() is None]
    assert (tokens, ending) == (undisturbed, {"route": [route[0], heir, route[2]], "recoveries": 2})


def test_a_replacement_with_other_boundaries_changes_no_token(ring, engine):
    """A worker with room for four layers comes, and then two stages go."""
    it, undisturbed = ring
    it.lend("large", 1.8 * CAP, engine=engine).wait_ready()
    route = [member["worker"] for member in it.placement["rings"][0]["members"]]

    def lose_all_but_the_head():
        for worker in it.workers:
            if worker.name not in (route[0], "large"):
                worker.kill()

    tokens, ending = disturbed(it, lose_all_but_the_head)
    assert tokens == undisturbed
    assert sorted(ending["route"]) == [route[0], "large"]


def test_pinned_ranges_show_a_gap_refuse_another_dtype_and_resume_on_others(tmp_path, engine, folder):
    with pool(tmp_path, resume_wait=300, load_wait=300) as it:

        def pin(name, layers, **keys):
            llm = {"model_id": str(folder), "alias": "tiny", "layers": layers, **keys}
            (file := tmp_path / f"{name}.yaml").write_text(json.dumps({"engines": {"llm": llm}}))
            return it.lend(name, 1, engine=engine, flags=["--config", file])

        for worker in [pin("head", "0:2"), pin("last", "4:6"), (odd := pin("odd", "2:4", dtype="bfloat16"))]:
            worker.wait_ready()
        it.server.wait_for(lambda: "odd holds layers 2:4 of another" in (it.placement["problem"] or ""))
        odd.kill()
        it.server.wait_for(lambda: it.placement["gaps"])
        assert "Missing layers: 2:4" in it.command("status").stdout

        rest = pin("rest", "2:6")
        assert it.settle(parts=3) == ["head", "rest"]
        pin("middle", "2:4")
        undisturbed = expected(it)
        it.settle(parts=4)
        tokens, ending = disturbed(it, rest.kill)
        assert (tokens, ending) == (undisturbed, {"route": ["head", "middle", "last"], "recoveries": 1})
