import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fxq.ops import definitions
from helpers import SIZES, any_qparams, assert_same, float_tensors, qdata, qparams, restride, seeds

pytestmark = pytest.mark.usefixtures("instruction_set")
ops = torch.ops.fxq


def test_quantize_rounds_half_to_even_and_clamps():
    x = torch.tensor([0.25, 0.75, 1.25, -0.25, -0.75, 1e30, -1e30, math.inf, -math.inf, math.nan])
    for library in (ops, definitions):
        assert library.quantize(x, qparams(0.5, 11)).tolist() == [
            11,
            13,
            13,
            11,
            9,
            255,
            0,
            255,
            0,
            11,
        ]


@given(float_tensors(), any_qparams(1e-8, 1e3))
def test_quantize(x, onto):
    assert_same(ops.quantize(x, onto), definitions.quantize(x, onto))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [2**-24, 2**-10, 1, 512])
def test_quantize_reads_every_16_bit_float(dtype, scale):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_same(ops.quantize(x, qparams(scale, 128)), definitions.quantize(x, qparams(scale, 128)))


@given(st.data(), seeds(), st.lists(st.sampled_from(SIZES), max_size=3), any_qparams(1e-30, 1e30))
def test_dequantize(data, seed, shape, source):
    x = restride(data.draw, qdata(*shape))
    assert_same(ops.dequantize(x, source), (x.float() - source[1]) * source[0])


@pytest.mark.parametrize("name", ["add", "mul"])
@given(
    st.data(),
    seeds(),
    any_qparams(),
    any_qparams(),
    any_qparams(),
    st.sampled_from(["none", "relu", "relu6"]),
)
def test_add_and_mul_with_broadcasting(name, data, seed, a_grid, b_grid, onto, activation):
    shape = data.draw(st.lists(st.sampled_from(SIZES[:12]), max_size=4))
    shapes = [[n if data.draw(st.integers(0, 4)) else 1 for n in shape] for _ in "ab"]
    a, b = (restride(data.draw, qdata(*s)) for s in shapes)
    arguments = (a, a_grid, b, b_grid, onto, activation)
    assert_same(getattr(ops, name)(*arguments), getattr(definitions, name)(*arguments))


@pytest.mark.parametrize("gate_shape", [(3, 40, 1, 1), (3, 1, 31, 33)])
def test_mul_by_a_gate_is_the_rounded_product_and_stays_channels_last(gate_shape):
    x, gate = qdata(3, 40, 31, 33).to(memory_format=torch.channels_last), qdata(*gate_shape)
    y = ops.mul(gate, qparams(1 / 255, 0), x, qparams(0.1, 100), qparams(0.1, 100), "none")
    assert (y - (gate / 255 * (x - 100.0) + 100)).abs().max() <= 0.501 and y.stride() == x.stride()


@given(st.data(), seeds(), st.lists(st.sampled_from(SIZES), max_size=3))
def test_lookup(data, seed, shape):
    x, table = restride(data.draw, qdata(*shape)), qdata(256)
    assert_same(ops.lookup(x, table), table[x.long()])
    assert_same(definitions.lookup(x, table), table[x.long()])


def test_add_is_the_rounded_sum_of_the_real_values():
    a, b, onto = qdata(999), qdata(999), qparams(0.04, 60)
    got = ops.dequantize(ops.add(a, qparams(0.02, 9), b, qparams(0.03, 200), onto, "relu6"), onto)
    want = ((a.double() - 9) * 0.02 + (b.double() - 200) * 0.03).clamp(0, 6)
    assert (got - want).abs().max() <= 0.02001


def test_large_and_empty_tensors_and_memory_order():
    x = torch.randn(3, 17, 64, 65).to(memory_format=torch.channels_last)
    q = ops.quantize(x, qparams(0.02, 100))
    assert_same(q, definitions.quantize(x, qparams(0.02, 100)))
    assert q.stride() == ops.dequantize(q, qparams(0.02, 100)).stride() == x.stride()
    arguments = (q, qparams(0.02, 100), q.contiguous(), qparams(0.1, 3), qparams(0.2, 9), "none")
    assert_same(ops.add(*arguments), definitions.add(*arguments))
    assert ops.quantize(torch.empty(0, 3), qparams(1, 0)).shape == (0, 3)


@pytest.mark.usefixtures("instruction_set")
@given(
    st.data(), float_tensors(min_dims=2), any_qparams(), st.sampled_from(["none", "relu", "relu6"])
)
def test_quantize_normalized(data, x, onto, activation):
    parts = x.tensor_split(data.draw(st.integers(1, 4)), 1)
    arguments = (parts, *torch.randn(2, x.size(1)), onto, activation)
    got = ops.quantize_normalized(*arguments)
    assert_same(got, definitions.quantize_normalized(*arguments))
    assert got.movedim(1, -1).is_contiguous()


def test_quantize_normalized_is_the_float_ops_in_turn():
    parts, gain, shift = torch.randn(3, 2, 40, 30, 30), torch.randn(120), torch.randn(120)
    onto, x = qparams(0.03, 5), torch.cat(list(parts), 1)
    want = ops.quantize((x * gain.view(-1, 1, 1) + shift.view(-1, 1, 1)).clamp(0, 6), onto)
    assert_same(ops.quantize_normalized(list(parts), gain, shift, onto, "relu6"), want)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_quantize_normalized_transposes_every_float_type(dtype):
    arguments = (
        [torch.randn(2, 8, 16, 16).to(dtype)],
        *torch.randn(2, 8),
        qparams(0.03, 99),
        "none",
    )
    assert_same(ops.quantize_normalized(*arguments), definitions.quantize_normalized(*arguments))
