"""Reasoning and tool calls in chat replies, whole and streamed."""

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from gpupool.protocol.events import CallDelta, Delta
from gpupool.protocol.tasks import Message, ToolCall
from tests.api.scripted import CHAT, MODEL, output
from tests.api.wire import chunks

PATH = "/v1/chat/completions"
CALLS = (ToolCall("a", "add", '{"x": 1}'), ToolCall("b", "now", "{}"))


@pytest.fixture(autouse=True)
def two_calls(service):
    service.script = (
        output(Delta(0, (1,), reasoning="Let me")),
        output(Delta(0, (2,), reasoning=" see", calls=(CallDelta(0, "a", "add", '{"x"'),))),
        output(Delta(0, (3,), calls=(CallDelta(0, arguments=": 1}"), CallDelta(1, "b", "now")))),
        output(Delta(0, (4,), calls=(CallDelta(1, arguments="{}"),), finish="tool_calls"), last=True),
    )


async def test_a_reply_with_calls_has_null_content_and_is_valid_input(http, service):
    body = (await http.post(PATH, json=CHAT)).json()
    (choice,) = ChatCompletion.model_validate(body, strict=True).choices
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert choice.message.reasoning == choice.message.reasoning_content == "Let me see"
    assert body["usage"]["completion_tokens_details"] == {"reasoning_tokens": 2}
    await http.post(PATH, json={"model": MODEL, "messages": [body["choices"][0]["message"]]})
    sent_back = Message("assistant", "", tool_calls=CALLS, reasoning="Let me see")
    assert service.tasks[1].prompts[0].messages == (sent_back,)


async def test_two_streamed_calls_have_their_index_and_open_with_id_and_name(http):
    found = chunks(await http.post(PATH, json=CHAT | {"stream": True}))
    choices = [ChatCompletionChunk.model_validate(chunk, strict=True).choices[0] for chunk in found]
    pieces = [call for choice in choices for call in choice.delta.tool_calls or ()]
    assert [(call.index, call.id, call.type, call.function.name) for call in pieces] == [
        (0, "a", "function", "add"),
        (0, None, None, None),
        (1, "b", "function", "now"),
        (1, None, None, None),
    ]
    assert choices[-1].finish_reason == "tool_calls"


async def test_the_stream_helper_gathers_the_whole_reply(sdk):
    async with sdk.chat.completions.stream(**CHAT) as stream:
        message = (await stream.get_final_completion()).choices[0].message
    assert message.reasoning_content == "Let me see"
    assert tuple(ToolCall(c.id, c.function.name, c.function.arguments) for c in message.tool_calls) == CALLS
