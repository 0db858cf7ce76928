"""What works on the float module works on the result, or raises."""

import copy
import io
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune

import fxq
from helpers import (
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    called,
    chain,
    conv,
    float_weights,
    in_python,
    int8,
    linear,
    module,
    norm,
    ops_run_by,
    reloaded,
    sqnr,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*runs in Python:fxq.FxqWarning")
QAT = fxq.get_default_qat_qconfig_mapping()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.a_norm, self.b, self.relu = conv(), norm(), conv(), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.b(self.relu(self.a_norm(self.a(x)))) + x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.relu, self.pool = conv(), nn.ReLU(), nn.MaxPool2d(2)
        self.blocks = nn.Sequential(Residual(), Residual())
        self.drop, self.head = nn.Dropout(0.5), linear(64)
        self.options = {"scale": 1.0}

    def features(self, x):
        return self.blocks(self.pool(self.relu(self.stem(x))))

    def forward(self, x):
        return self.head(self.drop(self.features(x).flatten(1))) * self.options["scale"]


PATHS = [path for path, _ in Net().named_modules()]


def quantized_net(**options):
    model = Net().eval()
    return model, fxq.quantize(copy.deepcopy(model), [batch(size=64)], "static", **options)


def for_training(model=None):
    return fxq.prepare_qat_fx(model or Net(), QAT, (batch(),)).train()


def step(model, x):
    torch.manual_seed(5)
    (y := model(x)).square().sum().backward()
    return y


def test_it_has_the_users_class_and_is_a_graph_module():
    model, quantized = quantized_net()
    for result in (quantized, reloaded(quantized, model), copy.copy(quantized), for_training()):
        assert isinstance(result, Net) and isinstance(result, fx.GraphModule)
        assert [name for name, _ in result.named_children()] == list(dict(model.named_children()))
        assert type(result.stem) is nn.Conv2d and "def forward" in result.code
    assert type(type(quantized)()) is Net


@pytest.mark.parametrize("inplace", [False, True])
def test_methods_run_their_blocks_in_int8(inplace):
    (model, quantized), x = quantized_net(inplace=inplace), batch()
    assert_quantized_like(quantized.features(x), model.features(x))
    assert "convolution" not in ops_run_by(quantized.blocks, model.stem(x).relu())


@pytest.mark.parametrize("stage", ["converted", "loaded", "calibrating", "reference"])
def test_a_hook_on_any_module_sees_what_it_sees_in_float(stage):
    (model, result), x = quantized_net(), batch()
    if stage in ("calibrating", "reference"):
        fxq.calibrate(result := fxq.prepare_fx(model, {"": fxq.default_qconfig}, (x,)), [x])
    result = fxq.convert_to_reference_fx(result) if stage == "reference" else result
    result = reloaded(result, model) if stage == "loaded" else result
    for path in PATHS:
        seen = {model: [], result: []}
        for each, calls in seen.items():
            note = lambda _, args, y, calls=calls: calls.append(y.clone())  # noqa: E731
            with each.get_submodule(path).register_forward_hook(note):
                calls.append(each(x))
        assert all(sqnr(*pair) > 22 for pair in zip(seen[result], seen[model], strict=True)), path


def test_a_hook_on_a_block_changes_no_bit():
    (_, quantized), x = quantized_net(), batch()
    want = quantized(x)
    quantized.blocks[0].register_forward_hook(lambda *_: None)
    assert_same(quantized(x), want)
    assert "convolution" not in ops_run_by(quantized, x)


@pytest.mark.parametrize("path", PATHS)
def test_a_hook_or_a_checkpoint_changes_no_bit_of_training(path):
    plain, x, seen = for_training(), batch(), []
    changed = copy.deepcopy(plain)
    changed.get_submodule(path).register_forward_hook(lambda *_: seen.append(1))
    changed.blocks[1] = checkpoint_wrapper(changed.blocks[1])
    assert_same(step(changed, x), step(plain, x))
    assert seen
    for a, b in zip(changed.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad)
    ranges = [{k: v for k, v in m.state_dict().items() if "_val" in k} for m in (changed, plain)]
    assert_same(*ranges)
    assert called(fxq.convert_fx(changed)) == called(fxq.convert_fx(plain))


def test_training_through_a_method_observes_every_edge():
    prepared, x = for_training(), batch(size=64)
    for _ in range(3):
        prepared.head(prepared.features(x).flatten(1)).sum().backward()
    quantized = fxq.convert_fx(prepared)
    assert fxq.summary(quantized).int8_mac_fraction == 1
    assert sqnr(quantized(x), prepared.eval()(x)) > 30


def test_a_new_head_gives_float_features_and_trains():
    (model, quantized), x = quantized_net(), batch()
    model.head = quantized.head = nn.Identity()
    assert_quantized_like(quantized(x), model(x))
    quantized.head = linear(64)
    quantized(x).sum().backward()
    assert quantized.head.weight.grad.any()


def test_slices_of_a_sequential_run():
    model, x = chain(conv(), norm(), nn.ReLU(), conv(), nn.ReLU()), batch()
    quantized = fxq.quantize(model, [x])
    assert len(quantized) == 5
    for end in range(1, 5):
        assert_quantized_like(quantized[:end](x), model[:end](x))


def test_an_item_of_an_attribute_takes_effect_and_other_attributes_cost_nothing():
    (model, quantized), x = quantized_net(), batch()
    quantized.steps_taken = 7
    assert "convolution" not in ops_run_by(quantized, x)
    quantized.options["scale"] = model.options["scale"] = -3.0
    assert_quantized_like(quantized(x), model(x))


def test_an_attribute_that_changes_before_convert_holds_after_it():
    prepared, x = for_training(), batch()
    prepared(x)
    before = fxq.convert_fx(prepared)(x)
    prepared.options["scale"] = -3.0
    assert_quantized_like(fxq.convert_fx(prepared)(x), -3 * before)


def test_convert_refuses_a_layer_that_it_never_observed():
    (prepared := for_training())(batch())
    prepared.head = linear(64)
    with pytest.raises(fxq.ConfigError, match="'head' was replaced after prepare"):
        fxq.convert_fx(prepared)
    prepared = fxq.prepare_fx(Net(), {"": fxq.default_qconfig}, (batch(),))
    prepared(batch())
    prepared.blocks[0].a_norm.bias.data += 1
    with pytest.raises(fxq.ConfigError, match="'blocks.0.a_norm' has new values"):
        fxq.convert_fx(prepared)


@pytest.mark.parametrize("when", ["before", "after"])
def test_dropout_that_is_kept_on_stays_on(when):
    model, x = Net().eval(), batch()
    model.drop.train(when == "before")
    quantized = fxq.quantize(model, [batch(size=64)], "static")
    for result in [quantized, reloaded(quantized, model)]:
        if when == "after":
            model.drop.train(), result.drop.train()
        torch.manual_seed(1)
        want = model(x)
        torch.manual_seed(1)
        assert_quantized_like(result(x), want)


def test_a_train_method_that_freezes_a_backbone_is_obeyed():
    class Frozen(Net):
        def train(self, mode=True):
            super().train(mode).blocks.eval().requires_grad_(False)
            return self

    prepared, x = for_training(Frozen()), batch()
    before = prepared.blocks[0].a_norm.running_mean.clone()
    step(prepared.train(), x)
    assert_same(prepared.blocks[0].a_norm.running_mean, before)
    assert fxq.summary(fxq.convert_fx(prepared)).int8_mac_fraction == 1


def test_in_eval_mode_a_backward_starts_the_ranges_and_a_forward_does_not():
    prepared, x = for_training().eval(), batch()
    prepared(100 * x)
    with pytest.raises(fxq.CalibrationError, match="saw no data.*load"):
        fxq.convert_fx(prepared)
    assert_quantized_like(step(prepared, x).detach(), fxq.convert_fx(prepared)(x))


def attending(**options):
    def forward(self, x):
        keys = x[..., : options.get("kdim", 16)]
        return self.last(self.attention(self.first(x), keys, x)[0])

    attention = nn.MultiheadAttention(16, 2, batch_first=True, **options)
    return module(forward, first=linear(), attention=attention, last=linear())


@pytest.mark.parametrize(
    "build, shape",
    [
        (Net, (4, 8, 8)),
        (attending, (5, 16)),
        (lambda: attending(kdim=8, add_bias_kv=True), (5, 16)),
    ],
)
def test_a_float_checkpoint_and_its_optimizer_go_on_in_training(build, shape):
    model, x = build().train(), batch(shape)
    step(model, x)
    (optimizer := torch.optim.Adam(model.parameters())).step()
    prepared = fxq.prepare_qat_fx(build(), QAT, (x,)).train()
    prepared.load_state_dict(model.state_dict())
    assert_same(dict(prepared.named_parameters()), dict(model.named_parameters()))
    assert list(dict(prepared.named_parameters())) == list(dict(model.named_parameters()))
    (resumed := torch.optim.Adam(prepared.parameters())).load_state_dict(optimizer.state_dict())
    step(prepared, x)
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    resumed.step()
    quantized = fxq.convert_fx(prepared)
    assert sqnr(quantized(x), prepared.eval()(x)) > 30 and not [
        w for w in float_weights(quantized) if w.dim() == 2
    ]


COMPUTED = {
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrization": nn.utils.parametrizations.weight_norm,
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", COMPUTED)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_computed_weights_train_and_convert(kind, when):
    model, x = Net(), batch(size=32)
    if when == "before":
        COMPUTED[kind](model.blocks[0].a)
    prepared = for_training(model)
    if when == "after":
        COMPUTED[kind](prepared.blocks[0].a)
    optimizer = torch.optim.SGD(prepared.parameters(), 1e-4)
    for _ in range(3):
        optimizer.zero_grad(), step(prepared, x), optimizer.step()
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    quantized = fxq.convert_fx(prepared)
    assert fxq.summary(quantized).int8_mac_fraction == 1 and not float_weights(quantized)
    assert sqnr(quantized(x), prepared.eval()(x)) > 30
    assert_same(reloaded(quantized, model)(x), quantized(x))
    if kind == "pruning":
        assert not int8(quantized, "blocks.0.a").weight_int8[prepared.blocks[0].a.weight == 0].any()


def with_a_skip():
    return module(
        lambda self, x: x + F.layer_norm(self.b(self.a(x).relu()), VECTOR), a=linear(), b=linear()
    )


@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
@pytest.mark.parametrize("kind", [in_python, lambda model: model])
def test_the_gradient_of_an_input_is_whole(mode, kind):
    model, x = kind(with_a_skip()), batch(VECTOR, 64).requires_grad_()
    quantized = fxq.quantize(model, [x], mode)
    got, want = (torch.autograd.grad(m(x).square().sum(), x)[0] for m in (quantized, model))
    assert sqnr(got, want) > 15


def test_a_gradient_that_cannot_pass_raises():
    model, x = chain(nn.LayerNorm(16), linear()), batch(VECTOR)
    quantized = fxq.quantize(model, [x]).requires_grad_()
    for each in (quantized, torch.jit.script(quantized)):
        with pytest.raises((fxq.InputError, torch.jit.Error), match="No gradient can pass"):
            each(x)
        with torch.no_grad():
            assert_quantized_like(each(x), model(x))


class Encoder(nn.TransformerEncoder):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) + 1


@pytest.mark.parametrize("cls", [nn.TransformerEncoder, Encoder])
@pytest.mark.parametrize("final", [None, lambda: nn.Sequential(nn.LayerNorm(16), linear())])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_encoder_zeroes_padding_where_float_does(cls, final):
    encoder = cls(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, final and final())
    model = module(lambda self, x, pad: self.encoder(x, src_key_padding_mask=pad), encoder=encoder)
    x, pad = batch((6, 16)), torch.arange(6) >= torch.randint(2, 7, (8, 1))
    quantized = fxq.quantize(model, [(x, torch.zeros_like(pad))], "dynamic")
    for result in (quantized, reloaded(copy.deepcopy(quantized), model)):
        for mask in (pad, pad.flip(1)):
            for is_on in (False, True):
                with torch.set_grad_enabled(is_on):
                    assert_quantized_like(result(x, mask), model(x, mask))


def test_a_compiled_model_notices_a_new_attribute():
    model, x = module(lambda self, x: self.fc(x) / self.heat, fc=linear(), heat=1.0), batch(VECTOR)
    quantized = fxq.quantize(model, [x])
    compiled = torch.compile(quantized, backend="eager")
    assert_same(compiled(x), quantized(x))
    model.heat = quantized.heat = 4.0
    assert_quantized_like(compiled(x), model(x))


@pytest.mark.slow
def test_a_pickle_runs_without_its_classes_and_says_what_needs_them(tmp_path):
    (_, quantized), x = quantized_net(), batch()
    torch.save((quantized, x, quantized(x)), file := tmp_path / "model.pt")
    code = (
        "import sys, torch, pytest, fxq; model, x, y = torch.load(sys.argv[1], weights_only=False);"
        "assert torch.equal(model(x), y); model.options['scale'] = 2;"
        "pytest.raises(fxq.InputError, model, x).match('needs the code of')"
    )
    subprocess.run([sys.executable, "-c", code, file], check=True, cwd=tmp_path)


def test_a_pickle_has_its_classes_where_they_exist():
    (_, quantized), x = quantized_net(), batch()
    torch.save(quantized, file := io.BytesIO())
    opened = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert isinstance(opened, Net) and type(opened.blocks[0]) is Residual
    assert_same(opened.features(x), quantized.features(x))


def scaling(factor):
    return lambda x: x * factor


ATTRIBUTES = {
    "partial": (
        partial(torch.mul, other=1),
        lambda m: setattr(m, "a", partial(torch.mul, other=-1)),
        lambda a, y: a(y),
    ),
    "closure": (scaling(1), lambda m: setattr(m, "a", scaling(-1)), lambda a, y: a(y)),
    "set": ({0}, lambda m: m.a.add(1), lambda a, y: -y if 1 in a else y),
    "array": (np.ones(2), lambda m: m.a.fill(-1), lambda a, y: y * float(a[0])),
    "listed tensor": (
        [torch.ones(16)],
        lambda m: m.a.__setitem__(0, -m.a[0]),
        lambda a, y: y * a[0],
    ),
    "class": (
        1,
        lambda m: setattr(type(m), "forward", lambda self, x: -self.fc(x)),
        lambda a, y: y,
    ),
}


@pytest.mark.parametrize("kind", ATTRIBUTES)
def test_any_kind_of_attribute_takes_effect(kind):
    value, edit, use = ATTRIBUTES[kind]
    block = module(lambda self, x: use(self.a, self.fc(x)), fc=linear(), a=copy.deepcopy(value))
    quantized = fxq.quantize(chain(block), [x := batch(VECTOR)])
    before = quantized(x)
    edit(quantized[0])
    assert_quantized_like(quantized(x), -before + 1e-4)


def test_a_float_layer_that_changes_does_not_make_the_next_one_clip():
    model, x = chain(linear(), nn.LayerNorm(16), linear()), batch(VECTOR, 64)
    quantized = fxq.quantize(model, [x], "static")
    for each in (model, quantized):
        each[1].weight.data.mul_(1.6)
    assert_quantized_like(quantized(x), model(x), 30)


def test_a_hook_on_dropout_does_not_stop_calibration():
    model, x, seen = Net().eval(), batch(size=64), []
    plain, hooked = (
        fxq.prepare_fx(
            model, {"": fxq.QConfig(fxq.MinMaxObserver, fxq.default_weight_observer)}, (x,)
        )
        for _ in range(2)
    )
    for layer in (hooked.drop, hooked.head):
        layer.register_forward_hook(lambda *_: seen.append(1))
    plain(x), hooked(x)
    assert len(seen) == 2
    torch.testing.assert_close(*map(fxq.get_observer_state_dict, (hooked, plain)))


def test_a_state_dict_keeps_an_edit_of_a_folded_norm():
    (model, quantized), x = quantized_net(), batch()
    other = copy.deepcopy(quantized)
    for each in (model, quantized):
        each.blocks[0].a_norm.bias.data += 1
    other.load_state_dict(quantized.state_dict())
    assert_quantized_like(other(x), model(x))


def test_a_float_checkpoint_is_refused_by_a_converted_model_and_restarts_ranges_in_training():
    (_, quantized), x, other = quantized_net(), batch(), Net().eval()
    before = quantized(x)
    with pytest.raises(fxq.InputError, match="has a float 'stem.weight'"):
        quantized.load_state_dict(other.state_dict(), strict=False)
    assert_same(quantized(x), before)
    (prepared := for_training())(x / 100)
    prepared.load_state_dict(other.state_dict())
    assert sqnr(prepared.eval()(x), other(x)) > 30


def test_a_hook_sees_the_channels_that_a_norm_erases():
    model, x = chain(conv(), norm(), conv()), batch()
    model[1].weight.data[:2] = 0
    assert_quantized_like(reloaded(fxq.quantize(model, [x]), model)[0](x), model[0](x))


def test_a_hook_on_an_activation_leaves_the_argument_that_it_changed_in_place():
    def forward(self, x):
        y = self.a(x)
        return self.b(self.act(y) + 2 * y)

    model, x = module(forward, a=linear(), act=nn.ReLU(inplace=True), b=linear()), batch(VECTOR)
    quantized = fxq.quantize(model, [x])
    for each in (model, quantized):
        each.act.register_forward_hook(lambda _, args, y: -y)
    assert_quantized_like(quantized(x), model(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_an_export_has_the_edits():
    (model, quantized), x = quantized_net(), batch()
    for each in (model, quantized):
        each.blocks[1].register_forward_hook(lambda _, args, y: y.flip(1))
        each.head = nn.Identity()
    assert_quantized_like(torch.export.export(quantized, (x,)).module()(x), model(x))
    assert_quantized_like(torch.jit.trace(quantized, x)(x), model(x))


def test_what_would_be_lost_raises():
    model, x = attending(), batch((5, 16))
    quantized = fxq.quantize(model, [x])
    with pytest.raises(fxq.InputError, match="read-only"):
        quantized.attention.in_proj_weight.zero_()
    with pytest.raises(fxq.InputError, match="Forward-mode"):
        torch.func.jvp(quantized, (x,), (x,))
