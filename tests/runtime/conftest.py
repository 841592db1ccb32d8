"""Tiny models for the runtime's tests."""

from contextlib import ExitStack
from functools import cache

import pytest
import torch
from transformers import AutoConfig

from gpupool.runtime.checkpoint import Checkpoint
from gpupool.runtime.device import CPU
from gpupool.runtime.loader import ShardedModelLoader
from gpupool.runtime.weights import ModelWeights
from tests.runtime.tiny import VARIANTS, save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random model, by its variant and dtype."""

    @cache
    def folder(variant, dtype=torch.float32):
        return save_tiny(tmp_path_factory.mktemp(variant), *VARIANTS[variant], dtype)

    return folder


@pytest.fixture
def weights_of():
    def read(folder, quantization=None, device=CPU):
        config, checkpoint = AutoConfig.from_pretrained(folder), Checkpoint(folder)
        return ModelWeights(config, checkpoint, checkpoint.dtype, quantization, device)

    return read


@pytest.fixture
def loader_of(weights_of):
    with ExitStack() as resources:
        yield lambda folder, tuned=True, quantization=None, device=CPU: ShardedModelLoader(
            weights_of(folder, quantization, device), 2, resources, tuned
        )
