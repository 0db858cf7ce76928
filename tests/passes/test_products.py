"""Linear layers that are written as matrix products, with the weight's inputs first."""

import pickle

import pytest
import torch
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
    float_weights,
    linear,
    module,
    norm,
    sqnr,
)

SPELLINGS = [
    lambda self, x: x @ self.weight,
    lambda self, x: torch.matmul(x, self.weight),
    lambda self, x: x.mm(self.weight),
    lambda self, x: torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight),
]


def product(forward=SPELLINGS[-1], outputs=16, **state):
    own = {"weight": torch.randn(16, outputs) / 4, "bias": torch.randn(outputs)}
    return module(forward, **{name: nn.Parameter(value) for name, value in own.items()} | state)


@pytest.mark.parametrize("forward", SPELLINGS)
@pytest.mark.parametrize("qconfig", [fxq.default_qconfig, fxq.default_dynamic_qconfig])
def test_each_spelling_runs_in_int8(forward, qconfig):
    model = chain(product(forward), nn.ReLU(), product(forward, 5))
    quantized, x = checked(model, VECTOR, {"": qconfig}), batch(VECTOR)
    assert called(quantized).count("Int8Linear") == 2 and "ReLU" not in called(quantized)
    assert fxq.summary(quantized).int8_mac_fraction == 1 and not float_weights(quantized)
    assert_quantized_like(quantized[2].weight, model[2].weight)
    assert_same(torch.jit.script(quantized)(x), quantized(x))


def test_python_code_still_reads_the_weight_as_it_was_stored():
    model, x = chain(product(), product(outputs=5)), batch(VECTOR, 64)
    model.generate = None
    quantized = fxq.quantize(model, [x])
    assert_quantized_like(quantized(x), model(x))
    for before, after in zip(model, quantized, strict=True):
        assert "weight" not in dict(after.named_parameters())
        assert_quantized_like(after.weight, before.weight)


def test_reference_and_trained_forms():
    model, x = chain(product(), norm(16, nn.BatchNorm1d), product(outputs=5)), batch(VECTOR, 64)
    assert_quantized_like(fxq.convert_to_reference_fx(calibrated(model, VECTOR))(x), model(x), 18)
    prepared = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (x,))
    prepared.train()(x).square().sum().backward()
    assert prepared[0].weight.grad.any()
    assert sqnr(fxq.convert_fx(pickle.loads(pickle.dumps(prepared)))(x), prepared.eval()(x)) > 60


@pytest.mark.parametrize(
    "layer",
    [
        product(weight=nn.Buffer(torch.randn(16, 16))),
        product(bias=nn.Parameter(torch.randn(1))),
        product(lambda self, x: torch.addmm(self.bias, x, self.weight, alpha=2)),
        product(lambda self, x: torch.addmm(x, x, self.weight)),
        product(lambda self, x: x + (self.weight @ self.weight)[0]),
    ],
)
def test_other_products_stay_in_float(layer):
    with pytest.warns(fxq.FxqWarning, match="Only"):
        assert called(checked(chain(layer, linear()), VECTOR)).count("Int8Linear") == 1


@pytest.mark.parametrize(
    "flip", [lambda w: w.T, lambda w: w.mT, torch.t, lambda w: w.t(), lambda w: w.transpose(-1, 0)]
)
def test_a_product_with_a_transposed_weight(flip):
    layer = product(lambda self, x: x @ flip(self.weight), weight=nn.Parameter(torch.randn(5, 16)))
    quantized = checked(layer, VECTOR)
    assert called(quantized) == ["Quantize", "Int8Linear"] and not float_weights(quantized)
