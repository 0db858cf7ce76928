"""Values that get a range for each channel, and frozen batch norms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import fxq
from fxq.capture import adapters
from helpers import (
    PER_TENSOR,
    assert_same,
    batch,
    calibrated,
    called,
    chain,
    checked,
    conv,
    int8,
    module,
    norm,
    sqnr,
)
from shippable import uneven_block

ACTIVATIONS = pytest.mark.parametrize(
    "activation", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.GELU, nn.Identity]
)


@ACTIVATIONS
def test_uneven_channels_survive_a_depthwise_conv(activation):
    model, x = uneven_block(activation), batch()
    quantized = checked(model, floor=32)
    assert called(quantized) == [
        "Quantize",
        *["Int8Conv"] * 2,
        "Int8AdaptiveAvgPool",
        *["Int8Conv"] * 2,
        "Int8Gate",
        "Int8Conv",
    ]
    assert_same(torch.jit.script(quantized)(x), quantized(x))
    assert sqnr(fxq.convert_to_reference_fx(calibrated(model))(x), model(x)) > 32


def test_one_range_is_obeyed_and_convert_names_the_layer_that_it_starves():
    with pytest.warns(fxq.FxqWarning, match=r"so many levels: '2' \(\d"):
        model = uneven_block()
        model[0].weight.data[0] *= 10
        quantized = fxq.convert_fx(calibrated(model, mapping={"": PER_TENSOR}))
    assert int8(quantized, "2").input_grid.shape == (4,)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_training_simulates_them(activation):
    model, x = uneven_block(activation), batch(size=32)
    prepared = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (x,))
    prepared.train()(x).sum().backward()
    with torch.no_grad():
        got = fxq.convert_fx(prepared)(x)
        assert sqnr(got, prepared.eval()(x)) > 45 and sqnr(got, model(x)) > 32


@pytest.mark.filterwarnings("ignore:A few large values")  # of `excite`, which ignores its input
def test_a_gate_near_zero_on_a_loud_channel():
    def forward(self, x):
        x = F.hardswish(self.first(x))
        return self.last(x * F.hardsigmoid(self.excite(x.mean((2, 3), keepdim=True))))

    model = module(forward, first=conv(), excite=nn.Conv2d(4, 4, 1), last=conv())
    model.first.weight.data[0] *= 100
    model.excite.weight.data *= 1e-4
    model.excite.bias.data[0] = -2.94
    checked(model, floor=30)


def test_a_gated_value_that_float_code_reads_keeps_its_activation():
    def forward(self, x):
        x = F.silu(self.first(x))
        return x * self.excite(x.mean((2, 3), keepdim=True)).sigmoid()

    assert "silu" in called(checked(module(forward, first=conv(), excite=nn.Conv2d(4, 4, 1))))


def test_zero_padding_before_a_depthwise_conv():
    block = uneven_block()
    checked(chain(*block[:2], nn.ZeroPad2d((0, 1, 0, 1)), block[2]), floor=32)


def frozen(cls):
    layer = cls(4)
    layer.load_state_dict(norm().state_dict())
    return layer


@pytest.mark.parametrize("cls", [FrozenBatchNorm2d, DetrFrozenBatchNorm2d])
def test_a_frozen_norm_is_folded_unless_it_has_no_adapter(cls, monkeypatch):
    model, x = chain(conv(), frozen(cls), nn.ReLU(), conv()), batch()
    assert called(checked(model)) == ["Quantize", "Int8Conv", "Int8Conv"]
    trained = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (x,))
    assert sqnr(trained.train()(x), model(x)) > 30
    assert called(fxq.convert_fx(trained)) == ["Quantize", "Int8Conv", "Int8Conv"]
    monkeypatch.setattr(adapters, "_adapters", {})
    fxq.register_adapter(cls, None)
    assert called(checked(model)).count("Quantize") == 2


def test_a_module_that_only_looks_like_a_frozen_norm():
    class Leaky(FrozenBatchNorm2d):
        def forward(self, x):
            return F.leaky_relu(super().forward(x))

    checked(chain(conv(), frozen(Leaky), conv()))
