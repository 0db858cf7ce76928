"""Whatever Python code does, its replay does the same, or leaves the call to it."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import math
import os
import random
import threading
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import assert_same
from replaying import Replayed, holding, replayed

SHAPES = [(2, 4, 6), (3, 8, 2), (2, 4, 6), (5, 6, 4)]


def inputs():
    return [torch.randn(shape) for shape in SHAPES]


def filled(x):
    y = torch.zeros(x.size(0), 2 * x.size(1), x.size(2), dtype=x.dtype, device=x.device)
    y[:, ::2] = x
    y[:, 1] = 3
    y[torch.arange(1)] = x[:1].repeat(1, 2, 1)
    y *= 2
    return y.add_(1)


@torch.no_grad()
def without_gradients(x):
    return x * (3 if torch.is_grad_enabled() else 2)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: int = 2

    @property
    def product(self):
        return self.first * self.second


def caught(x):
    try:
        return x.missing
    except AttributeError:
        return {"a": x}.get("b", x + 1)


PARTS = [1, 2]


def extended(x):
    own = alias = [0]
    own += PARTS
    return x * len(alias) * len([0] + PARTS)  # noqa: RUF005


def copied_if_need_be(x):
    y = x.contiguous()
    return (y.clone() if y is x else y).add_(1)


def by_default(x, shape=SHAPES[0]):
    return x + (shape is SHAPES[0])


SIZE_FREE = {
    "extending": extended,
    "identity": lambda x: (copied_if_need_be(x), by_default(x)),
    "methods in Python": lambda x: x.repeat(1, 1, 9000).flatten().stft(16, 8, return_complex=True),
    "operators": lambda x: (2 - x, 2 / x, x // 0.3, x % 2, 2**x, x**2, -x, abs(x), x @ x.mT),
    "comparisons": lambda x: ((x > 0) & ~(x >= 1) | (x == x), x != 1, x == None),  # noqa: E711
    "views": lambda x: x.view(*x.shape[:-1], -1, 2).transpose(1, 2).reshape(len(x), -1),
    "indexes": lambda x: (x[0], x[..., None, -1], x[:, 1:-1:2], x[:], x[:, torch.tensor([1, 0])]),
    "sizes": lambda x: x[..., : x.size(-1) // 2] * (x.numel() % 7) / x.shape[1:].numel(),
    "real sizes": lambda x: x.new_ones(int(x.size(1) / 1.5), math.ceil(x.size(2) * 0.3)),
    "numbers out": lambda x: (x.shape, x.size(0) + 1, x.stride(), [x.dim(), x.dtype, "text"]),
    "casts": lambda x: (x.half(), x.to(torch.int32).type_as(x), x.to("cpu", copy=True), x.bool()),
    "several results": lambda x: (x.max(1).indices, x.topk(2), *x.chunk(2, 1), x.sort(dim=0)[0]),
    "factories": lambda x: (torch.arange(x.size(1)), torch.full((2,), 1), torch.ones_like(x)),
    "functional": lambda x: F.pad(F.softmax(F.dropout(x, 0.5, False), dim=-1), (1, 0)),
    "einsum": lambda x: torch.einsum("bij,bkj->bik", x, x),
    "where": lambda x: torch.where(x > 0, x, torch.finfo(x.dtype).min).masked_fill(x > 1, 0),
    "writes": filled,
    "no_grad": without_gradients,
    "objects": lambda x: Pair(x).product,
    "exceptions": caught,
    "builtins": lambda x: sum(y * i for i, y in enumerate(map(torch.neg, [x, x]), 1)),
    "partial": lambda x: functools.partial(torch.clamp, min=0)(x),
    "types": lambda x: [isinstance(x, torch.Tensor | None), type(x.size(0)) is int, callable(x)],
}


def assert_identical(got, want):
    assert type(got) is type(want)
    if isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            assert_identical(*pair)
    elif isinstance(want, torch.Tensor):
        assert_same(got, want)
    else:
        assert got == want


@pytest.mark.parametrize("name", SIZE_FREE)
def test_one_recording_serves_every_size(name):
    fast = replayed(function := SIZE_FREE[name])
    for x in inputs():
        assert_identical(fast(x), function(x))
    assert all(fast.hits), fast.recording.refusal
    assert len(fast.replay.bound) == 1


def divided(x):
    try:
        return x + 8 // (len(x) - 2)
    except ZeroDivisionError:
        return x


BRANCHING = {
    "a size": lambda x: x + 1 if x.size(0) > 2 else x - 1,
    "a later size": lambda x: x * 2 if (x + 1).flatten(1).size(1) == 24 else x,
    "a value": lambda x: x + 1 if x.sum() > 0 else x - 1,
    "a root": lambda x: x / math.sqrt(x.size(-1)) * x.size(1) ** -0.5,
    "a loop": lambda x: torch.stack([row * i for i, row in enumerate(x)]),
    "a rank": lambda x: x.sum(0, keepdim=x.size(0) == 2)[:1].squeeze().dim(),
    "the least": lambda x: x[: min(x.size(0), x.size(2), 3)],
    "text": lambda x: f"{x.size(0)} items",
    "a division": divided,
    "a shape's text": lambda x: f"{x.shape * 2}",
    "a layout": lambda x: x[:, :4].is_contiguous(),
}


@pytest.mark.parametrize("name", BRANCHING)
def test_a_branch_gets_a_recording_for_each_way(name):
    fast = replayed(function := BRANCHING[name])
    for x in [*inputs(), *inputs()]:
        assert_identical(fast(x), function(x))
    assert all(fast.hits), fast.recording.refusal


calls = 0


def counted(x):
    global calls
    calls += 1
    return x


def matched(x):
    match SHAPES:
        case [first, *_]:
            return x + len(first)
    return x


def closure_counter():
    count = 0

    def function(x):
        nonlocal count
        count += 1
        return x * count

    return function


class Switch(threading.local):
    is_on = False


def switched():
    (switch := Switch()).is_on = True
    return lambda x: x * switch.is_on


def growing():
    items = [0]
    return lambda x: x * len([items.append(1) for i, _ in enumerate(items) if i < 2])


REFUSED = {
    "thread-local": switched,
    "growing a list": growing,
    "asking for a gradient": lambda: (
        lambda x: torch.tensor(x.neg().requires_grad_().sin().requires_grad)
    ),
    "a list of scalars": lambda: lambda x: torch.gradient(x, spacing=[0.5, 0.5, 0.5]),
    "random": lambda: lambda x: x + torch.rand_like(x),
    "dropout": lambda: lambda x: F.dropout(x, 0.5),
    "Python's random": lambda: lambda x: x + random.random(),
    "item": lambda: lambda x: x * x.sum().item(),
    "mask": lambda: lambda x: x[x > 0],
    "numpy": lambda: lambda x: torch.from_numpy(x.numpy() * 2),
    "nonlocal": closure_counter,
    "match": lambda: matched,
    "out": lambda: lambda x: torch.add(x, 1, out=torch.empty_like(x)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_repeated_runs_in_python_once_for_each_call(name):
    def results(function):
        torch.manual_seed(0), random.seed(0)
        return [function(x) for x in inputs()]

    fast = replayed(REFUSED[name]())
    assert_same(results(fast), results(REFUSED[name]()))
    assert not any(fast.hits) and len(fast.replay.bound) == 1


def test_side_effects_happen_once(capsys):
    before, fast = calls, replayed(lambda x: print("called") or counted(x))
    for x in inputs():
        fast(x), replayed(counted)(x)
    assert calls == before + 8 and capsys.readouterr().out.count("called") == 4


class Mode(enum.Enum):
    ADD, SUBTRACT = range(2)


GAIN, VARIABLE = 2.0, contextvars.ContextVar("gain", default=1.0)

UNSET = contextvars.ContextVar("unset")


def helper(x, by=1.0):
    return x * by


class Block(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(options={"eps": 1.0}, order=[1.0, 2.0], flags={"a"})
        self.inner, self.mode, self.weight = nn.Tanh(), Mode.ADD, nn.Parameter(torch.ones(1), False)

    def forward(self, x):
        config = self.config
        with contextlib.suppress(LookupError):
            x = x * UNSET.get()
        x = helper(self.inner(x)) * GAIN * VARIABLE.get() * self.weight + self.shift
        x = x + config.options["eps"] * config.order[-1] * getattr(config, "extra", 1)
        x = x * 2 if "b" in config.flags or os.environ.get("FXQ_TEST_FLAG") else x
        return x + 1 if self.mode is Mode.ADD and not self.training else x - 1


CHANGES = {
    "attribute": lambda m, _: setattr(m, "shift", 1.0),
    "class attribute": lambda m, patch: patch.setattr(Block, "shift", 1.0),
    "property": lambda m, patch: patch.setattr(Block, "mode", property(lambda _: 0), False),
    "mode": lambda m, _: m.train(),
    "enum": lambda m, _: setattr(m, "mode", Mode.SUBTRACT),
    "child": lambda m, _: setattr(m, "inner", nn.Sigmoid()),
    "child's class": lambda m, _: setattr(m.inner, "__class__", nn.Sigmoid),
    "child's forward": lambda m, _: setattr(m.inner, "forward", torch.sin),
    "class's forward": lambda m, patch: patch.setattr(nn.Tanh, "forward", lambda _, x: x),
    "hook": lambda m, _: m.inner.register_forward_hook(lambda *given: given[2] * 2),
    "item": lambda m, _: m.config.options.update(eps=3.0),
    "list's item": lambda m, _: m.config.order.__setitem__(1, 5.0),
    "longer list": lambda m, _: m.config.order.append(7.0),
    "set": lambda m, _: (m.config.flags.remove("a"), m.config.flags.add("b")),
    "new attribute": lambda m, _: setattr(m.config, "extra", 4),
    "all attributes": lambda m, _: setattr(m.inner, "__dict__", {**vars(m.inner), "forward": abs}),
    "a variable that was unset": lambda m, _: UNSET.set(3.0),
    "values": lambda m, _: m.weight.data.fill_(3),
    "dtype": lambda m, _: setattr(m.weight, "data", torch.ones(1, 1, 1, 1).double()),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 3.0),
    "default": lambda m, patch: patch.setattr(helper, "__defaults__", (2.0,)),
    "code": lambda m, patch: patch.setattr(helper, "__code__", (lambda x, by: -x).__code__),
    "environment": lambda m, patch: patch.setenv("FXQ_TEST_FLAG", "1"),
    "context": lambda m, _: VARIABLE.set(5.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_anything_that_was_read_takes_effect_at_once(name, monkeypatch):
    def check():
        fast, x = Replayed(model := Block().eval()), torch.randn(2, 3)
        before = [fast(x), fast(x)]
        CHANGES[name](model, monkeypatch)
        want = model(x)
        assert want.dtype != x.dtype or not want.equal(before[0])
        assert_same([fast(x), fast(x)], [want, want])
        assert all(fast.hits), fast.recording.refusal

    contextvars.copy_context().run(check)


def test_arguments_are_told_apart():
    def function(a, b=None, *, mode=Mode.ADD, **others):
        gain = 2 if b is a else 3 if b is None else 4
        return a * gain * (mode is Mode.ADD) + others.get("shift", 0)

    fast, x, y = replayed(function), torch.randn(3), torch.randn(3)
    tried = [((x, y), {}), ((x, x), {}), ((x,), {}), ((x, y), {"mode": Mode.SUBTRACT})]
    tried += [((x.long(), y), {"shift": shift}) for shift in (1, 2, 1.0, True, y)]
    for args, kwargs in tried * 2:
        assert_same(fast(*args, **kwargs), function(*args, **kwargs))
    assert all(fast.hits)


def stateful(self, x, cache):
    self.calls += 1
    self.last = x.sum()
    self.log.append(self.calls)
    cache.table[self.index] = x + cache.table.get(self.index, 0)
    cache.buffer.index_copy_(0, cache.position, x[None, :2])
    cache.buffer[cache.position - 1] = x[2:4]
    cache.buffer.scatter_(0, cache.position[None], x[None, 3:4])
    cache.position += 1
    if x[0] > 0:
        cache.rows.append(x[1:])
    return cache.table[self.index][x.size(0) - 3]  # which raises for a short input


def test_writes_are_those_of_python_even_if_a_replay_stops_halfway():
    def run(wrap):
        model = holding(stateful, calls=0, log=[], index=3)
        cache = types.SimpleNamespace(table={}, buffer=torch.zeros(9, 2), rows=[])
        cache.position, call = torch.zeros(1, dtype=torch.int64), wrap(model)
        torch.manual_seed(0)
        results = [call(torch.randn(4), cache) for _ in range(8)]
        with pytest.raises(RuntimeError):
            call(torch.randn(5), cache)
        return call, (results, model.calls, model.last, model.log, vars(cache))

    fast, got = run(Replayed)
    assert_same(got, run(lambda model: model)[1])
    assert fast.hits == [True] * 8 + [False]
    assert fast.ops.count("clone") == 1  # of the position, and none of the buffer


def test_layers_that_differ_in_an_index_share_a_recording():
    def forward(self, x, cache):
        return x * self.weight + cache[self.index]

    first = holding(forward, index=0, weight=torch.randn(3))
    second = holding(forward, index=1, weight=torch.randn(3))
    second.__class__, x, cache = type(first), torch.randn(3), [torch.randn(3), torch.randn(3)]
    layers = Replayed(first), Replayed(second)
    layers[1].replay.pool = layers[0].replay.pool
    for layer in layers:
        assert_same(layer(x, cache), layer.module(x, cache))
    assert layers[0].recording is layers[1].recording


def test_gradients_modes_and_autocast_are_left_to_python():
    fast, x = Replayed(nn.Linear(3, 3).requires_grad_(False)), torch.randn(2, 3)
    assert not fast(x).requires_grad and fast(x.clone().requires_grad_()).requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(x).dtype == torch.bfloat16
    assert_same(torch.func.vmap(fast)(x), fast(x))
    fast.module.requires_grad_()
    assert fast(x).requires_grad
    with torch.inference_mode():
        assert fast(x).is_inference()
    assert fast.hits == [True, False, False, False, True, False, True]


def test_an_error_is_pythons_own_and_costs_later_calls_nothing():
    fast = Replayed(nn.Embedding(4, 2).requires_grad_(False))
    for _ in range(2):
        with pytest.raises(IndexError, match="out of range"):
            fast(torch.tensor([7]))
        fast(torch.tensor([1]))
    assert fast.hits == [False, True] * 2


def test_code_that_needs_a_recording_for_each_call_seldom_gets_one():
    fast = replayed(lambda x: x * math.sqrt(len(x)))
    for size in range(1, 300):
        assert_same(fast(torch.ones(size)), torch.ones(size) * math.sqrt(size))
    assert sum(fast.hits) <= 20


def test_a_recording_keeps_no_tensor_alive():
    fast, x = replayed(lambda x: x + 1), torch.randn(3)
    gc.collect(), gc.disable()
    try:
        references = [weakref.ref(fast(x)), weakref.ref(x)]
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_threads_record_and_replay_at_once():
    fast, faults = replayed(function := BRANCHING["a size"]), []

    def work():
        faults.extend(x for x in inputs() * 50 if not fast(x).equal(function(x)))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not faults and len(fast.hits) == 800 and gc.isenabled()


def test_a_view_of_an_input_shares_its_count_of_writes():
    x = torch.zeros(2, 3)
    replayed(lambda x: x[0])(x).add_(1)
    assert x._version == 1


def test_a_replaced_method_of_tensor_is_followed(monkeypatch):
    fast, x = replayed(lambda x: x.pow(2) + x), torch.randn(3)
    assert_same(fast(x), x * x + x)
    monkeypatch.setattr(torch.Tensor, "pow", lambda self, _: -self)
    assert_same(fast(x), torch.zeros(3))
