"""Fixtures that every part of the suite shares."""

import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from hypothesis import settings

# Without a card, Triton's kernels run in its interpreter, which must be chosen before anything imports it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smol():
    """The folder of a small real chat model."""
    files = ["*.json", "model.safetensors", "merges.txt"]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Path(snapshot_download(model, allow_patterns=files, ignore_patterns=["*/*"]))
