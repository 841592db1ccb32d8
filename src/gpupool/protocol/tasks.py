"""The work that a request asks of an engine, already validated."""

from typing import Literal

from msgspec import Struct

from gpupool.protocol.lanes import Lane
from gpupool.protocol.media import MAX_IMAGE_PIXELS, MediaTask


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text, as the model wrote it


class Tool(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str = ""
    parameters: str = "{}"  # a JSON schema, as text
    strict: bool = False


class Tools(Struct, frozen=True, omit_defaults=True):
    offered: tuple[Tool, ...]
    choice: Literal["auto", "none", "required"] = "auto"
    forced: str | None = None  # the name of the tool that must be called
    parallel: bool = True


class Picture(Struct, frozen=True):
    data: bytes  # a whole file, in any format
    at: int  # the index in its message's content before which it stands


class Message(Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning: str = ""
    pictures: tuple[Picture, ...] = ()


class ChatPrompt(Struct, frozen=True, tag="chat"):
    messages: tuple[Message, ...]


class TextPrompt(Struct, frozen=True, tag="text"):
    text: str


class TokenPrompt(Struct, frozen=True, tag="tokens"):
    """Sent by a client, or standing for the prompt of a task that is resumed."""

    ids: tuple[int, ...]
    chat: bool = False  # it stands for a chat, so the answer opens a new text
    text: str | None = None  # the text that it stands for, if that is to be echoed
    pictures: tuple[bytes, ...] = ()  # those of the chat that it stands for, in order


Prompt = ChatPrompt | TextPrompt | TokenPrompt


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How tokens are chosen. The engine resolves each None, and `Accepted` carries the outcome."""

    max_tokens: int | None = None  # None: the owner's cap, else the rest of the window
    temperature: float | None = None  # None: the engine's default
    seed: int | None = None  # signed 64 bits. None: a random one
    top_p: float = 1.0
    top_k: int = 0  # 0: off
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    speculation: bool = True  # False: no drafts, as for a benchmark. The answer is the same


class GenerateTask(Struct, frozen=True, omit_defaults=True, tag="generate"):
    """`n` answers to each prompt. Answer `i` to prompt `p` is choice `p * n + i`."""

    id: str
    model: str
    prompts: tuple[Prompt, ...]
    sampling: Sampling = Sampling()
    default_max_tokens: int | None = None  # the cap where neither `sampling` nor the owner sets one
    n: int = 1
    logprobs: int | None = None  # how many alternatives to list beside each token. None: no scores
    echo: bool = False  # each choice opens with its prompt, scored if `logprobs` is set
    cache_salt: str = ""  # tasks share cached prefixes only under the same salt
    lane: Lane = "live"
    attempt: int = 0
    alone: bool = False  # it was running when an engine crashed, so it must now be its engine's only task
    generated: dict[int, tuple[int, ...]] = {}  # by choice: the ids that earlier attempts delivered
    tools: Tools | None = None
    schema: str | None = None  # the JSON schema that the answer must follow, as text
    thinking: bool | None = None  # None: as the template has it
    prefill: str = ""  # the start of the reply to each chat, which the model goes on from
    max_image_pixels: int = MAX_IMAGE_PIXELS  # the server's limit, which only an engine can check
    count_only: bool = False  # end after `Accepted`, with no tokens, even past the window
    request_id: str = ""  # for the logs

    @property
    def callable_tools(self) -> Tools | None:
        return self.tools if self.tools and self.tools.choice != "none" else None


Task = GenerateTask | MediaTask
