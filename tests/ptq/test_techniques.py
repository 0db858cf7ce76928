"""Each technique, against a definition of its own or on a model that needs it."""

import copy
import itertools
import math
import pickle
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxq
from fxq.ops import paging
from fxq.ops.weight_calls import Role, WeightCall
from fxq.ptq.blocks import pager
from fxq.ptq.techniques import driver, gptq, tasks
from fxq.ptq.techniques.statistics import Needs, Statistics
from fxq.runtime.state import plan_of, state_of
from helpers import (
    PER_TENSOR,
    assert_same,
    batch,
    called,
    chain,
    conv,
    in_python,
    int8,
    linear,
    module,
    own_class,
    reloaded,
    seeds,
    small_cnn,
    sqnr,
)
from shippable import with_outliers

NAMES = ("equalize", "smooth", "search_ranges", "compensate", "correct_bias")
MODES = {
    "static": {"mode": "static"},
    "dynamic": {"mode": "dynamic"},
    "8 bits": {"mode": "weight_only"},
    "4 bits": {"mode": "weight_only", "weight_bits": 4},
}

ONE_RANGE = {"qconfig_mapping": {"": PER_TENSOR}}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def only(*names):
    return {name: name in names for name in NAMES}


def correlated(rows, width, rank=4):
    mixing = torch.randn(rank, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, rank) @ mixing + 0.1 * torch.randn(rows, width)


def spiky(rows):
    return torch.randn(rows, 64) * torch.tensor([60.0, *[1] * 31] * 2)


def for_spiky():
    layer = linear(64, 24)
    layer.weight[:, ::32] /= 60
    return layer


def gain(name, model, data, test, **options):
    """In decibels, on data that calibration has not seen."""
    options = options or MODES["static"]
    pair = (fxq.quantize(model, [data], **options, **only(*names)) for names in ([name], []))
    on, off = (sqnr(quantized(test), model(test)) for quantized in pair)
    return on - off


def in_a_function(layer):
    return in_python(
        module(lambda self, x: F.linear(x, self.w, self.b), w=layer.weight, b=layer.bias)
    )


def transposed(layer):
    weight = nn.Parameter(layer.weight.t().contiguous())
    return module(lambda self, x: torch.addmm(self.b, x, self.w), w=weight, b=layer.bias)


SPELLINGS = pytest.mark.parametrize(
    "spell", [chain, lambda layer: own_class(chain(layer)), in_a_function, transposed]
)


# ---- Smoothing and equalization


@SPELLINGS
@pytest.mark.parametrize(
    "mode, least", [("static", 12), ("dynamic", 12), ("8 bits", 5), ("4 bits", 5)]
)
def test_smoothing_removes_the_error_of_outlier_channels(spell, mode, least):
    assert gain("smooth", spell(for_spiky()), spiky(1024), spiky(64), **MODES[mode]) > least


@pytest.mark.parametrize("mode", MODES)
def test_even_channels_are_not_smoothed(mode):
    model, x = chain(linear(64, 64)), torch.randn(1024, 64)
    quantized = fxq.quantize(model, [x], **MODES[mode], **only("smooth"))
    assert_same(quantized(x), fxq.quantize(model, [x], **MODES[mode], **only())(x))
    assert not any("smoothing" in key for key in quantized.state_dict())


@pytest.mark.filterwarnings("ignore:The quantized model's result is off")
def test_layers_that_share_an_input_share_its_factors():
    model = module(lambda self, x: self.a(x) * self.b(x).sin(), a=for_spiky(), b=for_spiky())
    assert called(fxq.quantize(model, [spiky(512)])).count("Quantize") == 1
    assert gain("smooth", model, spiky(1024), spiky(64)) > 10


def depthwise(activation, spread=200):
    first, second = nn.Conv2d(4, 16, 1), conv(16, 16, groups=16)
    sizes = spread ** -torch.linspace(0, 1, 16)
    first.weight *= 2 * sizes.view(-1, 1, 1, 1)
    first.bias *= sizes
    second.weight /= sizes.view(-1, 1, 1, 1)
    return chain(first, activation(), second)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Identity])
def test_equalizing_rescues_a_depthwise_layer_at_no_cost(activation):
    model, data = depthwise(activation), batch(size=64)
    assert gain("equalize", model, data, batch(), **ONE_RANGE) > 10
    on, off = (fxq.quantize(model, [data], **ONE_RANGE, equalize=e) for e in (None, False))
    assert called(on) == called(off) and int8(on, 0).output_gain is not None


def test_equalizing_keeps_relu6_where_it_clamps():
    model, data = depthwise(nn.ReLU6), 5 * batch(size=64)
    assert model[:2](data).max() == 6
    assert sqnr(fxq.quantize(model, [data], **ONE_RANGE)(data), model(data)) > 28


@pytest.mark.parametrize("keep", [lambda model: model, own_class])
def test_weights_still_read_as_floats_do(keep):
    model = keep(with_outliers())
    quantized = fxq.quantize(model, [batch(size=64)], **ONE_RANGE, compensate=False)
    assert sum(getattr(m, "smoothing", None) is not None for m in quantized.modules()) == 3
    for index in (0, 2, 5):
        assert sqnr(quantized[index].weight + 0, model[index].weight) > 30


@pytest.mark.parametrize("options", [ONE_RANGE, MODES["static"]])
def test_python_code_can_still_call_an_adjusted_layer(options):
    model, x = own_class(with_outliers()), batch(size=64)
    quantized = fxq.quantize(model, [x], **options)
    for index in (0, 2, 5):
        inner = model[:index](x)
        assert sqnr(quantized[index](inner), model[index](inner)) > 30


@pytest.mark.parametrize("mode", MODES)
def test_a_tied_embedding_is_smoothed_with_its_layer_and_stored_once(mode):
    def forward(self, ids):
        return self.embed(ids), self.out(self.norm(self.embed(ids)))

    model = module(forward, embed=nn.Embedding(50, 64), norm=nn.LayerNorm(64), out=linear(64, 50))
    model.out.weight, ids = model.embed.weight, torch.randint(50, (64, 16))
    model.norm.weight[::32] = 12
    quantized = fxq.quantize(model, [ids], **MODES[mode])
    assert (
        int8(quantized, "out").smoothing is not None
        and int8(quantized, "out").qdata() is int8(quantized, "embed").qdata()
    )
    for got, want in zip(quantized(ids), model(ids), strict=True):
        assert sqnr(got, want) > (17 if mode == "4 bits" else 30)


# ---- Ranges, compensation and biases


@pytest.mark.parametrize("mode", MODES)
def test_searched_ranges_clip_an_idle_outlier(mode):
    layer, x = linear(64, 32), torch.randn(2048, 64)
    layer.weight[:, ::32], x[:, ::32] = 0.5, 0.01
    searched, plain = (
        fxq.quantize(chain(layer), [x], **MODES[mode], **only(*n)) for n in (["search_ranges"], [])
    )
    on, off = (sqnr(x @ (q[0].weight + 0).T, x @ layer.weight.T) for q in (searched, plain))
    assert on > off + 0.1 and (searched[0].weight + 0)[:, ::32].min() < 0.49


def by_least_squares(weight, hessian, step):
    """After each input is rounded, the rest are solved for anew."""
    weight, result = weight.double(), weight.double().clone()
    for i in range(len(hessian)):
        result[:, i] = (result[:, i] / step).round() * step
        if i + 1 < len(hessian):
            error, rest = (weight - result)[:, : i + 1], hessian[i + 1 :].double()
            shift = torch.linalg.solve(rest[:, i + 1 :], rest[:, : i + 1] @ error.T)
            result[:, i + 1 :] = weight[:, i + 1 :] + shift.T
    return (result / step).round()


def test_gptq_is_sequential_least_squares():
    x, weight = correlated(300, 45), torch.randn(6, 45)
    damped = (x.T @ x).unsqueeze(0)  # which `_feedback` damps in place
    order, feedback, pivots = gptq._feedback(damped, torch.ones(1, 45), 300, torch.ones(1, 45))
    sorted_weight, hessian = weight[:, order[0]], damped[0][order[0]][:, order[0]]
    assert (hessian.diagonal().diff() <= 0).all()
    values = sorted_weight.T.unsqueeze(0).contiguous()
    limits = (torch.full_like(values, value) for value in (0.25, -127, 127))
    qdata = gptq._round_in_turn(values, *limits, feedback)
    assert_same(qdata[0].T.double(), by_least_squares(sorted_weight, hessian, 0.25))
    assert pivots[0, order[0, 0]] * hessian.double().inverse()[0, 0] == pytest.approx(1, 1e-3)


@SPELLINGS
@pytest.mark.parametrize("mode", ["8 bits", "4 bits"])
@pytest.mark.parametrize("inputs", [44, 700])
def test_gptq_cancels_errors_on_correlated_inputs(spell, mode, inputs):
    data, test = correlated(2048, inputs), correlated(64, inputs)
    assert gain("compensate", spell(linear(inputs, 21)), data, test, **MODES[mode]) > 4


def test_gptq_waits_for_enough_rows():
    model, x = chain(linear(256, 8)), correlated(20, 256)
    assert gain("compensate", model, x, x, **MODES["4 bits"]) == 0


@st.composite
def convs(draw):
    draw(seeds())
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 6]))
    stride = draw(st.integers(1, 2))
    options = {
        "stride": stride,
        "padding": draw(st.sampled_from([0, 1, *["same"] * (stride == 1)])),
        "dilation": draw(st.integers(1, 2)),
        "padding_mode": draw(st.sampled_from(["zeros", "reflect"])),
        "bias": draw(st.booleans()),
    }
    size = draw(st.sampled_from([1, 3]))
    layer = getattr(nn, f"Conv{rank}d")(6, 12, size, groups=groups, **options)
    return chain(layer), torch.rand(16, 6, *[5] * rank) + torch.rand(6, *[1] * rank)


def mean_error(quantized, model, x):
    """That of the weights and the bias alone, for each output."""
    rounded, layer = copy.deepcopy(model), int8(quantized, 0)
    rounded[0].weight.copy_(layer.weight)
    rounded[0].bias = None if layer.bias is None else nn.Parameter(layer.bias)
    return (rounded(x) - model(x)).transpose(0, 1).flatten(1).mean(1).norm()


@settings(max_examples=20)
@given(convs())
def test_a_corrected_bias_leaves_no_mean_error(case):
    model, x = case
    coarse = fxq.PerChannelMinMaxObserver.with_args(dtype=torch.int8, quant_min=-7, quant_max=7)
    mapping = {"": fxq.default_qconfig._replace(weight=coarse)}
    pair = (
        fxq.quantize(model, [x], qconfig_mapping=mapping, **only(*n))
        for n in (["correct_bias"], [])
    )
    on, off = (mean_error(quantized, model, x) for quantized in pair)
    assert on < 0.05 * off + 1e-6


@settings(max_examples=20)
@given(convs())
def test_all_techniques_keep_the_pair_limit_and_the_result(case):
    model, x = case
    model[0].weight.abs_()
    quantized = fxq.quantize(model, [x], **only(*NAMES))
    rows = int8(quantized, 0).weight_int8.int().movedim(1, -1).flatten(1)
    sums = F.pad(rows, (0, rows.size(1) % 2)).unflatten(1, (-1, 2)).sum(2)
    assert model[0].weight.size(1) == 1 or sums.abs().max() <= 128
    assert sqnr(quantized(x), model(x)) > 35


def test_one_scale_for_the_whole_weight_stays_one():
    mapping = {"": PER_TENSOR._replace(weight=fxq.MinMaxObserver)}
    model, x = depthwise(nn.ReLU), batch(size=64)
    quantized = fxq.quantize(model, [x], qconfig_mapping=mapping, **only(*NAMES))
    assert all(len(int8(quantized, i).weight_scale.unique()) == 1 for i in (0, 2))
    assert gain("equalize", model, x, x, qconfig_mapping=mapping) > 10


# ---- As passes


def prepared_with(names, model, x, qconfig=fxq.default_qconfig):
    prepared = fxq.prepare_fx(model, {"": qconfig}, (x,))
    for name in names:
        getattr(fxq, name)(prepared, [x])
    return prepared


def test_the_passes_give_what_quantize_does_in_every_form():
    model, x = with_outliers(), batch(size=160)
    prepared, want = (
        prepared_with(NAMES, model, x),
        fxq.quantize(model, [x], "static", **only(*NAMES))(x),
    )
    assert_same(prepared(x), model(x))
    copied = pickle.loads(pickle.dumps(prepared))
    quantized = fxq.convert_fx(prepared)
    others = [fxq.convert_fx(copied, engine=engine) for engine in fxq.engines()]
    others += [fxq.convert_fx(prepared, debug=True), reloaded(quantized, model)]
    for other in (quantized, torch.jit.script(quantized), *others):
        assert_same(other(x), want)
    assert sqnr(fxq.convert_to_reference_fx(prepared)(x), want) > 45
    assert not any(s.weight.tuning for s in plan_of(state_of(quantized).view).steps if s.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("qconfig", [fxq.default_dynamic_qconfig, fxq.get_weight_only_qconfig(4)])
def test_other_modes_script_and_have_a_reference(qconfig, dtype):
    model, x = chain(for_spiky()).to(dtype), spiky(512).to(dtype)
    prepared = prepared_with(NAMES, model, x, qconfig)
    quantized = fxq.convert_fx(prepared)
    assert int8(quantized, 0).smoothing is not None and quantized(x).dtype == dtype
    assert_same(torch.jit.script(quantized)(x), quantized(x))
    assert sqnr(fxq.convert_to_reference_fx(prepared)(x), quantized(x)) > 35


def test_passes_out_of_order_are_refused():
    model, x = chain(for_spiky()), spiky(256)
    with pytest.raises(fxq.ConfigError, match="before search_ranges and compensate"):
        prepared_with(["compensate", "smooth"], model, x)
    with pytest.raises(fxq.ConfigError, match="before calibration"):
        prepared_with(["calibrate", "smooth"], model, x)
    training = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (x,))
    for wrong in (training, model, fxq.quantize(model, [x])):
        with pytest.raises(fxq.ConfigError, match="compensate takes the result of prepare_fx"):
            fxq.compensate(wrong, [x])
    with pytest.raises(fxq.ConfigError, match="smooth must be True, False or None"):
        fxq.quantize(model, [x], smooth=0.5)
    with pytest.raises(fxq.ConfigError, match="leave out mode"):
        fxq.quantize(model, [x], "dynamic", qconfig_mapping={})


@pytest.mark.parametrize("earlier", [[], ["smooth"]])
def test_a_state_dict_brings_its_factors_with_its_ranges(earlier):
    model, x = chain(for_spiky()), spiky(256)
    first = prepared_with(
        ["smooth", "search_ranges", "compensate", "correct_bias", "calibrate"], model, x
    )
    second = prepared_with(earlier, model, spiky(256).roll(1, 1))
    second.load_state_dict(state := first.state_dict())
    assert_same(fxq.convert_fx(second).state_dict(), fxq.convert_fx(first).state_dict())
    assert all(type(value) is torch.Tensor for value in state.values())


def test_ranges_that_come_without_their_factors_need_the_same_ones():
    model, x = chain(for_spiky()), spiky(256)
    state = prepared_with(["smooth", "calibrate"], model, x).state_dict()
    state = {key: value for key, value in state.items() if "choices" not in key}  # as in 0.1
    prepared_with(["smooth"], model, x).load_state_dict(state)
    with pytest.raises(fxq.CalibrationError, match="other factors"):
        prepared_with(["smooth"], model, spiky(256).roll(1, 1)).load_state_dict(state)


# ---- The sample


def test_extra_runs_leave_no_trace():
    def forward(self, x):
        self.calls += 1
        return self.layers(x.mul_(2))

    model, x = module(forward, layers=small_cnn(), calls=nn.Buffer(torch.zeros(()))), batch(size=64)
    pair = [fxq.quantize(model, [x.clone(), x / 2], **only(*n)) for n in (NAMES[2:], [])]
    all_qparams = (
        {k: v for k, v in m.state_dict().items() if "grid" in k or k == "calls"} for m in pair
    )
    assert_same(*all_qparams)


def test_a_loader_may_reuse_its_tensor():
    model, data, buffer = chain(for_spiky()), [spiky(64) for _ in range(4)], torch.empty(64, 64)
    quantized = fxq.quantize(model, (buffer.copy_(x) for x in data), "static")
    assert_same(quantized(data[0]), fxq.quantize(model, data[::-1], "static")(data[0]))


@dataclass(slots=True)
class Boxed:
    x: object


class Named(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


@pytest.mark.parametrize("wrap", [Boxed, lambda x: Named(x=x), lambda x: Boxed(x.numpy())])
def test_a_forward_may_change_any_kind_of_batch(wrap):
    def forward(model, item):
        item.x /= 256
        return model(torch.as_tensor(item.x))

    model, data = chain(for_spiky()), [spiky(64) for _ in range(3)]
    quantized = fxq.quantize(model, [wrap(256 * x) for x in data], "static", forward=forward)
    assert sqnr(quantized(data[0]), fxq.quantize(model, data, "static")(data[0])) > 35


@pytest.mark.parametrize("mode", ["dynamic", "4 bits"])
def test_a_wild_value_or_a_dummy_example_does_no_harm(mode):
    model, x = chain(linear(64, 32)), torch.randn(1024, 64)
    plain, wild = fxq.quantize(model, [x], **MODES[mode], **only()), x.clone()
    wild[3, 5] = -1e6
    for data in (wild, x[:2].repeat(512, 1)):
        got = fxq.quantize(model, [data], **MODES[mode])(x)
        assert sqnr(got, model(x)) > sqnr(plain(x), model(x)) - 0.5


@pytest.mark.parametrize("mode", MODES)
def test_a_state_loads_whatever_the_data_made_of_the_model(mode):
    model, x = chain(for_spiky(), nn.LayerNorm(24), nn.Linear(24, 8, bias=False)), spiky(512)
    for source, target in itertools.permutations([x, x[:1]]):
        want, got = (fxq.quantize(model, [data], **MODES[mode]) for data in (source, target))
        got.load_state_dict(want.state_dict())
        assert_same(got(source), want(source))


def test_integers_for_an_earlier_weight_are_refused_and_zeros_stay():
    model, x = chain(linear(64, 8)), correlated(512, 64)
    model[0].weight[:, ::3] = 0
    prepared = prepared_with(["compensate", "calibrate"], model, x)
    assert not int8(fxq.convert_fx(prepared), 0).weight_int8[:, ::3].any()
    prepared[0].weight.copy_(model[0].weight.flip(0))
    with pytest.raises(fxq.CalibrationError, match="'0' has changed since"):
        fxq.convert_fx(prepared)


@pytest.mark.parametrize("mode", ["dynamic", "4 bits"])
@pytest.mark.parametrize("value", [0, 1e-30, 1e30, math.nan])
def test_odd_data_leaves_usable_weights(mode, value):
    model, x = chain(linear(64, 8)), torch.randn(256, 64)
    for data in (x * value, torch.cat([x, x[:1] * value]), F.pad(x[:, :5], (0, 59), value=value)):
        quantized = fxq.quantize(model, [data], **MODES[mode], **only(*NAMES))
        assert sqnr(quantized(x), model(x)) > (10 if mode == "4 bits" else 25)


@pytest.mark.parametrize("mode", MODES)
def test_a_small_budget_gives_the_same_model_in_several_runs(mode, monkeypatch):
    model, x = chain(*(linear(64, 64) for _ in range(4))), spiky(256)
    want, runs, spilled = fxq.quantize(model, [x], **MODES[mode])(x), [], []
    monkeypatch.setattr(driver, "_LEAST_BUDGET", 1)
    monkeypatch.setattr(paging, "_LEAST_BYTES", 2048)  # which only the rounded weights reach

    def on_disk(*arguments):
        spilled.append(any(map(paging.is_mapped, tensors := paging.on_disk(*arguments))))
        return tensors

    monkeypatch.setattr(pager, "on_disk", on_disk)
    gather = driver.gather
    monkeypatch.setattr(driver, "gather", lambda *a: runs.append(len(a[1])) or gather(*a))
    assert_same(fxq.quantize(model, [x], **MODES[mode], inplace=True)(x), want)
    assert runs == spilled == [1] * 4
    assert not any(map(paging.is_mapped, model.buffers()))


def test_layers_with_one_input_share_a_factorization(monkeypatch):
    def forward(self, x):
        return self.out(self.a(x) * self.b(x) + self.c(x + 1))

    model = module(forward, **{name: linear(64, 64) for name in ("a", "b", "c", "out")})
    x, factored, groups = correlated(512, 64), tasks.factored, []
    monkeypatch.setattr(tasks, "factored", lambda *a: groups.append(len(a[0])) or factored(*a))
    together = fxq.quantize(model, [x], **MODES["4 bits"], **only("compensate"))
    alone = fxq.quantize(chain(model.b), [x], **MODES["4 bits"], **only("compensate"))
    assert groups == [2, 1, 1, 1]
    assert_same(int8(together, "b").qdata(), int8(alone, 0).qdata())


@pytest.mark.parametrize("inputs, width", [(40, 576), (500, 576), (1000, 576)])
def test_the_hessian_is_the_product_of_the_inputs(inputs, width):
    x, found = (
        torch.randn(1500, inputs),
        Statistics(1, inputs, Needs(9999, hessian_width=width), 1, "cpu"),
    )
    for part in x.split(700):
        found.add(WeightCall(Role.LINEAR, F.linear, part, torch.empty(1, inputs)))
    want = torch.stack([block.T @ block for block in x.double().split(500, 1)])
    torch.testing.assert_close(found.take_hessian().double(), want, rtol=1e-5, atol=1e-3)
    assert found.distinct == found.count == 1500


def test_a_large_row_that_recurs_is_rounded_for():
    model, x = chain(linear(64, 32)), torch.randn(16, 128, 64)
    x[:, 0] = 300 * torch.randn(64)
    quantized = fxq.quantize(model, list(x.split(1)), **MODES["4 bits"], **only("compensate"))
    sinks, others = (sqnr(quantized(rows), model(rows)) for rows in (x[:, 0], x[:, 1]))
    assert sinks > others + 10 > 30
