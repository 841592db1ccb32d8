"""Finds engines by name, and imports each only when it is asked for."""

import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

from gpupool.engines.base import BaseEngine
from gpupool.engines.llm import LLMBaseEngine
from gpupool.errors import GpupoolError

_NATIVE = "gpupool.engines.native.engine:LLMEngine"
_NATIVE_NEEDS = ("torch", "transformers", "jinja2")
_ABSENT = (
    *("llm_vllm", "llm_vllm_async", "llm_sglang", "vllm", "vllm_async", "sglang", "llamacpp", "openai"),
    *("vision", "image_gen", "whisper", "embedding", "rerank"),
)

# Each name's class, or "module:Class" to import when it is wanted. Ours outrank other packages'.
ENGINE_REGISTRY: dict[str, type[BaseEngine] | str] = {
    **{point.name.lower(): point.value for point in entry_points(group="gpupool.engines")},
    **dict.fromkeys(("llm", "native", "transformers"), _NATIVE),
}


class EngineUnavailableError(GpupoolError, ValueError):
    """No engine of that name can run here."""


def get_engine(name: str) -> type[BaseEngine]:
    """The class of an engine, by task type or backend, in any letter case. It takes a dict of engine keys."""
    key = name.strip().lower()
    if key in ("auto", "llm_auto"):
        key = get_recommended_backend()
    entry = (
        ENGINE_REGISTRY.get(name) or ENGINE_REGISTRY.get(key) or ENGINE_REGISTRY.get(key.removeprefix("llm_"))
    )
    if entry is None:
        known = ", ".join(sorted(ENGINE_REGISTRY))
        if key in _ABSENT or key.removeprefix("llm_") in _ABSENT:
            raise EngineUnavailableError(f"This version of gpupool has no {key} engine. It has: {known}.")
        raise EngineUnavailableError(f"No engine is called {name!r}. There are: {known}.")
    engine = _import(key, entry) if isinstance(entry, str) else entry
    if not (isinstance(engine, type) and issubclass(engine, BaseEngine)):
        raise EngineUnavailableError(f"The {key} engine, {entry}, must be a subclass of BaseEngine.")
    return engine


def create_llm_engine(config: Mapping[str, Any]) -> LLMBaseEngine:
    """An engine, not yet loaded, of the `backend` that these engine keys name."""
    backend = str(config.get("backend") or "native")
    engine = get_engine(backend)
    if not issubclass(engine, LLMBaseEngine):
        raise EngineUnavailableError(f"{backend} is no language-model backend. Set backend to native.")
    return engine({key: value for key, value in config.items() if key != "backend"})


def list_engines() -> dict[str, dict[str, Any]]:
    """For each name, whether it is `available` here and, if not, the `reason`."""
    engines: dict[str, dict[str, Any]] = {}
    for name in dict.fromkeys((*ENGINE_REGISTRY, *_ABSENT)):
        try:
            get_engine(name)
        except EngineUnavailableError as error:
            engines[name] = {"available": False, "reason": str(error)}
        else:
            engines[name] = {"available": True, "reason": None}
    return engines


def get_recommended_backend() -> str:
    """The fastest language-model backend that can run here."""
    return "native"


def _import(name: str, path: str) -> object:
    if path == _NATIVE and (missing := [module for module in _NATIVE_NEEDS if not find_spec(module)]):
        raise EngineUnavailableError(
            f"The {name} engine needs {', '.join(missing)}. Install gpupool[worker]."
        )
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # importing runs another package's code
        cause = " ".join(str(error).split())
        raise EngineUnavailableError(
            f"The {name} engine cannot be imported ({cause}). Reinstall it."
        ) from error
