"""Chat completions, whole and streamed."""

import math

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from gpupool.protocol.events import Delta, Logprob
from gpupool.protocol.tasks import ChatPrompt, Message, Sampling
from tests.api.scripted import CHAT, MODEL, output
from tests.api.wire import chunks, strict_json

PATH = "/v1/chat/completions"
STREAMED = CHAT | {"stream": True}
SMILE = "🙂".encode()
SCORED = (
    output(Delta(0, (1,), "", (Logprob(SMILE[:3], -0.5, ((SMILE[:3], -0.5), (b"x", -math.inf))),))),
    output(Delta(0, (2,), "🙂", (Logprob(SMILE[3:], -math.inf),), finish="length"), last=True),
)


async def test_a_whole_reply_has_the_sdks_shape(http):
    response = await http.post(PATH, json=CHAT)
    reply = ChatCompletion.model_validate(response.json(), strict=True)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs) == ("Hello", "stop", None)
    assert (reply.model, reply.system_fingerprint) == (MODEL, "fp-1")
    assert response.json()["usage"] == {
        "prompt_tokens": 5,
        "completion_tokens": 2,
        "total_tokens": 7,
        "prompt_tokens_details": {"cached_tokens": 2},
    }


async def test_every_setting_reaches_one_task_salted_by_the_key(sdk, service):
    standard = {"temperature": 0, "top_p": 0.5, "seed": 0, "presence_penalty": -1, "frequency_penalty": 2}
    extensions = {"top_k": 7, "min_p": 0.1, "repetition_penalty": 1.2, "ignore_eos": True}
    await sdk.chat.completions.create(
        **CHAT,
        **standard,
        max_completion_tokens=3,
        stop="END",
        logit_bias={"42": -100},
        logprobs=True,
        top_logprobs=4,
        extra_body=extensions | {"cache_salt": "key-2"},
    )
    (task,) = service.tasks
    assert task.sampling == Sampling(3, stop=("END",), logit_bias={42: -100}, **standard, **extensions)
    assert task.prompts == (ChatPrompt((Message("user", "Hi"),)),)
    assert (task.model, task.logprobs, task.cache_salt) == (MODEL, 4, "key-1")


async def test_our_own_reply_is_valid_input(sdk, service):
    reply = await sdk.chat.completions.create(**CHAT)
    await sdk.chat.completions.create(model=MODEL, messages=[reply.choices[0].message.model_dump()])
    first, second = service.tasks
    assert second.prompts[0].messages == (Message("assistant", "Hello"),)
    assert first.id != second.id


async def test_a_stream_gives_role_then_text_then_finish(http):
    response = await http.post(PATH, json=STREAMED)
    found = [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks(response)]
    choices = [chunk.choices[0] for chunk in found]
    assert [(c.delta.role, c.delta.content, c.finish_reason) for c in choices] == [
        ("assistant", "", None),
        (None, "Hel", None),
        (None, "lo", None),
        (None, None, "stop"),
    ]
    assert len({(chunk.id, chunk.created) for chunk in found}) == 1
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.headers["x-accel-buffering"] == "no"


@pytest.mark.parametrize("options", [None, {}, {"include_usage": False}])
async def test_a_stream_has_no_usage_unless_asked(http, options):
    found = chunks(await http.post(PATH, json=STREAMED | {"stream_options": options}))
    assert ["usage" in chunk for chunk in found] == [False] * 4
    assert ["gpupool" in chunk for chunk in found] == [False, False, False, True]


async def test_usage_comes_in_one_last_chunk_with_no_choices(http):
    *rest, last = chunks(await http.post(PATH, json=STREAMED | {"stream_options": {"include_usage": True}}))
    assert [(chunk["usage"], "gpupool" in chunk) for chunk in rest] == [(None, False)] * 4
    assert last["gpupool"] == {"route": ["desk"], "recoveries": 0}
    chunk = ChatCompletionChunk.model_validate(last, strict=True)
    assert (chunk.choices, chunk.usage.total_tokens) == ([], 7)


async def test_interleaved_choices_are_the_same_streamed_and_whole(sdk, service):
    service.script = (
        output(Delta(1, (1,), "b")),
        output(Delta(0, (1,), "a", finish="stop"), Delta(1, (2,), "")),
        output(Delta(1, (3,), "c", finish="stop"), last=True),
    )
    whole = await sdk.chat.completions.create(**CHAT, n=2)
    async with sdk.chat.completions.stream(**CHAT, n=2, stream_options={"include_usage": True}) as stream:
        streamed = await stream.get_final_completion()
    for reply in (whole, streamed):
        assert [(c.index, c.message.content) for c in reply.choices] == [(0, "a"), (1, "bc")]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 4)


async def test_logprobs_keep_partial_characters_and_stay_valid_json(http, service):
    service.script = SCORED
    asked = {"logprobs": True, "top_logprobs": 2}
    whole = strict_json((await http.post(PATH, json=CHAT | asked)).text)
    first, second = ChatCompletion.model_validate(whole, strict=True).choices[0].logprobs.content
    assert bytes(first.bytes + second.bytes) == SMILE
    assert [(top.token, top.logprob) for top in first.top_logprobs] == [(r"\xf0\x9f\x99", -0.5), ("x", -9999)]
    assert (second.logprob, second.top_logprobs) == (-9999, [])

    scores = [
        chunk["choices"][0]["logprobs"] for chunk in chunks(await http.post(PATH, json=STREAMED | asked))
    ]
    streamed = [entry for score in scores if score for entry in score["content"]]
    assert streamed == whole["choices"][0]["logprobs"]["content"]


async def test_no_character_in_the_text_breaks_an_event(http, service):
    text = "a\n\ndata: [DONE]\r\x85\u2028\u2029\x1c\0é"
    service.script = (output(Delta(0, (1,), text, finish="stop"), last=True),)
    assert chunks(await http.post(PATH, json=STREAMED))[1]["choices"][0]["delta"]["content"] == text


@pytest.mark.parametrize("stream", [False, True])
async def test_the_header_names_who_began_and_the_field_who_finished(http, service, stream):
    def recover():
        service.route, service.recoveries = ("spare",), 1

    service.route = ("Zoë's, PC\r\n", "rack-2")
    service.script = (service.script[0], recover, service.script[1])
    response = await http.post(PATH, json=CHAT | {"stream": stream})
    assert response.headers["x-gpupool-route"] == "Zo%C3%AB%27s%2C%20PC%0D%0A,rack-2"
    last = chunks(response)[-1] if stream else response.json()
    assert last["gpupool"] == {"route": ["spare"], "recoveries": 1}
