"""The default mode, on models whose bad layers are known."""

import copy
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import fxq
from helpers import (
    VECTOR,
    assert_same,
    batch,
    chain,
    conv,
    int8,
    linear,
    module,
    reloaded,
    small_cnn,
    sqnr,
)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


class Spike(nn.Module):
    """It makes a few rows large, as a transformer's first token is."""

    def forward(self, x):
        return x * (1 + 3000 * (x[:, :1] > 0.9))


def spiked():
    return chain(nn.Identity(), Spike(), nn.Linear(16, 16, bias=False), nn.LayerNorm(16), linear())


def modes(model):
    layers = fxq.summary(model)._layers
    return {layer.path: "float" if layer.reason else layer.mode.value for layer in layers}


def error(got, want):
    return 10 ** (-sqnr(got, want) / 20)


def test_a_model_that_needs_no_change_is_static():
    model, x = small_cnn(), batch(size=64)
    quantized, static = fxq.quantize(model, [x]), fxq.quantize(model, [x], "static")
    assert set(modes(quantized).values()) == {"static"}
    assert_same(int8(quantized, "0").input_grid, int8(static, "0").input_grid)
    summary = fxq.summary(quantized)
    assert summary.output_error == pytest.approx(error(quantized(x), model(x)), rel=0.5)
    assert "on held-out data" in str(summary)
    assert "on calibration data" in str(fxq.summary(fxq.quantize(model, [x[:4]])))


@pytest.mark.parametrize(
    "options",
    [{}, {"inplace": True}, {"forward": lambda model, x: model(x).argmax(1).tolist()}],
    ids=["plain", "inplace", "forward"],
)
def test_only_the_bad_layer_gets_a_slower_mode(options):
    model, x = spiked(), batch(VECTOR, 512)
    given = copy.deepcopy(model)
    quantized = fxq.quantize(given, iter(x.split(32)), **options)
    assert modes(quantized) == {"2": "dynamic", "4": "static"}
    assert error(quantized(x), model(x)) < 0.03 and (quantized is given) == ("inplace" in options)
    for summary in map(fxq.summary, (quantized, reloaded(quantized, model))):
        assert "static would give the result an error of about" in str(summary)
        assert summary.output_error < 0.03


def test_a_named_mode_is_obeyed_and_warns_with_the_figure():
    with pytest.warns(fxq.FxqWarning, match=r"result is off by \d+%"):
        quantized = fxq.quantize(spiked(), [batch(VECTOR, 512)], "static")
    assert set(modes(quantized).values()) == {"static"}


def test_layers_are_judged_by_their_effect_on_the_result():
    model = module(lambda self, x: 1e-4 * self.idle(x) + self.busy(x), idle=spiked(), busy=spiked())
    found = modes(fxq.quantize(model, [batch(VECTOR, 512)]))
    assert [path for path, mode in found.items() if mode != "static"] == ["busy.2"]


@dataclass
class Result:
    large: torch.Tensor
    rest: dict


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: Result(1e6 * x, {"small": [y, None]}),
        lambda x, y: y - 500,
        lambda x, y: y.argmax(1),
        lambda x, y: y.numpy(),
        lambda x, y: y.tolist(),
    ],
    ids=["nested", "offset logits", "classes", "array", "list"],
)
def test_any_output_is_measured(wrap):
    model = module(lambda self, x: wrap(x, self.net(x)), net=spiked())
    assert modes(fxq.quantize(model, [batch(VECTOR, 512)]))["net.2"] == "dynamic"


def test_a_small_conv_goes_to_float_as_a_last_resort():
    model, x = (
        chain(Spike(), nn.Conv2d(4, 4, 1, bias=False), nn.Tanh(), conv(4, 64)),
        batch(size=32),
    )
    quantized = fxq.quantize(model, [x])
    assert (
        modes(quantized) == {"1": "float", "3": "static"} and error(quantized(x), model(x)) < 0.03
    )
    assert 0.95 < fxq.summary(quantized).int8_mac_fraction < 1


@pytest.mark.parametrize("inplace", [False, True])
def test_a_ruined_result_raises_with_the_best_model(inplace):
    model, x = module(lambda self, x: (1e4 * self.a(x)).sin(), a=conv()), batch(size=32)
    want = model(x)
    with pytest.raises(fxq.AccuracyError, match=r"off by \d+%") as caught:
        fxq.quantize(model, [x], inplace=inplace)
    assert fxq.summary(caught.value.best).int8_mac_fraction == 1
    assert caught.value.best(x).shape == want.shape
    assert_same(model(x), want)


def test_a_deep_network_that_amplifies_any_rounding_only_warns():
    layers = [nn.Linear(32, 32, bias=False) for _ in range(20)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=1)
    model = chain(*(part for layer in layers for part in (layer, nn.Tanh())))
    with pytest.warns(fxq.FxqWarning, match="amplifies any rounding"):
        assert fxq.summary(fxq.quantize(model, [batch((32,), 256)])).int8_mac_fraction > 0.9


def test_a_model_that_draws_noise_is_not_taken_for_ruined():
    model = module(lambda self, x: self.fc(x) + torch.randn_like(x), fc=linear())
    assert fxq.summary(fxq.quantize(model, [batch(VECTOR, 64)])).output_error < 0.02


def test_four_bits_mean_weight_only_and_ask_for_enough_data():
    model = chain(linear(64, 64))
    assert "int4 weight-only" in str(
        fxq.summary(fxq.quantize(model, [batch((64,), 64)], weight_bits=4))
    )
    for rows, count in ((100, 1), (2048, 0)):
        with warnings.catch_warnings(record=True, action="always") as caught:
            fxq.quantize(model, [batch((64,), rows)], weight_bits=4)
        assert sum("need about 8,192" in str(w.message) for w in caught) == count


def test_a_detectors_boxes_may_come_in_another_order():
    def forward(self, x):
        found = self.head(x.flatten(0, 1))
        return found[(1e-3 * found[:, 0] + 1).topk(len(found) - 2).indices]

    quantized = fxq.quantize(module(forward, head=linear(16, 5)), [batch((200, 16), 16)])
    assert modes(quantized) == {"head": "static"} and fxq.summary(quantized).output_error < 0.04


def test_rows_that_are_constant_are_not_taken_for_logits():
    model = module(lambda self, x: self.fc(x)[:, :1].expand(-1, 7) / 3, fc=linear())
    assert fxq.summary(fxq.quantize(model, [batch(VECTOR, 256)])).output_error < 0.04


def test_noise_that_cannot_be_repeated_leaves_the_error_unknown():
    def forward(self, x):
        return self.fc(x) + torch.from_numpy(np.random.default_rng().normal(size=(len(x), 16)))

    with pytest.warns(fxq.FxqWarning, match="changes from run to run"):
        quantized = fxq.quantize(module(forward, fc=linear()), [batch(VECTOR, 64)])
    assert modes(quantized) == {"fc": "static"} and fxq.summary(quantized).output_error is None


def test_a_regressor_is_judged_against_its_spread():
    model, x = chain(linear(16, 1)), batch(VECTOR, 512)
    x[:, 0] += 300
    quantized = fxq.quantize(model, [x], smooth=False)
    assert (quantized(x) - model(x)).std() < 0.1 * model(x).std()


def test_many_batches_leave_a_sample_beside_those_held_out():
    model, x = chain(linear()), torch.randn(1024, 16)
    assert sqnr(fxq.quantize(model, list(x.split(4)))(x), model(x)) > 30
