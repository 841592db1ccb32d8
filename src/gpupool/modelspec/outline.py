"""What a model is and how large, from its config and weight headers, with neither torch nor its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpupool.errors import ModelError
from gpupool.modelspec.families import FAMILIES, OUTER_SETTINGS, TEXT_INSIDE, text_name
from gpupool.modelspec.footprint import Footprint
from gpupool.modelspec.headers import TensorEntry
from gpupool.modelspec.model_types import ModelType
from gpupool.modelspec.quantization import GRIDS, checkpoint_quantization, tensor_bytes
from gpupool.modelspec.spec import describe_model, why_not_paged

Tensors = Mapping[str, TensorEntry]

DEFAULT_CONTEXT = 32768  # tokens
_WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Outline:
    kind: ModelType
    family: str
    dtype: str
    stored: Footprint  # as the checkpoint is, at the model's own context
    quantized: dict[str, Footprint]  # the same, under each quantisation that it can run with
    download_bytes: int = 0
    revision: str | None = None  # a hub's commit. None for a folder
    gguf: bool = False
    draft: "Outline | None" = None  # of the model that drafts for it

    @property
    def layers(self) -> int:
        return self.stored.layers

    @property
    def context(self) -> int:
        return self.stored.context

    @property
    def whole_only(self) -> str | None:
        return self.stored.whole_only

    def footprint(self, quantization: str | None = None, context: int | None = None) -> Footprint:
        if quantization is not None and quantization not in self.quantized:
            advice = f"Choose {' or '.join(self.quantized)}, or leave" if self.quantized else "Leave"
            raise ModelError(
                f"This {self.family} model cannot run as {quantization!r:.60}. {advice} quantization unset."
            )
        chosen = self.stored if quantization is None else self.quantized[quantization]
        context = min(context or DEFAULT_CONTEXT, chosen.context)
        draft = None if self.draft is None else self.draft.footprint(None, context)
        return replace(chosen, context=context, draft=draft)

    def with_draft(self, draft: "Outline") -> "Outline":
        """Raises `ModelError` unless both run on pages."""
        if self.whole_only:
            raise ModelError(f"This model cannot check drafts: {self.whole_only}. Name no draft model.")
        if draft.whole_only:
            raise ModelError(f"The draft model cannot run on pages: {draft.whole_only}. Choose another.")
        return replace(self, draft=draft, download_bytes=self.download_bytes + draft.download_bytes)


def outline_model(
    kind: ModelType, config: Mapping[str, Any], tensors: Tensors, dtype: str = "auto", opaque_bytes: int = 0
) -> Outline:
    """`opaque_bytes` are those of weight files that have no header, such as pickled ones."""
    family = str(config.get("model_type") or config.get("_class_name") or "unknown")
    if family == "whisper" and kind != "whisper":  # a language model's loader would take its decoder alone
        raise ModelError(
            "This is a speech model. Name it in GPU_WHISPER_MODEL, or add it as the type whisper."
        )
    try:
        text = text_config(config)
        why = _why_whole(kind, config, text, opaque_bytes)
        if why is None and family in TEXT_INSIDE:
            tensors = {new: entry for name, entry in tensors.items() if (new := text_name(name))}
        stored = _stored_dtype(config, tensors)
        if why is None:
            return _paged(family, text, tensors, stored if dtype == "auto" else dtype)
        if dtype == "auto":  # the large kinds run in 16 bits on a card, however they are stored
            halved = kind in ("vision", "image_gen", "whisper") and stored == "float32"
            dtype = "float16" if halved else stored
        whole = _whole(kind, text, tensors, opaque_bytes // _WIDTHS[stored], _WIDTHS[dtype])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"config.json describes no {family} model that can be built ({error!r:.200}). "
            "Use the config that came with these weights."
        ) from error
    return Outline(kind, family, dtype, replace(whole, whole_only=why), {})


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's settings, filled in and spelt as transformers would."""
    text = dict(config)
    if inner := config.get("text_config"):
        text = dict(inner) | {key: config[key] for key in OUTER_SETTINGS if key in config}
        if config.get("model_type") in TEXT_INSIDE:
            text["model_type"] = f"{config['model_type']}_text"
    if family := FAMILIES.get(text.get("model_type", "")):
        text = dict(family.defaults) | text
    rope = dict(text.get("rope_scaling") or text.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.get("type"))
    if text.get("model_type") == "phi3" and rope["rope_type"] in ("su", "yarn"):
        rope["rope_type"] = "longrope"
    original = "original_max_position_embeddings"
    rope[original] = text.get(original) or rope.get(original) or text.get("max_position_embeddings")
    return text | {"rope_parameters": rope}


def layer_of(config: Mapping[str, Any], tensor: str) -> int | Literal["head"] | None:
    """Where a stored tensor belongs in a model that can be split. None: the runtime does not read it."""
    if config["model_type"] not in TEXT_INSIDE:
        layer = FAMILIES[config["model_type"]].layer_of(tensor)
    elif name := text_name(tensor):
        layer = FAMILIES[f"{config['model_type']}_text"].layer_of(name)
    else:
        return None
    return "head" if layer is None else layer


def _why_whole(
    kind: ModelType, config: Mapping[str, Any], text: Mapping[str, Any], opaque: int
) -> str | None:
    if kind != "llm":
        return f"{kind} models run whole"
    if config.get("model_type") not in (*FAMILIES, *TEXT_INSIDE):
        return f"the {config.get('model_type')} family cannot be split"
    return why_not_paged(text) or ("its weights are not safetensors" if opaque else None)


def _stored_dtype(config: Mapping[str, Any], tensors: Tensors) -> str:
    """That of the largest floating-point tensor. A config often names another."""
    floats = [entry for entry in tensors.values() if entry.dtype in _WIDTHS]
    if floats:
        return max(floats, key=lambda entry: entry.end - entry.start).dtype
    stated = config.get("dtype") or config.get("torch_dtype")
    return str(stated) if stated in _WIDTHS else "float32"


def _paged(family: str, text: Mapping[str, Any], tensors: Tensors, dtype: str) -> Outline:
    if (layers := _size(text, "num_hidden_layers", "n_layer")) > len(tensors):
        raise ValueError(f"the weights are too few for {layers} layers")
    shapes, width = {name: entry.shape for name, entry in tensors.items()}, _WIDTHS[dtype]
    plain = describe_model(text, shapes, width)
    hidden = _size(text, "hidden_size", "n_embd")
    inner = {name: shape for name, shape in shapes.items() if plain.family.layer_of(name) is not None}
    counts = {
        name: math.prod(shape) * (8 if name.endswith("qweight") else 1) for name, shape in inner.items()
    }
    chosen = _size(text, "num_experts_per_tok") / (_size(text, "num_experts", "num_local_experts") or 1)
    used = sum(count * (chosen if ".experts." in name else 1) for name, count in counts.items())

    def footprint(quantization: Any) -> Footprint:
        spec = describe_model(text, shapes, width, quantization)
        grid = GRIDS["int8"] if quantization in GRIDS else None
        return Footprint(
            layer_bytes=spec.layer_bytes,
            head_bytes=spec.head_bytes,
            context=spec.context,
            kv_values=2 * spec.kv_heads * spec.head_dim,
            width=width,
            hidden=hidden,
            output_bytes=tensor_bytes("lm_head.weight", (spec.vocabulary, hidden), width, grid),
            active=used / sum(counts.values()),
            layer_flops=2 * used / spec.layers,
        )

    packed = checkpoint_quantization(text)
    quantized = {name: footprint(name) for name in ([packed] if packed else GRIDS)}
    return Outline("llm", family, dtype, footprint(None), quantized)


def _whole(
    kind: ModelType, text: Mapping[str, Any], tensors: Tensors, unlisted: int, width: int
) -> Footprint:
    """A family that names its sizes otherwise counts as having no keys and values."""
    floats = unlisted + sum(math.prod(entry.shape) for entry in tensors.values() if entry.dtype in _WIDTHS)
    packed = sum(entry.end - entry.start for entry in tensors.values() if entry.dtype not in _WIDTHS)
    layers = min(_size(text, "num_hidden_layers", "n_layer"), 4096) or 1
    heads, hidden = _size(text, "num_attention_heads", "n_head") or 1, _size(text, "hidden_size", "n_embd")
    kv_values = (
        2 * (_size(text, "num_key_value_heads") or heads) * (_size(text, "head_dim") or hidden // heads)
    )
    # Pickled weights of a paged family stay in their own dtype on a CPU too.
    widened = kind != "llm" or why_not_paged(text) is not None
    return Footprint(
        layer_bytes=(0,) * layers,
        head_bytes=floats * width + packed,
        context=_size(text, "max_position_embeddings", "n_positions") or DEFAULT_CONTEXT,
        kv_values=kv_values if kind in ("llm", "vision") else 0,
        width=width,
        cpu_bytes=floats * 4 + packed if widened else None,
        hidden=hidden,
        output_bytes=floats * width + packed,
        layer_flops=2 * floats / layers,
    )


def _size(config: Mapping[str, Any], *names: str) -> int:
    return next((int(config[name]) for name in names if config.get(name)), 0)
