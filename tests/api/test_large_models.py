"""In-place conversion, and calibration that streams. Memory itself is measured in bench/."""

import copy
import gc
import math
import weakref

import pytest
from torch import nn

import fxq
from fxq.passes.convert import builders
from helpers import VECTOR, assert_same, batch, chain, in_python, linear, module, prepare, small_cnn

MODES = pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])


def stack():
    return chain(*(layer for _ in range(6) for layer in (linear(), nn.GELU())))


def blocks():
    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x

    return in_python(module(forward, blocks=nn.ModuleList([stack(), stack()])))


@MODES
@pytest.mark.parametrize("build", [stack, blocks])
def test_in_place_gives_the_same_model(mode, build):
    model, batches = build(), [batch(VECTOR) for _ in range(3)]
    copied, children = fxq.quantize(model, batches, mode), list(model.children())
    assert fxq.quantize(model, batches, mode, inplace=True) is model
    assert list(model.children()) == children
    assert_same(model(batches[0]), copied(batches[0]))
    assert all(parameter.dim() == 1 for parameter in model.parameters())
    with pytest.raises(fxq.CaptureError, match="already"):
        fxq.quantize(model, batches, mode, inplace=True)


def test_in_place_folds_norms():
    model, x = small_cnn(), batch()
    want = fxq.quantize(model, [x])(x)
    assert_same(fxq.quantize(model, [x], inplace=True)(x), want)


@MODES
@pytest.mark.parametrize("build", [stack, blocks])
def test_each_float_weight_is_freed_before_the_next_is_rounded(monkeypatch, mode, build):
    model, rounded_weights, alive = build(), builders.rounded_weights, []
    weights = [weakref.ref(p.untyped_storage()) for p in model.parameters() if p.dim() == 2]

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return rounded_weights(*arguments)

    monkeypatch.setattr(builders, "rounded_weights", counting)
    gc.disable()
    try:
        fxq.quantize(model, [batch(VECTOR)], mode, inplace=True)
    finally:
        gc.enable()
    assert alive == list(range(len(weights), 0, -1)) and not any(weight() for weight in weights)


def spoiled(model):
    model[-1].weight.data[0, 0] = math.inf


@pytest.mark.parametrize(
    "batches, spoil, error",
    [
        ([batch((3,))], None, fxq.CaptureError),
        ([batch((5, 16)), batch((5, 3))], None, RuntimeError),
        ([batch((5, 16)) * math.nan], None, fxq.CalibrationError),
        ([batch((5, 16))], spoiled, fxq.CalibrationError),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(batches, spoil, error):
    normed = nn.utils.parametrizations.weight_norm(linear())
    encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0)
    model, x = nn.Sequential(normed, encoder, linear()).train(), batch((5, 16))
    if spoil:
        spoil(model)
    before, state, want = repr(model), copy.deepcopy(model.state_dict()), model(x)
    with pytest.raises(error):
        fxq.quantize(model, batches, inplace=True)
    assert repr(model) == before and all(
        m.training and "forward" not in vars(m) for m in model.modules()
    )
    assert_same(model.state_dict(), state)
    assert_same(model(x), want)
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_calibration_holds_no_batches_and_no_activations():
    prepared, earlier, sizes = prepare(in_python(small_cnn())), [], set()

    def batches():
        for size in range(1, 12):
            # The first is kept as the example, and the latest may be in a loop's variable.
            assert not any(reference() for reference in earlier[1:-1])
            sizes.add(sum(tensor.numel() for tensor in prepared.buffers()))
            x = batch(size=size) * size
            earlier.append(weakref.ref(x))
            yield x

    fxq.calibrate(prepared, batches())
    assert len(sizes) == 1
