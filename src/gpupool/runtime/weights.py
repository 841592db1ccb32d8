"""A model's parameters, by the names that transformers' class gives them."""

from copy import copy
from typing import Any, TypeVar

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from gpupool.errors import ModelError
from gpupool.modelspec.families import FAMILIES
from gpupool.modelspec.quantization import GRIDS, OUTPUT_GRID, Grid, Quantization, resolve_quantization
from gpupool.modelspec.spec import describe_model
from gpupool.runtime.checkpoint import Checkpoint
from gpupool.runtime.device import CPU
from gpupool.runtime.packed_formats import read_packed
from gpupool.runtime.quantize import quantize
from gpupool.runtime.quantized import Quantized, Weight, join

W = TypeVar("W", torch.Tensor, Quantized)

# transformers stacks these experts' matrices; checkpoints hold one of each part for each expert.
_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class ModelWeights:
    def __init__(
        self,
        config: PreTrainedConfig,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        quantization: Quantization | None = None,
        device: torch.device = CPU,
    ) -> None:
        """If `device` is a card it does the quantising, which takes a CPU minutes."""
        self.config = config
        self.dtype = dtype
        self.quantization = resolve_quantization(config.to_dict(), quantization)
        self._grid = GRIDS.get(self.quantization or "")
        self._workbench = device if device.type == "cuda" else CPU
        self._checkpoint = checkpoint
        try:
            settings = config.to_dict() | {"tie_word_embeddings": self._is_tied()}
            self.spec = describe_model(settings, checkpoint.shapes, dtype.itemsize, self.quantization)
            parameters = self.skeleton().named_parameters(remove_duplicate=False)
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
            raise ModelError(
                f"config.json in {checkpoint.folder} describes no model that can be built ({error!r}). "
                "Use the config that came with these weights."
            ) from error
        self._shapes = {name: parameter.shape for name, parameter in parameters}

    def in_ram(self) -> "ModelWeights":
        """The same, for layers on a CPU. Where they spill from a card, it has no room to quantise them."""
        weights = copy(self)
        weights._workbench = CPU
        return weights

    def skeleton(self, attention: str = "eager") -> Any:
        """transformers' model with parameters on the meta device, but real buffers, such as rope's."""
        config = type(self.config).from_dict(self.config.to_dict())  # a model writes to its config
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation=attention, experts_implementation="eager"
            )
        for module in model.modules():
            if buffers := dict(module.named_buffers(recurse=False)):
                for name, buffer in buffers.items():
                    setattr(module, name, torch.empty_like(buffer, device="cpu"))
                model._init_weights(module)
        return model.eval()

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def read(self, name: str) -> torch.Tensor:
        """In RAM, in the stored dtype, never quantised."""
        return self._checked(self._find(name).to(self.dtype), name, self._shapes[name])

    def matrix(self, name: str, transposed: bool = False) -> Weight:
        """A layer's matrix as [outputs, inputs], quantised if the model is."""
        shape = self._shapes[name]
        return self._matrix(name, shape[::-1] if transposed else shape, transposed)

    def experts(self, name: str) -> list[Weight]:
        """Each expert's matrix in a stack."""
        count, outputs, inputs = self._shapes[name]
        owner, _, leaf = name.rpartition(".")
        if name in self._checkpoint.shapes or leaf not in _EXPERT_PARTS:
            return [self._on_grid(matrix, self._grid) for matrix in self.read(name)]
        parts = _EXPERT_PARTS[leaf]
        shape = (outputs // len(parts), inputs)
        return [
            join([self._matrix(f"{owner}.{expert}.{part}.weight", shape) for part in parts])
            for expert in range(count)
        ]

    def embedding(self) -> Weight:
        family = self.spec.family
        table = self.read(f"{family.base}.{family.embedding}.weight")
        return self._on_grid(table, OUTPUT_GRID if self._grid and self.spec.tied else None)

    def output(self) -> Weight | None:
        """None where the output layer is the embedding."""
        if self.spec.tied:
            return None
        if not self._grid:
            return self.matrix("lm_head.weight")
        return self._on_grid(self.read("lm_head.weight"), OUTPUT_GRID)

    def _is_tied(self) -> bool:
        """A fine-tuned model may store an output layer of its own, and keep a config that denies it."""
        family = FAMILIES[self.config.model_type]
        names = (f"{family.base}.{family.embedding}.weight", "lm_head.weight")
        if not self.config.tie_word_embeddings:
            return False
        if not all(name in self._checkpoint.shapes for name in names):
            return True
        return torch.equal(*(self._checkpoint.read(name).to(self.dtype) for name in names))

    def _matrix(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Weight:
        owner = name.removesuffix("weight")
        if self.quantization in ("awq", "gptq") and f"{owner}qweight" in self._checkpoint.shapes:
            stated = self.config.quantization_config
            return self._checked(
                read_packed(self._checkpoint, owner, stated, self.dtype, self._workbench), name, shape
            )
        tensor = self._find(name).to(self.dtype)
        return self._on_grid(
            self._checked(tensor.T.contiguous() if transposed else tensor, name, shape), self._grid
        )

    def _on_grid(self, matrix: torch.Tensor, grid: Grid | None) -> Weight:
        return matrix if grid is None else quantize(matrix, grid, self._workbench)

    def _checked(self, weight: W, name: str, shape: tuple[int, ...]) -> W:
        if weight.shape != shape:
            raise ModelError(
                f"{name} in {self._checkpoint.folder} has the shape {list(weight.shape)}, "
                f"but config.json needs {list(shape)}. Use the config that came with these weights."
            )
        return weight

    def _find(self, name: str) -> torch.Tensor:
        family = self.spec.family
        spellings = [name, name.removeprefix(f"{family.base}.")]
        if self.spec.tied and name == f"{family.base}.{family.embedding}.weight":
            spellings.append("lm_head.weight")
        for spelling in spellings:
            if spelling in self._checkpoint.shapes:
                return self._checkpoint.read(spelling)
        raise ModelError(
            f"The weights in {self._checkpoint.folder} lack {name}. "
            "Download them again, and check that this is a model for generating text."
        )
