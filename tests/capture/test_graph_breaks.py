"""What a trace cannot hold keeps its Python forward, and its layers are still quantized."""

import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import fxq
from helpers import (
    IMAGE,
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    calibrated,
    called,
    chain,
    checked,
    conv,
    linear,
    module,
    norm,
    prepare,
)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def branch_on_value(self, h):
    return h * 2 if h.abs().sum() > 0 else h


def branch_on_size(self, h):
    return h * 2 if h.size(0) < 6 else h * 1.9


def loop_on_size(self, h):
    return torch.stack([h[i] for i in range(h.size(0))])


def loop_on_tensor(self, h):
    return torch.stack([row * 2 for row in h.unbind()])


def int_of_size(self, h):
    return h * min(int(h.size(0)), 2)


def hash_of_size(self, h):
    return h * {5: 2}.get(h.size(0), 1.9)


def counts_calls(self, h):
    self.count += 1
    return h


def writes_buffer(self, h):
    self.total += h.sum()
    return h


def keeps_results(self, h):
    self.kept.append(h)
    return h


def no_grad_block(self, h):
    with torch.no_grad():
        return h * 2


def autocast_block(self, h):
    with torch.autocast("cpu", enabled=False):
        return h * 2


def custom_function(self, h):
    return Doubling.apply(h)


def python_random(self, h):
    return h * (1 + 1e-6 * random.random())


def numpy_random(self, h):
    return h * (1 + 1e-6 * np.random.rand())


def through_numpy(self, h):
    return torch.from_numpy(h.detach().numpy() * 2)


def swallows_exceptions(self, h):
    try:
        return h if h.abs().sum() < 0 else h * 2
    except:  # noqa: E722
        return h * 2


def op_that_raises(self, h):
    try:
        return h.view(7, -1, 13)
    except RuntimeError:
        return h


def rank_of_squeezed(self, h):
    return h * h.mean(0, keepdim=True).squeeze().dim()


def wrong_branch_behind_zero_weight(self, h):
    return h + self.total * (h.sin() if type(h) is torch.Tensor else h.cos())


REFUSED = {
    branch_on_value: "branches on a value",
    branch_on_size: "branches on a value or a size",
    loop_on_size: "raised TypeError",
    loop_on_tensor: "loops over",
    int_of_size: "into a Python number",
    hash_of_size: "as a key",
    counts_calls: "changes",
    writes_buffer: "changes",
    keeps_results: "changes",
    no_grad_block: "grad mode",
    autocast_block: "autocast",
    custom_function: "custom autograd",
    python_random: "random numbers",
    numpy_random: "random numbers",
    through_numpy: "ndarray",
    swallows_exceptions: "branches on a value",
    op_that_raises: "raised RuntimeError",
    rank_of_squeezed: "squeezed",
    wrong_branch_behind_zero_weight: "acts differently",
}


def awkward(step):
    def forward(self, x):
        return self.after(step(self, self.before(x)))

    state = {"count": 0, "total": nn.Buffer(torch.zeros(())), "kept": []}
    return module(forward, before=chain(conv(), norm(), nn.ReLU()), after=conv(), **state)


@pytest.mark.parametrize("step", REFUSED, ids=lambda step: step.__name__)
def test_only_the_innermost_module_breaks_the_graph(step):
    inner = awkward(step)
    quantized = checked(chain(chain(conv(), nn.ReLU(), inner), conv()))
    assert isinstance(quantized, fx.GraphModule)
    assert called(quantized) == ["Quantize", "Int8Conv", "Model", "Quantize", "Int8Conv"]
    assert type(quantized.get_submodule("0.2")) is type(inner)
    summary = fxq.summary(quantized)
    assert summary.int8_mac_fraction == 1
    (note,) = [line for line in str(summary).splitlines() if "from Python" in line]
    assert note.startswith("'0.2'") and REFUSED[step] in note


@pytest.mark.parametrize("step", REFUSED, ids=lambda step: step.__name__)
def test_an_untraced_root_keeps_its_class(step):
    model = awkward(step)
    quantized = checked(model)
    assert type(quantized) is type(model) and fxq.summary(quantized).int8_mac_fraction == 1


def test_the_reason_has_the_users_line():
    line = branch_on_value.__code__.co_firstlineno + 1
    assert f"(test_graph_breaks.py:{line})" in str(fxq.summary(prepare(awkward(branch_on_value))))


@pytest.mark.parametrize("step", [counts_calls, writes_buffer, keeps_results, python_random])
def test_the_example_leaves_no_trace(step):
    model, x = chain(awkward(step), nn.Dropout(), norm()).train(), batch()
    generators = torch.get_rng_state(), random.getstate()
    prepared = fxq.prepare_fx(model, fxq.get_default_qconfig_mapping(), (x,))
    inner = prepared.get_submodule("0")
    assert (inner.count, inner.total, inner.kept) == (0, 0, [])
    assert_same(prepared.get_submodule("2").running_mean, model[2].running_mean)
    assert not any(m.has_data() for m in prepared.modules() if isinstance(m, fxq.ObserverBase))
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert model.training


def test_state_goes_on_changing_once_for_each_call():
    quantized = fxq.convert_fx(calibrated(chain(awkward(counts_calls))))
    before = quantized.get_submodule("0").count
    quantized(batch())
    assert quantized.get_submodule("0").count == before + 1


def test_a_flag_that_the_parent_sets_on_a_child_stays_live():
    def forward(self, x):
        self.child.negate = x.size(0) == 5
        return self.child(x)

    child = module(
        lambda self, x: -self.fc(x) if self.negate else self.fc(x), fc=linear(), negate=False
    )
    checked(module(forward, child=child), VECTOR)


def test_a_list_that_an_untraced_child_fills():
    def fill(self, x, found):
        found.append(self.fc(x) if x.sum() != 0 else x)

    def forward(self, x):
        found = []
        self.child(x, found)
        return found

    checked(module(forward, child=module(fill, fc=linear())), VECTOR)


def test_an_in_place_op_before_a_graph_break_runs_once():
    def inner(self, x):
        x.mul_(2)
        return x + 1 if x.sum() != 0 else x

    def forward(self, x):
        h = self.a(x)
        return self.b(self.inner(h) + h)

    checked(module(forward, a=linear(), b=linear(), inner=module(inner)), VECTOR)


@pytest.mark.parametrize("path", ["", "0", "1", "1.0"])
@pytest.mark.parametrize("before", [False, True])
def test_hooks_still_run_on_real_tensors(path, before):
    model, seen = chain(conv(), chain(conv(), norm()), conv()), set()
    if before:
        hook = lambda m, args: seen.add(type(args[0])) or (args[0].flip(1),)  # noqa: E731
        model.get_submodule(path).register_forward_pre_hook(hook)
    else:
        hook = lambda m, args, y: seen.add(type(y)) or y.abs()  # noqa: E731
        model.get_submodule(path).register_forward_hook(hook)
    assert fxq.summary(checked(model)).int8_mac_fraction == 1
    assert seen == {torch.Tensor}


def test_python_can_still_use_a_container_that_has_a_graph():
    def forward(self, x, by_hand=False):
        if x.abs().sum() > 0 and by_hand:
            for layer in self.body:
                x = layer(x)
        else:
            x = self.body(x)
        return x.to(self.body[0].weight.dtype) / len(self.body) + self.body[-1].weight.mean()

    model = module(forward, body=chain(conv(), norm(), nn.ReLU(), conv()))
    quantized, x = checked(model), batch()
    assert_quantized_like(quantized(x, by_hand=True), model(x, by_hand=True))
    assert_quantized_like(quantized.body[0].weight + 0, model.body[0].weight, floor=35)
    assert isinstance(quantized.body[0], nn.Conv2d) and quantized.body[0].out_channels == 4
    assert not any(t.dim() == 4 and t.is_floating_point() for t in quantized.state_dict().values())
    with pytest.raises(fxq.InputError, match="read-only"):
        quantized.body[0].weight.zero_()


def test_a_weight_that_folding_erased_is_kept_or_cannot_be_read():
    model, other = awkward(branch_on_value), checked(awkward(branch_on_value))
    model.before[1].weight.data[0] = 0
    quantized = checked(model)
    assert_quantized_like(quantized.before[0].weight[0] + 0, model.before[0].weight[0])
    other.load_state_dict(quantized.state_dict())
    with pytest.raises(fxq.InputError, match="erased some of its channels"):
        other.before[0].weight.sum()


def test_weights_read_from_python_follow_a_loaded_state_dict():
    source, target = (checked(awkward(branch_on_value)) for _ in "ab")
    target.load_state_dict(source.state_dict())
    assert_same(target.before[0].weight + 0, source.before[0].weight + 0)


def test_only_modules_of_required_tensors_get_graphs():
    def forward(self, x):
        return self.optional(x, x.size(0) == 5) + self.plain(x) if x.sum() != 0 else x

    optional = module(lambda self, x, flip=False: -self.fc(x) if flip else self.fc(x), fc=linear())
    model = module(forward, optional=optional, plain=chain(linear(), nn.ReLU(), linear()))
    scopes = fxq.scope_map(checked(model, VECTOR))
    assert {name.rpartition(".")[0] for name in scopes} == {"optional.fc", "plain"}


def test_a_module_whose_calls_differ_breaks_the_graph():
    child = module(lambda self, x: self.fc(x) * x.dim(), fc=linear())
    model = module(
        lambda self, x: self.child(x) + self.child(x[None])[0] if x.any() else x, child=child
    )
    assert "from one call to the next" in str(fxq.summary(checked(model, VECTOR)))


def test_a_root_with_generate_keeps_its_class():
    model = chain(linear(), nn.ReLU(), linear())
    model.generate = "any attribute"
    quantized = checked(model, VECTOR)
    assert type(quantized) is nn.Sequential and len(quantized) == 3


def test_a_root_that_takes_a_cache_keeps_its_class():
    class Cache:
        def __init__(self):
            self.rows = OrderedDict()

    def forward(self, x, cache):
        cache.rows["last"] = self.fc(x)
        return cache.rows["last"]

    model, cache = module(forward, fc=linear()), Cache()
    quantized, x = fxq.quantize(model, [(batch(VECTOR, 64), Cache())]), batch(VECTOR)
    assert quantized(x, cache) is cache.rows["last"]
    assert_quantized_like(cache.rows["last"], model.fc(x))


def test_stock_transformer_layers_do_not_bypass_their_linears():
    layer = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True)
    quantized = checked(nn.TransformerEncoder(layer, 2).eval(), (6, 16))
    assert fxq.summary(quantized).int8_mac_fraction == 1


def test_a_branch_that_calibration_never_took_stays_in_float():
    model = module(
        lambda self, x: self.a(x) if len(x) == 8 else self.b(F.relu(x)), a=conv(), b=conv()
    )
    model = module(lambda self, x: self.inner(self.first(x)), inner=model, first=conv())
    with pytest.warns(fxq.FxqWarning) as caught:
        quantized = fxq.convert_fx(calibrated(model, IMAGE))
    assert "Calibration ran 'inner.b', which the example did not" in str(caught[0].message)
    assert "'inner.a' never ran in calibration" in str(caught[1].message)
    assert "Only 50%" in str(caught[2].message) and caught[2].filename == __file__
    table = str(fxq.summary(quantized))
    assert "it saw no data in calibration" in table and "the example did not call it" in table
    x = batch()
    assert_quantized_like(quantized(x), model(x))
