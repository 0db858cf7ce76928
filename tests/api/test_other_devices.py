"""Whole models away from the CPU kernels."""

import copy

import pytest
import torch
from torch import nn
from torch._lazy import ts_backend
from torch.utils._pytree import tree_leaves, tree_map_only

import fxq
from fxq.ops.devices import INT8_OPS
from fxq.ptq.blocks.workplace import Workplace
from helpers import (
    assert_quantized_like,
    assert_same,
    batch,
    chain,
    conv,
    float_weights,
    in_python,
    linear,
    module,
    reloaded,
    small_cnn,
    sqnr,
)
from op_calls import valid_calls
from shippable import CASES
from trainable import QCONFIGS, prepared_net, state_of, train

# torch's lazy device computes on the CPU, but its tensors cannot be mixed with the CPU's.
DEVICES = ["lazy", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(scope="module", autouse=True)
def _devices():
    ts_backend.init()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("kind", QCONFIGS)
@pytest.mark.slow
def test_training_goes_as_on_the_cpu_kernels(other_device, kind):
    model, x = train(prepared_net(kind, device=other_device), [0]).eval(), batch(size=4)
    simulated = model(x.to(other_device)).cpu()
    with torch._C._DisableTorchDispatch():  # which leaves the CPU kernels
        wanted = state_of(train(prepared_net(kind), [0]))
        assert sqnr(fxq.convert_fx(model)(x), simulated) > 45
    torch.testing.assert_close(
        state_of(model), wanted, rtol=0.01, atol=20 if kind == "histogram" else 0.01
    )


def net_that_makes_tensors():
    """It has no norm, whose statistics the lazy device gets wrong."""

    def forward(self, x):
        h = self.drop(self.conv(x).relu()).flatten(1)
        return self.fc(h) + torch.ones(16, device=self.fc.weight.device)

    return module(forward, conv=conv(), drop=nn.Dropout(0.1), fc=linear(256))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["default", "learned"])
@pytest.mark.parametrize("moved", ["before", "after"])
def test_a_model_trained_on_a_device_converts_for_the_cpu(device, kind, moved):
    home, x = device if moved == "before" else "cpu", batch()
    prepared = fxq.prepare_qat_fx(
        net_that_makes_tensors().to(home), {"": QCONFIGS[kind]}, (x.to(home),)
    )
    if moved == "after":
        prepared.to(device)
    assert {value.device.type for value in prepared.state_dict().values()} == {device}
    quantized = fxq.convert_fx(train(prepared, range(2)))
    assert isinstance(quantized, torch.fx.GraphModule) and not float_weights(quantized)
    assert sqnr(quantized(x), prepared.eval()(x.to(device)).cpu()) > 45


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("python_root", [False, True])
def test_a_model_calibrated_on_a_device_converts_for_the_cpu(device, python_root):
    model, x = small_cnn(), batch(size=32)
    if python_root:
        model.generate = None
    moved = copy.deepcopy(model).to(device)
    quantized = fxq.quantize(moved, [x.to(device)])
    assert {p.device.type for p in moved.parameters()} == {device}
    assert_quantized_like(quantized(x), model(x))
    if device == "lazy":
        assert_same(quantized(x), fxq.quantize(model, [x])(x))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("kind", ["default", "learned", "per-tensor"])
def test_a_step_never_waits_for_the_gpu(kind):
    model, x = prepared_net(kind, device="cuda"), batch().cuda()
    observer = fxq.HistogramObserver().cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(observer(x)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert observer.histogram.sum() == x.numel()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_runs_on_a_device_and_comes_back(device, name):
    quantized, x = CASES[name].quantized(), CASES[name].data(size=2)
    want, stored = quantized(x), {k: v.dtype for k, v in quantized.state_dict().items()}
    quantized.to(device)
    with torch.device(device):  # for the tensors that a model makes
        got = quantized(x.to(device))
    assert {buffer.device.type for buffer in quantized.buffers()} == {device}
    assert {k: v.dtype for k, v in quantized.state_dict().items()} == stored
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert ours.device.type == device and sqnr(ours.cpu(), theirs) > 60
    assert_same(quantized.cpu()(x), want)


@pytest.mark.parametrize("name", [name for name in INT8_OPS if name != "bounded_qparams"])
def test_no_int8_op_reads_a_value_on_the_host(name):
    arguments = valid_calls()[name]
    got = INT8_OPS[name](*tree_map_only(torch.Tensor, lambda t: t.to("meta"), arguments))
    for ours, theirs in zip(
        *map(tree_leaves, (got, getattr(torch.ops.fxq, name)(*arguments))), strict=True
    ):
        assert (ours.shape, ours.dtype, ours.is_meta) == (theirs.shape, theirs.dtype, True)


@pytest.mark.parametrize("device", DEVICES)
def test_a_forward_may_move_its_batches_to_the_device(device):
    model, x = chain(*(chain(linear(), nn.Tanh()) for _ in range(2))), batch((16,), 64)
    quantized = fxq.quantize(
        model, [x], "dynamic", device=device, forward=lambda m, b: m(b.to(device))
    )
    assert_quantized_like(quantized(x), model(x), 30)


@pytest.mark.parametrize("device", DEVICES)
def test_a_moved_model_knows_its_device_and_its_ranges(device, tmp_path):
    model, x = net_that_makes_tensors().eval(), batch()
    quantized = reloaded(fxq.quantize(model, [x]), model).to(device)
    assert quantized.fc.weight.device.type == device
    assert_quantized_like(quantized(x.to(device)).cpu(), model(x))
    with pytest.warns(fxq.FxqWarning, match="far outside"):
        assert_quantized_like(quantized(1000 * x.to(device)).cpu(), model(1000 * x))
    with pytest.raises(ValueError, match="Move the model"):
        quantized(x)
    assert_quantized_like(reloaded(quantized, model)(x), model(x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{"mode": "static"}, {"weight_bits": 4, "group_size": 8}])
@pytest.mark.parametrize("keep", [lambda model: model, in_python])
def test_one_block_at_a_time_goes_to_the_device(device, options, keep, monkeypatch):
    model = keep(chain(*(chain(linear(), nn.Tanh(), linear()) for _ in range(3)), linear()))
    x, most, copy_of = torch.randn(64, 16) * torch.logspace(0, -1, 16), [], Workplace._copy
    want = fxq.quantize(model, [x], **options)
    monkeypatch.setattr(
        Workplace,
        "_copy",
        lambda s, t: (
            most.append(sum(isinstance(w, nn.Parameter) for w in s.copies)) or copy_of(s, t)
        ),
    )
    got = fxq.quantize(model, [x], device=device, **options)
    assert max(most) == 2 and all(t.is_cpu for m in (model, got) for t in m.state_dict().values())
    assert sqnr(got(x), model(x)) > sqnr(want(x), model(x)) - 1
    assert fxq.summary(got).output_error == pytest.approx(fxq.summary(want).output_error, 0.1)
