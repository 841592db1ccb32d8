"""Products with quantised matrices."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear, silu

from gpupool.errors import ModelError
from gpupool.runtime.cpu.library import Program
from gpupool.runtime.cpu.linear import PackedLinear
from gpupool.runtime.cpu.matrix import Products, pack
from gpupool.runtime.cpu.structs import Batch
from gpupool.runtime.quantized import Quantized
from tests.runtime.cpu.reference import DTYPES, assert_near, check_quantized, noise, random_codes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("bits", "group"), [(8, 64), (4, 32), (4, 128), (4, 8)])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (17, 67), (64, 576)])
@pytest.mark.parametrize("shuffled", [False, True])
def test_product_matches_torch_and_batching_changes_no_bit(
    kernels, dtype, bits, group, outputs, inputs, shuffled
):
    check_quantized(kernels, *random_codes(bits, group, outputs, inputs, dtype, shuffled))


def test_groups_too_small_for_the_kernels_still_multiply(kernels):
    check_quantized(kernels, *random_codes(4, 4, 9, 20, torch.float32))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("shuffled", [False, True])
def test_gated_product(kernels, bits, shuffled):
    (gate, exact_gate), (up, exact_up) = (
        random_codes(bits, 32, 45, 100, shuffled=shuffled, seed=seed) for seed in (1, 2)
    )
    x, out = noise(11, 100), torch.zeros(12, 45)
    stages = Products(kernels, 11).stages(pack(kernels, gate, up), x, out)
    kernels.run(Program(kernels, stages), Batch(rows=11))
    assert_near(out[:11], silu(linear(x.double(), exact_gate)) * linear(x.double(), exact_up), 2e-4)
    assert not out[11].any()


def test_gate_and_up_must_be_quantised_alike(kernels):
    gate, _ = random_codes(4, 32, 8, 64)
    others = (gate[:], replace(gate, order=torch.arange(64)), random_codes(8, 32, 8, 64)[0])
    for up in (*others, random_codes(4, 64, 8, 64)[0]):
        with pytest.raises(ModelError, match="quantised differently"):
            pack(kernels, gate, up)


@pytest.mark.parametrize("level", [-128, 127])
def test_the_largest_sums_do_not_overflow(kernels, level):
    weight = Quantized.pack(8, 128, torch.full((1, 128), level, dtype=torch.int8), torch.ones(1, 1), None)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 128)
    assert_near(PackedLinear(kernels, weight, None)(x), x.double().sum(1, keepdim=True) * level, 1e-6)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_huge_input_costs_other_groups_no_precision(kernels, bits):
    weight, exact = random_codes(bits, 32, 20, 96)
    for part in (weight.scales, weight.offsets if bits == 4 else weight.scales):
        part[:, 0] = 0
    exact[:, :32] = 0
    x = noise(3, 96).index_fill(1, torch.tensor(5), 1e30)
    assert_near(PackedLinear(kernels, weight, None)(x), linear(x.double(), exact), 2e-4)


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_give_zeros_and_what_is_not_finite_spoils_only_its_row(kernels, bits):
    x = torch.zeros(5, 70)
    x[1, 3], x[2, 40], x[3, 69], x[4, 0] = torch.nan, torch.inf, -torch.inf, 1e-44
    out = PackedLinear(kernels, random_codes(bits, 32, 20, 70)[0], None)(x)
    assert not out[0].any()
    assert out[1:4].isnan().all()
    assert out[4].abs().max() < 1e-30
