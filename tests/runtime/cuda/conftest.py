"""The device on which the Triton kernels are tested, and its tolerance."""

import os
from importlib.util import find_spec

import pytest
import torch

if "CI" not in os.environ and find_spec("triton") is None:
    pytest.skip("needs Triton, on Linux: pip install triton", allow_module_level=True)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, device):
    if request.param == torch.bfloat16 and device.type == "cpu":
        pytest.skip("needs a card: the interpreter's bfloat16 products are wrong")
    return request.param


@pytest.fixture
def tolerance(dtype):
    """Of an error's norm, relative to the result's."""
    return {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}[dtype]
