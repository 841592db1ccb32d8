"""SGLang: its flags, and its own route for token ids."""

import asyncio
import json
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from msgspec import Struct

from gpupool.config import LLMConfig
from gpupool.engines.generation import LLMBackend
from gpupool.engines.servers import launch
from gpupool.engines.servers.backend import Backend
from gpupool.engines.servers.call import Call
from gpupool.engines.servers.client import Body, BrokenOff, Frame
from gpupool.engines.servers.dialect import IdDialect
from gpupool.engines.servers.engine import ServerEngine
from gpupool.engines.servers.launch import Berth, Launch, Weights
from gpupool.protocol.events import Delta, TaskError

_METHODS = {"int8": "w8a8_int8", "gptq": "gptq_marlin"}
_NATIVE_NAMES = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}
_ABORT_SECONDS = 2


class _Meta(Struct):
    completion_tokens: int = 0
    cached_tokens: int | None = None
    finish_reason: dict[str, Any] | None = None


class _Generated(Frame):
    text: str | None = None
    output_ids: tuple[int, ...] = ()
    meta_info: _Meta | None = None


class SGLangDialect(IdDialect):
    health = "/ready"  # /health generates a token
    spare = 1

    def settings(self, call: Call) -> dict[str, Any]:
        return super().settings(call) | {"top_k": call.sampling.top_k or -1}

    async def ask(self, call: Call, extra: Body) -> AsyncGenerator[Delta, None]:
        name, salt = uuid.uuid4().hex, call.task.cache_salt
        extra = {**extra, "rid": name} | ({"cache_salt": salt} if salt else {})
        finished = False
        deltas = self._generate(call, extra) if call.by_ids else super().ask(call, extra)
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    finished = bool(delta.finish)
                    yield delta
        finally:
            if not finished:  # it would notice a hang-up only seconds later
                with suppress(TaskError, TimeoutError):
                    async with asyncio.timeout(_ABORT_SECONDS):
                        await self.client.send("/abort_request", {"rid": name})

    async def _generate(self, call: Call, extra: Body) -> AsyncGenerator[Delta, None]:
        settings = {_NATIVE_NAMES.get(name, name): value for name, value in self.settings(call).items()}
        body = {"input_ids": call.ids, "sampling_params": settings | {"no_stop_trim": True}, **extra}
        count = length = 0  # of the ids and the text so far
        async with aclosing(self.client.stream("/generate", body, _Generated)) as frames:
            async for frame in frames:
                meta, ids, text = frame.meta_info or _Meta(), frame.output_ids, frame.text or ""
                ending = meta.finish_reason
                if ending and ending.get("type") == "abort":
                    raise self.client.refusal(ending)
                if len(ids) == meta.completion_tokens:  # it repeats them all, unless launched as we do
                    ids, text = ids[count:], text[length:]
                count, length = count + len(ids), length + len(text)
                if ending:
                    limited = ending.get("type") == "length"
                    yield Delta(0, ids, text, (), "length" if limited else "stop", meta.cached_tokens or 0)
                    return
                yield Delta(0, ids, text, cached=meta.cached_tokens or 0)
        raise BrokenOff(self.client.title)


class SGLang(Backend):
    name = "sglang"
    title = "SGLang"
    program = "sglang"
    dialect = SGLangDialect

    def __init__(self, keys: LLMConfig) -> None:
        super().__init__(keys)
        self.seats = keys.sglang.max_running_requests
        self.port = keys.sglang.port
        self.caches_prefixes = keys.sglang.enable_prefix_caching
        self.batches = True

    def check(self) -> None:
        super().check()
        self.refuse("kv_cache_gb", "Set sglang.mem_fraction_static")

    def launch(self, weights: Weights, berth: Berth) -> Launch:
        keys, own = self.keys, self.keys.sglang
        config = berth.folder / "key.yaml"  # a flag would show the key to every user of the machine
        config.write_text(json.dumps({"api-key": berth.key}), encoding="ascii")
        flags = {
            "model-path": weights.path,
            "served-model-name": berth.name,
            "config": config,
            "tp-size": own.tp_size,
            "mem-fraction-static": launch.memory_share(keys, own.mem_fraction_static, own.tp_size),
            "chunked-prefill-size": own.chunked_prefill_size,
            "disable-radix-cache": not own.enable_prefix_caching,
            "max-running-requests": own.max_running_requests,
            "context-length": launch.context(keys, own, "context_length", weights),
            "dtype": keys.dtype,
            "quantization": _METHODS.get(keys.quantization or "", keys.quantization),
            "trust-remote-code": keys.trust_remote_code,
            "tool-call-parser": "auto",
            "reasoning-parser": "auto",
            "enable-cache-report": True,
            "incremental-streaming-output": True,
        }
        env = {"SGLANG_HOST_IP": launch.LOOPBACK} | launch.torch_environment(keys, own.tp_size)
        return Launch(["serve", *launch.arguments(flags, own.extra_args, berth)], env)


class SGLangEngine(ServerEngine):
    backend = SGLang
    backend_type = LLMBackend.SGLANG
