"""What only a GPU can show. `make gpu` runs these."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxq
from helpers import assert_same, batch, chain, linear, small_cnn, sqnr
from trainable import prepared_net, ranges_of, state_of, train

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="there is no GPU")


def perceptron(qconfig):
    torch.manual_seed(0)
    model = chain(linear(64, 64), nn.ReLU(), linear(64, 64)).cuda().train()
    return fxq.prepare_qat_fx(model, {"": qconfig}, (torch.randn(2, 64, device="cuda"),))


MODELS = {
    "static": (lambda: prepared_net(device="cuda"), (4, 8, 8)),
    "learned": (lambda: prepared_net("learned", device="cuda"), (4, 8, 8)),
    "dynamic": (lambda: perceptron(fxq.default_dynamic_qconfig), (64,)),
    "4 bits": (lambda: perceptron(fxq.get_weight_only_qconfig(4)), (64,)),
}


def stepper(model, x, forward=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        (forward or model)(x).square().mean().backward()
        optimizer.step()

    return step


def as_a_graph(model, x):
    """Takes three steps, and returns a function that takes another."""
    step, graph, side = stepper(model, x), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def after_three(model, x, forward=None):
    step = stepper(model, x, forward)
    for _ in range(3):
        step()
    return step


def compiled(model, x):
    return after_three(model, x, torch.compile(model, mode="reduce-overhead"))


@pytest.mark.parametrize("replayed", [as_a_graph, compiled])
@pytest.mark.parametrize("name", MODELS)
def test_a_replayed_step_follows_new_data_and_switches(name, replayed):
    (make, shape), states = MODELS[name], []
    for begin in (after_three, replayed):
        model = make()
        step = begin(
            model, x := torch.linspace(-1, 1, 8 * torch.Size(shape).numel()).view(8, *shape).cuda()
        )
        for number in range(6):
            x.mul_(1.5)
            model.apply(fxq.disable_observer if number == 4 else fxq.enable_observer)
            step()
        states.append(state_of(model))
    torch.testing.assert_close(*states, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("name", MODELS)
def test_a_step_never_waits_for_the_gpu(name):
    make, shape = MODELS[name]
    step = after_three(make(), batch(shape).cuda())
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("other", ["cpu", *["cuda:1"] * (GPUS > 1)])
def test_a_tensor_on_another_device_is_refused(other):
    x, on = torch.ones(2, 8, device="cuda:0"), torch.ones(1, device=other)
    with pytest.raises(ValueError, match=f"rounding is on {other}"):
        torch.ops.fxq.round_per_token(x, None, on, 255)


@pytest.mark.skipif(GPUS < 2, reason="there is one GPU")
def test_a_model_on_the_second_gpu_runs_there():
    first, second = (train(prepared_net(device=f"cuda:{n}"), [0]) for n in range(2))
    torch.testing.assert_close(ranges_of(second), ranges_of(first))


def test_offsets_past_two_to_the_31():
    x = torch.zeros(2**21 + 8, 1024, dtype=torch.bfloat16, device="cuda")
    x[-8:] = torch.randn(8, 1024)
    on, tail = torch.ones(1, device="cuda"), x[-8:].clone().requires_grad_()
    for function in (
        lambda x: fxq.FakeQuantize()(x),
        lambda x: torch.ops.fxq.round_per_token(x, None, on, 255),
        lambda x: torch.ops.fxq.round_weights([x], [on], [None] * 3, [127, 1, 0, 0, 0, 0])[0],
        lambda x: torch.ops.fxq.round_weights([x], [on], [None] * 3, [127, 0, 32, 0, 0, 0])[0],
    ):
        got, wanted = function(x.requires_grad_())[-8:], function(tail)
        assert_same(got, wanted)
        assert_same(
            torch.autograd.grad(got.sum(), x)[0][-8:], torch.autograd.grad(wanted.sum(), tail)[0]
        )


def test_whole_jobs_start_on_the_gpu(tmp_path):
    model, data = small_cnn().eval().cuda(), [batch(size=32).cuda()]
    quantized, x = fxq.quantize(model, data), data[0].cpu()
    wanted = copy.deepcopy(model).cpu()(x)
    assert (
        sqnr(quantized(x), wanted) > 20 and fxq.compare(model, quantized, data).output_error < 0.1
    )

    def evaluate(candidate):
        return min(30, sqnr(candidate(x.to(next(candidate.parameters()).device)).cpu(), wanted))

    assert sqnr(fxq.autotune(model, data, evaluate, max_drop=10)[0](x), wanted) >= 20
    calibrated = fxq.quantize(model, data, convert=False)
    prepared = train(fxq.prepare_qat_fx(calibrated, {}, (data[0],)), [0]).eval()
    trained = fxq.convert_fx(prepared)
    assert sqnr(trained(x), prepared(data[0]).cpu()) > 35
    fxq.save(trained, tmp_path / "model.safetensors")
    assert_same(fxq.load(tmp_path / "model.safetensors", small_cnn())(x), trained(x))
    assert_same(torch.export.export(trained, (x,)).module()(x), trained(x))


def test_ranks_agree_under_nccl(request, tmp_path):
    worker, count = request.path.parents[1] / "support/nccl_worker.py", min(GPUS, 2)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    subprocess.run(
        [*launcher, f"--nproc-per-node={count}", worker, tmp_path], check=True, timeout=300
    )
    first, last = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, count - 1))
    assert_same(first, last)
    torch.testing.assert_close(first["fsdp"], first["ddp"], rtol=0.01, atol=0.01)
