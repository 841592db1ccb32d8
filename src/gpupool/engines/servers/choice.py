"""Which backend runs a model, where the owner has named none, or `auto`."""

from gpupool.config import ConfigError, LLMConfig
from gpupool.engines.servers.backend import Backend
from gpupool.engines.servers.llamacpp import LlamaCpp
from gpupool.engines.servers.machine import find_program
from gpupool.engines.servers.sglang import SGLang
from gpupool.engines.servers.vllm import VLLM
from gpupool.hub.gguf import is_gguf

_FASTEST_FIRST = (SGLang, VLLM)


def choose_backend(keys: LLMConfig) -> str:
    if keys.backend not in ("native", "auto"):
        return keys.backend
    if keys.server_url:
        return Backend.name
    if is_gguf(keys.model_id or ""):
        return LlamaCpp.name
    if keys.backend == "auto":
        if keys.sglang.use_server_mode:
            return SGLang.name
        return next((each.name for each in _FASTEST_FIRST if _suits(each(keys))), "native")
    return "native"


def _suits(backend: Backend) -> bool:
    """Whether it can run here, with these keys."""
    try:
        backend.check()
    except ConfigError:
        return False
    program = find_program(str(backend.program), backend.keys.executable)
    return program is not None and program.stem == backend.program and backend.why_not() is None
