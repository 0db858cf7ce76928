"""A batch norm before a conv is fused into the quantize step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from helpers import (
    assert_quantized_like,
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
    own_class,
    sqnr,
)


def dense_block(between=lambda self, x: F.relu(self.norm(x))):
    def forward(self, x):
        y = F.max_pool2d(self.first(x), 2)
        return self.last(between(self, torch.cat([y, self.grow(F.relu(self.inner(y)))], 1)))

    layers = {"first": conv(), "inner": norm(), "grow": conv(4, 5), "norm": norm(9)}
    return module(forward, **layers, last=conv(9))


def test_a_dense_block():
    quantized = checked(dense_block())
    assert called(quantized)[1:] == ["Int8Conv", "max_pool2d", *["NormQuantize", "Int8Conv"] * 2]
    layouts = [int8(quantized, name).channels_last for name in ("first", "grow", "last")]
    assert layouts == [True, True, False] and quantized(batch()).is_contiguous()


def test_nothing_more_is_rounded_than_with_the_norm_in_float():
    prepared, x = calibrated(dense_block()), batch()
    assert sqnr(fxq.convert_fx(prepared)(x), fxq.convert_to_reference_fx(prepared)(x)) > 50


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("activation", [nn.Identity, nn.ReLU6, lambda: nn.ReLU(inplace=True)])
def test_each_rank_and_activation(rank, activation):
    first = norm(4, getattr(nn, f"BatchNorm{rank}d"))
    first.weight.data *= 4
    model = chain(first, activation(), getattr(nn, f"Conv{rank}d")(4, 4, 3))
    assert called(checked(model, (4, *[5] * rank))) == ["NormQuantize", "Int8Conv"]


def test_a_residual_stream_may_change_layout_but_an_output_may_not():
    def forward(self, x):
        x = self.first(x)
        return x + self.last(F.relu(self.norm(x)))

    def shows(self, x):
        x = self.first(x)
        return self.last(self.norm(x)), x.view(len(x), -1)

    layers = {"first": conv(), "norm": norm(), "last": conv()}
    quantized = checked(module(forward, **layers))
    assert int8(quantized, "first").channels_last and quantized(batch()).is_contiguous()
    quantized = checked(module(shows, **layers))
    assert "NormQuantize" in called(quantized) and not int8(quantized, "first").channels_last


def test_a_part_that_changes_after_the_cat_is_read_before():
    def forward(self, x):
        y = x * 2
        joined = torch.cat([x, y], 1)
        y.add_(5)
        return self.last(self.norm(joined)), self.other(y)

    assert "cat" not in called(checked(module(forward, norm=norm(8), last=conv(8), other=conv())))


def read_twice(self, x):
    y = self.norm(x)
    return self.last(y) + y


@pytest.mark.parametrize("why", ["excluded", "read twice", "float64", "hooked"])
def test_other_norms_stay_as_they_are(why):
    forward = read_twice if why == "read twice" else lambda self, x: self.last(self.norm(x))
    model, x = module(forward, norm=norm(), last=conv()), batch(size=64)
    mapping = fxq.get_default_qconfig_mapping()
    if why == "excluded":
        mapping.set_module_name("norm", None)
    elif why == "hooked":
        model.norm.register_forward_hook(lambda module, inputs, y: y * 2)
    elif why == "float64":
        model, x = model.double(), x.double()
    prepared = fxq.prepare_fx(model, mapping, (x,))
    prepared(x)
    quantized = fxq.convert_fx(prepared)
    assert not any(type(m).__name__ == "NormQuantize" for m in quantized.modules())
    with torch.no_grad():
        assert_quantized_like(quantized(x), model(x))


def test_a_model_that_keeps_its_class():
    quantized = checked(own_class(dense_block()))
    assert sum(type(m).__name__ == "NormQuantize" for m in quantized.modules()) == 2


def test_after_training():
    x = batch(size=32)
    prepared = fxq.prepare_qat_fx(dense_block(), fxq.get_default_qat_qconfig_mapping(), (x,))
    for _ in range(3):
        prepared.train()(x)
    prepared.apply(fxq.disable_observer).eval()
    quantized = fxq.convert_fx(prepared)
    assert called(quantized).count("NormQuantize") == 2
    assert sqnr(quantized(x), prepared(x)) > 40
    assert_same(torch.jit.script(quantized)(x), quantized(x))


def test_under_autocast():
    def forward(self, x):
        return self.last(F.relu(self.norm(x @ x)))

    prepared, x = calibrated(module(forward, norm=norm(), last=conv())), batch()
    quantized = fxq.convert_fx(prepared)
    assert "NormQuantize" in called(quantized)
    with torch.autocast("cpu"):
        assert_same(quantized(x), fxq.convert_fx(prepared, debug=True)(x))
