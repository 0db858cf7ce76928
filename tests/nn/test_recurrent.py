import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils._pytree import tree_leaves

import fxq
from fxq.ops import recurrent
from helpers import (
    assert_quantized_like,
    assert_same,
    batch,
    calibrated,
    checked,
    float_weights,
    linear,
    module,
    prepare,
    seeds,
)

SEQUENCE = (5, 16)
QCONFIGS = [
    (fxq.default_qconfig, 28),
    (fxq.default_dynamic_qconfig, 28),
    (fxq.get_weight_only_qconfig(), 35),
    (fxq.get_weight_only_qconfig(4, 8), 15),
]


@settings(max_examples=40)
@given(seeds(), st.sampled_from([nn.LSTM, nn.GRU]), st.data())
@pytest.mark.slow
def test_every_option_and_form_of_input(instruction_set, seed, cls, data):
    options = {name: data.draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    options |= {"proj_size": data.draw(st.sampled_from([0, 9]))} if cls is nn.LSTM else {}
    model = cls(16, 24, data.draw(st.integers(1, 2)), **options).eval()
    qconfig, floor = data.draw(st.sampled_from(QCONFIGS))
    prepared = prepare(model, SEQUENCE, {"": qconfig})
    quantized = fxq.convert_fx(prepared, engine=data.draw(st.sampled_from(fxq.engines())))
    packed = pack_sequence([torch.randn(n, 16) for n in (3, 7, 1, 7)], enforce_sorted=False)
    x = data.draw(st.sampled_from([batch((7, 16), 3), torch.randn(7, 16), packed]))
    with torch.no_grad():
        state = model(x)[1] if data.draw(st.booleans()) else None
        got, wanted = quantized(x, state), model(x, state)
    assert_same(tree_leaves(got), tree_leaves(fxq.convert_fx(prepared, debug=True)(x, state)))
    assert isinstance(quantized, cls) and not float_weights(quantized)
    assert isinstance(got[0], PackedSequence) == (x is packed)
    for a, b in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        assert_quantized_like(a, b, floor) if b.is_floating_point() else assert_same(a, b)


def tagger(cls=nn.LSTM):
    def forward(self, x):
        assert isinstance(self.rnn, cls)
        return self.out(self.rnn(x)[0])

    return module(forward, rnn=cls(16, 16, batch_first=True), out=linear())


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("python_root", [False, True])
def test_in_a_model(cls, python_root):
    model, x = tagger(cls), batch(SEQUENCE)
    if python_root:
        model.generate = None
        model.rnn.register_forward_hook(lambda layer, args, result: (-result[0], result[1]))
    quantized = checked(model, SEQUENCE)
    assert fxq.summary(quantized).int8_mac_fraction == 1
    assert_quantized_like(quantized.rnn.weight_hh_l0, model.rnn.weight_hh_l0)
    quantized.rnn.flatten_parameters()
    twins = [copy.deepcopy(quantized).cpu()]
    if not python_root:
        twins += [pickle.loads(pickle.dumps(quantized)), torch.jit.script(quantized)]
    for twin in twins:
        torch.testing.assert_close(twin(x), quantized(x))


def test_what_keeps_it_in_float():
    model, native = tagger(), fxq.get_default_qconfig_mapping()
    static_only = fxq.get_native_backend_config_dict()
    for entry in static_only["configs"]:
        del entry["dtype_configs"][1:]
    with pytest.warns(fxq.FxqWarning, match="Only 11%"):
        reference = fxq.convert_to_reference_fx(calibrated(model, SEQUENCE))
    for kept in (
        prepare(model, SEQUENCE, fxq.get_default_qconfig_mapping().set_object_type(nn.LSTM, None)),
        prepare(
            model, SEQUENCE, native, prepare_custom_config={"non_traceable_module_name": ["rnn"]}
        ),
        prepare(model, SEQUENCE, native, backend_config=static_only),
        reference,
    ):
        assert fxq.summary(kept).int8_mac_fraction == pytest.approx(1 / 9)


def test_it_trains_in_float_and_converts():
    x = batch(SEQUENCE, 32)
    prepared = fxq.prepare_qat_fx(tagger().train(), fxq.get_default_qat_qconfig_mapping(), (x,))
    prepared(x).sum().backward()
    assert prepared.rnn.weight_hh_l0.grad.any()
    assert_quantized_like(fxq.convert_fx(prepared)(x), prepared.eval()(x))


def test_a_wrong_state_is_an_error():
    quantized = fxq.quantize(nn.GRU(16, 8), [batch(SEQUENCE)])
    with pytest.raises(fxq.InputError, match=r"must have shape .*\[1, 5, 8\]"):
        quantized(batch(SEQUENCE), torch.zeros(1, 1, 8))


def test_the_gates_are_torchs():
    x = torch.cat([torch.linspace(-20, 20, 9999), torch.tensor([torch.nan, torch.inf, -1e30])])
    for own, stock in ((recurrent.sigmoid, torch.sigmoid), (recurrent.tanh, torch.tanh)):
        torch.testing.assert_close(own(x), stock(x), rtol=0, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("qconfig, floor", QCONFIGS)
@pytest.mark.parametrize("debug", [False, True])
def test_a_bfloat16_layer_with_a_projection_scripts(qconfig, floor, debug):
    model, x = nn.Sequential(nn.LSTM(16, 24, proj_size=8)).bfloat16(), batch(SEQUENCE).bfloat16()
    quantized = fxq.convert_fx(fxq.prepare_fx(model, {"": qconfig}, (x,)), debug=debug)
    assert_quantized_like(quantized(x)[0], model(x)[0], floor)
    assert_same(torch.jit.script(quantized)(x), quantized(x))


@pytest.mark.parametrize(
    "tied, source",
    [
        ("b.weight_hh_l1", "a.weight_hh_l1"),
        ("a.weight_hh_l1", "a.weight_hh_l0"),
        ("a.weight_ih_l0_reverse", "a.weight_ih_l0"),
    ],
)
def test_tied_weights_stay_in_their_layers(tied, source):
    layers = {name: nn.LSTM(32, 16, 2, bidirectional=True) for name in "ab"}
    model = module(lambda self, x: self.b(self.a(x)[0])[0], **layers)
    setattr(layers[tied[0]], tied[2:], model.get_parameter(source))
    x = torch.randn(5, 8, 32)
    assert_quantized_like(fxq.quantize(model, [x], "dynamic")(x), model(x), 35)


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_jit_trace_takes_other_lengths(cls):
    model, x = module(lambda self, x: self.rnn(x)[0], rnn=cls(16, 16)), torch.randn(5, 2, 16)
    quantized = fxq.quantize(model, [x], "dynamic")
    assert_same(torch.jit.trace(quantized, x)(other := torch.randn(7, 3, 16)), quantized(other))


def test_its_dropout_follows_the_mode():
    x = torch.randn(5, 2, 16)
    quantized = fxq.quantize(
        module(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(16, 16, 2, dropout=0.5)), [x]
    )
    assert_same(quantized(x), quantized(x))
    assert not torch.equal(quantized.train()(x), quantized(x))
