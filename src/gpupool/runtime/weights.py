"""A model's parameters, by the names that transformers' class gives them."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from gpupool.errors import ModelError
from gpupool.modelspec.spec import ModelSpec, describe_model
from gpupool.runtime.checkpoint import Checkpoint

# transformers stacks these experts' matrices; checkpoints hold one of each part for each expert.
_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class ModelWeights:
    def __init__(self, config: PreTrainedConfig, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self.config = config
        self.dtype = dtype
        self.spec: ModelSpec = describe_model(config.to_dict(), checkpoint.shapes)
        self._checkpoint = checkpoint
        parameters = self.skeleton().named_parameters(remove_duplicate=False)
        self._shapes = {name: parameter.shape for name, parameter in parameters}

    def skeleton(self, attention: str = "eager") -> Any:
        """transformers' model with its parameters on the meta device, and its buffers, such as rope's, real."""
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
        """In RAM, in the stored dtype."""
        tensor = self._find(name)
        if tensor.shape != self._shapes[name]:
            raise ModelError(
                f"{name} in {self._checkpoint.folder} has the shape {list(tensor.shape)}, but config.json needs "
                f"{list(self._shapes[name])}. Use the config that came with these weights."
            )
        return tensor.to(self.dtype)

    def _find(self, name: str) -> torch.Tensor:
        family = self.spec.family
        spellings = [name, name.removeprefix(f"{family.base}.")]
        if self.spec.tied and name == f"{family.base}.{family.embedding}.weight":
            spellings.append("lm_head.weight")
        for spelling in spellings:
            if spelling in self._checkpoint.shapes:
                return self._checkpoint.read(spelling)
        owner, _, leaf = name.rpartition(".")
        if owner.endswith(".experts") and leaf in _EXPERT_PARTS:
            experts = range(self._shapes[name][0])
            parts = [
                [f"{owner}.{expert}.{part}.weight" for part in _EXPERT_PARTS[leaf]] for expert in experts
            ]
            return torch.stack([torch.cat([self._find(part) for part in names]) for names in parts])
        raise ModelError(
            f"The weights in {self._checkpoint.folder} lack {name}. "
            "Download them again, and check that this is a model for generating text."
        )
