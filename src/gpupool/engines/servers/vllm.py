"""vLLM: its flags, and its additions to OpenAI's routes."""

from pathlib import Path
from typing import Any

from gpupool.config import LLMConfig
from gpupool.engines.generation import LLMBackend
from gpupool.engines.servers import launch
from gpupool.engines.servers.backend import Backend
from gpupool.engines.servers.call import Call
from gpupool.engines.servers.dialect import IdDialect
from gpupool.engines.servers.engine import ServerEngine
from gpupool.engines.servers.launch import Berth, Launch, Weights
from gpupool.host.sizes import GB
from gpupool.modelspec.files import read_object

_METHODS = {"int8": "int8_per_channel_weight_only"}
_TOOL_PARSERS = {  # by a mark in the chat template. The first that matches counts
    "<function=": "qwen3_coder",
    "<arg_key>": "glm45",
    "<tool_call>": "hermes",
    "[TOOL_CALLS]": "mistral",
    "ipython": "llama3_json",
    "<|channel|>": "openai",
}


class VLLMDialect(IdDialect):
    health = "/health"

    def settings(self, call: Call) -> dict[str, Any]:
        settings = super().settings(call)
        if call.task.cache_salt:
            settings["cache_salt"] = call.task.cache_salt
        if call.by_ids:
            settings |= {"return_token_ids": True, "include_stop_str_in_output": True}
        return settings


class VLLM(Backend):
    name = "vllm"
    title = "vLLM"
    program = "vllm"
    dialect = VLLMDialect

    def __init__(self, keys: LLMConfig) -> None:
        super().__init__(keys)
        self.seats = keys.vllm.max_num_seqs
        self.caches_prefixes = keys.vllm.enable_prefix_caching
        self.batches = True

    def launch(self, weights: Weights, berth: Berth) -> Launch:
        keys, own = self.keys, self.keys.vllm
        cards = own.tensor_parallel_size
        flags = {
            "served-model-name": berth.name,
            "tensor-parallel-size": cards,
            "gpu-memory-utilization": launch.memory_share(keys, own.gpu_memory_utilization, cards),
            "max-model-len": launch.context(keys, own, "max_model_len", weights),
            "max-num-seqs": own.max_num_seqs,
            f"{'' if own.enable_prefix_caching else 'no-'}enable-prefix-caching": True,
            f"{'' if own.enable_chunked_prefill else 'no-'}enable-chunked-prefill": True,
            "enforce-eager": own.enforce_eager,
            "dtype": own.dtype or keys.dtype,
            "quantization": _METHODS.get(keys.quantization or "", keys.quantization),
            "kv-cache-memory-bytes": keys.kv_cache_gb and int(keys.kv_cache_gb * GB / cards),
            "trust-remote-code": keys.trust_remote_code,
            "enable-prompt-tokens-details": True,
            **_parsers(_template(weights.path)),
        }
        env = {"VLLM_API_KEY": berth.key, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": launch.LOOPBACK}
        if keys.threads:
            env["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # or it would choose their number itself
        words = ["serve", str(weights.path), *launch.arguments(flags, own.extra_args, berth)]
        return Launch(words, env | launch.torch_environment(keys, cards))


class VLLMEngine(ServerEngine):
    backend = VLLM
    backend_type = LLMBackend.VLLM


def _template(folder: Path) -> str:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8", errors="replace")
    file = folder / "tokenizer_config.json"
    return str(read_object(file).get("chat_template", "")) if file.exists() else ""


def _parsers(template: str) -> dict[str, Any]:
    tools = next((parser for mark, parser in _TOOL_PARSERS.items() if mark in template), None)
    return {
        "enable-auto-tool-choice": bool(tools),
        "tool-call-parser": tools,
        "reasoning-parser": "qwen3" if "<think>" in template and "enable_thinking" in template else None,
    }
