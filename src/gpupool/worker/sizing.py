"""Fetching a model, and telling its need of memory. It runs in a child process, which can be ended."""

from dataclasses import replace
from pathlib import Path

from gpupool.config import EnginesConfig, LLMConfig
from gpupool.engines.servers.backend import attached_url
from gpupool.engines.servers.choice import choose_backend
from gpupool.errors import ModelError
from gpupool.host.sizes import GB
from gpupool.hub import Served, fetch_model, inspect_model, outline_folder
from gpupool.hub.gguf import fetch_gguf, is_gguf, outline_file
from gpupool.hub.storage import Storage
from gpupool.worker.pipe import FindModel, Found, MeasureModel, Need, ServerFolder

_MOST_SHRINKING = 8  # from float32 to 4 bits


def measure_model(errand: MeasureModel) -> Need:
    """The need is the bytes of its weights and of one full context's KV pages."""
    model_id, space = errand.keys["model_id"], errand.space
    keys = EnginesConfig.entry(errand.kind, errand.keys)
    llm = keys if isinstance(keys, LLMConfig) else LLMConfig()
    if keys.pool_model and not errand.source:
        _check_hub_id(model_id)
    backend = choose_backend(llm)
    if backend == "openai" or attached_url(llm, backend):
        return Need(0)  # the server that it is attached to has memory of its own
    room = min(max(space.free.values()), space.cap or 2**63) + space.ram
    storage, layers = Storage.of(keys.storage_ledger, keys.max_storage_gb, errand.keep), llm.layer_range
    if backend == "llamacpp":
        path = fetch_gguf(
            model_id,
            revision=keys.revision,
            cache_dir=keys.models_dir,
            max_weight_bytes=room,
            storage=storage,
        )
        outline = outline_file(path)
    else:
        path = fetch_model(
            model_id,
            revision=keys.revision,
            cache_dir=keys.models_dir,
            allow_pickle=not keys.pool_model,
            allow_code=keys.trust_remote_code,
            max_weight_bytes=room * (_MOST_SHRINKING if llm.quantization else 2),
            storage=storage,
            kind=errand.kind,
            layers=layers,
            served=_served(errand.source) if errand.source else None,
        )
        outline = outline_folder(path, errand.kind, keys.dtype)
    draft = _fetch_draft(errand, llm, room) if backend == "native" else None
    if draft:
        outline = replace(outline, draft=outline_folder(draft, "llm", "auto"))
    quantization = llm.quantization if llm.quantization in outline.quantized else None  # the engine judges it
    footprint = outline.footprint(quantization, errand.keys.get("context"))
    need = footprint.need(layers, space.on_card)
    if llm.kv_cache_gb is not None:
        pages = len(layers or range(footprint.layers)) * footprint.page_bytes(space.on_card)
        need += int(llm.kv_cache_gb * GB) - pages
    folder = str(path) if errand.source else None
    return Need(need, folder, footprint.context, str(draft) if draft and errand.draft_source else None)


def _fetch_draft(errand: MeasureModel, keys: LLMConfig, room: int) -> Path | None:
    if keys.draft is None:
        return None
    if keys.pool_model and not errand.draft_source:
        _check_hub_id(keys.draft)
    return fetch_model(
        keys.draft,
        revision=keys.draft_revision,
        cache_dir=keys.models_dir,
        allow_pickle=not keys.pool_model,
        max_weight_bytes=room,
        storage=Storage.of(keys.storage_ledger, keys.max_storage_gb, errand.keep),
        served=_served(errand.draft_source) if errand.draft_source else None,
    )


def find_model(errand: FindModel) -> Found:
    keys = LLMConfig.parse(errand.keys)
    for model_id in errand.candidates:
        try:
            outline = inspect_model(model_id, kind="llm", cache_dir=keys.models_dir)
        except ModelError:
            if model_id == errand.candidates[-1]:
                raise
        else:
            break
    return Found(model_id, outline.footprint(None, keys.context).context)


def _check_hub_id(model_id: str) -> None:
    """The server may not have this machine open its owner's files."""
    path = Path(model_id)
    if is_gguf(model_id):
        raise ModelError(
            f"{model_id} names GGUF weights, and the pool's models are safetensors only. "
            "Name it in this worker's settings instead."
        )
    if path.is_absolute() or model_id.startswith((".", "~")) or path.exists():
        raise ModelError(
            f"{model_id} would be a path on this machine, and the pool's models come only from the hub or "
            "the server. Name it in this worker's settings instead."
        )


def _served(source: ServerFolder) -> Served:
    server, headers = source.server, {"Authorization": f"Bearer {source.token}"}
    return Served.ask(server.url + source.path, headers, server.tls() or True, server.proxied)
