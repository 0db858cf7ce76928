"""Each fused op against the ops of torch that it replaces, computed in float64."""

import copy
import itertools
import math
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fxq
from fxq.ops import native
from helpers import SIZES, assert_same, qdata, restride, seeds
from replaying import Replayed, holding, replayed

DTYPES = st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16])
ours = torch.ops.fxq_private


def assert_within_rounding(got, want):
    """A few last places of the largest value."""
    tolerance = (8 if got.dtype == torch.float32 else 1) * torch.finfo(got.dtype).eps
    scale = want.nan_to_num(0, 0, 0).abs().max().clamp(min=1).item()
    torch.testing.assert_close(got.double(), want, rtol=0, atol=tolerance * scale, equal_nan=True)


def in_float64(function, *args):
    return function(
        *(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args)
    )


def rms_norm(x, w):
    wide = x if x.dtype == torch.float64 else x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotary(x, w):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * w + torch.cat((-second, first), dim=-1) * x[:1]


def tanh_gelu(x, _):
    return (
        0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
    )


def fast_gelu(x, _):
    return 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))


PATTERNS = {
    "RMS norm": (rms_norm, "normalize"),
    "torch's RMS norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), "normalize"),
    "layer norm": (lambda x, w: F.layer_norm(x + 0, w.shape, w, w), "normalize"),
    "SiLU and gate": (lambda x, w: F.silu(x[:1]) * x, "pointwise"),
    "GELU": (lambda x, _: F.gelu(x), "pointwise"),
    "torch's tanh GELU": (lambda x, _: F.gelu(x, approximate="tanh"), "pointwise"),
    "tanh GELU": (tanh_gelu, "pointwise"),
    "fast GELU": (fast_gelu, "pointwise"),
    "rotary": (rotary, "rotary"),
}


@pytest.mark.parametrize("name", PATTERNS)
@given(seeds(), st.data(), DTYPES, st.sampled_from([*SIZES[1:], 1500]))
def test_a_pattern_becomes_one_op(name, _, data, dtype, length):
    function, op = PATTERNS[name]
    x = restride(data.draw, (3 * torch.randn(2, 3, length)).to(dtype))
    w, fast = torch.randn(length).to(dtype), replayed(function)
    with native.instruction_set(data.draw(st.sampled_from(native.instruction_sets()))):
        got = fast(x, w)
    assert (got.dtype, got.stride()) == (dtype, function(x, w).stride())
    is_fused = [each for each in fast.ops if each not in ("slice", "add")] == [op]
    assert is_fused or not x.is_contiguous()
    if is_fused:
        assert_within_rounding(got, in_float64(function, x, w))
    other = x.mT.contiguous().mT
    assert fast(other, w).stride() == function(other, w).stride()


@pytest.mark.parametrize("name", ["SiLU and gate", "tanh GELU", "GELU"])
def test_activations_hold_far_out(name):
    x = torch.tensor([[0, -0.0, 1e-30, 20, -20, 90, -90, 1e4, -1e4, 1e12, -1e12, math.nan]])
    function = PATTERNS[name][0]
    got, want = replayed(function)(x, None), function(x.double(), None)
    torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=1e-6, equal_nan=True)


def written_between(x, w):
    gain = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x.mul_(2) * gain


NEAR_MISSES = {
    "another axis": lambda x, w: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6),
    "another input": lambda x, w: w * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "a part is used": lambda x, w: (x * (g := torch.rsqrt(x.square().mean(-1, True) + 0.1)), g),
    "a write": written_between,
    "another constant": lambda x, w: 0.5 * x * (1.0 + torch.tanh(0.8 * (x + 0.044715 * x**3.0))),
    "float64": lambda x, w: F.silu(x.double()),
    "no items": lambda x, w: F.scaled_dot_product_attention(*[x[None, None, :0]] * 3),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_torchs_ops(name):
    fast, x, w = replayed(function := NEAR_MISSES[name]), torch.randn(4, 8), torch.randn(8)
    assert_same(fast(x.clone(), w), function(x.clone(), w))
    assert fast.hits == [True] and all(op.startswith("aten.") for op in fast.recording.ops)


@st.composite
def masks(draw, shape, dtype):
    kind = draw(st.sampled_from(["none", "causal", "bool", "padding", "float"]))
    sizes = [size if draw(st.booleans()) else 1 for size in shape[:3]]
    if kind in ("none", "causal"):
        return None, kind == "causal"
    if kind == "padding":
        return torch.arange(shape[3]) < torch.randint(shape[3] + 1, [*sizes, 1]), False
    allowed = torch.rand(*sizes, shape[3]) > 0.4
    bias = torch.randn(allowed.shape).to(dtype).where(allowed, -math.inf)
    return restride(draw, allowed if kind == "bool" else bias), False


@given(seeds(), st.data(), DTYPES)
def test_attention_is_torchs(_, data, dtype):
    queries, keys = (data.draw(st.sampled_from([1, 2, 3, 4, 9, 31, 50, 97, 200])) for _ in "qk")
    depth, value_depth = (data.draw(st.sampled_from([1, 5, 16, 64, 80])) for _ in "kv")
    group, scale = data.draw(st.sampled_from([1, 2, 4])), data.draw(st.sampled_from([None, 0.3]))
    shapes = [(4, queries, depth), (4 // group, keys, depth), (4 // group, keys, value_depth)]
    operands = [restride(data.draw, torch.randn(2, *shape).to(dtype)) for shape in shapes]
    mask, is_causal = data.draw(masks((2, 4, queries, keys), dtype))

    def function(q, k, v, mask):
        options = {"is_causal": is_causal, "scale": scale, "enable_gqa": group > 1}
        return F.scaled_dot_product_attention(q, k, v, mask, **options)

    with native.instruction_set(data.draw(st.sampled_from(native.instruction_sets()))):
        got = (fast := replayed(function))(*operands, mask)
    assert got.dim_order() == function(*operands, mask).dim_order() or 1 in got.shape
    assert fast.ops == ["attention"] or not operands[0].is_contiguous()
    if fast.ops == ["attention"]:
        assert_within_rounding(got, in_float64(function, *operands, mask))


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_passes_nan_on_and_takes_the_lowest_float_for_a_mask(queries):
    q, k, v = torch.randn(1, 2, queries, 8), torch.randn(1, 2, 30, 8), torch.randn(1, 2, 30, 8)
    k[0, 0, 3, 0] = math.nan
    mask = torch.full((queries, 30), torch.finfo(torch.float32).min)
    got = ours.attention(q, k, v, mask, False, None, False, True)
    assert got[0, 0].isnan().all()
    torch.testing.assert_close(got[0, 1], v[0, 1].mean(0).expand(queries, -1))


def grow(self, new, cache):
    whole = torch.cat([cache.keys, new], -2)
    cache.keys = whole[:, :, -self.window :]
    return whole.sum(2)


@pytest.mark.parametrize("window", [5, 1000])
def test_a_cache_grows_where_it_lies(window):
    fast, places = Replayed(holding(grow, window=window)), []
    cache, plain = (types.SimpleNamespace(keys=torch.ones(2, 3, 1, 4)) for _ in range(2))
    for step in range(100):
        new = torch.randn(2, 1 + step % 2, 3, 4).transpose(1, 2)
        torch.testing.assert_close(fast(new, cache), fast.module(new, plain))
        assert_same(cache.keys, plain.keys)
        places.append(cache.keys.data_ptr() - cache.keys.storage_offset() * 4)
    assert 1 <= sum(a != b for a, b in itertools.pairwise(places)) <= 6


@pytest.mark.parametrize(
    "fork", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
@pytest.mark.parametrize("keep", [lambda keys: keys, lambda keys: keys[:, :, :-1]])
def test_forks_of_a_cache_do_not_meet(fork, keep):
    fast, cache = (
        Replayed(holding(grow, window=99)),
        types.SimpleNamespace(keys=torch.ones(1, 2, 1, 4)),
    )
    for _ in range(4):
        fast(torch.randn(1, 2, 1, 4), cache)
    held, before = cache.keys, cache.keys.clone()
    cache.keys = keep(cache.keys)
    start, caches = cache.keys.clone(), [cache, fork(cache)]
    for number, each in enumerate(caches):
        fast(torch.full((1, 2, 1, 4), float(number)), each)
    for number, each in enumerate(caches):
        assert_same(each.keys, F.pad(start, (0, 0, 0, 1), value=number))
    assert_same(held, before)


def test_a_cache_that_is_written_to_or_handed_out_is_copied():
    def halve(self, new, cache):
        old, cache.keys = cache.keys, torch.cat([cache.keys, new], 2)
        return old, cache.keys.mul_(0.5)

    fast, new = Replayed(holding(halve)), torch.ones(1, 2, 1, 4)
    caches = [types.SimpleNamespace(keys=new.clone()) for _ in range(2)]
    for _ in range(3):
        assert_same(fast(new, caches[0]), fast.module(new, caches[1]))


def siblings(self, x):
    pairs = self.c(x[:1, :1]) + x[..., :1]  # which has more rows than the product
    return x[..., :1] + self.d(self.a(x) * self.b(x)), self.c(x) + x[..., :1], pairs


MODES = [("static", 8), ("dynamic", 8), ("weight_only", 8), ("weight_only", 4)]


@pytest.mark.filterwarnings("ignore:4-bit weights need")
@pytest.mark.parametrize(("mode", "bits"), MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_merged_linear_layers_give_the_same_bits(mode, bits, dtype):
    sizes = {"a": (300, 40), "b": (300, 40), "c": (300, 530), "d": (40, 7)}
    model = holding(siblings, **{name: torch.nn.Linear(*size) for name, size in sizes.items()})
    gains = torch.rand(300) ** 4 * 10  # uneven, so that the layers are smoothed
    x = (torch.randn(4, 70, 300) * gains).to(dtype)
    quantized = fxq.quantize(model.to(dtype), [x], mode, weight_bits=bits)
    for part in (x, x[:1, :1], x[:2, :1], x[:1, :9]):
        with torch.device("cpu"):  # a mode, under which each layer runs alone
            want = quantized(part)
        assert_same(quantized(part), want)


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("order", [torch.channels_last, torch.contiguous_format])
def test_a_channel_shuffle_keeps_its_layout(groups, order):
    def shuffled(x):
        parts = (x + 1).reshape(len(x), groups, -1, *x.shape[2:])
        return parts.transpose(1, 2).contiguous().reshape(x.shape)

    fast, x = replayed(shuffled), qdata(2, 37 * groups, 5, 3).contiguous(memory_format=order)
    assert_same(got := fast(x), F.channel_shuffle(x + 1, groups))
    assert fast.ops == ["add", "shuffle"] and got.is_contiguous(memory_format=order)
