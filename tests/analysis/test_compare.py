"""The report, on models whose bad layer is known."""

import copy
import importlib.util
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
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
    norm,
    reloaded,
    small_cnn,
)
from shippable import CASES

PLAIN = dict.fromkeys(("smooth", "search_ranges", "compensate", "correct_bias"), False)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def relative(got, want):
    return float((got - want).norm() / want.norm())


def rounded(x, qparams):
    scale, zero, low, high = qparams
    return ((x / scale).round() + zero).clamp(low, high).sub(zero) * scale


def test_the_figures_follow_their_definitions():
    model = chain(conv(), norm(), nn.ReLU(), conv())
    quantized, x = fxq.quantize(model, [batch(size=32)], check_ranges=False), 2 * batch()
    report, first, last = fxq.compare(model, quantized, [x]), int8(quantized, 0), int8(quantized, 3)

    def product(layer, x):
        return F.conv2d(rounded(x, layer.input_grid), layer.weight + 0, layer.bias, padding=1)

    assert [(layer.name, layer.mode) for layer in report.layers] == [
        ("0", "static"),
        ("3", "static"),
    ]
    alone = (
        relative(product(first, x), model[:2](x)),
        relative(product(last, model[:3](x)), model(x)),
    )
    assert [layer.error for layer in report.layers] == pytest.approx(alone, 1e-3)
    whole = relative(quantized(x), model(x))
    assert [layer.accumulated_error for layer in report.layers] == pytest.approx(
        [alone[0], whole], 1e-3
    )
    assert report.output_error == pytest.approx(whole)
    outside = (rounded(x, first.input_grid) - x).abs() > first.input_grid[0] * 0.5001
    assert report.layers[0].clipped == pytest.approx(float(outside.double().mean()), abs=1e-3)
    assert report.layers[0].clipped > 0.01 and all(layer.seconds > 0 for layer in report.layers)


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_model_is_measured_and_left_as_it_was(name):
    case = CASES[name]
    model, x = case.build().eval(), case.data(size=16)
    quantized = case.quantized(copy.deepcopy(model))
    before, report = quantized(x), fxq.compare(model, quantized, iter([x, x]))
    listed = [r.name or r.path for r in fxq.summary(quantized)._layers if not r.reason]
    assert sorted(layer.name for layer in report.layers) == sorted(listed)
    most = 0.4 if name.startswith("4_bits") else 0.1
    assert all(
        0 < layer.error < most and 0 < layer.accumulated_error < most for layer in report.layers
    )
    loaded = fxq.compare(model, reloaded(quantized, model), [x])
    assert [a.error for a in loaded.layers] == pytest.approx([a.error for a in report.layers])
    assert_same(quantized(x), before)
    assert all(name in str(report) and name in report._repr_html_() for name in listed)
    assert "not measured" not in str(report)


def test_the_calls_of_a_shared_layer_are_paired_in_floats_order():
    def forward(self, x):
        return self.a(self.shared(x)) + self.b(self.shared(x.flip(1)))

    model, x = module(forward, shared=conv(), a=norm(), b=norm()), batch(size=32)
    (layer,) = fxq.compare(model, fxq.quantize(model, [x]), [x]).layers
    assert layer.error < 0.02 and layer.accumulated_error < 0.02


def one_bad_layer(name="bad"):
    """Its input has an outlier that the layer ignores."""
    bad, spike = linear(), nn.LayerNorm(16)
    bad.weight[:, 0], spike.weight[0] = 0, 300
    layers = {"a": linear(), "n": spike, name: bad, "m": nn.LayerNorm(16), "z": linear()}
    model = nn.Sequential()
    for key, layer in layers.items():
        model.add_module(key, layer)
    return model.eval()


@pytest.mark.filterwarnings("ignore:The quantized model's result is off")
def test_the_worst_layer_comes_first_and_its_fix_works():
    model, batches = one_bad_layer(), [batch(VECTOR, 256)]
    report = fxq.compare(model, fxq.quantize(model, batches, "static", **PLAIN), batches)
    worst, second = report.worst(2)
    assert worst.name == "bad" and worst.error > 10 * second.error
    assert report.layers[-1].accumulated_error > 10 * report.layers[-1].error
    exec(worst.fix, {"fxq": fxq, "mapping": (mapping := fxq.get_default_qconfig_mapping())})
    fixed = fxq.quantize(model, batches, qconfig_mapping=mapping, **PLAIN)
    assert fxq.summary(fixed).int8_mac_fraction == 1
    assert fxq.compare(model, fixed, batches).output_error < report.output_error / 10


def test_a_result_that_only_a_table_reads_counts_for_its_writer():
    model, x = chain(linear(), nn.Tanh(), linear()), batch(VECTOR, 256)
    model[0].bias[0] = 60
    quantized = fxq.quantize(model, [x], "static", **PLAIN)
    y = F.linear(
        rounded(x, int8(quantized, 0).input_grid), quantized[0].weight + 0, quantized[0].bias
    )
    want = relative(rounded(y, int8(quantized, 0).output_grid), model[0](x))
    assert fxq.compare(model, quantized, [x]).layers[0].error == pytest.approx(want, 1e-2)


class Texts(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.by_tag, self.tags, self.links = {}, [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key.endswith(("href", "src"))]

    def handle_data(self, text):
        self.by_tag.setdefault(self.tags[-1] if self.tags else "", []).append(text)


@pytest.mark.filterwarnings("ignore:The quantized model's result is off")
def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path):
    name = "<script>$a_b$ & é"
    model, batches = one_bad_layer(name), [batch(VECTOR, 64)]
    model.generate = None  # so that it keeps its class, and any name
    report = fxq.compare(model, fxq.quantize(model, batches, "static", **PLAIN), batches)
    report.save_html(path := tmp_path / "report.html")
    page = Texts(path.read_text("utf-8"))
    assert page.by_tag["td"][0] == name and report.worst()[0].fix in page.by_tag["td"]
    assert page.by_tag["text"].count(name) == 2 and page.tags.count("svg") == 2
    assert "script" not in page.tags + Texts(report._repr_html_()).tags
    assert all(link.startswith("#") for link in page.links)


def test_bad_arguments(tmp_path, monkeypatch):
    model, batches = small_cnn(), [batch()]
    quantized = fxq.quantize(model, batches)
    with pytest.raises(fxq.ConfigError, match="the float model, and then"):
        fxq.compare(quantized, model, batches)
    with pytest.raises(fxq.ConfigError, match="Pass the float model that was quantized: '0'"):
        fxq.compare(chain(linear()), quantized, batches)
    with pytest.raises(fxq.CalibrationError, match="empty"):
        fxq.compare(model, quantized, [])
    report = fxq.compare(model, quantized, batches)
    with pytest.raises(fxq.FileError, match="does not exist"):
        report.save_html(tmp_path / "no/page.html")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(fxq.ConfigError, match=r"\[report\]"):
        report.save_html(tmp_path / "page.html")


# ---- autotune


def two_bad_layers():
    def forward(self, x):
        return self.first(x) + self.second(x) + self.third(x).sin()

    return module(forward, first=one_bad_layer(), second=one_bad_layer(), third=linear())


def closeness_to(model, x):
    return lambda other: -relative(other(x), model(x))


@pytest.mark.parametrize("stream", [list, iter])
def test_autotune_moves_just_the_layers_to_blame(stream):
    model, x = two_bad_layers(), batch(VECTOR, 256)
    evaluate = closeness_to(model, x)
    tuned, mapping = fxq.autotune(model, stream([x]), evaluate, max_drop=0.03, **PLAIN)
    assert mapping.module_name_qconfigs.keys() == {"first.bad", "second.bad"}
    assert evaluate(tuned) >= -0.03 and fxq.summary(tuned).int8_mac_fraction == 1
    assert_same(fxq.quantize(model, [x], qconfig_mapping=mapping, **PLAIN)(x), tuned(x))


def test_autotune_changes_nothing_that_is_good_enough():
    model, x = small_cnn(), batch()
    result = fxq.autotune(
        model, [x], lambda m: relative(m(x), model(x)), 0.2, higher_is_better=False
    )
    assert not result.qconfig_mapping.module_name_qconfigs
    assert_same(result.model(x), fxq.quantize(model, [x], "static")(x))


def test_autotune_judges_in_eval_mode_and_can_move_the_roots_own_weight():
    def forward(self, x):
        return self.norm(F.linear(self.spike(x), self.w))

    parts, x = one_bad_layer(), batch(VECTOR, 256)
    model = module(forward, spike=parts.n, w=parts.bad.weight, norm=norm(16, nn.BatchNorm1d))
    want, state = model(x), copy.deepcopy(model.state_dict())
    tuned, _ = fxq.autotune(model.train(), [x], lambda m: -relative(m(x), want), 0.02, **PLAIN)
    assert relative(tuned(x), want) < 0.02 and model.training
    assert_same(model.state_dict(), state)


def test_autotune_ranks_by_the_effect_on_the_result():
    def forward(self, x):
        return 1e-4 * self.idle(x).sin() + self.busy(x).sin()

    model, x = module(forward, idle=one_bad_layer(), busy=one_bad_layer()), batch(VECTOR, 256)
    model.busy.n.weight[0] = 40
    _, mapping = fxq.autotune(model, [x], closeness_to(model, x), 0.03, max_layers=1, **PLAIN)
    assert list(mapping.module_name_qconfigs) == ["busy.bad"]


@pytest.mark.parametrize("options", [{"max_drop": 0}, {"max_drop": 0.03, "max_layers": 1}])
@pytest.mark.filterwarnings("ignore:The quantized model's result is off")
def test_autotune_says_when_it_cannot_get_there(options):
    model, x = two_bad_layers(), batch(VECTOR, 256)
    evaluate = closeness_to(model, x)
    with pytest.raises(fxq.AccuracyError, match="No model that was tried is within") as caught:
        fxq.autotune(model, [x], evaluate, **options, **PLAIN)
    best = caught.value.best.model
    assert evaluate(best) > evaluate(fxq.quantize(model, [x], "static", **PLAIN))
    assert fxq.summary(best).int8_mac_fraction > 0


@pytest.mark.parametrize(
    "evaluate, options, message",
    [
        (lambda model: None, {}, "one number"),
        (lambda model: float("nan"), {}, "gave nan"),
        (lambda model: 1, {"max_drop": -1}, "max_drop"),
        (lambda model: 1, {"inplace": True}, "inplace"),
    ],
)
def test_autotune_checks_its_arguments(evaluate, options, message):
    with pytest.raises(fxq.ConfigError, match=message):
        fxq.autotune(small_cnn(), [batch()], evaluate, **options)
