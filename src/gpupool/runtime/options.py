"""How a model is to be loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpupool.modelspec.quantization import Quantization

DTypeName = Literal["auto", "float32", "bfloat16", "float16"]
DraftTokens = int | Literal["auto"]  # in each draft. auto: as many as pay


@dataclass(frozen=True)
class DiskRoom:
    """For the KV cache's disk tier."""

    folder: Path
    max_bytes: int
    weights: str  # names the checkpoint's bytes


@dataclass(frozen=True)
class LoadOptions:
    device: str | None = None  # a torch device. None: card `device_id`, else Apple MPS, else the CPU
    device_id: int = 0
    dtype: DTypeName = "auto"  # of the stored weights. auto: the checkpoint's
    quantization: Quantization | None = None  # None: as the checkpoint is
    context: int = 32768  # tokens, clamped to the model's own and to the KV pool
    max_memory_bytes: int | None = None  # cap on weights plus KV cache, on the device
    kv_cache_bytes: int | None = None
    kv_ram_bytes: int | None = None  # for pages that leave the device. None: some beside a card, else none
    kv_disk: DiskRoom | None = None
    cpu_offload: bool = True
    threads: int | None = None  # None: one for each core that this process may use
    max_batch: int = 64  # sequences that step together
    trust_remote_code: bool = False
    tuned: bool = True  # False runs on torch alone
    prefix_cache: bool = True
    draft_tokens: DraftTokens = 0
    draft: Path | None = None  # the folder of a draft model, whose tokenizer the caller has checked
    vision: bool = False  # load the parts that read pictures too. Such a model runs whole
