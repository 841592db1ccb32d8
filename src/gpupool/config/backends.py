"""The keys of the other LLM servers, each in its own section under `engines.llm`."""

import shlex
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from gpupool.config.section import Port, Section

_Share = Annotated[float, Field(gt=0, le=1)]
_Arguments = Annotated[list[str], BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v)]


class VLLMConfig(Section):
    tensor_parallel_size: PositiveInt = 1
    gpu_memory_utilization: _Share = 0.85
    max_model_len: PositiveInt = 8192
    max_num_seqs: PositiveInt = 256
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    enforce_eager: bool = False
    dtype: str | None = None  # in vLLM's own words
    extra_args: _Arguments = Field(default_factory=list)


class SGLangConfig(Section):
    tp_size: PositiveInt = 1
    mem_fraction_static: _Share = 0.85
    chunked_prefill_size: Annotated[int, Field(ge=-1)] = 8192
    enable_prefix_caching: bool = True
    max_running_requests: PositiveInt = 32
    context_length: PositiveInt = 8192
    use_server_mode: bool = False
    server_url: str = "http://localhost:30000"
    port: Port | None = None
    extra_args: _Arguments = Field(default_factory=list)


class LlamaCppConfig(Section):
    parallel: PositiveInt = 4  # answers that run at once. They share one context's memory
    gpu_layers: NonNegativeInt | None = None  # None: as many as fit
    device: str | None = None  # in llama.cpp's own words, such as Vulkan0
    extra_args: _Arguments = Field(default_factory=list)
