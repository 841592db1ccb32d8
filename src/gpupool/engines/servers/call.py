"""One answer as it is asked of another server, and its parts as OpenAI's routes spell them."""

import base64
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from gpupool.protocol.tasks import GenerateTask, Message, Prompt, Sampling, Tool, Tools

UNKNOWN = -1  # stands for a token whose id the server did not tell

_PICTURE_TYPES = {b"\x89PN": "png", b"RIF": "webp", b"GIF": "gif"}


@dataclass(frozen=True)
class Call:
    task: GenerateTask
    prompt: Prompt
    ids: tuple[int, ...]  # of the prompt and the answer so far. Empty if the server alone knows them
    sampling: Sampling  # with this answer's own seed and cap. No cap: whatever room there is
    by_ids: bool  # only ids go in, and ids come out, so that another attempt can go on from them


def spell_message(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "reasoning": message.reasoning,
        "reasoning_content": message.reasoning,
    }
    content = _parts(message) if message.pictures else message.content
    return {"role": message.role, "content": content} | {key: v for key, v in optional.items() if v}


def spell_tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": Raw(tool.parameters)}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def spell_choice(tools: Tools) -> dict[str, Any]:
    choice = {"type": "function", "function": {"name": tools.forced}} if tools.forced else tools.choice
    return {"tool_choice": choice, "parallel_tool_calls": tools.parallel}


def _parts(message: Message) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    start = 0
    for picture in message.pictures:
        kind = _PICTURE_TYPES.get(picture.data[:3], "jpeg")  # the servers tell a file by its content
        url = f"data:image/{kind};base64,{base64.b64encode(picture.data).decode()}"
        parts.append({"type": "text", "text": message.content[start : picture.at]})
        parts.append({"type": "image_url", "image_url": {"url": url}})
        start = picture.at
    parts.append({"type": "text", "text": message.content[start:]})
    return [part for part in parts if part.get("text") != ""]
