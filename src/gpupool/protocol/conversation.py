"""Makes a task's messages, tools and schema, whichever API they came through. `path` names the field."""

import binascii
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Message, Picture, Tool, Tools

ANY_OBJECT = '{"type":"object"}'  # the schema of an answer that need only be JSON

Part = str | bytes  # text, or a picture's file

_NO_PARAMETERS = {"type": "object", "properties": {}}
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_DATA_URI = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


def join_parts(parts: Iterable[Part]) -> tuple[str, tuple[Picture, ...]]:
    """A message's content and pictures. A newline stands between two texts that no picture parts."""
    texts: list[str] = []
    pictures: list[Picture] = []
    length, separator = 0, ""
    for part in parts:
        if isinstance(part, bytes):
            pictures.append(Picture(part, length))
            separator = ""
        else:
            texts.append(separator + part)
            length += len(texts[-1])
            separator = "\n"
    return "".join(texts), tuple(pictures)


def from_data_uri(uri: str, path: str) -> bytes:
    """The file in a data URI. Its media type is ignored: a file is told by its content."""
    if not (head := _DATA_URI.match(uri)):
        message = f"`{path}` must be a data URI, such as data:image/png;base64,... No URL is ever fetched."
        raise invalid(path, message)
    return from_base64(unquote(uri[head.end() :]), path)


def from_base64(text: str, path: str) -> bytes:
    """Takes either alphabet, with or without line breaks and padding."""
    letters = text.encode().translate(_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
    try:
        data = binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except binascii.Error as error:
        raise invalid(path, f"`{path}` is not valid base64: {error}.") from None
    if not data:
        raise invalid(path, f"`{path}` is empty. Send the whole file, in base64.")
    return data


def schema_text(schema: Mapping[str, Any]) -> str:
    return msgspec.json.encode(schema).decode()


def with_prefill(task: GenerateTask, messages: Sequence[Message]) -> GenerateTask:
    """The task that goes on with the last of its messages, where it would have answered it."""
    *earlier, last = messages
    if last.role != "assistant" or last.tool_calls or last.pictures:
        raise invalid("messages", "Only an assistant's text can be continued. Send each call's result.")
    if last.content and (task.schema or (task.tools and task.tools.choice == "required")):
        message = (
            "A message cannot be continued under a schema, or with a demanded call. "
            "End `messages` with the user's turn."
        )
        raise invalid("messages", message)
    return replace(task, prompts=(ChatPrompt(tuple(earlier)),), prefill=last.content)


def make_tool(
    name: str, description: str | None, parameters: Mapping[str, Any] | None, strict: bool | None, path: str
) -> Tool:
    """`path` is that of the object that holds the name."""
    if not _TOOL_NAME.fullmatch(name):
        message = f"`{path}.name` is {name!r:.140}. Use 1 to 128 letters, digits and the signs _ - . : /"
        raise invalid(f"{path}.name", message)
    if parameters and parameters.get("type", "object") != "object":
        raise invalid(path, f'The parameters of {name!r} in `{path}` must be a schema of type "object".')
    return Tool(name, description or "", schema_text(parameters or _NO_PARAMETERS), bool(strict))


def offer_tools(
    tools: Sequence[Tool],
    choice: Literal["auto", "none", "required"] | None = None,
    *,
    forced: str | None = None,
    allowed: Sequence[str] | None = None,
    parallel: bool | None = None,
) -> Tools | None:
    """None where no tool may be called. `forced` names the one to call, `allowed` those that may be."""
    counts = Counter(tool.name for tool in tools)
    for name, count in counts.items():
        if count > 1:
            raise invalid("tools", f"`tools` holds {count} tools named {name!r}. Give each its own name.")
    for name in (allowed or ()) if forced is None else [forced]:
        if name not in counts:
            raise invalid("tool_choice", f"`tool_choice` names {name!r:.140}, which is not among the tools.")
    kept = counts.keys() if allowed is None else set(allowed)
    offered = tuple(tool for tool in tools if tool.name in kept)
    if choice == "required" and not offered:
        raise invalid("tool_choice", "`tool_choice` demands a call, but no tool is offered. Send some.")
    if choice == "none" or not offered:
        return None
    if forced is not None:
        return Tools(offered, "required", forced, parallel=False)
    return Tools(offered, choice or "auto", parallel=parallel is not False)
