"""How a chat request offers tools, and chooses among them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gpupool.protocol.conversation import make_tool, offer_tools
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.openai.generation import required, unsupported
from gpupool.protocol.tasks import Tool, Tools


class ChatFunction(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Struct, frozen=True):
    type: Annotated[str, Meta(max_length=64)] | None = None
    function: ChatFunction | None = None

    def to_tool(self, path: str) -> Tool:
        if self.type not in (None, "function"):
            raise unsupported(path, f"tools of type {self.type!r}")
        path = f"{path}.function"
        function = required(self.function, path)
        return make_tool(function.name, function.description, function.parameters, function.strict, path)


class AllowedTools(Struct, frozen=True):
    tools: tuple[ChatTool, ...]
    mode: Literal["auto", "required"] | None = None


class ChatToolChoice(ChatTool, frozen=True):
    allowed_tools: AllowedTools | None = None


def chat_tools(
    given: tuple[ChatTool, ...] | None,
    choice: Literal["none", "auto", "required"] | ChatToolChoice | None,
    parallel: bool | None,
) -> Tools | None:
    tools = [tool.to_tool(f"tools[{i}]") for i, tool in enumerate(given or ())]
    if not isinstance(choice, ChatToolChoice):
        return offer_tools(tools, choice, parallel=parallel)
    if choice.type in (None, "function"):
        return offer_tools(tools, forced=required(choice.function, "tool_choice.function").name)
    if choice.type != "allowed_tools":
        raise invalid("tool_choice", f"`tool_choice` has the type {choice.type!r}. Name a function instead.")
    path = "tool_choice.allowed_tools"
    allowed = required(choice.allowed_tools, path)
    names = [tool.to_tool(f"{path}.tools[{i}]").name for i, tool in enumerate(allowed.tools)]
    return offer_tools(tools, allowed.mode, allowed=names, parallel=parallel)
