"""The kernels that read weights as they are stored."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fxq
from fxq.ops import definitions, native
from fxq.ops.int4 import dequantize_rows
from helpers import (
    FLOAT_TYPES,
    SIZES,
    assert_same,
    float_tensors,
    qdata,
    qparams,
    quantize_groups,
    seeds,
    sqnr,
)

ops = torch.ops.fxq
ACTIVATIONS = st.sampled_from(["none", "relu", "relu6"])


def unpacked(state, shape):
    return dequantize_rows(*state, torch.arange(shape[0]), shape[1])


@given(float_tensors(min_dims=1), st.sampled_from([*SIZES, 130]), st.booleans(), ACTIVATIONS)
def test_8_bits_equal_their_definition(instruction_set, x, outputs, has_bias, activation):
    weight = torch.randint(-128, 128, (outputs, x.size(-1)), dtype=torch.int8)
    arguments = (x, weight, torch.rand(outputs), torch.randn(outputs) if has_bias else None)
    assert_same(
        ops.weight_only_8(*arguments, activation), definitions.weight_only_8(*arguments, activation)
    )


@given(
    float_tensors(min_dims=1),
    st.sampled_from([*SIZES, 130]),
    st.sampled_from([8, 24, 32]),
    ACTIVATIONS,
)
def test_4_bits_equal_their_definition(instruction_set, x, outputs, size, activation):
    shape = [outputs, x.size(-1)]
    state = quantize_groups(torch.randn(shape), size)
    arguments = (x, *state, shape, size, torch.randn(outputs), activation)
    assert_same(ops.weight_only_4(*arguments), definitions.weight_only_4(*arguments))
    symmetric = (*arguments[:3], None, *arguments[4:])
    assert_same(ops.weight_only_4(*symmetric), definitions.weight_only_4(*symmetric))


@pytest.mark.parametrize("rows", [0, 1, 3, 8, 70])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_they_are_the_float_product_with_the_rounded_weight(set_threads, rows, dtype):
    x, bias = torch.randn(rows, 5000).to(dtype), torch.randn(150)
    weight, scale = torch.randint(-127, 128, (150, 5000), dtype=torch.int8), torch.rand(150)
    state, results = quantize_groups(torch.randn(150, 5000), 128), []
    for threads in (1, 3):
        set_threads(threads)
        wide = ops.weight_only_8(x, weight, scale, bias, "none")
        results.append((wide, ops.weight_only_4(x, *state, [150, 5000], 128, bias, "none")))
    assert_same(*results)
    for got, rounded in zip(
        results[0], (weight * scale[:, None], unpacked(state, (150, 5000))), strict=True
    ):
        want = F.linear(x.double(), rounded.double(), bias.double())
        assert got.shape == want.shape and (rows == 0 or sqnr(got, want) > 85)


def test_sums_past_int32_are_exact(instruction_set):
    x, weight = torch.ones(5, 20_000), torch.full((3, 20_000), -128, dtype=torch.int8)
    got = ops.weight_only_8(x, weight, torch.ones(3), None, "none")
    torch.testing.assert_close(got, torch.full((5, 3), -128 * 20_000.0))


@given(seeds(), st.sampled_from(SIZES), st.sampled_from(SIZES), st.sampled_from([8, 32]))
def test_groups_round_to_the_nearest_of_16_steps(seed, outputs, inputs, size):
    weight = torch.randn(outputs, inputs) * 10.0 ** torch.randint(-9, 9, (outputs, 1))
    weight *= torch.rand(outputs, inputs) > 0.2
    rounded = unpacked(quantize_groups(weight, size), weight.shape)
    assert not rounded[weight == 0].any()
    for got, want in zip(rounded.split(size, 1), weight.split(size, 1), strict=True):
        step = (want.amax(1).clamp(min=0) - want.amin(1).clamp(max=0)) / 15
        # A scale in bfloat16 is up to 2^-8 short, which adds up over the steps.
        assert ((got - want).abs().amax(1) <= step * (0.5 + 16 / 256)).all()


def test_the_packed_layout_is_the_documented_one():
    weight = torch.zeros(18, 16)
    weight[17] = torch.arange(16)
    packed, scale, zero_point = quantize_groups(weight, 16)
    assert packed.shape == (2, 2, 16, 4) and scale.shape == zero_point.shape == (2, 1, 16)
    assert packed[1, :, 1].flatten().tolist() == [0x20, 0x64, 0x31, 0x75, 0xA8, 0xEC, 0xB9, 0xFD]


@pytest.mark.parametrize("limit", [64, 127])  # past the pair limit, it is packed after all
@pytest.mark.parametrize("rows", [1, 7, 67])
def test_a_large_layer_equals_its_definition(instruction_set, limit, rows):
    weight = torch.randint(
        -limit, limit + 1, (native.LARGE_LAYER // 4102 + 1, 4102), dtype=torch.int8
    )
    state = (weight, torch.rand(len(weight)) / 100 + 1e-3, torch.randn(len(weight)))
    static = (
        qdata(rows, 4102),
        qparams(0.1, 7),
        *state,
        None,
        None,
        qparams(2, 99),
        "relu",
        "native",
    )
    assert_same(ops.linear(*static), definitions.linear(*static))
    dynamic = (torch.randn(rows, 4102), *state, "none", fxq.engines()[0], 255)
    assert_same(ops.dynamic_linear(*dynamic), definitions.dynamic_linear(*dynamic))


@given(float_tensors())
def test_fitted_qparams_equals_its_definition(x):
    assert_same(ops.fitted_qparams(x), definitions.fitted_qparams(x))
