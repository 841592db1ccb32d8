"""AWQ and GPTQ checkpoints, as each format's own library packs them."""

import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest
import torch

from gpupool.runtime.device import CPU
from gpupool.runtime.executor import LocalExecutor
from tests.runtime.tiny import (
    LAYERS,
    VARIANTS,
    logits_through,
    random_ids,
    reference,
    relative_error,
    save_packed,
    save_tiny,
)

INSTALL = "pip install --no-deps --target DIR autoawq==0.2.7.post3 auto-gptq==0.7.1"


@pytest.fixture
def module_of(monkeypatch):
    """Imports one module of a library without its packages' own code, which needs an older transformers."""
    if not (folder := os.environ.get("GPUPOOL_TEST_PACKERS")):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing(f"needs the formats' libraries: run `{INSTALL}`, and set GPUPOOL_TEST_PACKERS=DIR")

    def load(name):
        parts = name.split(".")
        for end in range(1, len(parts)):
            package = ModuleType(".".join(parts[:end]))
            package.__path__ = [str(Path(folder, *parts[:end]))]
            monkeypatch.setitem(sys.modules, package.__name__, package)
        monkeypatch.setitem(sys.modules, "awq.modules.triton", None)  # its card kernels
        return import_module(name)

    return load


def linear_of(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def pack_awq(module_of, group, weight, scales, zeros, group_of):
    packer = module_of("awq.modules.linear.gemm").WQLinear_GEMM
    return packer.from_linear(linear_of(weight), 4, group, scales=scales.float(), zeros=zeros).state_dict()


def pack_gptq(module_of, group, weight, scales, zeros, group_of):
    packer = module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    layer = packer(4, group, *weight.shape[::-1], bias=False)
    layer.pack(linear_of(weight), scales.float().T, zeros.T.clone(), group_of.int())
    return layer.state_dict()


@pytest.mark.parametrize(
    ("pack", "stated"),
    [
        (pack_awq, {"quant_method": "awq", "group_size": 32, "version": "gemm"}),
        (pack_gptq, {"quant_method": "gptq", "group_size": 32, "desc_act": True}),
        (pack_gptq, {"quant_method": "gptq", "group_size": -1}),
    ],
    ids=["awq", "gptq-reordered", "gptq-one-group"],
)
def test_a_checkpoint_gives_its_weights_logits_whole_and_split(tmp_path, module_of, loader_of, pack, stated):
    plain, first, second = (
        save_tiny(tmp_path / "plain", *VARIANTS["qwen2"]),
        *map(random_ids, (40, 20), (1, 2)),
    )
    packer = partial(pack, module_of, stated["group_size"])
    loader = loader_of(save_packed(tmp_path / "packed", plain, stated, packer))
    whole, split = (
        logits_through(LocalExecutor([loader.load(layers, CPU, 16) for layers in ranges]), first, second)[0]
        for ranges in ([range(LAYERS)], [range(1), range(1, LAYERS)])
    )
    assert relative_error(whole, reference(plain)(torch.tensor([first])).logits[0].detach()) < 1e-3
    assert torch.equal(split, whole)
