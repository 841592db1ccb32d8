"""The body of `/v1/messages` and `/v1/messages/count_tokens`."""

import re
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpupool.protocol.anthropic.blocks import Block, Kind, Turn, parts_of
from gpupool.protocol.conversation import join_parts, make_tool, offer_tools, schema_text, with_prefill
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.generation import GenerationRequest, Positive, required, unsupported
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Message, Tool, Tools

# Claude Code opens its system prompt with this line. It changes at each turn, so no prefix would be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class MessagesTool(Struct, frozen=True):
    type: Kind | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    def to_tool(self, path: str) -> Tool:
        if self.type not in (None, "custom"):
            raise unsupported(path, f"tools of type {self.type!r}")
        name = required(self.name, f"{path}.name")
        return make_tool(name, self.description, self.input_schema, self.strict, path)


class MessagesToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def offer(self, tools: list[Tool]) -> Tools | None:
        if self.type == "tool":
            return offer_tools(tools, forced=required(self.name, "tool_choice.name"))
        parallel = not self.disable_parallel_tool_use
        return offer_tools(tools, "required" if self.type == "any" else self.type, parallel=parallel)


class Thinking(Struct, frozen=True):
    type: Kind


class OutputFormat(Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, frozen=True):
    format: OutputFormat | None = None


class Metadata(Struct, frozen=True):
    user_id: str | None = None


class MessagesRequest(GenerationRequest, frozen=True, kw_only=True):
    """A conversation for the model to answer, in Anthropic's shape."""

    messages: Annotated[tuple[Turn, ...], Meta(min_length=1)]
    system: str | tuple[Block, ...] | None = None
    max_tokens: Positive | None = None
    stop_sequences: tuple[str, ...] | None = None
    tools: tuple[MessagesTool, ...] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    metadata: Metadata | None = None

    container: Any = None
    mcp_servers: Any = None

    refused: ClassVar[dict[str, str]] = GenerationRequest.refused | {
        "container": "running code in a container",
        "mcp_servers": "calling MCP servers",
    }

    def to_task(self, task_id: str, cache_salt: str, limits: Limits) -> GenerateTask:
        messages = self._conversation()
        task = self._to_task(messages, task_id, cache_salt, limits)
        return with_prefill(task, messages) if messages[-1].role == "assistant" else task

    def to_count(self, task_id: str, cache_salt: str, limits: Limits) -> GenerateTask:
        return replace(self._to_task(self._conversation(), task_id, cache_salt, limits), count_only=True)

    def _to_task(
        self, messages: tuple[Message, ...], task_id: str, cache_salt: str, limits: Limits
    ) -> GenerateTask:
        prompts = (ChatPrompt(messages),)
        task = replace(self, n=None, stop=self.stop_sequences)._task(
            task_id, cache_salt, limits, prompts=prompts, max_tokens=self.max_tokens, logprobs=None
        )
        tools = [tool.to_tool(f"tools[{i}]") for i, tool in enumerate(self.tools or ())]
        form = (self.output_config and self.output_config.format) or self.output_format
        return replace(
            task,
            tools=(self.tool_choice or MessagesToolChoice("auto")).offer(tools),
            schema=schema_text(form.schema) if form else None,
            # Off unless asked for: many programs read `content[0].text`.
            thinking=self.thinking is not None and self.thinking.type != "disabled",
        )

    def _conversation(self) -> tuple[Message, ...]:
        text, pictures = join_parts(parts_of(self.system or "", "system"))
        text = text if pictures else _BILLING_LINE.sub("", text)
        messages = [Message("system", text, pictures=pictures)] if text or pictures else []
        for i, turn in enumerate(self.messages):
            messages += turn.to_messages(f"messages[{i}]")
        return tuple(messages)
