import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import fx, nn

import fxq
from helpers import (
    IMAGE,
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    called,
    chain,
    conv,
    linear,
    module,
    norm,
    sqnr,
)


def qat(model, shape=IMAGE, qconfig=None):
    return fxq.prepare_qat_fx(
        model.train(), {"": qconfig or fxq.get_default_qat_qconfig()}, (batch(shape),)
    )


def residual_net():
    def forward(self, x):
        h = self.stem(x)
        return self.fc((self.bn(self.conv(h)) + h).relu().mean((2, 3)))

    stem = chain(conv(padding_mode="replicate"), norm(), nn.ReLU6())
    return module(forward, stem=stem, conv=conv(), bn=norm(), fc=linear(4))


def test_fake_quantize_rounds_like_the_kernels_and_passes_gradients_inside_its_range():
    fake, x = fxq.FakeQuantize(quant_max=15), torch.linspace(-3, 3, 100, requires_grad=True)
    fake(torch.tensor([-1.0, 2]))
    y = fake.eval()(x)
    grid = torch.tensor([0.2, 5, 0, 15])
    assert_same(y, torch.ops.fxq.dequantize(torch.ops.fxq.quantize(x, grid), grid))
    y.sum().backward()
    assert_same(x.grad, ((x > -1.1) & (x < 2.1)).float())


def test_training_keeps_every_parameter_and_gives_floats_gradients():
    model, x = residual_net(), batch(size=32)
    prepared = qat(model)
    assert dict(prepared.named_parameters()).keys() == dict(model.named_parameters()).keys()
    for m in (model, prepared):
        (m(x) - 1).square().mean().backward()
    for name, parameter in model.named_parameters():
        if parameter.grad.norm() > 1e-4:
            assert sqnr(prepared.get_parameter(name).grad, parameter.grad) > 10, name
    assert sqnr(prepared.bn.running_var, model.bn.running_var) > 40


@pytest.mark.parametrize("quant_max", [255, 15])
def test_the_converted_model_computes_what_was_trained(quant_max):
    weight = fxq.PerChannelMinMaxObserver.with_args(quant_max=quant_max)
    model, x = residual_net(), batch(size=32)
    model.bn.weight.data[0] = 0
    prepared = qat(
        model, qconfig=fxq.QConfig(fxq.FakeQuantize.with_args(quant_max=quant_max), weight)
    )
    optimizer = torch.optim.SGD(prepared.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        prepared(x).square().mean().backward()
        optimizer.step()
    simulated, quantized = prepared.eval()(x), fxq.convert_fx(prepared)
    assert called(quantized) == [
        "pad",
        "Quantize",
        "Int8Conv",
        "Int8Conv",
        "Int8Mean",
        "Int8Linear",
    ]
    assert sqnr(quantized(x), simulated) > (45 if quant_max == 255 else 28)
    assert_same(quantized(x), fxq.convert_fx(prepared, debug=True)(x))


def test_ranges_do_not_move_in_eval_mode():
    prepared = qat(residual_net())
    prepared(batch())
    before = {name: value.clone() for name, value in prepared.state_dict().items()}
    prepared.eval()(batch() * 100)
    assert_same(prepared.state_dict(), before)


def functional_dropout(self, x):
    return F.dropout(x, 0.5, training=self.training)


def branches_on_mode(self, x):
    return x * torch.rand_like(x) * 2 if self.training else x


def compares_mode_by_identity(self, x):
    return x * torch.rand_like(x) * 2 if self.training is True else x + 0


@pytest.mark.parametrize(
    "noise, left_in_graph",
    [
        (nn.Dropout(), []),
        (module(functional_dropout), []),
        (module(branches_on_mode), []),
        (torchvision.ops.StochasticDepth(0.5, "row"), []),
        (module(compares_mode_by_identity), ["Model", "Quantize"]),
    ],
)
def test_modes_stay_live(noise, left_in_graph):
    model, x = chain(linear(), nn.ReLU(), noise, linear()), batch(VECTOR, 64)
    prepared = qat(model, VECTOR)
    assert isinstance(prepared, fx.GraphModule) and sqnr(prepared(x), prepared(x)) < 15
    assert_quantized_like(prepared.eval()(x), model.eval()(x))
    quantized = fxq.convert_fx(prepared)
    assert called(quantized) == ["Quantize", "Int8Linear", *left_in_graph, "Int8Linear"]
    assert_quantized_like(quantized(x), model(x))


def test_a_pickled_model_still_follows_the_mode():
    prepared, x = qat(chain(linear(), module(functional_dropout)), VECTOR), batch(VECTOR)
    prepared(x)
    loaded = pickle.loads(pickle.dumps(prepared.eval()))
    assert_same(loaded(x), prepared(x))
    assert (loaded.train()(x) == 0).float().mean() > 0.3


def test_a_frozen_norm_stays_frozen():
    model = chain(conv(), norm(), conv()).train()
    model[1].eval()
    prepared = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (batch(),))
    assert prepared.training and not prepared[1].training


def test_a_parametrization_goes_on_being_trained():
    model, x = chain(nn.utils.parametrizations.weight_norm(conv())), batch()
    prepared = qat(model)
    prepared(x).sum().backward()
    assert [p.grad is not None for p in prepared.parameters()] == [True] * 3
    assert called(fxq.convert_fx(prepared)) == ["Quantize", "Int8Conv"]


def test_switches():
    model, x = residual_net(), batch(size=32)
    prepared = qat(model).apply(fxq.disable_fake_quant).apply(fxq.freeze_bn_stats).train()
    assert sqnr(prepared(x), model.eval()(x)) > 100
    prepared.apply(fxq.enable_fake_quant).apply(fxq.disable_observer)
    before = copy.deepcopy(prepared.state_dict())
    assert_quantized_like(copy.deepcopy(prepared).train()(x), model(x))
    prepared(x * 9)
    assert_same(prepared.state_dict(), before)
    prepared.apply(fxq.enable_observer).apply(fxq.update_bn_stats)(x * 9)
    moved = {
        name.rpartition(".")[2]
        for name, value in prepared.state_dict().items()
        if not torch.equal(value, before[name])
    }
    assert {"running_var", "max_val"} <= moved
