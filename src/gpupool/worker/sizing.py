"""Measuring the memory on offer, and a model's need of it. It runs in a child process, which can be ended."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpupool.config import LLMConfig
from gpupool.host.memory import available_ram
from gpupool.hub import fetch_model
from gpupool.hub.selection import Wanted, list_folder
from gpupool.hub.storage import Storage
from gpupool.modelspec.headers import read_header
from gpupool.modelspec.quantization import GRIDS, OUTPUT_GRID, tensor_bytes
from gpupool.worker.placement import Space

_GB = 2**30
_CARD_OVERHEAD = 3 * _GB // 2  # the driver's context, and a step's activations
_RAM_OVERHEAD = _GB // 2  # torch itself, and the same
_WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2}
_MOST_SHRINKING = 8  # from float32 to 4 bits


def measure_space(cards: list[int] | None, max_memory_gb: float | None) -> Space:
    """`cards` is None for all."""
    from gpupool.runtime.device import card_count, pick_device
    from gpupool.runtime.load import weight_budget
    from gpupool.runtime.options import LoadOptions

    cards = (cards or list(range(card_count()))) if card_count() else [0]
    free = {card: weight_budget(LoadOptions(device_id=card, cpu_offload=False)) for card in cards}
    in_ram = pick_device(LoadOptions(device_id=cards[0])).type == "cpu"
    cap = None if max_memory_gb is None else int(max_memory_gb * _GB)
    if in_ram:
        return Space(free, _RAM_OVERHEAD, cap, ram=0, greedy=cap is not None)
    return Space(free, _CARD_OVERHEAD, cap, ram=available_ram(), greedy=True)


def measure_model(engine_keys: Mapping[str, Any], space: Space) -> int:
    """Fetch a model, and estimate the bytes of its weights and of one full context's KV pages."""
    keys = LLMConfig.parse(engine_keys)
    room = min(max(space.free.values()), space.cap or 2**63) + space.ram
    storage_cap = None if keys.max_storage_gb is None else int(keys.max_storage_gb * _GB)
    folder = fetch_model(
        engine_keys["model_id"],
        revision=keys.revision,
        cache_dir=keys.models_dir,
        allow_pickle=True,
        allow_code=keys.trust_remote_code,
        max_weight_bytes=room * (_MOST_SHRINKING if keys.quantization else 1 if keys.dtype == "auto" else 2),
        storage=Storage(keys.storage_ledger, storage_cap) if keys.storage_ledger else None,
    )
    config = json.loads((folder / "config.json").read_bytes())
    config |= config.get("text_config") or {}
    stored = config.get("dtype") or config.get("torch_dtype") or "float32"
    width = _WIDTHS.get(stored if keys.dtype == "auto" else keys.dtype, 2)
    pages = _context_values(config, keys.context) * (width if space.ram else 4)  # float32 on a CPU
    if keys.kv_cache_gb is not None:
        pages = int(keys.kv_cache_gb * _GB)
    return _weight_bytes(folder, width, keys.quantization) + pages


def _weight_bytes(folder: Path, width: int, quantization: str | None) -> int:
    listing, total = list_folder(folder), 0
    grid = GRIDS.get(quantization or "")
    for name in Wanted(folder.name, allow_pickle=True).weights(listing, folder.joinpath):
        if not name.endswith(".safetensors"):
            total += listing[name]
            continue
        with (folder / name).open("rb") as file:
            for tensor, entry in read_header(file, listing[name], name).items():
                in_layer = any(part.isdecimal() for part in tensor.split("."))
                coarse = grid if in_layer else OUTPUT_GRID if grid and "lm_head" in tensor else None
                total += tensor_bytes(tensor, entry.shape, width, coarse)
    return total


def _context_values(config: Mapping[str, Any], context: int) -> int:
    """The keys and values of one sequence. A family that names its sizes otherwise counts as having none."""

    def size(*names: str) -> int:
        return next((int(config[name]) for name in names if config.get(name)), 0)

    heads = size("num_attention_heads", "n_head") or 1
    head_dim = size("head_dim") or size("hidden_size", "n_embd") // heads
    tokens = min(context, size("max_position_embeddings", "n_positions") or context)
    return (
        2 * size("num_hidden_layers", "n_layer") * (size("num_key_value_heads") or heads) * head_dim * tokens
    )
