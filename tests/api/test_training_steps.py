"""What a training step asks of the host, and models that are too large to build in one piece."""

import contextlib
import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fxq
from checkpoints import TOKENS, built
from fxq.nn import weight_bank
from helpers import assert_same, batch, chain, in_python, linear, module, sqnr
from trainable import gradients, prepared_net, residual_net, state_of, train

DEFAULT = fxq.get_default_qat_qconfig_mapping()
GROUPS = {"": fxq.get_weight_only_qconfig(4, 8)}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def calls_in_a_step(model, x):
    with Calls() as calls:
        model(x).sum().backward()
    return Counter(calls.names)


def blocks(count, run=lambda block, x: block(x)):
    def forward(self, x):
        for block in self.blocks:
            x = run(block, x)
        return x

    inner = nn.ModuleList(chain(linear(), nn.ReLU(), linear()) for _ in range(count))
    return module(forward, blocks=inner).train()


@pytest.mark.parametrize("mapping", [DEFAULT, GROUPS])
@pytest.mark.parametrize("keep", [in_python, lambda model: model])
def test_one_call_rounds_all_the_weights(mapping, keep):
    x = batch((16,))
    calls = calls_in_a_step(fxq.prepare_qat_fx(keep(blocks(6)), mapping, (x,)), x)
    assert calls["round_weights"] == 1 and not calls["weight_qparams"] + calls["fake_quantize"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_takes_one_more_and_gives_the_same_gradients(reentrant):
    x, found = batch((16,)).requires_grad_(), []
    for run in (
        lambda block, x: block(x),
        lambda block, x: checkpoint(block, x, use_reentrant=reentrant),
    ):
        torch.manual_seed(0)
        prepared = fxq.prepare_qat_fx(in_python(blocks(3, run)), GROUPS, (x,))
        found.append((calls_in_a_step(prepared, x)["round_weights"], gradients(prepared)))
    assert [count for count, _ in found] == [1, 4]
    assert_same(found[0][1], found[1][1])


def test_large_weights_are_rounded_a_few_at_a_time(monkeypatch):
    x = batch((16,))
    prepared = fxq.prepare_qat_fx(blocks(3), GROUPS, (x,))
    wanted = copy.deepcopy(prepared)(x)
    monkeypatch.setattr(weight_bank, "_MOST_BYTES", 2 * 16 * 16 * 4)
    assert calls_in_a_step(prepared, x)["round_weights"] == 3
    assert_same(prepared(x), wanted)


def test_a_weight_is_never_rounded_before_its_last_change():
    x = batch((16,))
    prepared = fxq.prepare_qat_fx(in_python(blocks(2)), GROUPS, (x,))
    last = prepared.blocks[1]

    def double(*_):
        with torch.no_grad():
            last[0].weight.mul_(2)

    with prepared.blocks[0].register_forward_hook(double):
        got = prepared(x)
    assert_same(got, prepared(x))
    last[2].weight.data.zero_()
    assert_same(last(x), last[2].bias.expand(len(x), -1))


def test_layers_after_one_that_ran_without_gradients_get_theirs():
    def forward(self, x):
        with torch.no_grad():
            x = self.frozen(x)
        return self.head(x)

    x = batch((16,))
    prepared = fxq.prepare_qat_fx(
        in_python(module(forward, frozen=linear(), head=linear())), GROUPS, (x,)
    )
    prepared(x).sum().backward()
    assert prepared.head.weight.grad.any() and prepared.frozen.weight.grad is None


def test_each_gradient_arrives_as_its_layer_finishes():
    x, order = batch((16,)), []
    prepared = fxq.prepare_qat_fx(in_python(blocks(2)), GROUPS, (x,))
    prepared.blocks[1][2].weight.register_post_accumulate_grad_hook(lambda _: order.append("last"))
    prepared.blocks[0].register_forward_hook(
        lambda _, __, y: y.register_hook(lambda _: order.append("first")) and None
    )
    prepared(x).sum().backward()
    assert order == ["last", "first"]


def test_the_residual_add_runs_inside_the_fake_quantizer(device):
    fused, x = prepared_net(device=device), batch().to(device)
    apart = copy.deepcopy(fused)
    for quantizer in (m for m in apart.modules() if isinstance(m, fxq.FakeQuantize)):
        quantizer.register_forward_pre_hook(
            lambda _, a: (sum(a[0]), *a[1:]) if type(a[0]) is tuple else a
        )
    for model in (fused, apart):
        model(x).square().sum().backward()
    assert_same(gradients(fused), gradients(apart))
    assert_same(state_of(fused), state_of(apart))
    with Calls() as calls:
        fused(x)
    assert "add" not in calls.names


def test_a_step_repeats_its_ops_and_reads_nothing_back():
    prepared, x = train(prepared_net(), [0]), batch()
    steps = []
    for size in (1, 50):
        prepared.zero_grad()
        with Calls() as calls:
            prepared(x * size).sum().backward()
        steps.append(calls.names)
    assert steps[0] == steps[1] and not {"_local_scalar_dense", "equal", "nonzero"} & {*steps[0]}


@pytest.mark.parametrize(
    "make, x, mapping",
    [
        (residual_net, batch(), DEFAULT),
        (lambda: nn.TransformerEncoderLayer(16, 2, 32, 0), torch.randn(3, 2, 16), DEFAULT),
        (lambda: built("Mixtral"), TOKENS[0]["input_ids"], {"": fxq.get_weight_only_qconfig(4)}),
    ],
)
@pytest.mark.parametrize("example", ["cpu", "meta"])
def test_a_meta_model_is_prepared_as_a_real_one_is(make, x, mapping, example):
    model = make().train()
    wanted = fxq.prepare_qat_fx(model, mapping, (x,))
    got = fxq.prepare_qat_fx(copy.deepcopy(model).to("meta"), mapping, (x.to(example),))
    assert all(parameter.is_meta for parameter in got.parameters())
    got.to_empty(device="cpu").load_state_dict(model.state_dict())
    for name, buffer in model.named_buffers():  # some are in no state_dict
        got.get_buffer(name).copy_(buffer)
    assert_same(*(getattr(y, "logits", y) for y in (got(x), wanted(x))))
    assert_same(got.state_dict(), wanted.state_dict())


def test_the_native_step_does_what_python_does():
    quick = prepared_net()
    slow = copy.deepcopy(quick)
    for step in range(4):
        x = batch() * (1 + step)
        for model, mode in ((quick, contextlib.nullcontext()), (slow, torch.device("cpu"))):
            model.train(step != 2).zero_grad()
            with mode:  # under which the executor is passed over
                model(x).square().sum().backward()
        assert_same(gradients(quick), gradients(slow))
        assert_same(state_of(quick), state_of(slow))


def test_an_ordinary_step_runs_no_quantizer_in_python(monkeypatch):
    x, calls, forward = batch((16,)), [], fxq.FakeQuantize.forward
    prepared = fxq.prepare_qat_fx(in_python(blocks(2)), DEFAULT, (x,))
    monkeypatch.setattr(fxq.FakeQuantize, "forward", lambda *a: calls.append(a) or forward(*a))
    prepared(x)
    assert not calls
    prepared.eval()(x)
    assert calls


CHANGES = {
    "new weight": lambda m: setattr(m.blocks[1][0], "weight", nn.Parameter(torch.eye(16))),
    "new bias": lambda m: setattr(m.blocks[1][0], "bias", nn.Parameter(torch.ones(16))),
    "hook": lambda m: m.blocks[0][0].register_forward_hook(lambda _, __, y: -y),
    "pruning": lambda m: prune.l1_unstructured(m.blocks[1][2], "weight", 0.5),
    "switch": lambda m: m.apply(fxq.disable_fake_quant),
    "new layer": lambda m: m.blocks[0].__setitem__(1, nn.Tanh()),
}


@pytest.mark.filterwarnings("ignore::fxq.FxqWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_takes_effect_at_once(name):
    x = batch((16,))
    prepared = fxq.prepare_qat_fx(in_python(blocks(2)), DEFAULT, (x,))
    before = [prepared(x) for _ in range(3)][-1]
    twin = copy.deepcopy(prepared)
    for model in (prepared, twin):
        CHANGES[name](model)
    with torch.device("cpu"):
        wanted = twin(x)
    assert not torch.equal(wanted, before)
    assert_same(prepared(x), wanted)


class Constrained(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.05, 0.05)
        return super().forward(x)


def renormalize(layer, _):
    layer.weight.data.copy_(torch.renorm(layer.weight.data, 2, 0, 0.1))


@pytest.mark.parametrize("kind", ["own code", "hook"])
def test_a_constraint_that_writes_data_comes_before_the_rounding(kind):
    x, last = batch((16,)), Constrained(16, 16) if kind == "own code" else linear()
    prepared = fxq.prepare_qat_fx(in_python(chain(linear(), last)), GROUPS, (x,))
    prepared(x)
    if kind == "hook":
        prepared[1].register_forward_pre_hook(renormalize)
    prepared[1].weight.data.normal_()
    assert_same(prepared(x), prepared(x))


def test_a_module_may_have_any_name():
    model = module(lambda self, x: self.found(x), found=chain(linear(), linear()))
    x = batch((16,))
    assert sqnr(fxq.prepare_qat_fx(model, DEFAULT, (x,))(x), model(x)) > 20
