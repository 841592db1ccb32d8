"""Engines in a ring answer as one machine does, and name the member that fails."""

import dataclasses
import threading
from contextlib import ExitStack

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from gpupool.engines.member import RingMember
from gpupool.errors import ModelError
from gpupool.modelspec.steps import CARD_STEP_ROWS, ring_step_rows
from gpupool.protocol.events import Failed, Output
from gpupool.protocol.rings import BlockRange
from gpupool.protocol.timing import Timing
from gpupool.runtime.load import load_layers
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.step import SHORT_SPAN
from gpupool.transport.pieces import QUEUE_BYTES
from tests.distributed.circle import Circle, is_step, loaded, save_model
from tests.engines.scripted import PATIENCE, Sink, make_task, resume, run
from tests.runtime.tiny import random_ids

LONG = tuple(random_ids(600, seed=1))  # three chunks, each of two hops
SHORT = tuple(random_ids(20, seed=2))
SEEDED = {"max_tokens": 12, "temperature": 0.9, "seed": 5, "ignore_eos": True}
HASTY = Timing(beat=0.02, silence=1)


def shard_of(engine):
    return engine._member.model.shards[0]


def together(engine, prompts, **fields):
    sink, tasks = Sink(), [make_task(prompt, **fields) for prompt in prompts]
    for task in tasks:
        engine.submit(task, sink)
    return [sink.answer(task) for task in tasks]


def test_a_ring_gives_one_machines_tokens_scores_and_fingerprint(whole, parts):
    prompts = [LONG, *(tuple(random_ids(5 + 9 * seed, seed)) for seed in range(7))]
    expected = [run(whole, prompt, logprobs=2, echo=True, **SEEDED) for prompt in prompts]
    with Circle(*parts) as circle:
        got = together(circle.head, prompts, logprobs=2, echo=True, **SEEDED)
        assert circle.whole
    for answer, alone in zip(got, expected, strict=True):
        assert (answer.tokens, answer.logprobs, answer.accepted) == (
            alone.tokens,
            alone.logprobs,
            alone.accepted,
        )
    assert isinstance(parts[1], RingMember)
    assert [engine.describe().part.layers for engine in parts[:2]] == [BlockRange(0, 1), BlockRange(1, 3)]
    assert whole.describe().part is None


@pytest.mark.parametrize(("variant", "keys"), [("gemma3_text", {}), ("qwen3", {"quantization": "int4"})])
def test_so_do_the_broad_path_and_quantised_weights(tmp_path, variant, keys):
    folder = save_model(tmp_path, variant)
    with ExitStack() as stack:
        whole, *parts = (stack.enter_context(loaded(folder, each, **keys)) for each in ("0:4", "0:2", "2:4"))
        assert whole.describe().part is None
        with Circle(*parts) as circle:
            assert run(circle.head, SHORT, **SEEDED).tokens == run(whole, SHORT, **SEEDED).tokens


def test_a_stage_needs_no_tensor_outside_its_layers(tmp_path):
    file = save_model(tmp_path, "gpt2") / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items() if ".h.2." in name}, file)
    model = load_layers(tmp_path, range(2, 3), LoadOptions(device="cpu", max_batch=1))
    assert model.layers == range(2, 3)
    model.close()


def test_the_prefix_cache_spans_the_stages(whole, parts):
    with Circle(*parts) as circle:
        cold, warm = (run(circle.head, LONG, **SEEDED) for _ in range(2))
    assert (cold.deltas[-1].cached, warm.deltas[-1].cached) == (0, 592)
    assert warm.tokens == cold.tokens == run(whole, LONG, **SEEDED).tokens


@pytest.mark.parametrize("prompts", [[LONG], [SHORT[: 3 + n] for n in range(6)]], ids=["chunks", "batch"])
def test_all_members_work_at_once(parts, monkeypatch, prompts):
    """The last member's first step ends only when two more have reached it."""
    arrived, last = threading.Semaphore(0), shard_of(parts[-1])
    forward, waited = last.forward, []

    def slow(step, hidden):
        waited.append(waited or all(arrived.acquire(timeout=PATIENCE) for _ in range(3)))
        return forward(step, hidden)

    def count(sender, hop):
        if sender == 1 and hop[8] == 3:  # a step's last piece
            arrived.release()
        return [hop]

    monkeypatch.setattr(last, "forward", slow)
    with Circle(*parts) as circle:
        circle.tamper = count
        together(circle.head, prompts, **SEEDED)
    assert waited[0]


def test_the_smallest_member_sets_the_pages_the_context_and_the_seats(whole, parts, folder):
    prompts = [tuple(random_ids(30, seed)) for seed in range(5)]
    with loaded(folder, "1:4", kv_cache_gb=64 * 3 * 256 / 2**30) as small:
        limits = [parts[0].describe().part, replace(small.describe().part, seats=2)]
        assert limits[1].tokens == 64
        with Circle(parts[0], small, parts=limits) as circle:
            assert run(circle.head, LONG[:65]).last.code == "context_length_exceeded"
            got = [answer.tokens for answer in together(circle.head, prompts, **SEEDED)]
            status = circle.head.get_status()
            assert circle.whole
    assert (status["pages"], status["max_batch"], status["pages_in_use"]) == (4, 2, 0)
    assert got == [run(whole, prompt, **SEEDED).tokens for prompt in prompts]


def test_a_new_ring_with_other_bounds_goes_on_with_the_same_tokens(whole, parts, folder):
    fields = SEEDED | {"max_tokens": 30}
    task, sink, steps = make_task(SHORT, **fields), Sink(), []

    def lose_the_last_member(sender, hop):
        steps.extend([hop] if sender == 2 and is_step(hop) else [])
        return [] if sender == 2 and len(steps) > 10 else [hop]

    with loaded(folder, "1:4") as other, Circle(*parts) as first:
        first.tamper = lose_the_last_member
        first.head.submit(task, sink)
        sink.wait_until(lambda: sum(isinstance(each.body, Output) for each in sink.events(task)) == 10)
        with Circle(parts[0], other) as second:
            begun = sink.answer(task)
            second.head.receive(steps[-1])  # it was only late
            rest = resume(second.head, begun, 10)
            assert second.whole
    assert begun.last.code == "interrupted"
    assert begun.tokens + rest.tokens == run(whole, SHORT, **fields).tokens


def test_a_part_takes_no_task_outside_a_closed_ring(parts):
    assert [run(engine).last.code for engine in parts] == ["declined"] * 3
    assert "layers 0:1" in run(parts[0]).last.message


def test_repeated_and_malformed_hops_change_nothing(whole, parts):
    with Circle(*parts) as circle:
        circle.tamper = lambda sender, hop: [b"", b"\xff" * 40, hop, hop]
        assert run(circle.head, LONG, **SEEDED).tokens == run(whole, LONG, **SEEDED).tokens
        assert circle.whole


@pytest.mark.parametrize(
    ("spoil", "suspect", "words"),
    [(lambda hop: [], None, "a hop to w2 was lost"), (lambda hop: [hop[:-4]], 1, "w1 sent a bad step")],
    ids=["lost", "cut short"],
)
def test_a_spoilt_step_breaks_the_ring(parts, spoil, suspect, words):
    with Circle(*parts) as circle:
        circle.tamper = lambda sender, hop: spoil(hop) if sender == 1 and is_step(hop) else [hop]
        circle.head.submit(make_task(SHORT), Sink())
        report = circle.broken()
    assert (report.suspect, words in report.problem) == (suspect, True)


def test_a_silent_member_is_named_by_the_next(parts, folder):
    with loaded(folder, "3:4", HASTY) as last, Circle(*parts[:2], last) as circle:
        circle.tamper = lambda sender, hop: [] if sender == 1 else [hop]
        assert (circle.broken().suspect, circle.broken().problem) == (1, "w1 sent nothing for 1 s")


def test_a_stage_that_blocks_names_itself_and_breaks_down(parts, folder, monkeypatch):
    freed = threading.Event()
    with loaded(folder, "1:3", HASTY) as stuck, Circle(parts[0], stuck, parts[2]) as circle:
        monkeypatch.setattr(shard_of(stuck), "forward", lambda step, hidden: (freed.wait(), hidden)[1])
        try:
            circle.head.submit(make_task(SHORT), Sink())
            report = circle.broken()
            with pytest.raises(TimeoutError):
                stuck.wait()
        finally:
            freed.set()
    assert (report.suspect, report.problem) == (1, "w1 did not finish a step by its deadline")


@pytest.mark.parametrize("steps", [1, 1000], ids=["once", "always"])
@pytest.mark.parametrize("index", range(3))
def test_nan_is_laid_at_the_door_of_the_member_that_made_it(parts, monkeypatch, index, steps):
    shard, spoilt = shard_of(parts[index]), iter(range(steps))

    def faulty(step, hidden, run=shard.forward):
        return run(step, hidden) * (1 if next(spoilt, None) is None else torch.nan)

    monkeypatch.setattr(shard, "forward", faulty)
    with Circle(*parts) as circle:
        assert run(circle.head, LONG).last.code == "interrupted"
        assert circle.broken().suspect == index


def test_a_member_that_spoils_every_prefill_is_blamed_though_it_could_decode(parts, monkeypatch):
    shard = shard_of(parts[1])

    def faulty(step, hidden, run=shard.forward):
        return run(step, hidden) * (torch.nan if len(hidden) > SHORT_SPAN and hidden.any() else 1)

    monkeypatch.setattr(shard, "forward", faulty)
    with Circle(*parts) as circle:
        assert run(circle.head, SHORT).last.code == "interrupted"
        assert circle.broken().suspect == 1


@pytest.mark.parametrize("index", range(3))
def test_a_prompt_that_overflows_fails_alone_and_no_member_is_blamed(whole, parts, monkeypatch, index):
    shard = shard_of(parts[index])

    def overflowing(step, hidden, run=shard.forward):
        late = torch.from_numpy(step.layout.positions >= 100)
        return run(step, hidden).masked_fill(late[:, None], torch.inf)

    monkeypatch.setattr(shard, "forward", overflowing)
    expected = run(whole, SHORT, logprobs=0, **SEEDED)
    with Circle(*parts) as circle:
        for _ in range(2):  # the short prompt's first page is in use, and then found in the cache
            short, long = together(circle.head, [SHORT, LONG], logprobs=0, **SEEDED)
            assert (short.tokens, short.logprobs) == (expected.tokens, expected.logprobs)
            assert (long.last.code, "not finite" in long.last.message) == ("engine_error", True)
        assert circle.whole


def test_a_head_on_a_card_sends_the_short_steps_of_a_ring(parts, monkeypatch):
    head, last, rows = parts[0]._member, shard_of(parts[-1]), []
    monkeypatch.setattr(head, "model", dataclasses.replace(head.model, step_rows=CARD_STEP_ROWS))
    monkeypatch.setattr(
        last, "forward", lambda step, hidden, run=last.forward: rows.append(len(hidden)) or run(step, hidden)
    )
    with Circle(*parts) as circle:
        run(circle.head, LONG, max_tokens=1)
    assert rows == [256, 256, 88]


@pytest.mark.parametrize(("members", "hidden"), [(2, 576), (4, 8192), (35, 8192), (126, 16384)])
def test_the_steps_in_flight_fill_less_than_half_of_a_links_queue(members, hidden):
    assert 0 < members * ring_step_rows(members, hidden) * hidden * 4 < QUEUE_BYTES / 2


def test_other_weights_and_gaps_are_refused_on_joining(parts, folder):
    with loaded(folder, "1:3", dtype="bfloat16") as rounded, Circle(parts[0], rounded, parts[2]) as circle:
        assert circle.broken().suspect == 1
        assert "w1 has other weights" in circle.broken().problem
        assert "bfloat16" in circle.broken().problem
    with Circle(parts[0], parts[2]) as circle:
        assert "needs them from 1" in circle.broken().problem
    with Circle(*parts[:2]) as circle:
        assert circle.broken().problem == "no member holds layers 3:4"
        assert isinstance(run(circle.head).accepted, Failed)


def test_a_family_that_cannot_be_split_and_a_range_past_the_end_are_refused(folder, tmp_path):
    config = AutoConfig.for_model("gpt_neox", hidden_size=32, num_attention_heads=2, num_hidden_layers=2)
    config.update({"vocab_size": 50, "intermediate_size": 32})
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"gpt_neox.*split|split.*gpt_neox"), loaded(tmp_path, "1:2"):
        pass
    with pytest.raises(ModelError, match=r"2:9.* 4"), loaded(folder, "2:9"):
        pass
