"""The engine on a real model, against transformers."""

import weakref

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpupool.engines import GenerationConfig, LLMEngine
from tests.engines.scripted import chat, resume, run

QUESTIONS = ["What is the capital of France?", "Write 'hello' in Chinese, with an emoji."]
SEEDED = {"temperature": 0.9, "seed": 7, "top_p": 0.95, "repetition_penalty": 1.2}
SEEDED |= {"presence_penalty": 0.5, "frequency_penalty": 0.5}


def messages(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def engine(smol):
    engine = LLMEngine({"model_id": str(smol), "dtype": "float32", "kv_cache_gb": 0.1})
    engine.load_model()
    yield engine
    engine.unload_model()


@pytest.fixture(scope="module")
def reference(smol):
    return AutoTokenizer.from_pretrained(smol), AutoModelForCausalLM.from_pretrained(
        smol, dtype=torch.float32
    )


@pytest.mark.parametrize("question", QUESTIONS)
def test_greedy_chat_equals_transformers(engine, reference, question):
    tokenizer, model = reference
    inputs = tokenizer.apply_chat_template(
        messages(question), add_generation_prompt=True, return_tensors="pt"
    )
    prompt = inputs["input_ids"][0].tolist()
    expected = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, len(prompt) :].tolist()
    answer = run(engine, chat(question), temperature=0, max_tokens=20)
    assert (answer.accepted.prompts, answer.tokens) == ((tuple(prompt),), tuple(expected))
    assert answer.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert answer.finish == ("stop" if expected[-1] == tokenizer.eos_token_id else "length")


@pytest.mark.parametrize("sampling", [{"temperature": 0}, SEEDED], ids=["greedy", "seeded"])
def test_resumed_equals_undisturbed(engine, sampling):
    whole = run(engine, chat("Tell me a story."), max_tokens=14, **sampling)
    for cut in (1, 9):
        rest = resume(engine, whole, cut, chat=True)
        assert (rest.tokens, rest.texts, rest.finish) == (whole.tokens[cut:], whole.texts[cut:], whole.finish)


def test_echo_logprobs_equal_transformers(engine, reference):
    tokenizer, model = reference
    text = "The naïve fox 🦊 jumps over"
    answer = run(engine, text, echo=True, logprobs=2, max_tokens=2, temperature=0)
    tokens = torch.tensor([*tokenizer.encode(text), *answer.tokens])
    with torch.inference_mode():
        expected = model(tokens[None]).logits[0, :-1].log_softmax(-1)
    first, *scored = answer.logprobs
    assert first.logprob is None
    chosen = expected.gather(1, tokens[1:, None])[:, 0]
    assert [entry.logprob for entry in scored] == pytest.approx(chosen.tolist(), abs=1e-3)
    best = expected.topk(2).values.flatten()
    assert [logprob for entry in scored for _, logprob in entry.top] == pytest.approx(best.tolist(), abs=1e-3)
    assert b"".join(entry.token for entry in answer.logprobs).decode() == answer.text

    only_scored = run(engine, text, echo=True, logprobs=0, max_tokens=0)
    assert [entry.logprob for entry in only_scored.logprobs[1:]] == pytest.approx(
        chosen[:-2].tolist(), abs=1e-3
    )


async def test_whole_streamed_and_batched_agree(engine):
    config = GenerationConfig(max_tokens=12, seed=3)
    conversations = [messages(question) for question in QUESTIONS]
    batch = await engine.batch_generate(conversations, config)
    for conversation, batched in zip(conversations, batch, strict=True):
        pieces = [piece async for piece in engine.stream_generate(conversation, config)]
        job = engine.inference({"messages": conversation, "max_tokens": 12, "seed": 3})
        assert len(pieces) > 1
        assert "".join(pieces) == job["response"] == batched.text
        assert 0 < job["usage"]["cached_tokens"] < job["usage"]["prompt_tokens"]
    assert 0 < engine.get_cache_stats()["hit_rate"] < 1


def test_unloading_gives_the_memory_back(smol):
    engine, process = LLMEngine({"model_id": str(smol)}), psutil.Process()
    engine.load_model()
    run(engine, max_tokens=1)
    runner, loaded = weakref.ref(engine._loop.runner), process.memory_info().rss
    engine.unload_model()
    assert runner() is None
    if engine.device == "cpu":
        assert loaded - process.memory_info().rss > 0.8 * (smol / "model.safetensors").stat().st_size
