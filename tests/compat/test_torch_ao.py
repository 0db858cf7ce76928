"""torch.ao's objects and the older Quantizer entry point."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.ao import quantization as ao
from torch.ao.quantization import backend_config as ao_backend
from torch.ao.quantization.fx import custom_config as ao_custom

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
    conv,
    int8,
    linear,
    module,
    norm,
    prepare,
    small_cnn,
    sqnr,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")
INT8 = ao_backend.DTypeConfig(torch.quint8, torch.quint8, torch.qint8, torch.float)


def varied():
    reshape = module(lambda self, x: x.reshape(-1, 4, 8, 8))
    layers = conv(), norm(), nn.ReLU(), nn.ConvTranspose2d(4, 4, 1), nn.Sigmoid(), reshape, conv()
    return chain(*layers, nn.LayerNorm(8), linear(8))


@pytest.mark.parametrize(
    "engine, quant_max", [("x86", 127), ("fbgemm", 127), ("qnnpack", 255), ("onednn", 255)]
)
def test_default_mappings_and_reduce_range(engine, quant_max):
    quantized = checked(varied(), mapping=ao.get_default_qconfig_mapping(engine), floor=18)
    assert (
        int8(quantized, 0).output_grid[3] == quant_max and called(quantized).count("Quantize") == 2
    )
    assert int8(quantized, 6).input_grid.tolist() == [1 / 256, 0, 0, 255]  # sigmoid's fixed qparams
    assert fxq.get_default_qconfig(engine) is fxq.default_qconfig


def test_observers_become_native_ones_with_the_same_arguments():
    factory = ao.MovingAverageMinMaxObserver.with_args(
        averaging_constant=0.3, dtype=torch.qint8, reduce_range=True
    )
    mapping = fxq.QConfigMapping().set_global(ao.QConfig(factory, ao.default_weight_observer))
    ours, theirs = mapping.global_qconfig.activation(), factory()
    for x in torch.randn(3, 100) * 5 + 1:
        theirs(ours(x))
    assert type(ours) is fxq.MovingAverageMinMaxObserver
    torch.testing.assert_close(
        ours.calculate_qparams(), theirs.calculate_qparams(), check_dtype=False
    )


def test_torch_dtype_and_scheme_spellings():
    observer = fxq.PerChannelMinMaxObserver(dtype=torch.qint8, qscheme=torch.per_channel_symmetric)
    assert (observer.dtype, observer.qscheme) == (torch.int8, "per_channel_symmetric")
    assert fxq.DTypeConfig(torch.quint8, weight_dtype=torch.qint8) == fxq.DTypeConfig(
        torch.uint8, None, torch.int8
    )


@pytest.mark.parametrize("qconfig", [ao.default_dynamic_qconfig, ao.per_channel_dynamic_qconfig])
def test_dynamic_qconfigs(qconfig):
    mapping = ao.QConfigMapping().set_object_type(nn.Linear, qconfig)
    quantized = checked(small_cnn(), mapping=mapping)
    assert int8(quantized, 6).is_dynamic and isinstance(quantized[0], nn.Conv2d)


@pytest.mark.parametrize("engine", ["x86", "qnnpack"])
def test_qat_mappings(engine):
    model, x = varied(), batch(size=64)
    prepared = fxq.prepare_qat_fx(model.train(), ao.get_default_qat_qconfig_mapping(engine), (x,))
    prepared[1].eval()
    prepared(x).sum().backward()
    assert any(isinstance(m, fxq.FakeQuantize) for m in prepared.modules())
    assert_quantized_like(fxq.convert_fx(prepared)(x), model.eval()(x), floor=18)


@pytest.mark.parametrize("base", [fxq.ObserverBase, ao.ObserverBase])
def test_a_users_own_observer(base):
    class PowerOfTwo(base):
        def __init__(self):
            super().__init__(dtype=torch.qint8)
            self.largest = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.largest.copy_(self.largest.maximum(x.detach().abs().max()))
            return x

        def calculate_qparams(self):
            return (self.largest / 127).log2().ceil().exp2(), torch.tensor(0)

    mapping = {"": fxq.QConfig(PowerOfTwo, PowerOfTwo.with_args())}
    assert int8(checked(small_cnn(), mapping=mapping), 0).output_grid[0].log2().frac() == 0
    with pytest.raises(fxq.CalibrationError, match="saw no data"):
        fxq.convert_fx(prepare(small_cnn(), mapping=mapping))


@pytest.mark.parametrize("name", ["native", "fbgemm", "qnnpack", "onednn", "executorch"])
@pytest.mark.parametrize("as_dict", [False, True])
def test_stock_backend_configs(name, as_dict):
    config = getattr(ao_backend, f"get_{name}_backend_config")()
    config = config.to_dict() if as_dict else config
    expected = ["Quantize", "Int8Conv", "Int8MaxPool", "Int8Conv", "Flatten", "Int8Linear"]
    found = called(checked(small_cnn(), backend_config=config))
    assert [name for name in found if name.startswith("Int8")] == [
        n for n in expected if n.startswith("Int8")
    ]
    assert "BatchNorm2d" not in found and "ReLU" not in found


def backend_of(pattern, dtypes=INT8):
    return ao_backend.BackendPatternConfig(pattern).add_dtype_config(dtypes)


def test_own_backend_and_custom_configs():
    backend = ao_backend.BackendConfig("mine").set_backend_pattern_config(backend_of(nn.Linear))
    inner = ao_custom.PrepareCustomConfig().set_output_quantized_indexes([0])
    custom = ao_custom.PrepareCustomConfig().set_standalone_module_name(
        "1", ao.get_default_qconfig_mapping(), (), inner, backend
    )
    model, x = chain(conv(), small_cnn()), batch()
    quantized = fxq.convert_fx(
        calibrated(model, prepare_custom_config=custom),
        ao_custom.ConvertCustomConfig(),
        engine="x86",
    )
    assert called(quantized[1]).count("Conv2d") == 2 and called(quantized)[-1] == "Dequantize"
    assert_quantized_like(quantized(x), model(x))


@pytest.mark.parametrize(
    "mapping, entry, message",
    [
        (
            {"": ao.float16_dynamic_qconfig},
            None,
            "PlaceholderObserver must be .* not torch.float16",
        ),
        ({"": ao.float16_static_qconfig}, None, "PlaceholderObserver with dtype float16"),
        (
            {"": ao.QConfig(ao.MinMaxObserver, ao.MinMaxObserver.with_args(dtype=torch.qint8))},
            None,
            "per_tensor_affine",
        ),
        (
            {"object_type": [(nn.GRUCell, ao.default_dynamic_qconfig)]},
            None,
            "cannot quantize GRUCell",
        ),
        (None, backend_of(nn.LayerNorm), "no int8 form of .*LayerNorm"),
        (None, backend_of((nn.Linear, nn.ReLU)).set_fuser_method(print), "fuser_method"),
        (None, backend_of(nn.Linear, ao_backend.DTypeConfig(torch.float16)), "input_dtype must be"),
        (
            None,
            backend_of(
                nn.Linear,
                ao_backend.DTypeConfig(ao_backend.DTypeWithConstraints(torch.quint8, 0, 127)),
            ),
            "constraint quant_min_lower_bound on the input",
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(mapping, entry, message):
    backend = entry and ao_backend.BackendConfig("mine").set_backend_pattern_config(entry)
    with pytest.raises(fxq.ConfigError, match=message):
        prepare(chain(linear(), nn.GRUCell(16, 4)), VECTOR, mapping, backend_config=backend)


def test_quantizer_takes_its_first_call_as_example_and_as_data():
    model, x, quantizer = chain(conv(), small_cnn()), batch(size=32), fxq.Quantizer()
    rules = {"": ao.default_qconfig, "standalone_module_name": ["1"]}
    prepared = quantizer.prepare(model, rules)
    with pytest.raises(fxq.CalibrationError, match="saw no data"):
        quantizer.convert(prepared)
    prepared(x)
    quantized = quantizer.convert(prepared)
    assert isinstance(prepared.graph, fx.Graph) and isinstance(quantized[1], fx.GraphModule)
    assert_quantized_like(quantized(x), model(x))
    assert_same(quantizer.convert(prepared, debug=True)(x), quantized(x))


@pytest.mark.parametrize("call_first", [False, True])
def test_quantizer_makes_a_static_qconfig_dynamic(call_first):
    model, x, quantizer = chain(linear(), linear()), batch(VECTOR), fxq.Quantizer()
    prepared = quantizer.prepare_dynamic(
        fx.symbolic_trace(model), {"": ao.default_qconfig, "module_name": [("1", None)]}
    )
    if call_first:
        prepared(x)
    quantized = quantizer.convert(prepared)
    assert_quantized_like(quantized(x * 1000), model(x * 1000))
    assert (
        called(quantized) == ["Int8Linear", "Linear"]
        and fxq.summary(quantized).int8_mac_fraction == 0.5
    )


def test_a_deferred_model_becomes_the_real_one():
    model, x, quantizer = chain(linear(), linear()), batch(VECTOR), fxq.Quantizer()
    rules = {"": fxq.default_qconfig, "standalone_module_name": ["1"]}
    quantized = quantizer.convert(quantizer.prepare_dynamic(model, rules))
    for too_early in (quantized.state_dict, lambda: setattr(quantized, "1", nn.Identity())):
        with pytest.raises(fxq.CalibrationError, match="Call it once first"):
            too_early()
    assert_same(quantized(x), torch.jit.script(quantized)(x))
    setattr(quantized, "1", nn.Identity())
    assert_same(quantized(x), quantized[0](x))


def test_spellings_that_scripts_carry_over():
    entry = fxq.BackendPatternConfig(nn.Linear).set_root_module(nn.Linear)
    backend = fxq.BackendConfig().set_backend_pattern_config(
        entry.add_dtype_config(fxq.DTypeConfig())
    )
    mapping = {
        "": fxq.default_qconfig._replace(activation=fxq.MinMaxObserver.with_args(is_dynamic=False))
    }
    prepared = calibrated(small_cnn(), mapping=mapping, backend_config=backend)
    assert "Int8Linear" in called(
        fxq.convert_fx(prepared, qconfig_mapping=mapping, backend_config=backend)
    )
    with pytest.raises(fxq.ConfigError, match="cannot set qconfigs to None"):
        fxq.convert_fx(prepared, qconfig_mapping={"module_name": [("6", None)]})


def test_torch_aos_switches_work_from_any_module():
    from torch.ao.nn.intrinsic.qat import freeze_bn_stats

    x = batch()
    prepared = fxq.prepare_qat_fx(small_cnn(), fxq.get_default_qat_qconfig_mapping(), (x,)).train()
    prepared(x)
    nn.Sequential(prepared).apply(ao.disable_observer).apply(freeze_bn_stats)
    before = copy.deepcopy(prepared.state_dict())
    rounded = prepared(3 * x)
    assert_same(prepared.state_dict(), before)
    for each in prepared.modules():
        ao.disable_fake_quant(each)
    assert sqnr(prepared(3 * x), rounded) < 30
    with pytest.raises(fxq.ConfigError, match="cannot be scripted"):
        torch.jit.script(prepared)


def test_the_tutorials_names():
    model, x = chain(nn.Embedding(32, 16), linear(), nn.ReLU(), linear()), torch.randint(32, (64,))
    mapping = fxq.QConfigMapping().set_global(
        fxq.QConfig(fxq.default_observer, fxq.default_weight_observer)
    )
    mapping.set_object_type(nn.Embedding, fxq.float_qparams_weight_only_qconfig)
    first, second = (fxq.prepare_fx(model, mapping, (x,)) for _ in range(2))
    fxq.smooth(first, [x]), first(x)
    state = fxq.get_observer_state_dict(first)
    assert not state.keys() & model.state_dict().keys()
    fxq.load_observer_state_dict(second, state)
    assert_same((quantized := fxq.convert_fx(second))(x), fxq.convert_fx(first)(x))
    assert called(quantized) == ["WeightOnlyEmbedding", "Quantize", "Int8Linear", "Int8Linear"]
    assert fxq.default_qat_qconfig.activation == fxq.default_fake_quant


def test_a_dynamic_custom_module_needs_no_observed_class():
    class Doubling(nn.Module):
        def forward(self, x):
            return x * 2

    class Negating(nn.Module):
        from_observed = classmethod(lambda cls, _: cls())

        def forward(self, x):
            return -x

    model, x = chain(linear(), Doubling()), batch((16,))
    custom = {"non_traceable_module_class": [Doubling]}
    prepared = fxq.prepare_fx(model, {"": fxq.default_dynamic_qconfig}, (x,), custom)
    mapping = {"observed_to_quantized_custom_module_class": {"dynamic": {Doubling: Negating}}}
    assert_same(fxq.convert_fx(prepared, mapping)(x), fxq.convert_fx(prepared)(x) / -2)
