"""A model that is prepared for training, in the loops that people have."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import config as aot_config
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

import fxq
from helpers import VECTOR, assert_same, batch, chain, conv, linear, module, norm, sqnr
from trainable import QCONFIGS, gradients, prepared_net, ranges_of, state_of, train

every_qconfig = pytest.mark.parametrize("kind", QCONFIGS)
both_quantizers = pytest.mark.parametrize("kind", ["default", "learned"])


@every_qconfig
def test_a_resumed_run_equals_an_unbroken_one(kind):
    unbroken, file = prepared_net(kind), io.BytesIO()
    shapes = {name: (value.shape, value.dtype) for name, value in unbroken.state_dict().items()}
    train(unbroken, range(3)).apply(fxq.freeze_bn_stats)
    assert shapes == {name: (v.shape, v.dtype) for name, v in unbroken.state_dict().items()}
    torch.save(unbroken.state_dict(), file)
    resumed, twin = prepared_net(kind, seed=1), copy.deepcopy(unbroken)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(unbroken, range(3, 6))
    for other in (resumed, twin):
        assert_same(state_of(train(other, range(3, 6))), state_of(unbroken))


@both_quantizers
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.9)])
def test_torchs_averaged_model(kind, use_buffers, average):
    model, x = prepared_net(kind), batch(size=32)
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=average, use_buffers=use_buffers)
    for step in range(4):
        averaged.update_parameters(train(model, [step], rate=1e-3))
    assert sqnr(averaged.eval()(x), model.eval()(x)) > 12
    swa_utils.update_bn([batch(size=32)], averaged)
    assert sqnr(fxq.convert_fx(averaged.module)(x), averaged.eval()(x)) > 50
    with pytest.raises(fxq.ConfigError, match=r"Pass its \.module"):
        fxq.convert_fx(averaged)


@both_quantizers
def test_an_average_that_starts_before_the_first_batch_has_the_right_ranges(kind):
    model = prepared_net(kind)
    averaged = copy.deepcopy(model).eval()
    for step in range(3):
        pairs = zip(
            *(m.state_dict().values() for m in (averaged, train(model, [step]))), strict=True
        )
        for old, new in pairs:
            old.copy_(0.999 * old + 0.001 * new)
    assert all(value.isfinite().all() for value in averaged.state_dict().values())
    for old, new in zip(averaged.modules(), model.modules(), strict=True):
        if isinstance(old, fxq.FakeQuantize):
            torch.testing.assert_close(old.scale, new.scale, rtol=0.05, atol=0)
            assert old.fake_quant_enabled


@every_qconfig
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(kind, reentrant):
    plain = train(prepared_net(kind), range(2))
    checkpointed, x = copy.deepcopy(plain), (3 * batch()).requires_grad_()
    plain(x).square().sum().backward()
    checkpoint(checkpointed, x, use_reentrant=reentrant).square().sum().backward()
    assert_same(gradients(checkpointed), gradients(plain))
    # The second forward moves the norms' statistics, as it does in float.
    assert_same(ranges_of(checkpointed), ranges_of(plain))


@both_quantizers
def test_gradients_accumulate_over_forwards_that_move_the_ranges(kind):
    apart, xs = prepared_net(kind), [batch(), 5 * batch()]
    together = copy.deepcopy(apart)
    for x in xs:
        apart(x).square().mean().backward()
    sum(together(x).square().mean() for x in xs).backward()
    torch.testing.assert_close(gradients(together), gradients(apart))


@every_qconfig
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(kind, dtype):
    model, x = train(prepared_net(kind), range(2)), batch(size=32)
    exact = copy.deepcopy(model)
    with torch.autocast("cpu", dtype):
        y = model(x)
    for result in (y, exact(x)):
        (result.float() - 1).square().mean().backward()
    assert y.dtype == dtype and sqnr(model.fc.weight.grad, exact.fc.weight.grad) > 15
    assert {value.dtype for value in model.state_dict().values()} == {torch.float32, torch.int64}


@both_quantizers
def test_a_model_in_bfloat16_keeps_its_ranges_in_float32(kind):
    model, x = prepared_net(kind).bfloat16(), batch().bfloat16()
    model(x).sum().backward()
    assert {v.dtype for k, v in model.state_dict().items() if "_fxq" in k} <= {
        torch.float32,
        torch.int64,
    }
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.fixture
def fresh_compiler():
    # That cache would not notice a change to a backward that is written in C++.
    with aot_config.patch(enable_autograd_cache=False):
        torch.compiler.reset()
        yield


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "kind, root",
    [*((kind, "traced") for kind in QCONFIGS if kind != "histogram"), ("default", "python")],
)
@pytest.mark.slow
def test_it_compiles_whole_and_computes_the_same(kind, root):
    eager = prepared_net(kind, root=root)
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True, backend="aot_eager")
    for model in (eager, compiled):
        train(model, range(2)).apply(fxq.disable_observer)
        train(model, [2])
    torch.testing.assert_close(state_of(compiled._orig_mod), state_of(eager))
    x = batch(size=5)
    assert sqnr(compiled.eval()(x), eager.eval()(x)) > 50
    assert sqnr(fxq.convert_fx(compiled)(x), eager(x)) > 50


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow
def test_inductor_trains_it_at_new_sizes():
    eager = prepared_net()
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True, dynamic=True)
    for size in (8, 5):
        x = batch(size=size)
        for model in (eager, compiled):
            F.mse_loss(model(x), torch.ones(size, 16)).backward()
    assert sqnr(compiled.conv.weight.grad, eager.conv.weight.grad) > 30
    torch.testing.assert_close(state_of(compiled._orig_mod), state_of(eager), rtol=0.01, atol=0.01)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("outermost", ["compile", "checkpoint"])
@pytest.mark.slow
def test_compiling_and_checkpointing_together(outermost):
    plain = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    plain = fxq.prepare_qat_fx(plain, fxq.get_default_qat_qconfig_mapping(), (batch((16,)),))
    plain(batch((16,)))
    model, x = copy.deepcopy(plain), 30 * batch((16,))
    # torch cannot put a checkpoint around any GraphModule that it compiles with fullgraph.
    options = {"fullgraph": outermost == "compile", "backend": "aot_eager"}
    if outermost == "compile":
        y = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), **options)(x)
    else:
        y = checkpoint(torch.compile(model, **options), x, use_reentrant=False)
    for result in (y, plain(x)):
        result.square().sum().backward()
    assert_same(state_of(model), state_of(plain))
    torch.testing.assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("kind", ["default", "learned", "per-tensor"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_two_checkpointed_forwards_each_round_as_they_did(kind, reentrant):
    plain, xs = (
        train(prepared_net(kind), range(2)),
        [(s * batch()).requires_grad_() for s in (9, 2)],
    )
    checkpointed = copy.deepcopy(plain)
    torch.cat([plain(x) for x in xs]).square().sum().backward()
    ys = [checkpoint(checkpointed, x, use_reentrant=reentrant) for x in xs]
    torch.cat(ys).square().sum().backward()
    torch.testing.assert_close(gradients(checkpointed), gradients(plain))


def with_checkpoint(kind, is_on):
    def forward(self, x, unused=None):
        if not self.is_on:
            return self.blocks(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    blocks = chain(*(chain(linear(), nn.ReLU(), linear()) for _ in range(2)))
    model = module(forward, blocks=blocks, is_on=is_on, generate=None).train()
    return fxq.prepare_qat_fx(model, {"": QCONFIGS[kind]}, (batch(VECTOR),))


@pytest.mark.usefixtures("fresh_compiler")
@both_quantizers
@pytest.mark.slow
def test_a_checkpoint_in_the_model_is_kept_and_compiles(kind):
    prepared, x, saved = with_checkpoint(kind, True), batch(VECTOR), []
    compiled = torch.compile(copy.deepcopy(prepared), fullgraph=True, backend="aot_eager")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = prepared(x)
    assert sum(t.numel() for t in saved) == 2 * x.numel()
    for result in (y, compiled(x)):
        result.square().sum().backward()
    torch.testing.assert_close(gradients(compiled._orig_mod), gradients(prepared))
    assert fxq.summary(prepared).int8_mac_fraction == 1


def test_checkpointing_that_is_switched_on_later_still_rounds():
    prepared, x = with_checkpoint("default", False), batch(VECTOR)
    prepared(x)
    want = prepared.apply(fxq.disable_observer)(x)
    prepared.is_on = True
    (got := prepared(x)).sum().backward()
    unrounded = prepared.apply(fxq.disable_fake_quant)(x)
    torch.testing.assert_close(got, want)
    assert not torch.allclose(got, unrounded, atol=1e-4)


def test_update_bn_leaves_frozen_statistics_as_they_are():
    prepared = fxq.prepare_qat_fx(chain(conv(), norm()), {"": fxq.default_qat_qconfig}, (batch(),))
    before = prepared.apply(fxq.freeze_bn_stats)[1].running_var.clone()
    torch.optim.swa_utils.update_bn([batch()], prepared)
    assert torch.equal(prepared[1].running_var, before)
