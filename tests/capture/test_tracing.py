"""What traces into one graph, and what that graph checks on entry."""

import math
from collections import OrderedDict, namedtuple

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import fx, nn
from torch.nn.utils import parametrizations, prune

import fxq
from fxq.runtime.graph_module import installed_graph
from helpers import (
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    called,
    chain,
    checked,
    conv,
    linear,
    module,
    norm,
    prepare,
)

Pair = namedtuple("Pair", "first second")
GLOBAL = torch.linspace(0, 1, 16)


def traced(model, *args, **kwargs):
    """A graph with nothing quantized, which must therefore be exact."""
    result = fxq.prepare_fx(model, {}, args, example_kwargs=kwargs)
    assert isinstance(result, fx.GraphModule), fxq.summary(result)
    return result


def unpacks(self, x):
    *lead, width = x.shape
    a, b = self.fc(x).chunk(2, -1)
    return (a * b).view(*lead, width // 4, 2).reshape(len(x), -1) / math.sqrt(width)


def counts_with_sizes(self, x):
    n = before = x.size(1)
    n += 1
    return self.fc(x) * n - before


def asks_types(self, x):
    assert x.dim() == 3 and x.dtype == torch.float32 and isinstance(x, torch.Tensor)
    return self.fc(x).clamp(min=torch.finfo(x.dtype).min) if torch.is_tensor(x) else None


def makes_tensors(self, x):
    out = torch.zeros(x.size(0), x.size(1), 16, device=x.device)
    out[:, 0] = self.token.expand(x.size(0), -1)
    total = torch.zeros(16)
    total += out.sum((0, 1))
    return self.fc(x) + total + torch.arange(x.size(1))[:, None] + GLOBAL + self.plain


def reads_properties(self, x):
    return self.fc(x).mT @ x @ self.fc.weight.T + torch.ones(1, device=self.fc.weight.device)


def returns_containers(self, x):
    y = self.fc(x)
    return {"pair": Pair(y, None), "list": [y, 3], "ordered": OrderedDict(b=y, a=x.shape[0])}


def uses_a_recurrent_layer(self, x):
    y, (h, _) = self.lstm(self.fc(x))
    return y, h.max(-1).values


@pytest.mark.parametrize(
    "forward",
    [
        unpacks,
        counts_with_sizes,
        asks_types,
        makes_tensors,
        reads_properties,
        returns_containers,
        uses_a_recurrent_layer,
    ],
)
def test_one_graph_is_exact_at_new_sizes(forward):
    state = {"token": nn.Parameter(torch.randn(1, 16)), "plain": torch.randn(16)}
    model = module(forward, fc=linear(), lstm=nn.LSTM(16, 4, batch_first=True), **state)
    graph = traced(model, torch.randn(2, 3, 16))
    for x in (torch.randn(5, 7, 16), torch.randn(1, 1, 16)):
        got, want = graph(x), model(x)
        assert_same(got, want)
        assert repr(type(got)) == repr(type(want))


def test_random_tensors_are_not_baked_in():
    graph, x = traced(module(lambda self, x: x + torch.randn(4)), torch.zeros(4)), torch.zeros(4)
    assert not torch.equal(graph(x), graph(x))


def test_calls_that_do_nothing_in_eval_are_dropped():
    def forward(self, x):
        return F.dropout(self.rest(x), 0.5, self.training) + F.dropout(x, 0.5, True) * 0

    rest = chain(
        nn.Identity(), nn.Dropout2d(), torchvision.ops.StochasticDepth(0.5, "row"), nn.Tanh()
    )
    assert called(traced(module(forward, rest=rest).train(), batch())) == [
        "Tanh",
        "dropout",
        "mul",
        "add",
    ]


def flexible(self, x, mask=None, *more, scale=1.0, double=False, **extra):
    y = self.fc(x) * scale * (2 if double else 1) * x.dim()
    y = y if mask is None else y * mask
    return sum([y, *more, *extra.values()])


@pytest.mark.parametrize(
    "example, call, message",
    [
        ({}, {"double": True}, "Argument 'double' must be False"),
        ({"double": True}, {}, "Argument 'double' must be True"),
        ({}, {"mask": torch.ones(16)}, "Argument 'mask' must be None"),
        ({"mask": torch.ones(16)}, {}, "Argument 'mask' must be a tensor"),
        ({}, {"scale": 2.0}, "Argument 'scale' must be 1.0"),
        ({}, {"x": torch.ones(2, 3, 16)}, "Argument 'x' must be of rank 2, not 3"),
        ({}, {"other": torch.ones(16)}, "Argument 'other' must be left out"),
        ({"other": torch.ones(16)}, {}, "Argument 'other' must be given"),
    ],
)
def test_python_takes_the_calls_that_the_entry_checks_refuse(example, call, message):
    model, x = module(flexible, fc=linear()), batch(VECTOR)
    graph = traced(model, x=x, **example)
    assert_same(graph(x, **example), model(x, **example))
    assert_same(graph(**{"x": x, **call}), model(**{"x": x, **call}))
    with pytest.raises(fxq.InputError, match=message):
        installed_graph(graph).run(**{"x": x, **call})


def test_extra_positional_arguments_and_numbers():
    model, x = module(flexible, fc=linear()), batch(VECTOR)
    graph = traced(model, x, None, x, scale=3.0)
    assert_same(graph(x, None, -x, scale=0.5), model(x, None, -x, scale=0.5))
    assert_same(graph(x, None, x, x, scale=0.5), model(x, None, x, x, scale=0.5))


def test_flags_inside_a_dict_are_checked_too():
    def forward(self, inputs):
        y = self.fc(inputs["x"])
        return -y if inputs["negate"] is True or inputs.get("other") is not None else y

    x = batch(VECTOR)
    graph = traced(module(forward, fc=linear()), {"x": x, "negate": False})
    for changed in ({"negate": True}, {"negate": False, "other": x}):
        with pytest.raises(fxq.InputError, match="Argument 'inputs'"):
            graph({"x": x, **changed})


def test_an_untraced_childs_result_is_checked():
    child = module(lambda self, x: None if x.sum() > 0 else x)
    graph = traced(
        module(lambda self, x: x if self.child(x) is None else -x, child=child), torch.ones(3)
    )
    with pytest.raises(fxq.InputError, match="The result of 'child' must be None"):
        graph(-torch.ones(3))


def test_a_rank_that_was_never_read_is_free():
    model, x = chain(linear(), nn.ReLU(), linear()), batch((3, 16))
    assert_quantized_like(checked(model, VECTOR)(x), model(x))


def test_a_traced_root_keeps_its_name_and_plain_attributes():
    model = module(lambda self, x: self.fc(x), fc=linear(), config={"labels": 3})
    quantized = checked(model, VECTOR)
    assert quantized.config == {"labels": 3} and type(quantized).__name__ == "Model"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrize",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_computed_weights_are_quantized_and_the_original_keeps_working(reparametrize):
    model = chain(reparametrize(conv()), norm(), nn.ReLU())
    keys = list(model.state_dict())
    assert called(checked(model)) == ["Quantize", "Int8Conv"]
    assert list(model.state_dict()) == keys


def test_a_subclass_keeps_its_own_forward():
    class Negated(nn.Conv2d):
        def forward(self, x):
            return -super().forward(x)

    assert called(checked(chain(Negated(4, 4, 3)))) == ["Quantize", "Int8Conv", "neg"]


@pytest.mark.parametrize("trace", [fx.symbolic_trace, fxq.fuse_fx])
def test_an_already_traced_model_is_accepted(trace):
    inner = module(lambda self, x: self.conv(x).transpose(2, 3), conv=conv())
    model = trace(chain(conv(), norm(), nn.ReLU(), inner))
    assert called(checked(model)) == ["Quantize", "Int8Conv", "Int8Conv", "transpose"]
    mapping = fxq.get_default_qconfig_mapping().set_object_type(type(inner), None)
    prepared = prepare(model, mapping=mapping)
    assert fxq.scope_map(prepared)["transpose"] == ("3", type(inner))
    assert fxq.summary(prepared).int8_mac_fraction == 0.5


@pytest.mark.parametrize(
    "model, example, message",
    [
        (linear(), None, "example_inputs must be a tuple"),
        (linear(), (), "example_inputs must be a tuple"),
        (linear(), (torch.ones(3),), "cannot run on the example: RuntimeError"),
        (linear(), (torch.ones(16), 2), "cannot run on the example: TypeError"),
        (nn.LazyLinear(3), (torch.ones(3),), "lazy parameters"),
        (lambda x: x, (torch.ones(3),), "must be an eager nn.Module"),
    ],
)
def test_bad_models_and_examples(model, example, message):
    with pytest.raises(fxq.CaptureError, match=message):
        fxq.prepare_fx(model, fxq.get_default_qconfig_mapping(), example)


def test_capture_leaves_nothing_patched():
    def patchable():
        owners = (nn.Module, torch.autograd.Function, torch.autocast)
        return [dict(vars(owner)) for owner in owners], torch.zeros, "len" in globals()

    before = patchable()
    prepare(module(lambda self, x: self.fc(x) if x.any() else x, fc=linear()), VECTOR)
    assert patchable() == before and torch.backends.mha.get_fastpath_enabled()


def test_a_number_that_equals_its_default_stays_free():
    model, x = module(lambda self, x, k=1: self.fc(x) * k, fc=linear()), batch(VECTOR)
    assert_same(traced(model, x, 1)(x, 2.5), model(x, 2.5))


def test_closures_follow_the_copy():
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.taps = chain(conv(), conv()), {}
            self.body[0].register_forward_hook(lambda m, args, y: self.taps.update(first=y))

        def forward(self, x):
            return self.body(x), self.taps["first"]

    model = Tapped().eval()
    prepare(model)
    assert not model.taps
    checked(model)
