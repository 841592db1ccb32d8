"""Turns a model folder into a `Runner`."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from gpupool.errors import ModelError, one_line
from gpupool.modelspec.families import OUTER_SETTINGS, TEXT_INSIDE, text_name
from gpupool.modelspec.quantization import GRIDS
from gpupool.modelspec.spec import why_not_paged
from gpupool.modelspec.steps import CARD_STEP_ROWS, CPU_STEP_ROWS
from gpupool.runtime.checkpoint import Checkpoint
from gpupool.runtime.device import (
    CORES,
    CPU,
    compute_dtype,
    memory_errors,
    pick_device,
    return_memory,
    room_on,
)
from gpupool.runtime.llama_weights import is_llama_shaped
from gpupool.runtime.loader import ShardedModelLoader
from gpupool.runtime.memory import plan_memory, shared_context, too_large
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.paged_model import PagedModel
from gpupool.runtime.runner import OUT_OF_MEMORY, Runner, RunnerInfo
from gpupool.runtime.tiers.opening import open_tiers
from gpupool.runtime.weights import ModelWeights
from gpupool.runtime.whole_runner import WholeRunner

log = logging.getLogger(__name__)


def load_runner(folder: Path, options: LoadOptions) -> Runner:
    config, checkpoint, dtype, reason = _open(folder, options)
    if reason is None:
        return _load_paged(config, checkpoint, dtype, None, options).alone()
    if options.quantization:
        raise ModelError(
            f"This model cannot run as {options.quantization}: {reason}. Leave quantization unset."
        )
    if options.draft:
        raise ModelError(f"This model cannot check drafts: {reason}. Leave draft_model_id unset.")
    log.warning("The model runs whole, a request at a time and with no prefix cache: %s.", reason)
    with _loading() as resources:
        return _load_whole(config, checkpoint, dtype, pick_device(options), options, resources)


def load_layers(folder: Path, layers: range, options: LoadOptions) -> PagedModel:
    """Some of a model's layers. The folder need hold no other tensors."""
    config, checkpoint, dtype, reason = _open(folder, options)
    if reason:
        raise ModelError(
            f"This {config.model_type} model cannot be split: {reason}. "
            "Leave layers unset, on a machine that holds all of it."
        )
    return _load_paged(config, checkpoint, dtype, layers, options)


def _open(folder: Path, options: LoadOptions) -> tuple[PreTrainedConfig, Checkpoint, torch.dtype, str | None]:
    """The last is the reason that the model must run whole, if there is one."""
    config = _read_config(folder, options)
    text = _text_model(config)
    reason = "it brings its own code" if _has_own_code(config) else why_not_paged(text.to_dict())
    if options.vision:
        reason = "it reads pictures"
    checkpoint = Checkpoint(folder) if reason or text is config else Checkpoint(folder, text_name)
    dtype = checkpoint.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    return config if reason else text, checkpoint, dtype, reason


@contextmanager
def _loading() -> Iterator[ExitStack]:
    """What a load that works leaves in the stack, it takes with it."""
    with ExitStack() as resources:
        resources.callback(return_memory)
        try:
            with memory_errors():
                yield resources
        except torch.OutOfMemoryError as error:
            raise ModelError(OUT_OF_MEMORY) from error


def weight_budget(options: LoadOptions) -> int:
    """A checkpoint larger than this cannot be loaded here, even from float32: it need not be downloaded."""
    room = room_on(pick_device(options), options)
    total = room.ram if room.card is None else room.card + (room.ram if options.cpu_offload else 0)
    if grid := GRIDS.get(options.quantization or ""):
        return total * 32 // grid.bits
    return total * 2 if options.dtype in ("bfloat16", "float16") else total


def _load_paged(
    config: PreTrainedConfig,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    layers: range | None,
    options: LoadOptions,
) -> PagedModel:
    device = pick_device(options)
    with _loading() as resources:
        weights = ModelWeights(config, checkpoint, dtype, options.quantization, device)
        count = weights.spec.layers
        if layers and layers.stop > count:
            raise ModelError(
                f"layers is {layers.start}:{layers.stop}, but the model has only {count}. "
                f"Give a range within 0:{count}."
            )
        held, draft = layers or range(count), None
        if options.draft:  # first, since the model's pages take all the memory that is left
            draft = _load_draft(options.draft, weights, held, options)
            resources.callback(draft.close)
            if options.max_memory_bytes:
                options = replace(options, max_memory_bytes=max(options.max_memory_bytes - draft.bytes, 1))
        model = _load_shards(weights, held, device, options, resources)
        return replace(model, draft_tokens=options.draft_tokens, draft=draft)


def _load_draft(folder: Path, model: ModelWeights, held: range, beside: LoadOptions) -> PagedModel:
    """On the model's device, with pages for one context. On a CPU it is int8, which changes only guesses."""
    options = LoadOptions(
        device=beside.device,
        device_id=beside.device_id,
        max_memory_bytes=beside.max_memory_bytes,
        kv_ram_bytes=0,
        cpu_offload=False,
        threads=beside.threads,
        max_batch=1,
        tuned=beside.tuned,
    )
    try:
        config, checkpoint, dtype, reason = _open(folder, options)
        if reason:
            raise ModelError(f"It cannot run on pages: {reason}. Choose another.")
        device = pick_device(options)
        if device == CPU and not getattr(config, "quantization_config", None):
            options = replace(options, quantization="int8")
        spec = ModelWeights(config, checkpoint, dtype, options.quantization, device).spec
        context = shared_context(
            model.spec, model.dtype.itemsize, held, spec, dtype.itemsize, room_on(device, beside), beside
        )
        return _load_paged(config, checkpoint, dtype, None, replace(options, context=context))
    except ModelError as error:
        raise ModelError(f"The draft model cannot be loaded. {error}") from error


def _load_shards(
    weights: ModelWeights, held: range, device: torch.device, options: LoadOptions, resources: ExitStack
) -> PagedModel:
    spec, width, threads = weights.spec, weights.dtype.itemsize, options.threads or CORES
    plan = plan_memory(spec, width, room_on(device, options), options, held)
    on_card, in_ram = held[: plan.card_layers], held[plan.card_layers :]
    spilled = spec.weight_bytes(in_ram) if in_ram and device != CPU else 0
    if spilled:
        log.warning("%d of %d layers do not fit the card, and run on the slower CPU.", len(in_ram), len(held))
    if plan.context < min(options.context, spec.context):
        log.warning("The KV cache has room for a context of only %d tokens.", plan.context)

    loader = ShardedModelLoader(weights, threads, resources, options.tuned)
    shards = [
        loader.load(layers, on, plan.pages) for layers, on in ((on_card, device), (in_ram, CPU)) if layers
    ]
    info = RunnerInfo(
        device=str(shards[0].device),
        kernels="tuned" if all(shard.kernels == "tuned" for shard in shards) else "plain",
        dtype=_name(weights.dtype),
        context=plan.context,
        vocabulary=spec.vocabulary,
        max_batch=options.max_batch,
        paged=True,
        spilled_bytes=spilled,
        quantization=weights.quantization,
        hidden_size=weights.config.hidden_size,
        bounds=(held.start, held.stop),
    )
    # Beside a fused block torch only samples, and its idle threads would spin on the kernels' cores.
    fused = info.kernels == "tuned" and is_llama_shaped(weights)
    step_rows = CPU_STEP_ROWS if in_ram else CARD_STEP_ROWS
    tiers = open_tiers(weights, shards, plan, step_rows, options)
    resources.callback(tiers.close)
    return PagedModel(
        info=info,
        spec=spec,
        shards=shards,
        pages=plan.pages,
        tiers=tiers,
        step_rows=step_rows,
        threads=1 if fused else threads,
        prefix_cache=options.prefix_cache,
        resources=resources.pop_all(),
    )


def _load_whole(
    config: PreTrainedConfig,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    card: torch.device,
    options: LoadOptions,
    resources: ExitStack,
) -> Runner:
    """It runs in one place: on the card if it fits, else on the CPU, in float32."""
    room, parameters = room_on(card, options), sum(map(math.prod, checkpoint.shapes.values()))
    if room.card is not None and parameters * dtype.itemsize <= room.card:
        device = card
    elif (room.card is None or options.cpu_offload) and parameters * 4 <= room.ram:
        device = CPU
    else:
        raise too_large(parameters * compute_dtype(dtype, card).itemsize, room, options)
    if device != card:
        log.warning("The model does not fit the card, and runs on the slower CPU.")
    sees = options.vision and not _has_own_code(config)  # a model's own code registers it as causal
    try:
        loaded: Any = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=compute_dtype(dtype, device),
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
        )
    except Exception as error:  # a model's own code, or a quantisation's library, may raise anything
        if getattr(config, "quantization_config", None):
            remedy = "Choose its unquantised release, or a 4-bit AWQ or GPTQ one."
            raise _unusable(checkpoint.folder, error, remedy) from error
        raise _unusable(checkpoint.folder, error) from error
    model, report = loaded
    if report["missing_keys"]:  # transformers would fill them with noise
        raise _unusable(checkpoint.folder, ValueError(f"its weights lack {min(report['missing_keys'])}"))
    text = config.get_text_config()
    info = RunnerInfo(
        device=str(device),
        kernels="plain",
        dtype=_name(dtype),
        context=min(options.context, getattr(text, "max_position_embeddings", None) or options.context),
        vocabulary=text.vocab_size,
        max_batch=1,
        paged=False,
        spilled_bytes=parameters * 4 if device != card else 0,
    )
    return WholeRunner(info, torch.nn.Module.to(model, device), options.threads or CORES, resources.pop_all())


def _read_config(folder: Path, options: LoadOptions) -> PreTrainedConfig:
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            folder, trust_remote_code=options.trust_remote_code
        )
    except Exception as error:  # each family checks its config with exceptions of its own
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"The model in {folder} needs its own Python code. If you trust it, set trust_remote_code."
            ) from error
        raise _unusable(folder, error) from error
    return config


def _text_model(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config itself, unless the model also takes pictures and its text model can run alone."""
    if config.model_type not in TEXT_INSIDE:
        return config
    text = config.get_text_config()
    shared = {key: value for key, value in config.to_dict().items() if key in OUTER_SETTINGS}
    return type(text).from_dict(text.to_dict() | shared)


def _has_own_code(config: PreTrainedConfig) -> bool:
    return not type(config).__module__.startswith("transformers.")


def _unusable(folder: Path, error: Exception, remedy: str = "Choose a causal language model.") -> ModelError:
    cause = one_line(error)[:200]
    return ModelError(f"The model in {folder} cannot generate text here ({cause}). {remedy}")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
