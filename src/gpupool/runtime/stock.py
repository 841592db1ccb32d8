"""The broad path: transformers' own layers, run on packed steps over our paged attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from gpupool.runtime.attention import AttentionRule, PagedAttention
from gpupool.runtime.device import compute_dtype, upload
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.modules import Experts, Lookup, Matrix, MatrixFactory, TorchMatrix
from gpupool.runtime.shard import ModelShard
from gpupool.runtime.step import Step
from gpupool.runtime.weights import ModelWeights

AttentionFactory = Callable[[Step, torch.device], PagedAttention]


def _paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    paging: tuple[PagedAttention, KVCachePool],
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """transformers gives [1, heads, rows, head size], and wants [1, rows, heads, head size]."""
    attention, pool = paging
    cache = pool[module.layer_idx]
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    attention.store(cache, key, value)
    return attention.attend(cache, query, AttentionRule(scaling, sliding_window, softcap, s_aux))[None], None


AttentionInterface.register("gpupool", _paged_attention)


class _Elsewhere(nn.Module):
    """Keeps the place of a layer that another shard holds, since models look up a layer's kind by index."""

    def forward(self, hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return hidden


class _NoPositions(nn.Module):
    """Stands for a table of learnt positions, which only the head holds."""

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        return positions.new_zeros(())


class StockShard(ModelShard):
    def __init__(
        self,
        weights: ModelWeights,
        layers: range,
        device: torch.device,
        matrix: MatrixFactory | None = None,
        attention: AttentionFactory | None = None,
    ) -> None:
        """`matrix` and `attention` bring tuned kernels. Without them it runs on torch alone."""
        self.layers, self.device = layers, device
        self.kernels = "tuned" if matrix or attention else "plain"
        self._dtype = compute_dtype(weights.dtype, device)
        self._matrix = matrix or partial(TorchMatrix, device=device, dtype=self._dtype)
        self._attention = attention or PagedAttention
        self._incoming: torch.Tensor | None = None

        family, model = weights.spec.family, weights.skeleton("gpupool")
        self._config = model.config
        self._base = base = getattr(model, family.base)
        stack = getattr(base, family.layers)
        for index in range(len(stack)):
            if index not in layers:
                stack[index] = _Elsewhere()
        # Passing hidden states as `inputs_embeds` alone would let a model scale them or add positions again.
        stack[layers.start].register_forward_pre_hook(self._inject)

        final_norm, embedding = getattr(base, family.final_norm), getattr(base, family.embedding)
        setattr(base, family.final_norm, nn.Identity())
        delattr(base, family.embedding)
        # The largest matrices go first, so that their unpacked copies are gone before memory fills.
        if layers.start == 0:
            table = self._matrix(weights.embedding(), None)
            setattr(base, family.embedding, Lookup(table, getattr(embedding, "embed_scale", None)))
            output = weights.output()
            self._output: Matrix = table if output is None else self._matrix(output, None)
            del output
            self._final_norm = self._fill(final_norm, f"{family.base}.{family.final_norm}", weights)
        else:
            for name, child in list(base.named_children()):
                if isinstance(child, nn.Embedding):
                    setattr(base, name, _NoPositions())
        self._fill(base, family.base, weights)

    def forward(self, step: Step, hidden: torch.Tensor | None = None) -> torch.Tensor:
        self._incoming = None if hidden is None else hidden.to(self._dtype)[None]
        output = self._base(
            input_ids=upload([step.tokens], torch.int64, self.device) if hidden is None else None,
            inputs_embeds=self._incoming,
            position_ids=upload(step.layout.positions[None], torch.int64, self.device),
            use_cache=False,
            return_dict=True,
            paging=(self._attention(step, self.device), self.pool),
        )
        states: torch.Tensor = output.last_hidden_state[0].float()
        return states

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self._output(self._final_norm(hidden.to(self._dtype))).float()
        if scaling := getattr(self._config, "logits_scaling", None):
            logits /= scaling
        if softcap := getattr(self._config, "final_logit_softcapping", None):
            logits.div_(softcap).tanh_().mul_(softcap)
        return logits

    def _inject(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args if self._incoming is None else (self._incoming, *args[1:])

    def _fill(self, module: nn.Module, path: str, weights: ModelWeights) -> Any:
        """The module with its weights loaded, or its stand-in."""
        if isinstance(module, nn.Linear | Conv1D):
            bias = None if module.bias is None else weights.read(f"{path}.bias").float()
            return self._matrix(weights.matrix(f"{path}.weight", transposed=isinstance(module, Conv1D)), bias)
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            if parameter.dim() == 3:
                stack = [matrix.to(self.device) for matrix in weights.experts(f"{path}.{name}")]
                setattr(module, name, Experts(stack, self._dtype))
            else:
                setattr(module, name, weights.read(f"{path}.{name}").to(self.device, self._dtype))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(self.device))
        for name, child in list(module.named_children()):
            setattr(module, name, self._fill(child, f"{path}.{name}", weights))
        return module
