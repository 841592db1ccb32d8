"""Finds engines by name, and imports each only when it is asked for."""

import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any, NamedTuple, get_args

from gpupool.engines.base import BaseEngine
from gpupool.engines.llm import LLMBaseEngine
from gpupool.errors import GpupoolError, one_line
from gpupool.host.installation import extra_advice
from gpupool.protocol.media import ModelType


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
        _Ours(("vllm", "vllm_async", "llm_vllm", "llm_vllm_async"), "servers.vllm:VLLMEngine"),
        _Ours(("sglang", "llm_sglang"), "servers.sglang:SGLangEngine"),
        _Ours(("llamacpp",), "servers.llamacpp:LlamaCppEngine"),
        _Ours(("openai",), "servers.openai:OpenAIEngine"),
        _Ours(("vision",), "vision.engine:VisionEngine", "vision", (*_WORKER, "PIL", "pillow_heif")),
        _Ours(("image_gen",), "image.engine:ImageGenEngine", "image", (*_WORKER, "diffusers", "PIL")),
        _Ours(("whisper",), "speech.engine:WhisperEngine", "whisper", (*_WORKER, "av", "silero_vad")),
        _Ours(("embedding",), "embedding.engine:EmbeddingEngine", "embedding", _EMBEDDING),
        _Ours(("rerank",), "embedding.engine:RerankEngine", "embedding", _EMBEDDING),
    )
}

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
        raise EngineUnavailableError(f"No engine is called {name!r}. There are: {known}.")
    engine = _import(key, entry) if isinstance(entry, str) else entry
    if not (isinstance(engine, type) and issubclass(engine, BaseEngine)):
        raise EngineUnavailableError(f"The {key} engine, {entry}, must be a subclass of BaseEngine.")
    return engine


def create_llm_engine(config: Mapping[str, Any]) -> LLMBaseEngine:
    """An engine, not yet loaded, of the `backend` that these engine keys name or imply."""
    backend = str(config.get("backend") or "native")
    if backend.strip().lower().removeprefix("llm_") in ("native", "transformers", "auto"):
        backend = _choose(config)
    engine = get_engine(backend)
    if not issubclass(engine, LLMBaseEngine):
        raise EngineUnavailableError(f"{backend} is no language-model backend. Set backend to native.")
    return engine({key: value for key, value in config.items() if key != "backend"})


def list_engines() -> dict[str, dict[str, Any]]:
    """For each name, whether it is `available` here and, if not, the `reason`."""
    reasons = {name: _why_not(name) for name in ENGINE_REGISTRY}
    return {name: {"available": reason is None, "reason": reason} for name, reason in reasons.items()}


def get_recommended_backend() -> str:
    """The fastest language-model backend that can run here."""
    return _choose({"backend": "auto"})


def installed_types() -> list[ModelType]:
    """The types of task whose libraries are installed. None of them is imported."""
    return [kind for kind in get_args(ModelType) if not _missing(ENGINE_REGISTRY[kind])]


def exported(class_name: str) -> type[BaseEngine] | None:
    """One of our own engines, by the name of its class."""
    class_name = "VLLMEngine" if class_name == "VLLMAsyncEngine" else class_name
    names = (engine.names[0] for engine in _OURS.values() if engine.path.endswith(f":{class_name}"))
    return next(map(get_engine, names), None)


def _choose(config: Mapping[str, Any]) -> str:
    from gpupool.config import LLMConfig
    from gpupool.engines.servers.choice import choose_backend

    return choose_backend(LLMConfig.parse(config))


def _why_not(name: str) -> str | None:
    try:
        engine = get_engine(name)
    except EngineUnavailableError as error:
        return str(error)
    return engine.why_unavailable() if issubclass(engine, LLMBaseEngine) else None


def _missing(entry: object) -> list[str]:
    ours = _OURS.get(entry) if isinstance(entry, str) else None
    return [module for module in ours.needs if not find_spec(module)] if ours else []


def _import(name: str, path: str) -> object:
    if missing := _missing(path):
        advice = extra_advice(str(_OURS[path].extra))
        raise EngineUnavailableError(f"The {name} engine needs {', '.join(missing)}: {advice}.")
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # importing runs another package's code
        cause = one_line(error)
        raise EngineUnavailableError(
            f"The {name} engine cannot be imported ({cause}). Reinstall it."
        ) from error
