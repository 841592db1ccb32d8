"""Text completions, whole and streamed."""

import math

import pytest
from openai.types import Completion

from gpupool.protocol.events import Delta, Logprob
from tests.api.scripted import COMPLETION, MODEL, output
from tests.api.wire import chunks, strict_json

PATH = "/v1/completions"

# The SDK marks this route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


async def test_a_whole_reply_has_the_sdks_shape(http):
    reply = Completion.model_validate((await http.post(PATH, json=COMPLETION)).json(), strict=True)
    assert [(c.text, c.finish_reason, c.logprobs) for c in reply.choices] == [("Hello", "stop", None)]


async def test_the_sdk_streams_text_then_usage(sdk):
    stream = await sdk.completions.create(**COMPLETION, stream=True, stream_options={"include_usage": True})
    *text, last = [chunk async for chunk in stream]
    assert [(c.choices[0].text, c.choices[0].finish_reason) for c in text] == [("Hel", None), ("lo", "stop")]
    assert (last.choices, last.usage.total_tokens, last.gpupool["route"]) == ([], 7, ["desk"])


@pytest.mark.parametrize(("cached", "expected"), [((0, 2, 0, 1), 0), ((2, 2, 1, 1), 3), ((9, 9, 9, 9), 5)])
async def test_a_prompt_counts_once_and_bounds_its_cached_tokens(sdk, service, cached, expected):
    deltas = [Delta(i, (7, 8), str(i), finish="length", cached=count) for i, count in enumerate(cached)]
    service.script = (output(*reversed(deltas), last=True),)
    reply = await sdk.completions.create(model=MODEL, prompt=[[1, 2, 3], [4, 5]], n=2)
    assert [(choice.index, choice.text) for choice in reply.choices] == [(i, str(i)) for i in range(4)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 8)
    assert reply.usage.prompt_tokens_details.cached_tokens == expected


async def test_a_prompt_is_scored_with_echo_and_no_new_tokens(http, service):
    scores = (Logprob(b"On", None), Logprob(b"ce", -math.inf, ((b"ly", -0.25),)))
    service.script = (output(Delta(0, (), "Once", scores, finish="length"), last=True),)
    response = await http.post(PATH, json=COMPLETION | {"echo": True, "max_tokens": 0, "logprobs": 1})
    (task,) = service.tasks
    assert (task.echo, task.sampling.max_tokens, task.logprobs) == (True, 0, 1)
    reply = strict_json(response.text)
    assert reply["usage"]["completion_tokens"] == 0
    assert reply["choices"][0]["logprobs"] == {
        "tokens": ["On", "ce"],
        "token_logprobs": [None, -9999],
        "top_logprobs": [None, {"ly": -0.25, "ce": -9999}],
        "text_offset": [0, 2],
    }


@pytest.mark.parametrize(("prompt", "start"), [("Once", 4), ([1, 2], 0)])
async def test_offsets_count_characters_across_chunks(http, service, prompt, start):
    pieces = [("é".encode(), "é"), (b" \xf0\x9f", " "), (b"\x99\x82", "🙂"), (b"!", "!")]
    service.script = (
        *(output(Delta(0, (1,), text, (Logprob(token, -1.0),))) for token, text in pieces),
        output(Delta(0, finish="length"), last=True),
    )
    request = {"model": MODEL, "prompt": prompt, "logprobs": 0}
    whole = Completion.model_validate((await http.post(PATH, json=request)).json(), strict=True)
    scores = whole.choices[0].logprobs
    assert scores.tokens == ["é", r"bytes: \xf0\x9f", r"bytes:\x99\x82", "!"]
    assert scores.text_offset == [start, start + 1, start + 2, start + 3]
    found = chunks(await http.post(PATH, json=request | {"stream": True}))
    assert [at for c in found for at in c["choices"][0]["logprobs"]["text_offset"]] == scores.text_offset
