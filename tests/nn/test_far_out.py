"""Input far outside calibration gives a right result or an error, and ordinary input neither."""

import math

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
    chain,
    in_python,
    linear,
    module,
    reloaded,
    small_cnn,
    sqnr,
)
from shippable import CASES, EveryOp, NormFirst, uneven_block

MODELS = pytest.mark.parametrize(
    "build", [small_cnn, EveryOp, NormFirst, uneven_block, lambda: in_python(small_cnn())]
)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def first(result):
    return result[0] if isinstance(result, tuple) else result


def in_float(quantized, x):
    with pytest.warns(fxq.FxqWarning, match="computes in float"):
        return first(quantized(x))


@MODELS
@pytest.mark.parametrize("factor", [255, 1 / 255])
def test_wrongly_scaled_input(build, factor):
    model, x = build().eval(), batch() * factor
    quantized = fxq.convert_fx(calibrated(model))
    assert_quantized_like(got := in_float(quantized, x), first(model(x)), 28)
    assert_same(in_float(reloaded(quantized, model), x), got)


@MODELS
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e4])
def test_one_item_spoils_no_other(build, value):
    model, x = build().eval(), batch()
    x[7, 0, 3, 3] = value
    got, want = in_float(fxq.convert_fx(calibrated(model)), x), first(model(x))
    assert sqnr(got[:7], want[:7]) > 30
    assert got[7].isfinite().all() == want[7].isfinite().all()


@pytest.mark.parametrize(
    "draw", [torch.randn, torch.rand, lambda *shape: torch.randn(shape).exp() ** 0.5]
)
def test_ordinary_data_triggers_nothing(draw):
    prepared = fxq.prepare_fx(
        chain(linear(), nn.ReLU(), linear()), {"": fxq.default_qconfig}, (draw(2, 16),)
    )
    prepared(draw(256, 16))
    guarded, unguarded = (fxq.convert_fx(prepared, check_ranges=c) for c in (True, False))
    for x in (draw(20_000, 16), *draw(200, 1, 16), torch.zeros(3, 16), torch.zeros(0, 16)):
        assert_same(guarded(x), unguarded(x))


@pytest.mark.parametrize(
    "form", [lambda m: torch.jit.script(m), lambda m: torch.compile(m, backend="aot_eager")]
)
def test_where_float_is_no_option_it_raises(form):
    quantized, x = fxq.convert_fx(calibrated(small_cnn())), batch()
    assert_same((other := form(quantized))(x), quantized(x))
    with pytest.raises(Exception, match="The input of '0' is not finite, or lies far outside"):
        other(x * 255)


def test_int8_ports_raise():
    with pytest.raises(fxq.InputError, match="lies far outside"):
        CASES["standalone"].quantized()(batch() * 255)


def trained_on(model, batches):
    prepared = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (batches[0],))
    for x in batches:
        prepared.train()(x)
    return prepared.eval()


def test_a_trained_model_takes_its_training_data_as_it_did_in_training():
    batches = [batch() * size for size in torch.linspace(1, 3, 10)]
    prepared = trained_on(in_python(small_cnn()), batches)
    assert sqnr(fxq.convert_fx(prepared)(batches[-1]), prepared(batches[-1])) > 50


def test_a_quantizer_covers_all_its_calls_in_a_step():
    def forward(self, x):
        return torch.stack([self.cell(x * step) for step in range(x.dim() + 1 + (len(x) > 0))])

    model, x = module(forward, cell=linear()), batch(VECTOR, 64)
    prepared, alone = trained_on(model, [x, 2 * x]), fxq.MovingAverageMinMaxObserver()
    alone(3 * x), alone(6 * x)
    (observer,) = (m for m in prepared.modules() if isinstance(m, fxq.MovingAverageMinMaxObserver))
    assert_same(observer.calculate_qparams(), alone.calculate_qparams())
    assert sqnr(fxq.convert_fx(prepared)(x), model(x)) > 30


def test_autocast_leaves_no_trace():
    model, x = small_cnn(), batch(size=32)
    with torch.autocast("cpu"):
        quantized, prepared = (
            fxq.quantize(model, [x]),
            fxq.prepare_fx(model, {"": fxq.default_qconfig}, (x,)),
        )
        fxq.calibrate(prepared, [x])
        converted = fxq.convert_fx(prepared)
    assert_same(quantized(x), fxq.quantize(model, [x])(x))
    assert converted(x).dtype == torch.float32


def test_a_quiet_item_of_calibration_is_ordinary():
    x = batch(VECTOR, 64)
    x[3] /= 200
    assert torch.jit.script(fxq.quantize(chain(linear()), [x], "static"))(x[3:4]).isfinite().all()


def test_calls_that_bypass_the_hooks_move_the_range_as_usual():
    model = module(lambda self, x: self.cell(self.cell(x)) if len(x) else x, cell=linear())
    prepared = trained_on(model, [x := 10 * batch(VECTOR, 64)]).train()
    (observer,) = (m for m in prepared.modules() if isinstance(m, fxq.MovingAverageMinMaxObserver))
    before = float(observer.max_val)
    prepared.forward(x / 100)
    assert 0.97 * before < observer.max_val < 0.99 * before
