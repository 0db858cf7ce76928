import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from fxq import _C
from helpers import (
    assert_quantized_like,
    assert_same,
    batch,
    called,
    chain,
    conv,
    float_weights,
    linear,
    module,
    norm,
    own_class,
    prepare,
    sqnr,
)

WIDE = (64,)
FLOORS = {8: 38, 4: 16}
BITS = pytest.mark.parametrize("bits", [8, 4])


def mlp():
    return chain(linear(64, 100), norm(100, nn.BatchNorm1d), nn.ReLU(), linear(100, 37))


def quantized(model, x, bits, **options):
    return fxq.quantize(model, [x], "weight_only", weight_bits=bits, **options)


@BITS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_it_needs_no_data_and_equals_debug(bits, dtype):
    model, x = mlp().to(dtype), batch(WIDE).to(dtype)
    prepared = fxq.prepare_fx(model, {"": fxq.get_weight_only_qconfig(bits)}, (x * 0,))
    result, packed = fxq.convert_fx(prepared), _C.packed_count()
    assert called(result) == ["WeightOnlyLinear"] * 2 and not float_weights(result)
    assert_quantized_like(result(x), model(x), FLOORS[bits] - 3 * (dtype == torch.bfloat16))
    assert_same(result(x), fxq.convert_fx(prepared, debug=True)(x))
    assert _C.packed_count() <= packed


@BITS
def test_activations_with_outliers_lose_nothing(bits):
    x = batch(WIDE)
    x[:, 3] *= 100
    model = chain(linear(64, 40))
    model[0].weight.data[:, 3] = 0
    layer = quantized(model, x, bits)[0]
    assert sqnr(layer(x), F.linear(x, layer.weight + 0, layer.bias)) > 55
    assert sqnr(layer.weight + 0, model[0].weight) > FLOORS[bits] + 4


@pytest.mark.parametrize(
    "bits, size, per_weight", [(8, 32, 8.125), (4, 32, 4.75), (4, 128, 4.1875)]
)
def test_what_it_stores(bits, size, per_weight):
    model = chain(nn.Linear(256, 64, bias=False))
    state = quantized(model, batch((256,)), bits, group_size=size).state_dict()
    assert sum(tensor.nbytes for tensor in state.values()) * 8 == per_weight * 256 * 64


def test_smaller_groups_are_closer():
    model, x = chain(linear(256, 64)), batch((256,))
    figures = [sqnr(quantized(model, x, 4, group_size=n)(x), model(x)) for n in (256, 32, 8)]
    assert figures == sorted(figures)


def test_a_layer_narrower_than_a_group_gets_8_bits():
    result = quantized(chain(linear(8, 64), linear(64, 8)), batch((8,)), 4)
    assert [key for key in result.state_dict() if "int" in key.split("_")[-1][:3]] == [
        "0._fxq._0_.weight_int8", "1._fxq._1_.weight_int4",
    ]  # fmt: skip


@BITS
@pytest.mark.parametrize("keep", [lambda model: model, own_class])
def test_it_can_be_copied_saved_loaded_and_scripted(bits, keep):
    x = batch(WIDE)
    result, other = (quantized(keep(mlp()), x, bits) for _ in range(2))
    other.load_state_dict(result.state_dict())
    scripted = torch.jit.load(io.BytesIO(torch.jit.script(result).save_to_buffer()))
    for twin in (copy.deepcopy(result), pickle.loads(pickle.dumps(result)), other, scripted):
        assert_same(twin(x), result(x))
    assert result.bfloat16()(x.bfloat16()).dtype == torch.bfloat16


@BITS
def test_the_reference_model_has_the_same_weights(bits):
    prepared, x = prepare(mlp(), WIDE, {"": fxq.get_weight_only_qconfig(bits)}), batch(WIDE)
    assert sqnr(fxq.convert_to_reference_fx(prepared)(x), fxq.convert_fx(prepared)(x)) > 75


@BITS
def test_products_attention_and_recurrent_layers(bits):
    def forward(self, x):
        x = self.rnn(x @ self.matrix)[0]
        return self.attention(x, x, x)[0]

    layers = {"rnn": nn.GRU(64, 64), "attention": nn.MultiheadAttention(64, 4)}
    model, x = (
        module(forward, matrix=nn.Parameter(torch.randn(64, 64) / 8), **layers),
        batch((3, 64)),
    )
    result = quantized(model, x, bits)
    assert_quantized_like(result(x), model(x), FLOORS[bits] - 4)
    assert str(fxq.summary(result)).count(f"int{bits} weight-only") == 6
    assert not float_weights(result)


def test_convs_and_computed_weights_stay_in_float_and_say_so():
    def forward(self, x):
        return F.linear(self.conv(x), self.fc.weight.tanh())

    with pytest.warns(fxq.FxqWarning, match="Nothing in this model runs in int8"):
        table = str(fxq.summary(quantized(module(forward, conv=conv(), fc=linear(8)), batch(), 8)))
    assert "no weight-only conv2d" in table and "its weight is computed" in table


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mode": "weight_only", "weight_bits": 3}, "must be 8 or 4, not 3"),
        ({"mode": "weight_only", "weight_bits": 4, "group_size": 20}, "multiple of 8"),
        ({"mode": "dynamic", "weight_bits": 4}, 'needs mode="weight_only"'),
        ({"mode": "weight-only"}, "Did you mean 'weight_only'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fxq.ConfigError, match=message):
        fxq.quantize(mlp(), [batch(WIDE)], **options)


@pytest.mark.parametrize("bits", [8, 4])
def test_training_simulates_it(bits):
    model, x = chain(linear(64, 64)), batch(WIDE)
    prepared = fxq.prepare_qat_fx(model, {"": fxq.get_weight_only_qconfig(bits)}, (x,))
    assert sqnr(fxq.convert_fx(prepared)(x), prepared(x)) > 75 > sqnr(prepared(x), model(x))
