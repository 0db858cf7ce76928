"""The fake-quantize ops, on each instruction set, in plain PyTorch and in Triton."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fxq
from helpers import FLOAT_TYPES, assert_same, float_tensors, restride, seeds

ops = torch.ops.fxq
ACTIVATIONS = {"none": torch.clone, "relu": F.relu, "relu6": F.relu6}
ON, TINY = torch.ones(1), torch.finfo(torch.float32).tiny
fewer = settings(max_examples=30)


def defined(x, scale, zero_point, first, last, axis, activation):
    """The result, where the gradient passes, and the result's slope in log(scale), in NumPy."""
    shape = [-1 if axis is not None and d == axis else 1 for d in range(x.dim())]
    scale, zero = (v.detach().cpu().float().numpy().reshape(shape) for v in (scale, zero_point))
    raw = x.detach().cpu().float()
    active = ACTIVATIONS[activation](raw).numpy()
    with np.errstate(all="ignore"):
        qdata = np.rint(active * (np.float32(1) / scale)) + zero
        y, inside = (np.clip(qdata, first, last) - zero) * scale, (first <= qdata) & (qdata <= last)
        slope = np.where(inside, y - active, y)
    low, high = {"relu": (0, math.inf), "relu6": (0, 6)}.get(activation, (-math.inf, math.inf))
    passes = torch.as_tensor(inside) & (raw > low) & (raw < high)
    return torch.as_tensor(y).to(x.dtype), passes, torch.as_tensor(slope)


def check(quantizer, x, dy, activation="none"):
    observer, x = quantizer.activation_post_process, x.detach().requires_grad_()
    y = quantizer(x, activation)
    dx, *d_ratio = torch.autograd.grad(y, [x, *quantizer.parameters()], dy)
    rule = (observer.quant_min, observer.quant_max, observer.axis, activation)
    wanted, passes, slope = defined(x, *quantizer.calculate_qparams(), *rule)
    assert_same(y.cpu(), wanted)
    assert_same(dx.cpu().float(), dy.cpu().float().where(passes, 0))
    assert y.stride() == torch.empty_like(x).stride()
    for got in d_ratio:
        terms = (dy.cpu().float() * slope).double()
        terms = terms.movedim(observer.axis or 0, 0).reshape(len(got), -1)
        assert ((got.cpu() - terms.sum(1)).abs() <= 1e-5 * terms.abs().sum(1)).all()


@st.composite
def quantizers(draw, x, cls=fxq.FakeQuantize):
    axis = draw(st.sampled_from([None, *range(x.dim())]))
    scheme = draw(st.sampled_from(["affine", "symmetric"]))
    options = {"qscheme": f"per_{'tensor' if axis is None else 'channel'}_{scheme}"}
    options |= {} if axis is None else {"ch_axis": axis}
    dtype = draw(st.sampled_from([torch.uint8, torch.int8]))
    return cls(bits=draw(st.integers(2, 8)), dtype=dtype, averaging_constant=0.3, **options)


@fewer
@given(float_tensors(), st.sampled_from(list(ACTIVATIONS)), st.data())
def test_it_moves_the_range_and_then_rounds_to_it(device, x, activation, data):
    quantizer, first = data.draw(quantizers(x)), torch.randn(x.shape)
    axis = quantizer.activation_post_process.axis
    quantizer(first.to(device))
    dy = restride(data.draw, torch.randn(x.shape).to(x.dtype))
    check(quantizer, x.to(device), dy.to(device), activation)

    def rows(t):
        return t.reshape(1, -1) if axis is None else t.movedim(axis, 0).reshape(x.size(axis), -1)

    usable, active = rows(x.float().isfinite()), rows(ACTIVATIONS[activation](x.float()))
    ends = active.where(usable, math.inf).amin(1), active.where(usable, -math.inf).amax(1)
    observer = quantizer.activation_post_process
    states = zip(
        (observer.min_val, observer.max_val), rows(first).aminmax(dim=1), ends, strict=True
    )
    for got, old, new in states:
        assert_same(
            got.cpu().reshape(-1), (old + (0.3 * new - 0.3 * old)).where(usable.any(1), old)
        )
    assert observer.skipped == (~usable).sum()


@fewer
@given(seeds(), st.sampled_from(FLOAT_TYPES), st.sampled_from(list(ACTIVATIONS)), st.data())
@pytest.mark.slow
def test_a_learned_scale_gets_the_gradient_of_lsq(device, seed, dtype, activation, data):
    shape = data.draw(st.lists(st.sampled_from([1, 3, 8, 37]), min_size=1, max_size=3))
    x, dy = (restride(data.draw, (4 * torch.randn(shape)).to(dtype)).to(device) for _ in range(2))
    quantizer = data.draw(quantizers(x, fxq.LearnableFakeQuantize))
    observer = quantizer.activation_post_process
    observer(x)
    quantizer.eval()(x)  # which gives the parameter its size
    quantizer.log_ratio.data.uniform_(-1, 0.3)
    check(quantizer, x, dy, activation)


@pytest.mark.parametrize("cls", [fxq.FakeQuantize, fxq.LearnableFakeQuantize])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("axis", [None, 0, 1, 3])
@pytest.mark.slow
def test_large_tensors_in_any_layout(cls, threads, axis, instruction_set, set_threads):
    set_threads(threads)
    x, dy = torch.randn(2, 3, 37, 113, 101)  # over 4 MB, where results bypass the cache
    options = {} if axis is None else {"qscheme": "per_channel_affine", "ch_axis": axis}
    for view in (x, x.to(memory_format=torch.channels_last)):
        quantizer = cls(bits=5, **options)
        quantizer(view / 2)
        check(quantizer, view, dy, "relu6")
        check(quantizer, view, dy[:1, :1].expand_as(x))


def test_tensors_of_several_blocks(other_device):
    x, dy = torch.randn(2, 3, 2, 1111, device=other_device)
    for options in ({}, {"qscheme": "per_channel_affine", "ch_axis": 1}):
        for cls in (fxq.FakeQuantize, fxq.LearnableFakeQuantize):
            quantizer = cls(bits=4, **options)
            quantizer.activation_post_process(x / 2)
            check(quantizer.eval(), x, dy)


def test_it_agrees_with_torchs_own_learnable_op():
    quantizer, x = fxq.LearnableFakeQuantize(bits=4), torch.randn(999, requires_grad=True)
    quantizer(x).square().sum().backward()
    scale, zero_point = (v.float().requires_grad_() for v in quantizer.calculate_qparams())
    y = torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero_point, 0, 15)
    dx, d_scale = torch.autograd.grad(y.square().sum(), [x, scale])
    torch.testing.assert_close((x.grad, quantizer.log_ratio.grad), (dx, d_scale * scale))


def test_the_backward_keeps_one_bit_for_each_element_and_copies_nothing():
    x = torch.randn(4, 32, 28, 28).to(memory_format=torch.channels_last).requires_grad_()
    quantizer, saved, dy = fxq.FakeQuantize(), [], torch.randn_like(x)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with hooks, torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(quantizer(x, "relu"), x, dy)
    assert sum(tensor.nbytes for tensor in saved) == x.numel() // 8
    taken = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    assert 2 * x.nbytes <= taken < 2.1 * x.nbytes


def test_recycled_memory_is_never_in_two_tensors():
    quantizer = fxq.FakeQuantize().eval()  # with no range, it copies
    kept = []
    for i in range(60):
        kept.append(quantizer(torch.full((300_000 * (1 + i % 3),), float(i))))
        if i % 4 == 0:
            del kept[::2]
    assert len({int(y[0]) for y in kept}) == len(kept) and all(y.min() == y.max() for y in kept)
    assert kept[-1].resize_(9_000_000)[0] == 59


def test_switches_are_read_by_the_kernels(device):
    quantizer, x = fxq.FakeQuantize(), torch.linspace(-9, 9, 50, device=device).requires_grad_()
    assert_same(quantizer.eval()(x), x)  # there is no range yet
    quantizer.train().disable_fake_quant()
    y = quantizer(x, "relu6")
    assert_same((y, *torch.autograd.grad(y.sum(), x)), (F.relu6(x), ((x > 0) & (x < 6)).float()))
    quantizer.enable_fake_quant()
    quantizer.disable_observer()
    assert quantizer(x * math.inf).max() == 6 == quantizer.activation_post_process.max_val
    assert quantizer.activation_post_process.skipped == 0
    assert quantizer(x[:0]).shape == (0,)


@pytest.mark.parametrize("cls", [fxq.FakeQuantize, fxq.LearnableFakeQuantize])
def test_a_gradient_can_be_differentiated(cls):
    quantizer, x = cls(), torch.linspace(-2, 2, 41, requires_grad=True)
    quantizer(torch.tensor([-1.05, 1.05]))
    (dx,) = torch.autograd.grad(quantizer.eval()(x).square().sum(), x, create_graph=True)
    assert_same(torch.autograd.grad(dx.sum(), x)[0], 2.0 * (x.abs() < 1.05))


@fewer
@given(seeds(), st.lists(st.integers(1, 7), min_size=2, max_size=4), st.data())
def test_weight_qparams(device, seed, shape, data):
    dtype, limit = data.draw(st.sampled_from(FLOAT_TYPES)), data.draw(st.sampled_from([1, 7, 127]))
    pair_limit, per_channel, has_gain, learns = (data.draw(st.booleans()) for _ in range(4))
    weight = restride(data.draw, (torch.randn(shape) + data.draw(st.integers(-2, 2))).to(dtype))
    gain = torch.randn(shape[0]) * torch.arange(shape[0]) if has_gain else None
    ratio = torch.rand(shape[0] if per_channel else 1) + 0.1 if learns else None
    tensors = (t if t is None else t.to(device) for t in (weight, gain, None, ratio, ON))
    qparams, folded = (
        t.cpu() for t in ops.weight_qparams(*tensors, limit, pair_limit, per_channel, TINY)
    )

    rows = weight.double().movedim(1, -1).flatten(1)
    pairs = [
        [0, *(abs(a + b) for a, b in zip(r[::2], r[1::2], strict=False))] for r in rows.tolist()
    ]
    own = rows.abs().amax(1) / limit * (1 if ratio is None else ratio)
    own = own.maximum(torch.tensor(pairs).amax(1) / 127.99 * pair_limit)
    size = torch.ones(shape[0]) if gain is None else gain.abs()
    wanted = own * size if per_channel else (own * size).max().expand(shape[0])
    torch.testing.assert_close(folded, wanted.float(), rtol=1e-6, atol=2 * TINY)
    step = (wanted / size).where(size > 0, own)
    torch.testing.assert_close(qparams[:, 0], step.float(), rtol=1e-6, atol=2 * TINY)
    assert (qparams[:, 1:] == torch.tensor([0, -limit, limit])).all()
    qdata = (rows.float() / qparams[:, :1]).round().clamp(-limit, limit)
    sums = qdata[:, : rows.size(1) // 2 * 2].reshape(shape[0], -1, 2).sum(2)
    assert not pair_limit or (sums.abs() <= 128).all()


def test_a_pair_cannot_round_past_the_limit():
    weight = torch.tensor([[63.5, 64.5], [65.5, 62.5 + 1e-5]])
    qparams, _ = ops.weight_qparams(weight, None, None, None, ON, 127, True, True, TINY)
    y, _ = ops.fake_quantize(weight, qparams, None, 0, "none", False)
    assert (y / qparams[:, :1]).round().sum(1).max() <= 128


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: fxq.FakeQuantize(bits=9), "from 2 to 8, not 9"),
        (lambda: fxq.LearnableFakeQuantize(bits=1), "from 2 to 8, not 1"),
        (lambda: fxq.FakeQuantize(bits=4, quant_max=7), "Drop quant_min"),
        (lambda: fxq.FakeQuantize(fxq.MinMaxObserver()), "must be a class"),
        (lambda: fxq.LearnableFakeQuantize(fxq.HistogramObserver), "cannot use HistogramObserver"),
        (
            lambda: fxq.FakeQuantize()(torch.ones(2).long()),
            "floating-point tensors, not torch.int64",
        ),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(fxq.FxqError, match=message):
        make()
