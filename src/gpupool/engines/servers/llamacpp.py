"""llama.cpp's server: its flags, its slots, and its own route for token ids."""

import operator
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from gpupool.config import LLMConfig
from gpupool.engines.generation import LLMBackend
from gpupool.engines.servers import launch
from gpupool.engines.servers.backend import Backend
from gpupool.engines.servers.call import UNKNOWN, Call, spell_tool
from gpupool.engines.servers.client import Body, BrokenOff, Frame
from gpupool.engines.servers.dialect import IdDialect
from gpupool.engines.servers.engine import ServerEngine
from gpupool.engines.servers.launch import Berth, Launch, Weights
from gpupool.engines.servers.machine import card_bytes, visible_cards
from gpupool.engines.servers.seats import Seats
from gpupool.host.sizes import gigabytes
from gpupool.hub.gguf import fetch_gguf, outline_file, parts_of
from gpupool.hub.identity import file_digest, name_weights
from gpupool.hub.storage import Storage
from gpupool.protocol.events import Delta, TaskError
from gpupool.protocol.task_types import pictures_in
from gpupool.protocol.tasks import GenerateTask, Prompt

_SAMPLERS = ("penalties", "top_k", "temperature", "top_p", "min_p")  # in the native engine's order
_OVERFLOW = "Context size has been exceeded"


class _Defaults(Struct):
    n_ctx: int


class _Props(Struct):
    default_generation_settings: _Defaults
    total_slots: int
    modalities: dict[str, bool] = {}


class _Rendered(Struct):
    prompt: str


class _Timings(Struct):
    cache_n: int = 0


class _Completed(Frame):
    content: str = ""
    tokens: tuple[int, ...] = ()
    tokens_predicted: int = 0
    stop: bool = False
    stop_type: str = ""
    timings: _Timings | None = None


@dataclass
class _Slot:
    """The server has one prefix cache for all, so we say which slot a request takes and may reuse."""

    number: int
    salt: str | None = None
    ids: tuple[int, ...] = ()

    def suits(self, call: Call) -> int:
        """The tokens that it would save, unless most of what it holds would be lost for them."""
        if self.salt != call.task.cache_salt:
            return 0
        shared = sum(takewhile(bool, map(operator.eq, self.ids, call.ids)))
        return shared if 2 * shared >= len(self.ids) else 0


class LlamaDialect(IdDialect):
    health = "/health"

    async def meet(self) -> None:
        await super().meet()
        props = await self.client.get("/props", _Props)
        self.window = props.default_generation_settings.n_ctx
        self.seats = Seats(props.total_slots, self.window)
        self.sees = props.modalities.get("vision", False)
        self._free = [_Slot(number) for number in range(props.total_slots)]  # the longest unused first

    async def text_ids(self, text: str, *, special: bool) -> tuple[int, ...]:
        return await self.tokenize({"content": text, "add_special": special})

    async def chat_ids(self, chat: Body) -> tuple[int, ...]:
        rendered = await self.client.post("/apply-template", chat, _Rendered)
        return await self.text_ids(rendered.prompt, special=True)

    async def ids(self, task: GenerateTask, prompt: Prompt) -> tuple[int, ...] | None:
        if pictures_in(prompt) and not self.sees:
            message = "This model takes no images: llama.cpp has no projector (--mmproj) for it."
            raise TaskError("invalid_request", message, "messages")
        return await super().ids(task, prompt)

    def settings(self, call: Call) -> dict[str, Any]:
        settings = super().settings(call)
        settings["repeat_penalty"] = settings.pop("repetition_penalty")
        return settings | {"repeat_last_n": self.context, "samplers": _SAMPLERS}

    def schema(self, schema: str, *, chat: bool) -> dict[str, Any]:
        return super().schema(schema, chat=chat) if chat else {"json_schema": Raw(schema)}

    async def ask(self, call: Call, extra: Body) -> AsyncGenerator[Delta, None]:
        self._free.remove(slot := max(self._free, key=lambda each: each.suits(call)))
        salt = call.task.cache_salt
        extra = {**extra, "id_slot": slot.number, "cache_prompt": slot.salt == salt}
        if slot.salt != salt:
            slot.salt = None  # until the server is seen to have replaced what it holds
        if (tools := call.task.tools) and tools.forced:  # it has no named choice
            forced = [spell_tool(tool) for tool in tools.offered if tool.name == tools.forced]
            extra |= {"tools": forced, "tool_choice": "required"}
        deltas = self._complete(call, extra) if call.by_ids else super().ask(call, extra)
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    slot.salt, slot.ids = salt, call.ids
                    yield delta
        except TaskError as error:
            if _OVERFLOW not in str(error):
                raise
            self.seats.overflowed()
            raise TaskError("interrupted", "The running answers outgrew their shared context.") from None
        finally:
            self._free.append(slot)

    async def _complete(self, call: Call, extra: Body) -> AsyncGenerator[Delta, None]:
        settings = self.settings(call)
        # It would trim a stop string. Since we hang up at one, each frame must tell of the cache.
        settings["timings_per_token"] = bool(settings.pop("stop", None))
        settings["n_predict"] = settings.pop("max_tokens")
        body = {"prompt": call.ids, "response_fields": _Completed.__struct_fields__[1:], **settings, **extra}
        count = 0
        async with aclosing(self.client.stream("/completion", body, _Completed)) as frames:
            async for frame in frames:
                told = () if frame.stop else frame.tokens
                # It never sends a token that ends inside a character.
                ids = (UNKNOWN,) * (frame.tokens_predicted - count - len(told)) + told
                count += len(ids)
                delta = Delta(0, ids, frame.content, cached=frame.timings.cache_n if frame.timings else 0)
                if frame.stop:
                    yield replace(delta, finish="length" if frame.stop_type == "limit" else "stop")
                    return
                yield delta
        raise BrokenOff(self.client.title)


class LlamaCpp(Backend):
    name = "llamacpp"
    title = "llama.cpp"
    program = "llama-server"
    dialect = LlamaDialect

    def __init__(self, keys: LLMConfig) -> None:
        super().__init__(keys)
        self.caches_prefixes = self.batches = True

    @property
    def device(self) -> str:
        own = self.keys.llamacpp
        return "cpu" if own.gpu_layers == 0 or own.device == "none" else own.device or super().device

    def check(self) -> None:
        self.refuse("dtype", "The GGUF file fixes it")
        self.refuse("quantization", "The GGUF file fixes it: choose one, as in OWNER/NAME:Q4_K_M")
        self.refuse("kv_cache_gb", "Set context")
        super().check()

    def fetch(self, model_id: str) -> Weights:
        keys = self.keys
        spills = keys.enable_cpu_offload and card_bytes(keys.device_id)
        file = fetch_gguf(
            model_id,
            revision=keys.revision,
            cache_dir=keys.models_dir,
            max_weight_bytes=None if spills else gigabytes(keys.max_memory_gb),
            storage=Storage.of(keys.storage_ledger, keys.max_storage_gb),
        )
        return Weights(file, name_weights(map(file_digest, parts_of(file))), outline_file(file).context)

    def launch(self, weights: Weights, berth: Berth) -> Launch:
        keys, own = self.keys, self.keys.llamacpp
        card, cap = card_bytes(keys.device_id), gigabytes(keys.max_memory_gb)
        offloaded = None if keys.enable_cpu_offload else "all"
        flags = {
            "model": weights.path,
            "alias": "model",  # a comma in the model's name would make it two
            "ctx-size": min(keys.context, weights.context),
            "parallel": own.parallel,
            "kv-unified": True,
            "cache-ram": 0,  # that cache would pass one key's prompts to another
            "threads": keys.threads,
            "n-gpu-layers": offloaded if own.gpu_layers is None else own.gpu_layers,
            "device": own.device,
            "fit-target": max((card - cap) // 2**20, 1024) if card and cap else None,  # MiB to leave free
            "jinja": True,
            "no-prefill-assistant": True,
            "no-webui": True,
            "no-slots": True,
            "offline": True,
        }
        cards = {} if own.device else visible_cards(keys.device_id, 1)
        return Launch(launch.arguments(flags, own.extra_args, berth), {"LLAMA_API_KEY": berth.key} | cards)


class LlamaCppEngine(ServerEngine):
    backend = LlamaCpp
    backend_type = LLMBackend.LLAMACPP
