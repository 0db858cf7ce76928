"""The ops that round weights and tokens for training give what convert's formats and kernels do."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxq.config.qconfig import default_qconfig
from fxq.formats.base import FORMATS
from fxq.formats.int8 import Int8Format
from fxq.formats.tuning import Tuning
from fxq.ops import neutral
from fxq.ops.neutral.weights import WeightRule
from helpers import FLOAT_TYPES, assert_same

ON, OFF = torch.ones(1), torch.zeros(1)


def rounded(weight, rule, held=(None, None, None), device="cpu", switch=ON):
    given = [
        [t if t is None else t.to(device) for t in part] for part in ([weight], [switch], held)
    ]
    return torch.ops.fxq.round_weights(*given, list(map(int, rule)))[0].cpu()


def converted(format, weight, tuning):
    packed = format.quantize(weight, tuning, "", None)
    rows = format.dequantize(packed, tuple(weight.shape), slice(None))
    return rows if tuning.smoothing is None else rows * tuning.smoothing


@pytest.mark.parametrize("name", ["int4", "int4_symmetric"])
@pytest.mark.parametrize("inputs, size", [(64, 32), (301, 24), (5, 8)])
def test_groups_are_rounded_as_convert_rounds_them(device, name, inputs, size):
    weight, format = torch.randn(5, inputs) * torch.logspace(0, -3, inputs), FORMATS[name](size)
    weight[1], weight[2] = 0, weight[2].abs()
    rule = WeightRule(group_size=size, symmetric=format.is_symmetric)
    assert_same(rounded(weight, rule, device=device), converted(format, weight, Tuning()))
    smoothing = torch.rand(inputs) + 0.1
    qparams = format.narrowed(weight / smoothing, None, 0.7)
    held = (qparams.scale.float(), qparams.zero_point.float().contiguous(), smoothing)
    wanted = converted(format, weight, Tuning(smoothing, qparams=qparams))
    assert_same(rounded(weight, rule, held, device), wanted)


@pytest.mark.parametrize("pair_limit", [False, True])
@pytest.mark.parametrize("shape", [(7, 33), (6, 3, 3, 3)])
def test_rows_are_rounded_as_convert_rounds_them(device, shape, pair_limit):
    weight = torch.randn(shape)
    wanted = converted(Int8Format(default_qconfig.weight, pair_limit), weight, Tuning())
    got = rounded(weight, WeightRule(pair_limit=pair_limit), device=device)
    torch.testing.assert_close(got, wanted, rtol=1e-6, atol=0)


@st.composite
def weights(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    kind = draw(st.sampled_from(["matrix", "stack", "conv"]))
    shape = {"matrix": (6, 20), "stack": (2, 10, 12), "conv": (4, 3, 2, 3)}[kind]
    weight = torch.randn(shape).to(draw(st.sampled_from(FLOAT_TYPES)))
    if draw(st.booleans()):
        order = draw(st.permutations(range(len(shape))))
        weight = (
            weight.permute(order).contiguous().permute([order.index(d) for d in range(len(shape))])
        )
    weight[(0,) * len(shape)] = draw(st.sampled_from([0, 9, torch.inf, torch.nan]))
    size = 0 if kind == "conv" else draw(st.sampled_from([0, 8, 16]))
    groups = draw(st.integers(0, 2 if kind == "conv" else 1))
    flags = draw(st.booleans()), size, draw(st.booleans()), kind == "stack", groups
    rule = WeightRule(draw(st.sampled_from([127, 7])), *map(int, flags))
    sets, outputs, inputs = rule.by_output(weight).shape[:3]
    scale = torch.rand(sets * outputs, -(-inputs // (size or inputs))) / 9 + 0.01
    held = (
        [scale, torch.randint_like(scale, 16) if size else None]
        if draw(st.booleans())
        else [None] * 2
    )
    smoothing = torch.rand(sets * inputs) + 0.1 if draw(st.booleans()) else None
    return weight, draw(st.sampled_from([ON, ON, OFF])), [*held, smoothing], rule


@settings(max_examples=25)
@given(st.lists(weights(), min_size=1, max_size=4))
def test_every_kernel_equals_the_definition_for_any_mix_of_weights(device, cases):
    stored, switches, held, rules = map(list, zip(*cases, strict=True))
    tensors, rules = (
        (stored, switches, [t for three in held for t in three]),
        [n for rule in rules for n in rule],
    )
    moved = ([t if t is None else t.to(device) for t in part] for part in tensors)
    got = [y.cpu() for y in torch.ops.fxq.round_weights(*moved, rules)]
    assert_same(got, neutral.round_weights(*tensors, rules))
    assert [y.stride() for y in got] == [weight.stride() for weight in stored]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_smoothed", [False, True])
def test_tokens_are_rounded_as_a_dynamic_layer_rounds_them(device, dtype, is_smoothed):
    x = (torch.randn(2, 3, 37) * torch.logspace(0, -2, 3).unsqueeze(1)).to(dtype)
    x[0, 0], x[1, 0, 0] = 0, torch.inf
    smoothing = torch.rand(37) + 0.1 if is_smoothed else None
    unit = (torch.eye(37, dtype=torch.int8), torch.ones(37), None, "none", "", 127, smoothing)
    wanted = torch.ops.fxq.dynamic_linear(x, *unit) / (smoothing if is_smoothed else 1)
    for switch, result in ((ON, wanted.to(dtype)), (OFF, x)):
        given = (t if t is None else t.to(device) for t in (x, smoothing, switch))
        assert_same(torch.ops.fxq.round_per_token(*given, 127).cpu(), result)


def test_the_whole_gradient_passes_and_adds_up():
    weight, x = torch.randn(4, 16, requires_grad=True), torch.randn(3, 16, requires_grad=True)
    w, tokens = (
        rounded(weight, WeightRule(group_size=8)),
        torch.ops.fxq.round_per_token(x * 2, None, ON, 3),
    )
    ((tokens @ w.t()).sum() + w.sum() + weight.sum()).backward()
    torch.testing.assert_close(weight.grad, (tokens.sum(0) + 2).expand(4, 16))
    torch.testing.assert_close(x.grad, 2 * w.sum(0).expand(3, 16))
