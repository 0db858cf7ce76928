"""The kernels with qparams for each channel, and the check of bounds, against their definitions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fxq
from fxq.ops import definitions
from helpers import SIZES, any_qparams, assert_same, float_tensors, qdata, qparams, seeds

ops = torch.ops.fxq
CHANNELS = st.sampled_from(SIZES)


def for_each(channels, rank=2, shares_zero_point=False):
    zero = torch.randint(256, (1 if shares_zero_point else channels,)).expand(channels)
    rows = [
        10 ** -(3 * torch.rand(channels)),
        zero,
        torch.zeros(channels),
        torch.full((channels,), 255),
    ]
    return torch.stack(rows).view(4, channels, *[1] * rank)


@given(seeds(), CHANNELS, st.integers(1, 3))
def test_quantize(instruction_set, _, channels, rank):
    x, to = torch.randn(2, channels, *[3] * rank), for_each(channels, rank)
    assert_same(ops.quantize(x, to), definitions.quantize(x, to))


@given(
    seeds(),
    CHANNELS,
    st.booleans(),
    st.sampled_from([1, 3, 5]),
    st.integers(1, 2),
    st.sampled_from(["none", "relu", "relu6", "silu", "hardswish", "gelu"]),
    st.booleans(),
    st.sampled_from(fxq.engines()),
)
def test_conv(instruction_set, _, channels, is_depthwise, size, stride, activation, shares, engine):
    inputs, groups = (1, channels) if is_depthwise else (16, 1)
    x = qdata(2, inputs * groups, 9, 11)
    source = for_each(channels, 2, shares) if is_depthwise else qparams(0.02, 100)
    weight = torch.randint(-63, 64, (channels, inputs, size, size), dtype=torch.int8)
    state = (weight, torch.rand(channels) / 500 + 1e-4, torch.randn(channels) / 10)
    output = (None, None, for_each(channels, 2, shares), activation, engine)
    arguments = (x, source, *state, *output, [stride] * 2, [size // 2] * 4, [1, 1], groups, True)
    assert_same(ops.conv(*arguments), definitions.conv(*arguments))


@pytest.mark.parametrize("name", ["silu", "hardswish"])
def test_a_curve_is_within_a_fraction_of_a_level_of_torchs(name):
    x = torch.linspace(-30, 30, 6001)
    want = getattr(torch.nn.functional, name)(x)
    assert ((definitions._curve(x, name) - want).abs() <= 0.0015 * x.abs().clamp(max=1)).all()


@given(
    seeds(),
    CHANNELS,
    any_qparams(),
    st.sampled_from(["none", "sigmoid", "hardsigmoid"]),
    st.booleans(),
)
def test_gate(instruction_set, _, channels, to, function, clamps):
    x, source, values = (
        qdata(3, channels, 5, 4),
        for_each(channels),
        3 * torch.randn(3, channels, 1, 1),
    )
    arguments = (x, source, values, to, function, "relu" if clamps else "none")
    assert_same(got := ops.gate(*arguments), definitions.gate(*arguments))
    gates = values if function == "none" else getattr(torch.nn.functional, function)(values)
    want = definitions.dequantize(x, source) * gates
    want = definitions.quantize(want.relu() if clamps else want, to)
    assert (got.int() - want).abs().max() <= 1


@given(seeds(), CHANNELS, any_qparams())
def test_average(instruction_set, _, channels, to):
    arguments = (qdata(2, channels, 5, 4), for_each(channels), to, [1, 1])
    assert_same(ops.adaptive_avg_pool(*arguments), definitions.adaptive_avg_pool(*arguments))


@given(float_tensors(), st.integers(-6, 3), st.sampled_from([0, -1]))
def test_bounds(instruction_set, x, exponent, low):
    bounds = torch.tensor([low, 1, 1 / 32]) * 10.0**exponent
    if definitions.is_far_out(x, bounds):
        with pytest.raises(IndexError):
            ops.bounded_qparams(x, qparams(1, 0), bounds)
    else:
        assert_same(ops.bounded_qparams(x, qparams(1, 0), bounds), qparams(1, 0))
