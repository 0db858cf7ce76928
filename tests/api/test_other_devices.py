"""Whole models away from the CPU kernels."""

import copy

import pytest
import torch
from torch import nn
from torch._lazy import ts_backend

import fxq
from helpers import (
    assert_quantized_like,
    assert_same,
    batch,
    conv,
    float_weights,
    linear,
    module,
    small_cnn,
    sqnr,
)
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
