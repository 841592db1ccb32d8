"""The packed linear layer."""

import pytest
import torch
from torch.nn.functional import linear

from gpupool.runtime.cpu.linear import PackedLinear
from tests.runtime.cpu.reference import DTYPES, assert_near, check_widening, noise


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (3, 2), (17, 67), (64, 128), (131, 1031)])
@pytest.mark.parametrize("biased", [False, True])
def test_product_matches_torch_and_batching_changes_no_bit(kernels, dtype, outputs, inputs, biased):
    weight, bias = (noise(outputs, inputs) / inputs**0.5).to(dtype), noise(outputs).to(dtype)
    layer, x = PackedLinear(kernels, weight, bias if biased else None), noise(101, inputs)
    whole = layer(x)
    assert_near(whole, linear(x.double(), weight.double(), bias.double() if biased else None))
    for rows in [*range(14), 48, 49, 97]:
        assert torch.equal(layer(x[3 : 3 + rows]), whole[3 : 3 + rows])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_weight_widens_exactly(kernels, dtype):
    check_widening(kernels, dtype)


def test_strided_parameters_and_inputs_with_leading_axes(kernels):
    weight, bias = torch.nn.Parameter(noise(20, 33)).T, torch.nn.Parameter(noise(66))[::2]
    x = noise(20, 2, 3).permute(1, 2, 0)
    assert_near(PackedLinear(kernels, weight, bias)(x), linear(x.double(), weight.double(), bias.double()))


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_are_the_embedding(kernels, dtype):
    weight, ids = noise(37, 11).to(dtype), torch.tensor([[36, 0, 17], [8, 17, 31]], dtype=torch.int32).T
    assert torch.equal(PackedLinear(kernels, weight, None).rows(ids), weight[ids].float())


@pytest.mark.parametrize("token", [-1, 37])
def test_row_outside_the_matrix_is_refused(kernels, token):
    with pytest.raises(IndexError, match="0 to 36"):
        PackedLinear(kernels, noise(37, 11), None).rows(torch.tensor([token]))


@pytest.mark.parametrize("x", [noise(2, 22), noise(2, 11).half(), noise(2, 11).to("meta")])
def test_input_of_the_wrong_form_is_refused(kernels, x):
    with pytest.raises(ValueError, match=r"float32 \[..., 11\]"):
        PackedLinear(kernels, noise(37, 11), None)(x)


@pytest.mark.parametrize(
    ("weight", "bias"),
    [(noise(3, 2).double(), None), (noise(3, 2).to("meta"), None), (noise(3, 2), noise(2))],
)
def test_weights_of_the_wrong_form_are_refused(kernels, weight, bias):
    with pytest.raises(ValueError, match=r"Cannot pack|bias of 3"):
        PackedLinear(kernels, weight, bias)
