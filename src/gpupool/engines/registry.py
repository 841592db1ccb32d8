"""Finds engines by name, and imports each only when it is asked for."""

import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any, NamedTuple

from gpupool.engines.base import BaseEngine
from gpupool.engines.llm import LLMBaseEngine
from gpupool.errors import GpupoolError


class _Ours(NamedTuple):
    names: tuple[str, ...]
    path: str  # "module:Class", under this package
    extra: str | None = None  # the one that installs its needs
    needs: tuple[str, ...] = ()  # modules


_WORKER = ("torch", "transformers", "jinja2")
_EMBEDDING = (*_WORKER, "sentence_transformers")
_OURS = {
    f"gpupool.engines.{engine.path}": engine
    for engine in (
        _Ours(("llm", "native", "transformers"), "native.engine:LLMEngine", "worker", _WORKER),
        _Ours(("vision",), "vision.engine:VisionEngine", "vision", (*_WORKER, "PIL")),
        _Ours(("image_gen",), "image.engine:ImageGenEngine", "image", (*_WORKER, "diffusers", "PIL")),
        _Ours(("whisper",), "speech.engine:WhisperEngine", "whisper", (*_WORKER, "av")),
        _Ours(("embedding",), "embedding.engine:EmbeddingEngine", "embedding", _EMBEDDING),
        _Ours(("rerank",), "embedding.engine:RerankEngine", "embedding", _EMBEDDING),
    )
}
_ABSENT = ("llm_vllm", "llm_vllm_async", "llm_sglang", "vllm", "vllm_async", "sglang", "llamacpp", "openai")

# Each name's class, or "module:Class" to import when it is wanted. Ours outrank other packages'.
ENGINE_REGISTRY: dict[str, type[BaseEngine] | str] = {
    **{point.name.lower(): point.value for point in entry_points(group="gpupool.engines")},
    **{name: path for path, engine in _OURS.items() for name in engine.names},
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


def exported(class_name: str) -> type[BaseEngine] | None:
    """One of our own engines, by the name of its class."""
    names = (engine.names[0] for engine in _OURS.values() if engine.path.endswith(f":{class_name}"))
    return next(map(get_engine, names), None)


def _import(name: str, path: str) -> object:
    ours = _OURS.get(path)
    if ours and (missing := [module for module in ours.needs if not find_spec(module)]):
        raise EngineUnavailableError(
            f"The {name} engine needs {', '.join(missing)}. Install gpupool[{ours.extra}]."
        )
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # importing runs another package's code
        cause = " ".join(str(error).split())
        raise EngineUnavailableError(
            f"The {name} engine cannot be imported ({cause}). Reinstall it."
        ) from error
