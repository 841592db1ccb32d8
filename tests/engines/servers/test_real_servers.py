"""The real servers, launched on SmolLM2. vLLM runs only if GPUPOOL_TEST_VLLM names its program."""

import json
import os

import psutil
import pytest
from transformers import AutoTokenizer

from gpupool.api.generation import gather
from gpupool.engines import create_llm_engine
from gpupool.protocol.tasks import ChatPrompt, Message, Tool, ToolCall, Tools
from tests.engines.scripted import chat, resume, run
from tests.host.liveness import wait_until_gone

QUESTION = "What is the capital of France?"
FRANCE = chat(QUESTION)
GREEDY = {"temperature": 0, "max_tokens": 12}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}

WITH_TOOLS = (  # SmolLM2's turns, and Qwen's calls
    "{% if tools %}<|im_start|>system\nCall these tools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module", params=["llamacpp", "vllm"])
def engine(request, smol):
    if request.param == "llamacpp":
        program, model = request.getfixturevalue("llama_server"), request.getfixturevalue("smol_gguf")
        keys = {"model_id": str(model), "llamacpp": {"parallel": 2, "gpu_layers": 0, "device": "none"}}
    elif program := os.environ.get("GPUPOOL_TEST_VLLM"):
        own = {"enforce_eager": True, "max_num_seqs": 4, "extra_args": "--block-size 32"}
        keys = {
            "model_id": str(smol),
            "backend": "vllm",
            "dtype": "float32",
            "kv_cache_gb": 0.25,
            "vllm": own,
        }
    else:
        pytest.skip("set GPUPOOL_TEST_VLLM to the path of a `vllm` program")
    before = set(psutil.Process().children(recursive=True))
    engine = create_llm_engine({"executable": program, "context": 256, "threads": 1, **keys})
    engine.load_model()
    engine.family = set(psutil.Process().children(recursive=True)) - before
    yield engine
    engine.unload_model()
    wait_until_gone(engine.family)


def test_it_answers_with_the_models_own_ids(engine, smol):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    answer = run(engine, FRANCE, temperature=0, max_tokens=7)
    assert (answer.text, answer.finish) == ("The capital of France is Paris.", "length")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True
    )
    assert answer.accepted.prompts == (tuple(prompt["input_ids"]),)
    assert tokenizer.decode(answer.tokens) == answer.text
    ended = run(engine, FRANCE, logit_bias={tokenizer.eos_token_id: 100})
    assert (ended.text, ended.tokens, ended.finish) == ("", (tokenizer.eos_token_id,), "stop")
    assert engine.describe().context == 256


def test_it_listens_only_on_loopback(engine):
    sockets = [each for process in engine.family for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_an_answer_goes_on_from_its_ids(engine):
    whole = run(engine, FRANCE, stop=("is P",), **GREEDY)
    assert (whole.text, whole.finish) == ("The capital of France ", "stop")
    assert resume(engine, whole, 2, chat=True).texts == whole.texts[2:]


def test_a_reply_goes_on_from_its_prefill(engine):
    assert (
        run(engine, FRANCE, prefill="The capital of", temperature=0, max_tokens=3).text == " France is Paris"
    )


def test_a_character_of_several_tokens_is_whole_and_counted(engine):
    whole = run(engine, "😀" * 5, temperature=0, max_tokens=6)
    assert (whole.texts[:2], len(whole.tokens)) == (["😀", "😀"], 6)
    rest = resume(engine, whole, 3)
    if engine.backend_type == "llamacpp":
        assert "cannot go on" in rest.last.message
    else:
        assert rest.text == "😀"


def test_the_settings_are_honoured(engine):
    def text(**settings):
        return run(
            engine, "Once upon a time", **{"max_tokens": 8, "temperature": 2, "seed": 1, **settings}
        ).text

    greedy = text(temperature=0)
    assert text() == text() != greedy
    assert text(top_k=1) == text(top_p=0.001) == text(min_p=1) == greedy
    assert text(temperature=0, logit_bias={7042: 100}) == " Paris" * 8
    assert text(temperature=0, repetition_penalty=0.1) != greedy
    assert len(run(engine, FRANCE, ignore_eos=True, **GREEDY).tokens) == 12
    assert run(engine, FRANCE, logit_bias={99999999: 1}).accepted.code == "invalid_request"


def test_only_the_same_key_finds_a_prompt_cached(engine):
    def cached(salt):
        return run(engine, chat("Name a colour of the sky."), cache_salt=salt, max_tokens=1).deltas[-1].cached

    assert [cached(salt) > 0 for salt in "aabbcd"] == [False, True, False, True, False, False]


@pytest.mark.parametrize("prompt", [FRANCE, "Once upon a"], ids=["chat", "text"])
def test_a_schema_and_scores_pass_through(engine, prompt):
    answer = run(engine, prompt, schema=json.dumps(CITY), temperature=0, max_tokens=40)
    assert (json.loads(answer.text), answer.accepted.resumable) == ({"city": "Oslo"}, False)
    scored = run(engine, prompt, logprobs=2, temperature=0, max_tokens=2)
    assert [(each.token, len(each.top)) for each in scored.logprobs] == [
        (each.top[0][0], 2) for each in scored.logprobs
    ]
    assert len(scored.logprobs) == len(scored.tokens) == 2


def test_what_it_cannot_do_is_refused(engine):
    assert run(engine, chat("word " * 300)).last.code == "context_length_exceeded"
    assert run(engine, FRANCE, tools=Tools((Tool("weather"),))).last.code == "invalid_request"


def test_a_call_passes_through_llama_cpp_where_the_template_knows_tools(load, llama_server, smol_gguf):
    own = {"gpu_layers": 0, "extra_args": ["--chat-template", WITH_TOOLS]}
    engine = load(model_id=str(smol_gguf), executable=llama_server, context=512, threads=1, llamacpp=own)
    tools = Tools((Tool("clock"), Tool("weather", "", json.dumps(CITY))), "required", "weather", False)
    shown = Message("assistant", "", tool_calls=(ToolCall("first", "weather", '{"city": "Lima"}'),))
    history = (Message("user", "Lima?"), shown, Message("tool", "Sun", tool_call_id="first"))
    prompt = ChatPrompt((*history, Message("user", "Oslo?")))
    whole = gather(run(engine, prompt, tools=tools, temperature=0, max_tokens=60).deltas)
    (call,) = whole.calls
    assert (call.name, json.loads(call.arguments), whole.finish) == (
        "weather",
        {"city": "Oslo"},
        "tool_calls",
    )
