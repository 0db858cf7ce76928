"""A converted graph runs from one native call, which nobody should be able to notice."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

import fxq
from fxq.executor import replay
from helpers import (
    VECTOR,
    assert_same,
    batch,
    calibrated,
    chain,
    conv,
    int8,
    linear,
    module,
    ops_run_by,
    small_cnn,
)
from replaying import native_calls

X = torch.linspace(-2, 2, 512).view(2, 4, 8, 8)


def node_by_node(model, *inputs):
    return torch.fx.Interpreter(model).run(*inputs)


@pytest.fixture
def model():
    quantized = fxq.convert_fx(calibrated(small_cnn()))
    assert native_calls(quantized, X) == 1
    return quantized


def test_it_holds_for_any_input(model):
    for x in (X, batch(size=0), batch(size=5).double(), X.to(memory_format=torch.channels_last)):
        assert native_calls(model, x) == 1
        assert_same(model(x), node_by_node(model, x))


def test_float_ops_are_part_of_the_call():
    def forward(self, x):
        y = self.a(x)
        both = torch.cat([y, self.b(y).sigmoid()], 1)
        return self.c(both.cumsum(1)), y

    prepared = calibrated(module(forward, a=conv(), b=conv(), c=conv(8)))
    quantized = fxq.convert_fx(prepared)
    assert native_calls(quantized, X) == 1
    assert_same(quantized(X), fxq.convert_fx(prepared, debug=True)(X))


def test_an_op_that_cannot_be_replayed_leaves_the_int8_around_it_native():
    def forward(self, x):
        y = self.b(self.a(x).relu())
        return self.c(y + torch.rand_like(y) * 0), y

    quantized = fxq.convert_fx(calibrated(module(forward, a=conv(), b=conv(), c=conv())))
    assert native_calls(quantized, X) == 2
    assert_same(quantized(X), node_by_node(quantized, X))


def test_the_environment_turns_it_off(monkeypatch):
    monkeypatch.setenv("FXQ_EXECUTOR", "0")
    assert native_calls(fxq.convert_fx(calibrated(small_cnn())), X) == 0


def doubled(module, inputs, output):
    return output * 2 if output.is_floating_point() else output


def patch_forward(layer):
    forward = layer.forward
    layer.forward = lambda *args: forward(*args) * 2


CHANGES = {
    "hook": lambda m: int8(m, "6").register_forward_hook(doubled),
    "hook on the model": lambda m: m.register_forward_hook(doubled),
    "pre-hook": lambda m: int8(m, "4").register_forward_pre_hook(lambda _, x: x[0] // 2),
    "buffer in place": lambda m: int8(m, "0").weight_int8.neg_(),
    "buffer's data": lambda m: setattr(int8(m, "6").bias, "data", torch.ones(16)),
    "new buffer": lambda m: setattr(int8(m, "6"), "bias", torch.ones(16)),
    "no buffer": lambda m: setattr(int8(m, "6"), "bias", None),
    "attribute": lambda m: setattr(int8(m, "6"), "activation", "relu"),
    "item of a list": lambda m: int8(m, "4").zero_padding.__setitem__(slice(2), [2, 0]),
    "module": lambda m: setattr(m[6]._fxq, "_6_", nn.Identity()),
    "forward": lambda m: patch_forward(int8(m, "6")),
    "state": lambda m: m.load_state_dict(fxq.convert_fx(calibrated(small_cnn())).state_dict()),
    "dtype": lambda m: m.half(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_once(model, name):
    twin, before = copy.deepcopy(model), model(X)
    for changed in (model, twin):
        torch.manual_seed(1)
        CHANGES[name](changed)
    with torch.device("cpu"):  # a mode, under which it is passed over
        want = twin(X)
    assert want.dtype != before.dtype or not torch.equal(want, before)
    for _ in range(5):
        assert_same(model(X), want)


def test_it_comes_back_once_a_hook_is_gone(model):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        model(X), model(X)
    assert seen.count(model) == seen.count(model.get_submodule("0")) == 2
    assert [native_calls(model, X) for _ in range(4)][-1] == 1


def test_a_recompiled_graph_is_what_runs(model):
    want, output = model(X).neg(), model.graph.output_node()
    with model.graph.inserting_before(output):
        output.args = (model.graph.call_function(torch.neg, output.args),)
    model.recompile()
    assert_same(model(X), want)


def test_modes_and_autocast_see_each_op(model):
    assert {"quantize", "conv", "linear"} <= ops_run_by(model, X)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(X).dtype == torch.bfloat16


def test_a_tensor_subclass_sees_each_op(model):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    assert_same(model(X.as_subclass(Watched)).as_subclass(torch.Tensor), model(X))
    assert torch.ops.fxq.conv in seen


def test_a_bad_input_gets_the_error_of_its_op(model):
    with pytest.raises(Exception, match="x must have 4 channels") as caught:
        model(X[:, :3])
    with pytest.raises(caught.type, match="x must have 4 channels"):
        node_by_node(model, X[:, :3])


def test_copies_get_their_own(model):
    want, copies = model(X), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    int8(model, "0").weight_int8.zero_()
    for other in copies:
        assert native_calls(other, X) == 1
        assert_same(other(X), want)


def test_it_keeps_no_weight_alive():
    quantized = fxq.convert_fx(calibrated(chain(linear()), VECTOR))
    assert native_calls(quantized, batch(VECTOR)) == 1
    weight = weakref.ref(int8(quantized, "0").weight_int8)
    del quantized
    gc.collect()
    assert weight() is None


def test_a_model_that_keeps_getting_new_tensors_is_not_recorded_again(model, monkeypatch):
    made, make = [], replay.record
    monkeypatch.setattr(replay, "record", lambda *args: made.append(1) or make(*args))
    for number in range(100):
        int8(model, 6).bias = torch.full((16,), float(number))
        assert_same(model(X), node_by_node(model, X))
    assert not made


def test_threads_share_it(model):
    inputs, results = [batch() for _ in range(4)], {}

    def work(i):
        results[i] = [model(inputs[i]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i, x in enumerate(inputs):
        assert_same(results[i], [node_by_node(model, x)] * 20)
