"""A JSON answer and a tool call that are long enough to be interrupted."""

from typing import Literal

import openai
import pydantic


class Tour(pydantic.BaseModel):
    """Book a tour."""

    title: str = pydantic.Field(max_length=40)
    stops: list[Literal["Oslo", "Zürich", "東京"]] = pydantic.Field(min_length=24, max_length=24)


TOUR_TOOL = openai.pydantic_function_tool(Tour)
_SCHEMA = {"name": "Tour", "schema": TOUR_TOOL["function"]["parameters"]}
ASKED = {  # by the finish reason of each
    "stop": {"response_format": {"type": "json_schema", "json_schema": _SCHEMA}},
    "tool_calls": {"tools": [TOUR_TOOL], "tool_choice": {"type": "function", "function": {"name": "Tour"}}},
}


def ask(sdk, model, finish, **more):
    messages = [{"role": "user", "content": "Plan a tour."}]
    options = {"model": model, "messages": messages, "temperature": 0.9, "seed": 7, "stream": True}
    return sdk.chat.completions.create(**options | ASKED[finish] | more)


def _written(chunk):
    delta = chunk.choices[0].delta
    return (delta.content or "") + "".join(call.function.arguments for call in delta.tool_calls or ())


def _outline(chunks):
    """All that a client sees, but for the ids, which differ from one request to the next."""
    choices = [chunk.choices[0] for chunk in chunks]
    calls = [
        (call.index, bool(call.id), call.function.name) for c in choices for call in c.delta.tool_calls or ()
    ]
    return list(map(_written, chunks)), calls, [choice.finish_reason for choice in choices]


def read_into_the_json(stream):
    chunks = []
    while not "".join(map(_written, chunks)).startswith('{"title"'):
        chunks.append(next(stream))
    return chunks


def check_recovered(chunks, undisturbed, finish):
    assert _outline(chunks) == _outline(undisturbed)
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].gpupool["recoveries"]) == (finish, 1)
    Tour.model_validate_json("".join(map(_written, chunks)))
