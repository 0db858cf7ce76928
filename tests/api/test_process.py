"""fxq beside the rest of a process: other threads, forks, signals and other writers."""

import copy
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn

import fxq
from fxq.io import drafts
from fxq.passes.convert import builders
from helpers import (
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    chain,
    float_weights,
    int8,
    linear,
    module,
)

DRAWS = (random.random, np.random.rand, lambda: torch.rand(1, dtype=torch.float64).item())


def mlp():
    return chain(linear(), nn.ReLU(), linear())


def in_child(work):
    """The child's exit status. It has some seconds."""
    if (pid := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(30)
            torch.set_num_threads(1)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1]


@pytest.mark.parametrize("is_random", [False, True])
def test_another_threads_draws_neither_repeat_nor_change_the_model(is_random):
    drawn, interferes = [], False

    def draw_elsewhere():
        thread = threading.Thread(target=lambda: drawn.extend(draw() for draw in DRAWS))
        thread.start(), thread.join()

    def forward(self, x):
        draw_elsewhere() if interferes else None
        return self.last(self.first(x) + torch.randn(16) * 0.1 * is_random)

    model, x = module(forward, first=linear(), last=linear()), batch(VECTOR, 64)
    alone, interferes = fxq.quantize(model, [x]), True
    assert_same(fxq.quantize(model, [x]).state_dict(), alone.state_dict())
    assert len(set(drawn)) == len(drawn) > 9


def test_the_generators_are_where_they_were():
    def forward(self, x):
        return self.fc(x + (random.random() + np.random.rand() + torch.rand_like(x)) * 1e-3)

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    model, x = module(forward, fc=linear()), batch(VECTOR, 64)
    before = states()
    assert "random numbers" in str(fxq.summary(fxq.quantize(model, [x])))
    assert states() == before


def test_threads_quantize_at_once_and_leave_torch_as_it_was():
    model, x, results = mlp(), batch(VECTOR, 64), []
    before = dict(vars(nn.Module)), random.random
    work = lambda: results.extend(fxq.quantize(copy.deepcopy(model), [x]) for _ in range(3))  # noqa: E731
    for thread in (threads := [threading.Thread(target=work) for _ in range(3)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert_same([result(x) for result in results], [fxq.quantize(model, [x])(x)] * 9)
    assert (dict(vars(nn.Module)), random.random) == before
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("call", range(1, 7))
def test_a_child_can_quantize_whatever_another_thread_was_doing(call):
    inside, go, calls = threading.Event(), threading.Event(), []

    def forward(self, x):
        calls.append(1)
        if len(calls) == call:
            inside.set(), go.wait()
        return self.fc(x)

    x = batch(VECTOR, 64)
    thread = threading.Thread(target=fxq.quantize, args=(module(forward, fc=linear()), [x]))
    thread.start()
    try:
        assert inside.wait(30) and in_child(lambda: fxq.quantize(mlp(), [x])(x)) == 0
    finally:
        go.set(), thread.join()


def test_a_child_finds_no_native_lock_held():
    x, stop = batch(VECTOR, 4096), threading.Event()
    quantized, observer = fxq.quantize(mlp(), [x]), fxq.HistogramObserver()

    def busy():
        torch.set_num_threads(1)
        while not stop.is_set():
            quantized(observer(x))

    threads, thread = torch.get_num_threads(), threading.Thread(target=busy)
    thread.start()
    try:
        assert [in_child(lambda: quantized(observer(x))) for _ in range(10)] == [0] * 10
    finally:
        stop.set(), thread.join(), torch.set_num_threads(threads)


def test_ctrl_c_leaves_the_float_model_or_the_finished_one(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model, x, round_weights = mlp(), batch(VECTOR, 64), builders.rounded_weights
    want = model(x)

    def batches():
        yield x
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fxq.quantize(model, batches(), "static", inplace=True)
    assert_same(model(x), want)
    monkeypatch.setattr(
        builders,
        "rounded_weights",
        lambda *a: signal.raise_signal(signal.SIGINT) or round_weights(*a),
    )
    with pytest.raises(KeyboardInterrupt):
        fxq.quantize(model, [x], "static", inplace=True)
    assert_quantized_like(model(x), want)
    assert (
        not float_weights(model) and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )


def test_a_save_clears_a_killed_ones_draft_and_leaves_a_live_ones(tmp_path):
    quantized = fxq.quantize(mlp(), [batch(VECTOR)])

    def killed():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        fxq.save(quantized, tmp_path / "model")

    assert in_child(killed) == signal.SIGKILL and len(os.listdir(tmp_path)) == 1
    with drafts.replacing(tmp_path / "other") as draft:
        fxq.save(quantized, tmp_path / "model")
        draft.write_text("whole")
    assert sorted(os.listdir(tmp_path)) == ["model", "other"]


def test_a_model_always_saves_to_the_same_bytes_under_any_name(tmp_path):
    model, x = mlp(), batch(VECTOR)
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    paths = [folder / os.fsdecode(b"\xe9%d" % i) for i in range(8)]
    for path in paths:
        fxq.save(quantized := fxq.quantize(model, [x]), path)
    assert len({path.read_bytes() for path in paths}) == 1
    assert_same(fxq.load(paths[0], model)(x), quantized(x))
    with pytest.raises(fxq.FileError, match="is a folder"):
        fxq.save(quantized, f"{tmp_path}/new/")


def test_a_write_to_any_part_of_a_large_shared_weight_is_noticed():
    x = torch.randn(8, 600)
    quantized = fxq.quantize(torch.nn.Sequential(torch.nn.Linear(600, 333)), [x], "static")
    weight = int8(quantized.share_memory(), 0).weight_int8
    for place in ((0, 0), (150, 7), (332, 599)):
        before = quantized(x)
        weight.data[place] = -40 if weight[place] > 0 else 40
        assert not torch.equal(quantized(x), before)


WRITES = {
    "data": lambda weight: weight.data[3, 2].add_(40),
    "numpy": lambda weight: weight.numpy().__setitem__((3, 2), 40 + weight[3, 2].item()),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", ["plain", "inference", "shared"])
def test_packed_weights_follow_any_write(kind, write):
    x = batch(VECTOR)
    with torch.inference_mode(kind == "inference"):
        quantized = copy.deepcopy(fxq.quantize(mlp(), [x], "static"))
        if kind == "shared":
            quantized.share_memory()
        int8(quantized, 2).weight_int8[3, 2] = 0
        for _ in range(2):
            before = quantized(x)
            WRITES[write](int8(quantized, 2).weight_int8)
            assert_same(quantized(x), copy.deepcopy(quantized)(x))
            assert not torch.equal(quantized(x), before)
