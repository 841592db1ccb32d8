"""How to ask any OpenAI-compatible server for an answer, and what one that tokenises for us adds."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar

from msgspec import Raw, Struct

from gpupool.config import LLMConfig
from gpupool.engines.servers.call import Call, spell_choice, spell_message, spell_tool
from gpupool.engines.servers.chunks import read_chunks
from gpupool.engines.servers.client import Body, BrokenOff, Client
from gpupool.engines.servers.seats import Seats
from gpupool.engines.text.shapes import with_one_system
from gpupool.protocol.conversation import ANY_OBJECT
from gpupool.protocol.events import Delta, TaskError
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Message, Prompt, TextPrompt, TokenPrompt, Tool

log = logging.getLogger(__name__)

_EXTENSIONS = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "ignore_eos": False}  # each when off
_EFFORT = "reasoning_effort"
_THINKING_MARKS = ("<think>", "[THINK]", "<|channel|>", "<|channel>", "<seed:think>")
_SAMPLE_CHAT = {"messages": [spell_message(Message("user", "Hello"))]}


class Vocabulary(Struct):
    n_vocab: int | None = None


class Listed(Struct):
    """A model in the server's list."""

    id: str
    max_model_len: int | None = None
    meta: Vocabulary | None = None


class _Tokens(Struct):
    tokens: tuple[int, ...]


class Dialect:
    health: ClassVar[str] = "/v1/models"
    one_model: ClassVar[bool] = False  # its model is ours, under whatever name
    spare: ClassVar[int] = 0  # tokens of its context that it lets no request use

    def __init__(self, client: Client, model: Listed, keys: LLMConfig, seats: int) -> None:
        self.client = client
        self.model = model
        self.keys = keys
        self.window = model.max_model_len  # the server's context, if it tells
        self.seats = Seats(seats)
        self.sees = keys.images
        self._takes_effort = True  # until it has refused `reasoning_effort`
        self.cached = self.computed = 0  # tokens of the prompts that it has answered

    @property
    def context(self) -> int:
        owners = self.keys.context if "context" in self.keys.model_fields_set else None
        return min(filter(None, (self.window, owners)), default=self.keys.context)

    async def meet(self) -> None:
        """Learn what the server and its model can do."""

    async def ids(self, task: GenerateTask, prompt: Prompt) -> tuple[int, ...] | None:
        """None if only the server will know them. Raises `TaskError` for what it would drop in silence."""
        return prompt.ids if isinstance(prompt, TokenPrompt) else None

    def goes_by_ids(self, task: GenerateTask, prompt: Prompt) -> bool:
        return False

    async def deltas(self, call: Call) -> AsyncGenerator[Delta, None]:
        """The last one, and no other, has `finish`. Closing the generator stops the server's work."""
        async with self.seats.take(call):
            while True:
                may_retry = self._takes_effort and call.task.thinking is False
                try:
                    async with aclosing(self.ask(call, {})) as deltas:
                        async for delta in deltas:
                            may_retry = False
                            yield delta
                    return
                except TaskError as error:
                    # Anthropic's route switches thinking off unasked, and a strict server knows no switch.
                    if not (may_retry and _EFFORT in str(error)):
                        raise
                    log.warning("Thinking cannot be switched off. %s", error)
                    self._takes_effort = False

    def ask(self, call: Call, extra: Body) -> AsyncGenerator[Delta, None]:
        task, prompt = call.task, call.prompt
        body = {"model": self.model.id, "stream_options": {"include_usage": True}, **self.settings(call)}
        if task.schema:
            body |= self.schema(task.schema, chat=isinstance(prompt, ChatPrompt))
        if isinstance(prompt, ChatPrompt) and not call.by_ids:
            body |= self.chat(task, prompt) | (spell_choice(task.tools) if task.tools else {})
            if task.logprobs is not None:
                body |= {"logprobs": True, "top_logprobs": task.logprobs}
            return read_chunks(self.client, "/v1/chat/completions", {**body, **extra}, call)
        body["prompt"] = prompt.text if isinstance(prompt, TextPrompt) and not call.ids else call.ids
        if task.logprobs is not None:
            body["logprobs"] = max(task.logprobs, 1)  # to some, 0 means none at all
        return read_chunks(self.client, "/v1/completions", {**body, **extra}, call)

    def settings(self, call: Call) -> dict[str, Any]:
        """OpenAI's own settings always, and the others if they are on, since a strict server refuses them."""
        asked = call.sampling
        always = ("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty")
        bias = {str(token): bias for token, bias in asked.logit_bias.items()}
        given = {"max_tokens": asked.max_tokens, "stop": asked.stop, "logit_bias": bias}
        return (
            {name: getattr(asked, name) for name in always}
            | {name: value for name, value in given.items() if value}
            | {name: value for name, off in _EXTENSIONS.items() if (value := getattr(asked, name)) != off}
        )

    def chat(self, task: GenerateTask, prompt: ChatPrompt) -> dict[str, Any]:
        """All that the template sees."""
        body: dict[str, Any] = {"messages": list(map(spell_message, with_one_system(prompt.messages)))}
        if task.tools:
            body["tools"] = list(map(spell_tool, task.tools.offered))
        return body if task.thinking is None else body | self.thinking(task.thinking)

    def thinking(self, on: bool) -> dict[str, Any]:
        return {_EFFORT: "none"} if self._takes_effort and not on else {}

    def schema(self, schema: str, *, chat: bool) -> dict[str, Any]:
        if schema == ANY_OBJECT:
            return {"response_format": {"type": "json_object"}}
        named = {"name": "answer", "schema": Raw(schema)}
        return {"response_format": {"type": "json_schema", "json_schema": named}}


class IdDialect(Dialect):
    """A plain answer goes by ids. One that needs the server's parsers or grammar takes OpenAI's routes."""

    one_model = True
    _tokenizes = False
    _thinks = False
    _knows_tools = False

    async def text_ids(self, text: str, *, special: bool) -> tuple[int, ...]:
        """With `special`, as a whole document, which may open with a token of its own."""
        return await self.tokenize({"model": self.model.id, "prompt": text, "add_special_tokens": special})

    async def chat_ids(self, chat: Body) -> tuple[int, ...]:
        return await self.tokenize({"model": self.model.id, **chat})

    async def tokenize(self, body: Body) -> tuple[int, ...]:
        return (await self.client.post("/tokenize", body, _Tokens)).tokens

    async def meet(self) -> None:
        try:
            await self.chat_ids(_SAMPLE_CHAT)
            marks = [await self.text_ids(mark, special=False) for mark in _THINKING_MARKS]
        except BrokenOff:
            raise
        except TaskError as error:  # an older release, or a model with no template
            log.warning("A broken answer cannot be resumed, since no chat can be tokenised. %s", error)
        else:
            self._tokenizes, self._thinks = True, any(len(ids) == 1 for ids in marks)

    async def ids(self, task: GenerateTask, prompt: Prompt) -> tuple[int, ...] | None:
        if not self._tokenizes or isinstance(prompt, TokenPrompt):
            return await super().ids(task, prompt)
        if isinstance(prompt, TextPrompt):
            return await self.text_ids(prompt.text, special=True)
        if task.callable_tools or any(message.tool_calls for message in prompt.messages):
            await self._check_tools()
        if any(message.pictures for message in prompt.messages):
            return None
        ids = await self.chat_ids(self.chat(task, prompt))
        return ids + await self.text_ids(task.prefill, special=False) if task.prefill else ids

    def goes_by_ids(self, task: GenerateTask, prompt: Prompt) -> bool:
        parsed = task.tools or (self._thinks and isinstance(prompt, ChatPrompt) and not task.prefill)
        return self._tokenizes and not parsed and task.schema is None and task.logprobs is None

    def settings(self, call: Call) -> dict[str, Any]:
        """Every value, since each server has defaults of its own."""
        return _EXTENSIONS | super().settings(call)

    def thinking(self, on: bool) -> dict[str, Any]:
        return {"chat_template_kwargs": {"enable_thinking": on, "thinking": on}}

    async def _check_tools(self) -> None:
        if self._knows_tools:
            return
        tool = spell_tool(Tool("wave", "Waves.", '{"type":"object","properties":{}}'))
        if await self.chat_ids({**_SAMPLE_CHAT, "tools": [tool]}) == await self.chat_ids(_SAMPLE_CHAT):
            message = (
                f"This model's chat template knows no `tools`, so {self.client.title} would drop them. "
                "Use another model, or the native backend."
            )
            raise TaskError("invalid_request", message, "tools")
        self._knows_tools = True
