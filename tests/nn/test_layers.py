"""Every conv and linear that float accepts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from helpers import (
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    calibrated,
    called,
    chain,
    checked,
    conv,
    float_weights,
    int8,
    linear,
    module,
    norm,
    sqnr,
)

DYNAMIC = {"": fxq.default_dynamic_qconfig}


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2},
        {"stride": 3, "dilation": 2, "bias": False},
    ],
)
def test_transposed_convs_fold_their_norms(rank, options):
    layer = getattr(nn, f"ConvTranspose{rank}d")(4, 6, 3, **options)
    model, x = (
        chain(layer, norm(6, getattr(nn, f"BatchNorm{rank}d")), nn.ReLU()),
        batch((4, *[4] * rank)),
    )
    assert called(checked(model, x.shape[1:])) == ["Quantize", "Int8Conv"]
    assert (
        called(fxq.fuse_fx(model))[1:] == ["ReLU"] and sqnr(fxq.fuse_fx(model)(x), model(x)) > 100
    )
    assert_quantized_like(checked(chain(layer), x.shape[1:])[0].weight + 0, layer.weight, floor=35)


def test_a_transposed_conv_told_its_output_size():
    def forward(self, x):
        return self.up(self.down(x), output_size=x.size())

    model = module(forward, down=conv(stride=2), up=nn.ConvTranspose2d(4, 4, 3, 2, 1))
    quantized, odd = checked(model), batch((4, 7, 10))
    assert int8(quantized, "down").output_grid is not None
    assert_quantized_like(quantized(odd), model(odd))


@pytest.mark.parametrize(
    "layer", [conv(padding_mode="reflect"), conv(groups=4), nn.ConvTranspose2d(4, 4, 2, 2)]
)
def test_unbatched_input_and_an_empty_batch(layer):
    model = chain(conv(), nn.SiLU(), layer, nn.MaxPool2d(2), conv())
    quantized, x = checked(model), batch()
    assert_same(quantized(x[0]), quantized(x)[0])
    assert quantized(x[:0]).shape == model(x[:0]).shape
    assert_quantized_like(fxq.quantize(model, list(x))(x), model(x))


@pytest.mark.parametrize("mapping", [None, DYNAMIC])
@pytest.mark.parametrize(
    "function, x_shape, weight_shape",
    [
        (F.linear, (9, 16), (6, 16)),
        (F.conv2d, (3, 4, 8, 8), (6, 4, 3, 3)),
        (F.conv_transpose1d, (3, 4, 8), (4, 6, 3)),
    ],
)
def test_a_weight_that_is_an_input(function, x_shape, weight_shape, mapping):
    model = module(lambda self, x, w, b: function(x, w, bias=b).relu())
    x, bias = torch.randn(x_shape), torch.randn(6)
    example = (x, torch.randn(weight_shape), bias)
    prepared = fxq.prepare_fx(model, mapping or fxq.get_default_qconfig_mapping(), example)
    prepared(*example)
    if mapping and function is not F.linear:
        assert "no dynamic conv" in str(fxq.summary(prepared))
        return
    fast, debug, weight = (
        fxq.convert_fx(prepared),
        fxq.convert_fx(prepared, debug=True),
        torch.empty(weight_shape),
    )
    for size in (1, 300, 0.01):
        weight.normal_(0, size)
        assert_quantized_like(fast(x, weight, bias), model(x, weight, bias))
        assert_same(fast(x, weight, bias), debug(x, weight, bias))


def test_a_weight_made_by_another_layer_stays_float_until_it_is_used():
    def forward(self, x):
        return F.linear(x, self.maker(x[:1].expand(4, -1) + self.offset))

    quantized = checked(
        module(forward, maker=linear(), offset=nn.Parameter(torch.randn(4, 16))), VECTOR
    )
    assert "LiveWeights" in called(quantized) and int8(quantized, "maker").output_grid is None


@pytest.mark.parametrize("noise, expected", [(0, "Int8Linear"), (1e-9, "LiveWeights")])
def test_a_weight_computed_from_parameters_alone_is_quantized_once(noise, expected):
    def forward(self, x):
        weight = self.w.t() - self.w.mean()
        return F.linear(x, weight + noise * torch.randn_like(weight) if noise else weight)

    model, x = module(forward, w=nn.Parameter(torch.randn(16, 5))), batch(VECTOR, 64)
    quantized = fxq.quantize(model, [x])
    assert_quantized_like(quantized(x), model(x))
    assert called(quantized)[-1] == expected and len(float_weights(quantized)) == bool(noise)


def test_dynamic_rows_do_not_depend_on_their_batch():
    functional = module(lambda self, x: F.linear(x, self.w), w=nn.Parameter(torch.randn(4, 16)))
    model, x = (
        chain(linear(), nn.ReLU(), functional),
        batch(VECTOR) * torch.logspace(-1, 6, 8)[:, None],
    )
    quantized = fxq.quantize(model, iter([x[:1]]), mode="dynamic")
    assert called(quantized) == ["Int8Linear"] * 2 and "int8 dynamic" in str(fxq.summary(quantized))
    for row, got in zip(x, quantized(x), strict=True):
        assert_same(quantized(row), got)
        assert_quantized_like(got, model(row))
    x[2, 0] = torch.nan
    assert quantized(x).isnan().any(1).tolist() == [i == 2 for i in range(8)]


def test_static_and_dynamic_layers_mix():
    mapping = fxq.get_default_qconfig_mapping().set_module_name("3", fxq.default_dynamic_qconfig)
    quantized = checked(
        chain(conv(), nn.Flatten(), linear(256), linear(), linear()), mapping=mapping
    )
    assert called(quantized) == [
        "Quantize",
        "Int8Conv",
        "Flatten",
        "Int8Linear",
        "Int8Linear",
        "Quantize",
        "Int8Linear",
    ]
    assert [int8(quantized, i).is_dynamic for i in (2, 3, 4)] == [False, True, False]


def test_the_reference_form_is_float_ops_between_quantize_and_dequantize():
    def forward(self, x):
        h = self.bn(self.a(x)).relu()
        return self.fc(self.up(self.b(h) + h).flatten(1))

    layers = {
        "a": conv(padding_mode="circular"),
        "b": conv(),
        "up": nn.ConvTranspose2d(4, 2, 2, groups=2),
    }
    prepared, x = calibrated(module(forward, bn=norm(), fc=linear(162), **layers)), batch()
    reference = fxq.convert_to_reference_fx(prepared)
    edge, weight = ["Quantize", "Dequantize"], "DequantizeWeight"
    assert called(reference) == [
        *(*edge, "pad", weight, "conv2d", "relu", *edge, weight, "conv2d", *edge, "add", *edge),
        *(weight, "conv_transpose2d", *edge, "flatten", weight, "linear"),
    ]
    assert_quantized_like(reference(x), fxq.convert_fx(prepared)(x), floor=30)
    assert all(t.dim() < 2 for t in reference.parameters())


@pytest.mark.parametrize("mapping", [None, DYNAMIC])
def test_the_reference_form_of_one_layer_differs_only_by_float_rounding(mapping):
    prepared, x = calibrated(chain(linear()), VECTOR, mapping), batch(VECTOR)
    assert sqnr(fxq.convert_to_reference_fx(prepared)(x), fxq.convert_fx(prepared)(x)) > 110


def test_a_reference_1x1_conv_keeps_the_layout_of_float():
    model, x = chain(nn.Conv2d(4, 8, 1)), batch()
    assert fxq.convert_to_reference_fx(calibrated(model))(x).is_contiguous()
