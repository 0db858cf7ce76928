import gc
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fxq
from fxq import _C
from fxq.ops import definitions
from fxq.ops.weights import quantize_weight, swap_channels
from helpers import SIZES, any_qparams, assert_same, float_tensors, qdata, qparams, restride, seeds

ops = torch.ops.fxq
on_every_path = pytest.mark.usefixtures("instruction_set")
on_every_engine = pytest.mark.parametrize("engine", fxq.engines())


def weights(draw, *shape):
    if draw(st.booleans()):
        return torch.randint(-128, 128, shape, dtype=torch.int8)
    return quantize_weight(torch.randn(shape), torch.tensor([0.02]), 127, pair_limit=True)[0]


def layer_arguments(draw, x, weight, output_shape):
    """Scales that spread the output over its range, with any kind of residual and output."""
    x_qparams, onto = draw(any_qparams()), draw(any_qparams())
    spread = 100 * 60 * math.sqrt(weight[0].numel()) * x_qparams[0]
    weight_scale = (torch.rand(len(weight)) + 0.5) * 60 * onto[0] / spread
    bias = torch.randn(len(weight)) * 20 * onto[0] if draw(st.booleans()) else None
    shape = draw(st.sampled_from([output_shape] * 3 + [output_shape[-1:], (2, *output_shape)]))
    residual, residual_grid = draw(
        st.sampled_from(
            [
                (None, None),
                (qdata(*shape), qparams(onto[0] / 3, 99)),
                (torch.randn(shape) * onto[0], None),
            ]
        )
    )
    residual = None if residual is None else restride(draw, residual)
    output = (
        draw(st.sampled_from([onto, onto, None])),
        draw(st.sampled_from(["none", "relu", "relu6"])),
    )
    return (
        restride(draw, x),
        x_qparams,
        weight,
        weight_scale,
        bias,
        residual,
        residual_grid,
        *output,
    )


@on_every_path
@on_every_engine
@given(st.data(), seeds())
def test_linear(engine, data, seed):
    inputs, outputs = (data.draw(st.sampled_from([*SIZES, 130, 515])) for _ in "io")
    lead = data.draw(st.sampled_from([(), (0,), (1,), (4,), (5,), (6,), (2, 7), (61,), (250,)]))
    weight = weights(data.draw, outputs, inputs)
    arguments = layer_arguments(data.draw, qdata(*lead, inputs), weight, (*lead, outputs))
    assert_same(ops.linear(*arguments, engine), definitions.linear(*arguments, engine))


@on_every_path
@on_every_engine
@pytest.mark.parametrize("kind", ["dense", "grouped", "depthwise"])
@given(st.data(), seeds())
def test_conv(engine, kind, data, seed):
    draw, size = data.draw, st.sampled_from(SIZES)
    groups = {"dense": 1, "grouped": draw(st.sampled_from([2, 3, 8])), "depthwise": draw(size)}[
        kind
    ]
    inputs, outputs = (1, 1) if kind == "depthwise" else (draw(size), draw(size))
    rank = draw(st.integers(1, 3))
    kernel, stride, dilation = (
        [draw(st.integers(1, most)) for _ in range(rank)] for most in (3, 3, 2)
    )
    padding = [draw(st.integers(0, 3)) for _ in range(2 * rank)]
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    image = [r + draw(st.integers(0, 6 - rank)) for r in reach]
    result = [
        (image[d] + sum(padding[2 * d : 2 * d + 2]) - reach[d]) // stride[d] + 1
        for d in range(rank)
    ]
    lead = draw(st.sampled_from([(), (0,), (1,), (1,), (2,), (3,)]))
    x, weight = (
        qdata(*lead, inputs * groups, *image),
        weights(draw, outputs * groups, inputs, *kernel),
    )
    common = layer_arguments(draw, x, weight, (*lead, outputs * groups, *result))
    arguments = (*common, engine, stride, padding, dilation, groups, draw(st.booleans()))
    got = ops.conv(*arguments)
    assert_same(got, definitions.conv(*arguments))
    assert got.movedim(-rank - 1, -1).is_contiguous() if arguments[-1] else got.is_contiguous()


@on_every_path
@on_every_engine
@given(st.data(), seeds())
@pytest.mark.slow
def test_conv_transpose(engine, data, seed):
    draw = data.draw
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 17]))
    inputs, outputs = (draw(st.sampled_from([1, 1, 3, 8, 17])) for _ in "io")
    kernel, stride, dilation = (
        [draw(st.integers(1, most)) for _ in range(rank)] for most in (4, 3, 3)
    )
    padding = [draw(st.integers(0, (k - 1) // 2)) for k in kernel]
    extra = [draw(st.integers(0, s - 1)) for s in stride]
    x = qdata(*draw(st.sampled_from([(), (0,), (2,)])), inputs * groups, *[3] * rank)
    weight = weights(draw, outputs * groups, inputs, *kernel)
    cut = [amount for p, e in zip(padding, extra, strict=True) for amount in (p, p - e)]
    geometry = (engine, stride, cut, dilation, groups, draw(st.booleans()))
    common = layer_arguments(draw, x, weight, (1,))
    arguments = (*common[:5], None, None, *common[7:], *geometry)
    assert_same(ops.conv_transpose(*arguments), definitions.conv(*arguments, True))
    plain = (x, qparams(1, 7), weight, torch.ones(len(weight)), None, None, None, None, "none")
    stored = swap_channels(weight, groups).double()
    function = getattr(F, f"conv_transpose{rank}d")
    want = function(x.double() - 7, stored, None, stride, padding, extra, groups, dilation)
    assert_same(ops.conv_transpose(*plain, *geometry), want.float())


@on_every_path
@on_every_engine
@given(
    st.data(),
    float_tensors(min_dims=1),
    st.sampled_from([255, 127]),
    st.sampled_from(["none", "relu", "gelu"]),
)
def test_dynamic_linear(engine, data, x, quant_max, activation):
    weight = weights(data.draw, data.draw(st.sampled_from(SIZES)), x.size(-1))
    arguments = (
        x,
        weight,
        torch.rand(len(weight)) / 50 + 1e-3,
        torch.randn(len(weight)),
        activation,
        engine,
        quant_max,
        data.draw(st.sampled_from([None, torch.rand(x.size(-1)) * 4 + 0.1])),
    )
    assert_same(ops.dynamic_linear(*arguments), definitions.dynamic_linear(*arguments))


def test_the_definition_is_the_formula_of_the_docs():
    x, weight = qdata(3, 40), torch.randint(-127, 128, (5, 40), dtype=torch.int8)
    weight_scale, bias = torch.rand(5) / 100, torch.randn(5)
    x_qparams, onto = qparams(0.02, 77), qparams(0.07, 130)
    acc = (x.long() - 77) @ weight.long().T
    scale = x_qparams[0] * weight_scale
    want = ((acc + (bias / scale).round().long()).float() * (scale / onto[0])).round() + 130
    common = (x, x_qparams, weight, weight_scale, bias, None, None)
    assert_same(definitions.linear(*common, onto, "none", ""), want.clamp(0, 255).byte())
    assert_same(definitions.linear(*common, None, "none", ""), acc.float() * scale + bias)


def raw_sums(x, weight, engine=""):
    ones = torch.ones(len(weight))
    return ops.linear(x, qparams(1, 0), weight, ones, None, None, None, None, "none", engine)


@on_every_path
@on_every_engine
@pytest.mark.parametrize(
    "pair", [(64, 64), (-64, -64), (127, 1), (65, 64), (127, 127), (-128, -128)]
)
def test_full_scale_inputs_never_saturate(engine, pair):
    weight = torch.tensor(pair, dtype=torch.int8).repeat(20, 300)
    x = torch.full((7, 600), 255, dtype=torch.uint8)
    assert raw_sums(x, weight, engine).unique().tolist() == [255 * 300 * sum(pair)]


@on_every_engine
@pytest.mark.parametrize(
    "shape",
    [(2, 3, 64, 7, 1, 70), (1, 96, 200, 3, 1, 9), (4, 32, 24, 1, 1, 40), (2, 48, 48, 3, 48, 33)],
)
def test_threads_do_not_change_the_result(engine, shape, set_threads):
    n, inputs, outputs, kernel, groups, size = shape
    weight = torch.randint(-64, 65, (outputs, inputs // groups, kernel, kernel), dtype=torch.int8)
    common = (
        qdata(n, inputs, size, size),
        qparams(0.1, 9),
        weight,
        torch.full((outputs,), 1e-3),
        None,
    )
    output = (None, None, qparams(0.05, 128), "none", engine)
    arguments = (*common, *output, [1, 1], [kernel // 2] * 4, [1, 1], groups, False)
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        assert_same(ops.conv(*arguments), definitions.conv(*arguments))


def test_nan_in_a_float_residual_reaches_a_float_output():
    residual = torch.tensor([[math.nan, -math.inf, math.inf]])
    common = (qdata(1, 4), qparams(1, 0), torch.ones(3, 4, dtype=torch.int8), torch.ones(3), None)
    got = ops.linear(*common, residual, None, None, "relu", "")
    assert_same(got, residual.relu())


def test_packed_weights_follow_their_storage():
    gc.collect()
    before = _C.packed_count()
    x, weight = qdata(2, 8), torch.ones(4, 8, dtype=torch.int8)
    first = raw_sums(x, weight)
    assert _C.packed_count() == before + 1
    assert_same(raw_sums(x, weight.mul_(2)), 2 * first)
    assert_same(
        raw_sums(x[:, :4], weight[1:, :4]), F.linear(x[:, :4].float(), weight[1:, :4].float())
    )
    del weight
    assert _C.packed_count() == before


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("power", [0, 12, 21, 22, 23, 24, 29])
def test_a_bias_of_any_size_rounds_half_to_even(power):
    """The products cancel the bias but for a few steps, so that each step shows in the output."""
    steps = torch.arange(-8, 8) / 2 + 2.0**power
    bias = torch.cat([steps, -steps])
    count, rest = divmod(2**power, 128 * 64)
    x = torch.tensor([[128] * count + [rest // 64, rest % 64]], dtype=torch.uint8)
    row = torch.tensor([64] * (count + 1) + [1], dtype=torch.int8)
    weight = torch.cat([-row.expand(16, -1), row.expand(16, -1)])
    got = ops.linear(
        x, qparams(1, 0), weight, torch.ones(32), bias, None, None, qparams(1, 128), "none", ""
    )
    want = bias.double().round() + x.double() @ weight.double().T + 128
    assert_same(got, want.to(torch.uint8))
