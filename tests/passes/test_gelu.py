"""A GELU after a dynamic linear layer runs in that layer's epilogue."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from fxq.ops import definitions
from helpers import VECTOR, batch, calibrated, called, chain, checked, linear, module, sqnr


def dynamic():
    return fxq.QConfigMapping().set_global(fxq.default_dynamic_qconfig)


def feed_forward(between, **modules):
    def forward(self, x):
        return self.down(between(self, self.up(x)))

    return module(forward, up=linear(), down=linear(), **modules)


def test_the_fit_is_within_a_millionth():
    x = torch.cat([torch.linspace(-12, 12, 1_000_001), torch.tensor([-3e38, -1e4, 1e4, 1e38])])
    true = x.double() * torch.special.ndtr(x.double())
    assert ((definitions.gelu(x) - true).abs() / true.clamp(min=1)).max() < 1e-6
    assert definitions.gelu(torch.tensor(float("nan"))).isnan()


@pytest.mark.parametrize(
    "between",
    [
        lambda self, x: self.gelu(x),
        lambda self, x: F.gelu(x),
        lambda self, x: F.gelu(input=x, approximate="none"),
    ],
)
def test_each_spelling_is_fused(between):
    quantized = checked(feed_forward(between, gelu=nn.GELU()), VECTOR, dynamic())
    assert called(quantized) == ["Int8Linear"] * 2
    assert str(fxq.summary(quantized)).count("linear+gelu ") == 1


def test_it_gives_what_torchs_gelu_would():
    prepared, x = calibrated(chain(linear(), nn.GELU()), VECTOR, dynamic()), batch(VECTOR)
    assert sqnr(fxq.convert_fx(prepared)(x), fxq.convert_to_reference_fx(prepared)(x)) > 100


@pytest.mark.parametrize(
    ("between", "left"),
    [
        (lambda self, x: F.gelu(x, approximate="tanh"), "gelu"),
        (lambda self, x: self.tanh_form(x), "GELU"),
        (lambda self, x: F.gelu(x) * x, "gelu"),
        (lambda self, x: F.gelu(F.relu(x)), "gelu"),
        (lambda self, x: F.gelu(F.gelu(x)), "gelu"),
        (lambda self, x: self.excluded(x), "GELU"),
    ],
)
def test_what_would_differ_is_left(between, left):
    model = feed_forward(between, tanh_form=nn.GELU("tanh"), excluded=nn.GELU())
    mapping = dynamic().set_module_name("excluded", None)
    assert called(checked(model, VECTOR, mapping)).count(left) == 1


def test_compare_sees_the_layers_own_product():
    model, x = chain(linear(), nn.GELU(), linear()), batch(VECTOR, 64)
    twin = chain(model[0], nn.GELU("tanh"), model[2])
    fused, apart = (
        fxq.compare(m, fxq.quantize(m, [x], "dynamic"), [x]).layers[0] for m in (model, twin)
    )
    assert 0 < fused.error == apart.error
