"""Each way to compute a conv, on shapes that reach it, against sums in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fxq
from fxq import _C
from fxq.ops import definitions, native
from helpers import assert_same, calibrated, chain, int8, linear, qdata, qparams, rows_of, seeds

ops = torch.ops.fxq
on_x86 = pytest.mark.skipif("avx2" not in native.instruction_sets(), reason="needs AVX2")


def methods(weight):
    return _C.packed_methods(weight.untyped_storage()._cdata)


def weights(*shape, limit=127):
    return torch.randint(-limit - (limit == 127), limit + 1, shape, dtype=torch.int8)


def check_sums(x, weight, stride=1, padding=0, dilation=1, groups=1, engine="native", zero=77):
    common = (x, qparams(1, zero), weight, torch.ones(len(weight)), None, None, None, None, "none")
    got = ops.conv(*common, engine, [stride] * 2, [padding] * 4, [dilation] * 2, groups, True)
    want = F.conv2d(x.double() - zero, weight.double(), None, stride, padding, dilation, groups)
    assert_same(got, want.float())


@pytest.fixture
def avx2():
    with native.instruction_set("avx2"):
        yield


@on_x86
@settings(max_examples=25)
@given(st.data(), seeds())
def test_winograd_with_every_epilogue(avx2, set_threads, data, seed):
    draw = data.draw
    set_threads(draw(st.integers(1, 3)))
    inputs, outputs = (draw(st.sampled_from([95, 96, 105, 128])) for _ in "io")
    count, image = draw(st.integers(1, 3)), [draw(st.integers(19, 30)) for _ in "yx"]
    padding = [draw(st.integers(0, 2)) for _ in range(4)]
    shape = (count, outputs, image[0] + sum(padding[:2]) - 2, image[1] + sum(padding[2:]) - 2)
    residuals = [(None, None), (qdata(*shape), qparams(0.1, 99)), (torch.randn(shape), None)]
    weight = weights(outputs, inputs, 3, 3)
    arguments = (
        *(qdata(count, inputs, *image), qparams(0.1, draw(st.integers(0, 255)))),
        *(weight, (torch.rand(outputs) + 0.5) / 1e3, torch.randn(outputs)),
        *draw(st.sampled_from(residuals)),
        *(
            draw(st.sampled_from([qparams(0.5, 100), None])),
            draw(st.sampled_from(["none", "relu"])),
        ),
        *("native", [1, 1], padding, [1, 1], 1, True),
    )
    assert_same(ops.conv(*arguments), definitions.conv(*arguments))
    assert methods(weight) == ["winograd"]


@on_x86
@pytest.mark.parametrize(
    ("inputs", "value", "method"),
    [
        (115, 127, "winograd"),
        (116, 127, "direct"),
        (114, -128, "winograd"),
        (115, -128, "direct"),
    ],
)
def test_winograd_is_exact_up_to_its_limit_and_declines_past_it(avx2, inputs, value, method):
    weight = torch.full((96, inputs, 3, 3), value, dtype=torch.int8)
    x = torch.full((1, inputs, 26, 26), 255, dtype=torch.uint8)
    x[:, :, 13:] = qdata(13, 26) // 128 * 255  # which drives the transforms to their extremes
    check_sums(x, weight, zero=0)
    assert methods(weight) == [method]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("limit", [64, 127], ids=["one pass", "past the pair limit"])
@pytest.mark.parametrize(
    ("x", "weight", "stride", "padding", "dilation", "groups"),
    [
        ((2, 64, 30, 30), (40, 64, 1, 1), 1, 0, 1, 1),  # read in place
        ((1, 64, 31, 31), (40, 64, 1, 1), 2, 0, 1, 1),
        ((2, 20, 41, 37), (24, 20, 3, 3), 2, 1, 1, 1),  # from padded lines
        ((1, 3, 70, 66), (64, 3, 7, 7), 2, 3, 1, 1),  # runs of odd length, which split pairs
        ((1, 3, 64, 64), (24, 3, 16, 16), 16, 0, 1, 1),
        ((1, 24, 20, 20), (17, 24, 3, 3), 1, 9, 9, 1),  # from gathered windows
        ((1, 5, 20, 20), (17, 5, 3, 3), 1, 2, 2, 1),
        ((1, 64, 20, 20), (64, 4, 3, 3), 1, 1, 1, 16),  # small groups side by side
        ((1, 600, 3, 3), (900, 600, 1, 1), 1, 0, 1, 1),  # threads divide the weights
    ],
)
def test_direct(x, weight, stride, padding, dilation, groups, limit):
    weight = weights(*weight, limit=limit)
    check_sums(qdata(*x), weight, stride, padding, dilation, groups)
    assert methods(weight) == ["direct"]


@pytest.mark.parametrize("loud", [0, 0.002, 0.02, 0.5])
@pytest.mark.parametrize(("inputs", "kernel"), [(64, 1), (40, 1), (520, 1), (16, 3), (48, 5)])
def test_activations_that_nearly_fill_int16(set_threads, inputs, kernel, loud):
    """AVX2 adds up four products in int16 wherever the activations are small enough."""
    set_threads(3)
    x = torch.full((2, inputs, 23, 21), 127, dtype=torch.uint8)
    x = torch.where(torch.rand(x.shape) < loud, qdata(*x.shape) | 128, x)
    weight = torch.full((40, inputs, kernel, kernel), 64, dtype=torch.int8)
    weight[::2] *= -1
    check_sums(x, weight, stride=1 + kernel // 3, padding=kernel // 2, zero=0)
    assert methods(weight) == ["direct"]


@pytest.mark.parametrize("engine", fxq.engines())
@pytest.mark.parametrize("groups", [1, 3, 9])
@pytest.mark.parametrize(
    ("side", "stride", "padding", "dilation", "parts"),
    [
        (1, 1, 1, 1, 1),
        (33, 1, 36, 36, 1),
        (33, 1, 24, 24, 9),
        (60, 2, 45, 41, 25),
        (9, 1, 16, 1, 1),
    ],
)
def test_taps_on_padding_are_left_out(engine, groups, side, stride, padding, dilation, parts):
    weight = weights(9, 9 // groups, 3, 3)
    check_sums(qdata(2, 9, side, side), weight, stride, padding, dilation, groups, engine)
    assert len(methods(weight)) == parts


@given(st.data(), seeds())
def test_convs_that_are_mostly_padding(data, seed):
    draw = data.draw
    side, kernel, stride, dilation = (draw(st.integers(1, most)) for most in (20, 4, 3, 20))
    padding = (kernel - 1) * dilation // 2 + draw(st.integers(1, 12))
    check_sums(
        qdata(9, 3, side, side + 1), weights(5, 3, kernel, kernel), stride, padding, dilation
    )


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("x", "kernel", "stride", "dilation"),
    [
        ((2, 32, 60, 150), (3, 3), 1, 1),
        ((1, 96, 57, 57), (3, 3), 2, 1),
        ((3, 1000, 7, 7), (3, 3), 1, 1),
        ((1, 43, 15, 15), (3, 3), 1, 1),
        ((1, 72, 29, 29), (5, 5), 2, 1),
        ((1, 40, 33, 33), (5, 5), 1, 4),
        ((1, 24, 20, 20), (7, 7), 1, 1),
        ((1, 24, 1, 3000), (1, 31), 1, 1),
    ],
)
def test_depthwise(x, kernel, stride, dilation):
    weight = weights(x[1], 1, *kernel)
    padding = kernel[0] // 2 * dilation
    check_sums(qdata(*x), weight, stride, padding, dilation, groups=x[1])
    assert methods(weight) in (["depthwise"], ["slide"])


@on_x86
@settings(max_examples=150)
@given(st.data(), seeds())
def test_slide(avx2, set_threads, data, seed):
    draw = data.draw
    set_threads(draw(st.integers(1, 3)))
    channels, side = (
        draw(st.sampled_from([16, 17, 24, 32, 72, 1000])),
        draw(st.sampled_from([3, 5, 7])),
    )
    stride, dilation = ([draw(st.integers(1, most)) for _ in "yx"] for most in (2, 3))
    image = [(side - 1) * d + draw(st.integers(1, 14)) for d in dilation]
    padding = [draw(st.integers(0, 3)) for _ in range(4)]
    weight, x = weights(channels, 1, side, side), qdata(draw(st.integers(1, 2)), channels, *image)
    arguments = (
        *(x, qparams(0.1, draw(st.integers(0, 255))), weight, (torch.rand(channels) + 0.5) / 300),
        *(torch.randn(channels), None, None, qparams(0.05 * side, 100)),
        *(draw(st.sampled_from(["none", "relu6"])), "", stride, padding, dilation, channels, True),
    )
    assert_same(ops.conv(*arguments), definitions.conv(*arguments))
    assert methods(weight) == ["slide"]


@pytest.mark.skipif("fbgemm" not in fxq.engines(), reason="needs FBGEMM")
@pytest.mark.parametrize("limit", [64, 127])
def test_fbgemm_takes_dense_layers_from_narrower_kernels(limit):
    dense, thin = weights(100, 40, 3, 3, limit=limit), weights(4, 40, 3, 3, limit=limit)
    with native.instruction_set("portable"):
        for weight in (dense, thin):
            check_sums(qdata(2, 40, 15, 15), weight, padding=1, engine="fbgemm")
    assert (methods(dense), methods(thin)) == (["tiled"], ["direct"])


@on_x86
def test_a_changed_weight_drops_all_its_packed_forms(avx2):
    weight = weights(96, 96, 3, 3)
    for side in (3, 30):
        check_sums(qdata(1, 96, side, side), weight)
    assert methods(weight) == ["direct", "winograd"]
    check_sums(qdata(1, 96, 3, 3), weight.neg_())
    assert methods(weight) == ["direct"]


@pytest.mark.parametrize("engine", fxq.engines())
@pytest.mark.parametrize("name", native.instruction_sets())
def test_the_summary_names_the_kernels_that_run(engine, name):
    quantized = fxq.convert_fx(calibrated(chain(linear(64, 64)), (64,)), engine=engine)
    with native.instruction_set(name):
        quantized(torch.randn(9, 64))
        said = rows_of(fxq.summary(quantized))[1].split()[4]
    (method,) = _C.packed_methods(int8(quantized, 0).weight_int8.untyped_storage()._cdata)
    assert said == ("native" if method == "direct" else engine)
