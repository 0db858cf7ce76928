import copy
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import fx, nn

import fxq
from examples import digits, low_bit
from helpers import (
    IMAGE,
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    called,
    chain,
    conv,
    float_weights,
    int8,
    linear,
    module,
    norm,
    sqnr,
)
from trainable import QCONFIGS, prepared_net, ranges_of, residual_net, state_of, train


def qat(model, shape=IMAGE, qconfig=None):
    return fxq.prepare_qat_fx(
        model.train(), {"": qconfig or fxq.get_default_qat_qconfig()}, (batch(shape),)
    )


def test_fake_quantize_rounds_like_the_kernels_and_passes_gradients_inside_its_range():
    fake, x = fxq.FakeQuantize(quant_max=15), torch.linspace(-3, 3, 100, requires_grad=True)
    fake(torch.tensor([-1.0, 2]))
    y = fake.eval()(x)
    qparams = torch.tensor([0.2, 5, 0, 15])
    assert_same(y, torch.ops.fxq.dequantize(torch.ops.fxq.quantize(x, qparams), qparams))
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
    assert sqnr(quantized(x), simulated) > 45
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


def test_a_relu_runs_inside_the_fake_quantizer_after_it():
    prepared = prepared_net()
    assert not {"ReLU6", "relu"} & set(called(prepared))

    def converted(first):
        before_a_layer = qat(chain(first, nn.ReLU(), conv()))
        assert "ReLU" not in called(before_a_layer)
        before_a_layer(batch())
        return fxq.convert_fx(before_a_layer)

    assert called(converted(nn.GroupNorm(2, 4))) == ["GroupNorm", "relu", "Quantize", "Int8Conv"]
    fused = converted(norm())
    assert called(fused) == ["NormQuantize", "Int8Conv"]
    assert [m.activation for m in fused.modules() if hasattr(m, "gain")] == ["relu"]


def test_a_relu_that_float_code_reads_stays():
    def forward(self, x):
        h = x.relu()
        return self.conv(h), h

    x = batch()
    assert_same(qat(module(forward, conv=conv()))(x)[1], x.relu())


def weights_seen_by(prepared, x):
    """What each conv and linear is given in a forward."""
    seen = []
    modules = (m for m in prepared.modules() if type(m).__name__ == "FakeQuantizeWeight")
    for quantizer in modules:
        quantizer.register_forward_hook(lambda m, args, result: seen.append(result[0].detach()))
    return prepared(x), seen


@pytest.mark.parametrize("kind", QCONFIGS)
def test_convert_uses_the_scales_and_integers_of_training(kind):
    prepared, x = train(prepared_net(kind), range(5)).eval(), batch(size=64)
    quantized = fxq.convert_fx(prepared)
    simulated, weights = weights_seen_by(prepared, x)
    layers = [int8(quantized, path) for path in ("stem.0", "conv", "fc")]
    for layer, weight, bn in zip(
        layers, weights, (prepared.stem[1], prepared.bn, None), strict=True
    ):
        gain = bn.weight / (bn.running_var + bn.eps).sqrt() if bn else torch.ones(16)
        folded = weight.flatten(1) * gain[:, None]
        torch.testing.assert_close(layer.weight.flatten(1), folded, rtol=1e-6, atol=0)
        assert layer.weight_int8.movedim(1, -1).reshape(-1, 2).sum(1).abs().max() <= 128
    scales = [m.scale.item() for m in prepared.modules() if isinstance(m, fxq.FakeQuantize)]
    all_qparams = (
        layers[0].input_grid,
        *(layer.output_grid for layer in layers[:2]),
        layers[2].input_grid,
    )
    assert scales == [qparams[0].item() for qparams in all_qparams]
    assert sqnr(quantized(x), simulated) > 100


@pytest.mark.parametrize("cls", [fxq.FakeQuantize, fxq.LearnableFakeQuantize])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_each_bit_width_converts_to_what_was_simulated(cls, bits):
    weight = cls.with_args(bits=bits, qscheme="per_channel_symmetric")
    up = nn.ConvTranspose2d(4, 4, 2, 2, groups=2)
    resize = nn.UpsamplingBilinear2d(12), nn.ReLU6()  # a size that makes no ties
    tail = nn.Flatten(), linear(4 * 12 * 12), norm(16, nn.BatchNorm1d), nn.ReLU(), linear()
    model = chain(conv(groups=4), norm(), nn.Hardswish(), up, norm(), *resize, *tail)
    prepared = train(qat(model, qconfig=fxq.QConfig(cls.with_args(bits=bits), weight)), range(3))
    quantized, x = fxq.convert_fx(prepared), batch(size=32)
    qdata = [m.weight_int8.abs().max() for m in quantized.modules() if hasattr(m, "weight_int8")]
    assert len(qdata) == 4 and max(qdata) == 2 ** (bits - 1) - 1
    rows = (quantized(x) - prepared.eval()(x)).abs().amax(1)
    assert rows.median() < 1e-5  # a tie can still round the other way


@pytest.mark.parametrize("kind", QCONFIGS)
@pytest.mark.parametrize("zeroed", [slice(None), slice(2)])
def test_a_norm_weight_of_zero_stays_finite_and_is_trained(kind, zeroed):
    model = residual_net()
    model.bn.weight.data[zeroed] = 0
    prepared, x = qat(model, qconfig=QCONFIGS[kind]), batch()
    prepared(x)
    assert sqnr(fxq.convert_fx(prepared)(x), prepared.eval()(x)) > 60
    train(prepared, range(2))
    assert all(v.isfinite().all() for v in prepared.parameters()) and prepared.bn.weight.all()


def test_learning_lowers_the_error_of_a_poor_scale():
    quantizer, x = fxq.LearnableFakeQuantize(bits=3), torch.randn(4000)
    quantizer(x * 4)
    quantizer.disable_observer()
    optimizer, start = torch.optim.Adam(quantizer.parameters(), 0.05), sqnr(quantizer(x), x)
    for _ in range(100):
        optimizer.zero_grad()
        F.mse_loss(quantizer(x), x).backward()
        optimizer.step()
    # The best uniform 3-bit quantizer of a normal variable has a step of 0.586 (Max 1960).
    assert start < 5 < 13.5 < sqnr(quantizer(x), x) and 0.5 < quantizer.scale < 0.7


def test_a_learned_scale_starts_near_the_best():
    x = torch.randn(9999)
    assert (
        sqnr(fxq.LearnableFakeQuantize(bits=3)(x), x) > 13.5 > sqnr(fxq.FakeQuantize(bits=3)(x), x)
    )


def test_a_learned_scale_keeps_up_with_a_layer_that_grows_from_zero():
    quantizer, x = fxq.LearnableFakeQuantize(), torch.randn(999)
    for step in range(300):
        y = quantizer(x * step)
    assert sqnr(y, x * step) > 20


@pytest.mark.parametrize("kind", ["default", "learned", "histogram"])
def test_calibration_starts_the_ranges_and_changes_nothing_else(kind):
    prepared, batches = prepared_net(kind), [batch(size=32) / 9, batch(size=32)]
    before = state_of(prepared)
    fxq.calibrate(prepared, batches)
    after, ranges = state_of(prepared), ranges_of(prepared)
    assert all(torch.equal(after[name], before[name]) for name in after.keys() - ranges.keys())
    assert all(module.training for module in prepared.modules())
    torch.manual_seed(0)
    wanted = residual_net()(batches[1])
    assert sqnr(fxq.convert_fx(prepared)(batches[1]), wanted) > (15 if kind == "learned" else 30)


def test_a_failed_calibration_leaves_the_switches_alone():
    prepared = prepared_net()
    with pytest.raises(RuntimeError):
        fxq.calibrate(prepared, [batch(), batch((3, 8, 8))])
    before = ranges_of(prepared)
    assert prepared.training and not torch.equal(prepared.eval()(batch() * 9), prepared(batch()))
    assert_same(ranges_of(prepared), before)
    assert all(v == 1 for name, v in state_of(prepared).items() if name.endswith("_enabled"))


class NormThenSilu(nn.BatchNorm2d):
    def forward(self, x):
        return F.silu(super().forward(x))


class NoisyInTraining(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * (2 if self.training else 1)


@pytest.mark.parametrize("python_root", [False, True])
@pytest.mark.parametrize(
    "cls, is_folded",
    [(timm.layers.BatchNormAct2d, True), (NormThenSilu, True), (NoisyInTraining, False)],
)
def test_a_subclass_of_batch_norm_trains_as_in_float_and_is_folded(cls, is_folded, python_root):
    model, x = chain(conv(), norm(cls=cls), conv()), batch(size=32)
    if python_root:
        model.generate = None
    prepared = qat(model).apply(fxq.disable_fake_quant)
    assert_same(pickle.loads(pickle.dumps(prepared))(x), prepared(x))
    assert_same(copy.deepcopy(prepared)(x), model(x))
    assert_same(
        {name: prepared.state_dict()[name] for name in model.state_dict()}, model.state_dict()
    )
    quantized = fxq.convert_fx(prepared)
    assert_quantized_like(quantized(x), model.eval()(x), 15)
    assert ("norm" in str(fxq.summary(quantized)).split("\n")[1]) == is_folded
    assert not any(name.endswith("frozen") for name in quantized.state_dict())
    if is_folded and not python_root:
        assert not any("norm" in name.lower() for name in called(quantized))


def test_a_converted_model_has_nothing_left_of_training():
    prepared, x = train(prepared_net("learned"), [0]).apply(fxq.freeze_bn_stats), batch()
    quantized = fxq.convert_fx(prepared)
    assert not quantized._forward_hooks and not float_weights(quantized)
    assert_same(torch.jit.script(quantized)(x), quantized(x))


@pytest.mark.slow
def test_training_wins_back_what_two_bits_cost():
    training, test = digits.load()
    model = digits.train(digits.network(width=8), training, epochs=10, rate=3e-3)
    calibrated = digits.accuracy(low_bit.after_training(model, training, 2), test)
    trained = low_bit.with_training(model, training, 2, fxq.LearnableFakeQuantize)
    assert calibrated + 0.1 < digits.accuracy(trained, test) > digits.accuracy(model, test) - 0.05
