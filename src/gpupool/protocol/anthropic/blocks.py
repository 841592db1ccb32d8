"""The content blocks of Anthropic's messages, as a task's messages."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gpupool.protocol.conversation import Part, from_base64, join_parts, schema_text
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.openai.generation import required, unsupported
from gpupool.protocol.tasks import Message, ToolCall

Kind = Annotated[str, Meta(max_length=64)]


class Source(Struct, frozen=True):
    type: Kind
    data: str | None = None


class Block(Struct, frozen=True):
    type: Kind
    text: str | None = None
    source: Source | str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | tuple[Block, ...] | dict[str, Any] | None" = None
    is_error: bool | None = None
    tool_name: str | None = None

    def to_part(self, path: str) -> Part:
        if self.type == "text":
            return required(self.text, f"{path}.text")
        if self.type == "tool_reference":  # every tool is shown from the start, deferred or not
            return f"The tool {required(self.tool_name, f'{path}.tool_name')} can be called."
        if self.type not in ("image", "document"):
            raise unsupported(path, f"blocks of type {self.type!r} in this place")
        wanted = "base64" if self.type == "image" else "text"
        if not isinstance(self.source, Source) or self.source.type != wanted:
            message = f"`{path}.source` must be of type {wanted!r}. No URL is fetched, and no PDF is read."
            raise invalid(f"{path}.source", message)
        data = required(self.source.data, f"{path}.source.data")
        return from_base64(data, f"{path}.source.data") if self.type == "image" else data

    def to_call(self, path: str) -> ToolCall:
        call_id, name = required(self.id, f"{path}.id"), required(self.name, f"{path}.name")
        return ToolCall(call_id, name, schema_text(self.input or {}))

    def to_result(self, path: str) -> Message:
        if isinstance(self.content, dict):
            raise invalid(f"{path}.content", f"`{path}.content` must be a string or a list of blocks.")
        parts = parts_of(self.content or "", f"{path}.content")
        text, pictures = join_parts(["Error:", *parts] if self.is_error else parts)
        call_id = required(self.tool_use_id, f"{path}.tool_use_id")
        return Message("tool", text, tool_call_id=call_id, pictures=pictures)


def parts_of(content: str | tuple[Block, ...], path: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [block.to_part(f"{path}[{i}]") for i, block in enumerate(content)]


class Turn(Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | tuple[Block, ...]

    def to_messages(self, path: str) -> list[Message]:
        """Each tool result is a message of its own, and goes ahead of what the user adds."""
        if isinstance(self.content, str):
            return [Message(self.role, self.content)]
        parts, thoughts, calls, results = [], [], [], []
        for i, block in enumerate(self.content):
            at = f"{path}.content[{i}]"
            match self.role, block.type:
                case "assistant", "thinking":
                    thoughts.append(required(block.thinking, f"{at}.thinking"))
                case "assistant", "redacted_thinking":
                    pass  # only the service that wrote it can read it
                case "assistant", "tool_use":
                    calls.append(block.to_call(at))
                case "user", "tool_result":
                    results.append(block.to_result(at))
                case _:
                    parts.append(block.to_part(at))
        if results and not parts:
            return results
        text, pictures = join_parts(parts)
        own = Message(self.role, text, None, tuple(calls), reasoning="\n".join(thoughts), pictures=pictures)
        return [*results, own]
