"""Standalone, non-traceable and custom modules, and preserved attributes."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn

import fxq
from examples import lower_unit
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
    linear,
    module,
    norm,
    prepare,
)

DEFAULT = fxq.default_qconfig


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.conv = chain(conv(), norm(), nn.ReLU()), conv()

    def forward(self, x):
        return self.conv(self.inner(x)) + x


def parent():
    return module(
        lambda self, x: self.last(self.unit(self.first(x))), first=conv(), unit=Unit(), last=conv()
    )


def ports(inputs=(), outputs=(), **more):
    return {"input_quantized_idxs": list(inputs), "output_quantized_idxs": list(outputs), **more}


def standalone(custom=None, mapping=None, backend=None, name="unit"):
    return fxq.PrepareCustomConfig().set_standalone_module_name(
        name, mapping, None, custom, backend
    )


@pytest.mark.parametrize(
    "options",
    [
        {"mapping": {"": DEFAULT, "standalone_module_name": ["unit"]}},
        {"prepare_custom_config": standalone()},
        {"prepare_custom_config": standalone().to_dict()},
        {"prepare_custom_config": fxq.PrepareCustomConfig().set_standalone_module_class(Unit)},
    ],
)
def test_a_unit_is_one_call_and_a_graph_module_with_float_ends(options):
    model, x = parent(), batch()
    quantized = checked(model, **options)
    assert called(quantized) == ["Quantize", "Int8Conv", "Unit", "Quantize", "Int8Conv"]
    assert (
        isinstance(quantized.unit, fx.GraphModule) and fxq.summary(quantized).int8_mac_fraction == 1
    )
    assert called(quantized.unit) == ["Quantize", "Int8Conv", "Int8Conv"]
    h = model.first(x).detach()
    assert_quantized_like(quantized.unit(h), model.unit(h))
    with pytest.raises(fxq.ConfigError, match="input 0 is not int8"):
        quantized.unit.input_qparams(0)


@pytest.mark.parametrize("inputs, outputs", [([0], [0]), ([0], []), ([], [0])])
def test_int8_ends_connect_and_their_scales_are_readable(inputs, outputs):
    model, x = parent(), batch()
    quantized = checked(model, prepare_custom_config=standalone(ports(inputs, outputs)))
    assert called(quantized).count("Quantize") == 2 - len(outputs) and "Dequantize" not in called(
        quantized
    )
    given = h = model.first(x).detach()
    if inputs:
        with pytest.raises(fxq.InputError, match="Argument 'x' is marked as int8"):
            quantized.unit(h)
        scale, zero_point = quantized.unit.input_qparams(0)
        given = ((h / scale).round() + zero_point).clamp(0, 255).byte()
    y = quantized.unit(given)
    if outputs:
        scale, zero_point = quantized.unit.output_qparams(0)
        assert y.dtype == torch.uint8
        y = (y.float() - zero_point) * scale
    assert_quantized_like(y, model.unit(h))


def test_int8_ends_between_float_ops_with_several_inputs_and_outputs():
    def inner(self, a, b, c):
        return self.conv(a) + b.sin(), c.cos(), self.conv(b)

    def outer(self, x):
        p, q, r = self.unit(x, x * 2, c=x.abs())
        return p.view(-1), self.last(q), r

    model = module(outer, unit=module(inner, conv=conv()), last=conv())
    custom = standalone(ports([1, 2], [0, 1]))
    checked(model, prepare_custom_config=custom)
    x = batch()
    reference = fxq.convert_to_reference_fx(calibrated(model, prepare_custom_config=custom))
    assert_quantized_like(reference(x), model(x))


def test_a_unit_has_its_own_mapping_and_backend():
    mapping = {"": DEFAULT, "module_name": [("conv", None)]}
    quantized = checked(parent(), prepare_custom_config=standalone(mapping=mapping))
    assert called(quantized.unit) == ["Quantize", "Int8Conv", "Conv2d", "add"]
    backend = {"configs": [{"pattern": nn.Conv2d, "dtype_configs": [{}]}]}
    quantized = checked(parent(), prepare_custom_config=standalone(backend=backend))
    # The norm and ReLU are not part of the conv, which writes float for them.
    assert called(quantized.unit) == ["Quantize", "Int8Conv", "NormQuantize", "Int8Conv", "add"]
    first = quantized.unit.get_submodule("inner.0")
    assert first.activation == "none" and first.output_grid is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("prepare_fx", [fxq.prepare_fx, fxq.prepare_qat_fx])
def test_units_nest_train_and_survive_copying(prepare_fx, duplicate):
    nested = ports([0], [0], standalone_module_name=[("inner", None, None, ports([0], [0]), None)])
    model, x = parent(), batch(size=32)
    prepared = prepare_fx(model, {"": DEFAULT}, (x,), standalone(nested))
    for part in prepared.modules():
        part.training = prepare_fx is fxq.prepare_qat_fx and not isinstance(part, nn.BatchNorm2d)
    prepared(x).sum().backward()
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    quantized = fxq.convert_fx(prepared)
    assert isinstance(quantized.unit.inner, fx.GraphModule) and called(quantized.unit.inner) == [
        "Int8Conv"
    ]
    assert_quantized_like(quantized(x), model(x))
    for other in (
        duplicate(quantized),
        fxq.convert_fx(duplicate(prepared)),
        torch.jit.script(quantized),
    ):
        assert_same(other(x), quantized(x))


def test_a_unit_inside_an_untraced_parent():
    model = module(lambda self, x: self.unit(x) if x.any() else x, unit=Unit())
    assert isinstance(checked(model, prepare_custom_config=standalone()).unit, fx.GraphModule)
    with pytest.raises(fxq.ConfigError, match="it and its caller must be traced"):
        prepare(model, prepare_custom_config=standalone(ports([0])))


def test_the_root_can_have_int8_ends():
    model, x = chain(conv(), nn.ReLU()), batch()
    quantized = fxq.convert_fx(calibrated(model, prepare_custom_config=ports([0], [0])))
    qdata = torch.ops.fxq.quantize(x, quantized.input_grid_0)
    assert called(quantized) == ["Int8Conv"]
    assert_quantized_like(
        torch.ops.fxq.dequantize(quantized(qdata), quantized.output_grid_0), model(x)
    )


def test_a_unit_can_be_lowered_to_onnx_runtime():
    model, x = lower_unit.quantized_model(), torch.randn(2, 3, 20, 20)
    before = model(x)
    model.unit = lower_unit.OnnxUnit(model.unit)
    torch.testing.assert_close(model(x), before, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "custom", [{"non_traceable_module_name": ["unit"]}, {"non_traceable_module_class": [Unit]}]
)
def test_non_traceable_modules_stay_whole_and_in_float(custom):
    model, x = parent(), batch()
    quantized = checked(model, prepare_custom_config=custom)
    assert type(quantized.unit) is Unit and fxq.summary(quantized).int8_mac_fraction == 0.5
    assert_same(quantized.unit(x), model.unit(x))


class WithExtras(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.spare, self.anchors = linear(), linear(), nn.Buffer(torch.ones(3))

    def forward(self, x):
        return self.fc(x)

    def predict(self, x):
        return self(x) + self.anchors.sum()


def test_preserved_attributes():
    custom = fxq.PrepareCustomConfig().set_preserved_attributes(["spare", "anchors", "predict"])
    prepared, x = calibrated(WithExtras(), VECTOR, prepare_custom_config=custom), batch(VECTOR)
    prepared.added = nn.ReLU()
    quantized = fxq.convert_fx(
        prepared, fxq.ConvertCustomConfig().set_preserved_attributes(["added"])
    )
    for model in (quantized, pickle.loads(pickle.dumps(quantized))):
        assert_same(model.predict(x), quantized(x) + 3)
        assert isinstance(model.spare, nn.Linear) and isinstance(model.added, nn.ReLU)


class Observed(nn.Module):
    @classmethod
    def from_float(cls, unit):
        observed = cls()
        observed.unit, observed.qconfig = unit, unit.qconfig
        return observed

    def forward(self, x):
        return self.unit(x)


class Rounded(Observed):
    @classmethod
    def from_observed(cls, observed):
        rounded = cls.from_float(observed.unit)
        rounded.scale = observed.activation_post_process.calculate_qparams()[0]
        return rounded

    def forward(self, x):
        return (self.unit(x) / self.scale).round() * self.scale


def test_custom_modules_go_from_float_to_observed_to_quantized():
    model, x = parent(), batch()
    custom = fxq.PrepareCustomConfig().set_float_to_observed_mapping(Unit, Observed)
    prepared = calibrated(model, prepare_custom_config=custom)
    assert type(prepared.unit) is Observed and prepared.unit.qconfig is DEFAULT
    config = fxq.ConvertCustomConfig().set_observed_to_quantized_mapping(Observed, Rounded)
    for form in (config, config.to_dict()):
        quantized = fxq.convert_fx(prepared, form)
        assert type(quantized.unit) is Rounded and 0.001 < quantized.unit.scale < 0.1
        assert_quantized_like(quantized(x), model(x))
    with pytest.raises(fxq.ConfigError, match="'unit' is a custom Observed"):
        fxq.convert_fx(prepared)
    left_alone = prepare(
        model, mapping={"module_name": [("first", DEFAULT)]}, prepare_custom_config=custom
    )
    assert type(left_alone.unit) is Unit


@pytest.mark.parametrize(
    "custom, message",
    [
        ({"standalone_module_names": ["unit"]}, "Did you mean 'standalone_module_name'"),
        ({"standalone_module_name": "unit"}, "must be a list"),
        (standalone(name="unti"), "no module named 'unti'. Did you mean 'unit'"),
        (standalone(mapping={"module_name": [("first", None)]}), "no module named 'unit.first'"),
        (standalone(ports([1])), "Input 1 of 'unit' is marked as int8"),
        (standalone(ports([], [2])), "Output 2 of 'unit' is marked as int8"),
        ({"preserved_attributes": ["frist"]}, "no attribute 'frist'.*'first'"),
        ({"float_to_observed_custom_module_class": {"static": {Unit: Unit}}}, "from_float"),
        (3, "PrepareCustomConfig argument must be"),
    ],
)
def test_bad_custom_configs(custom, message):
    with pytest.raises(fxq.ConfigError, match=message):
        prepare(parent(), prepare_custom_config=custom)


def test_a_unit_that_cannot_be_traced_is_an_error():
    model = chain(module(lambda self, x: self.conv(x) if x.any() else x, conv=conv()))
    with pytest.raises(
        fxq.CaptureError, match="'0' cannot be a standalone module, because it branches"
    ):
        prepare(model, prepare_custom_config=standalone(name="0"))
