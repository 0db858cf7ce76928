import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from fxq.nn.quantized.resampling import Int8Upsample
from fxq.ops import definitions
from helpers import SIZES, any_qparams, assert_same, qdata, qparams, restride, seeds

pytestmark = pytest.mark.usefixtures("instruction_set")
ops = torch.ops.fxq


@st.composite
def images(draw):
    draw(seeds())
    rank = draw(st.integers(1, 3))
    lead = draw(st.sampled_from([(), (1,), (3,)]))
    sizes = [draw(st.integers(4, 9)) for _ in range(rank)]
    return restride(draw, qdata(*lead, draw(st.sampled_from(SIZES)), *sizes)), rank


def window(draw, rank):
    kernel = [draw(st.integers(1, 4)) for _ in range(rank)]
    stride = [draw(st.integers(1, 3)) for _ in range(rank)]
    return kernel, stride, [draw(st.integers(0, k // 2)) for k in kernel]


def assert_rounds(got, want, onto):
    """`got` is the nearest integer to the float op's result."""
    exact = (want / onto[0] + onto[1]).clamp(onto[2], onto[3])
    assert got.shape == want.shape and (got - exact).abs().max() <= 0.501


@given(st.data(), images(), st.booleans())
def test_max_pool(data, image, ceil_mode):
    x, rank = image
    kernel, stride, padding = window(data.draw, rank)
    dilation = [data.draw(st.integers(1, 2)) for _ in range(rank)]
    axes = zip(x.shape[-rank:], kernel, padding, dilation, strict=True)
    assume(all(n + 2 * p > (k - 1) * d for n, k, p, d in axes))
    arguments = (kernel, stride, padding, dilation, ceil_mode)
    floats = x.float().contiguous()  # torch's own op rejects some strides
    want = getattr(F, f"max_pool{rank}d")(floats, *arguments).clamp(min=0).byte()
    assert_same(ops.max_pool(x, *arguments), want)
    assert_same(definitions.max_pool(x, *arguments), want)


@given(st.data(), images(), any_qparams(), any_qparams(), st.booleans(), st.booleans())
def test_avg_pool(data, image, source, onto, ceil_mode, count_padding):
    x, rank = image
    divisor = data.draw(st.sampled_from([None, None, 5])) if rank > 1 else None
    arguments = (*window(data.draw, rank), ceil_mode, count_padding)
    got = ops.avg_pool(x, source, onto, *arguments, divisor)
    assert_same(got, definitions.avg_pool(x, source, onto, *arguments, divisor))
    real = definitions.dequantize(x, source).double()
    assert_rounds(
        got, getattr(F, f"avg_pool{rank}d")(real, *arguments, *[divisor][: rank - 1]), onto
    )


@given(st.data(), images(), any_qparams(), any_qparams())
def test_adaptive_pools(data, image, source, onto):
    x, rank = image
    size = [data.draw(st.sampled_from([1, 1, 2, 3, 11])) for _ in range(rank)]
    largest = getattr(F, f"adaptive_max_pool{rank}d")(x.float().contiguous(), size).byte()
    assert_same(ops.adaptive_max_pool(x, size), largest)
    assert_same(definitions.adaptive_max_pool(x, size), largest)
    got = ops.adaptive_avg_pool(x, source, onto, size)
    assert_same(got, definitions.adaptive_avg_pool(x, source, onto, size))
    real = definitions.dequantize(x, source).double()
    assert_rounds(got, getattr(F, f"adaptive_avg_pool{rank}d")(real, size), onto)


def test_threaded_and_empty():
    x, arguments = qdata(3, 40, 70, 61), ([3, 3], [2, 2], [1, 1], [1, 1], False)
    assert_same(ops.max_pool(x, *arguments), F.max_pool2d(x.float(), 3, 2, 1).byte())
    assert ops.max_pool(x[:0], *arguments).shape == (0, 40, 35, 31)
    assert ops.adaptive_avg_pool(x[:0], qparams(1, 0), qparams(1, 0), [1, 1]).shape == (0, 40, 1, 1)


@given(st.data(), images(), st.booleans(), st.sampled_from([None, 2, 0.5, 1.7]), st.booleans())
def test_linear_upsampling(data, image, align_corners, factor, recompute):
    x, rank = image
    x = x if x.dim() == rank + 2 else x[None]
    size = None if factor else [data.draw(st.integers(1, 12)) for _ in range(rank)]
    options = {
        "scale_factor": factor,
        "align_corners": align_corners,
        "recompute_scale_factor": recompute and bool(factor),
    }
    got = Int8Upsample(options, rank, debug=False)(x, size)
    assert_same(got, Int8Upsample(options, rank, debug=True)(x, size))
    mode = ["linear", "bilinear", "trilinear"][rank - 1]
    assert_rounds(got, F.interpolate(x.double(), size, mode=mode, **options), qparams(1, 0))
