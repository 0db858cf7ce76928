import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from helpers import VECTOR, batch, called, chain, checked, conv, int8, linear, module, norm, prepare

DEFAULT = fxq.default_qconfig
A, B, C, D, E = (
    fxq.QConfig(fxq.MinMaxObserver.with_args(quant_max=250 + i), DEFAULT.weight) for i in range(5)
)


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = linear()

    def forward(self, x):
        return torch.tanh(self.fc(x).transpose(0, 1).transpose(0, 1))


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Inner(), Inner()])
        self.head = linear()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        x += 1
        return self.head(x).transpose(0, 1)


def qconfigs(mapping):
    return fxq.qconfig_map(prepare(Outer(), VECTOR, mapping))


def test_scope_map_gives_every_node_the_module_whose_forward_holds_it():
    prepared = prepare(Outer(), VECTOR)
    scopes = fxq.scope_map(prepared)
    assert list(scopes) == [node.name for node in prepared.graph.nodes]
    assert scopes["x"] == scopes["head"] == scopes["transpose_4"] == fxq.Scope("", Outer)
    assert scopes["blocks_0_fc"] == scopes["transpose"] == scopes["tanh"] == ("blocks.0", Inner)
    assert scopes["tanh_1"].module_path == "blocks.1"


@pytest.mark.parametrize(
    "rule",
    [
        {"module_name": [("blocks", None)]},
        {"module_name": [("blocks.0", None), ("blocks.1", None)]},
        {"module_name_regex": [(r"blocks\.\d$", None)]},
        {"object_type": [(Inner, None)]},
        {"object_type": [(nn.ModuleList, None)]},
    ],
)
def test_a_rule_on_a_module_reaches_its_methods_functions_and_children(rule):
    found = qconfigs({"": A, **rule})
    assert [found[name] for name in ("transpose", "tanh_1", "blocks_0_fc")] == [None] * 3
    assert found["transpose_4"] is found["head"] is A


def test_stronger_kinds_of_rule_win_whatever_the_order_of_setting():
    rules = {
        "module_name_object_type_order": [("blocks.0", nn.Linear, 0, E)],
        "module_name": [("blocks", D)],
        "module_name_regex": [(r"blocks\.0", C)],
        "object_type": [(nn.Linear, B)],
        "": A,
    }
    for expected in (E, D, C, B, A):
        assert qconfigs(rules)["blocks_0_fc"] is expected
        del rules[next(iter(rules))]


def test_the_innermost_rule_of_a_kind_wins():
    by_name = qconfigs({"module_name": [("blocks.0.fc", C), ("blocks.0", B), ("blocks", A)]})
    assert [by_name[name] for name in ("blocks_0_fc", "tanh", "tanh_1", "head")] == [C, B, A, None]
    by_type = qconfigs(
        {"object_type": [(torch.tanh, C), (Inner, B), (Outer, A), (operator.add, D)]}
    )
    assert [by_type[name] for name in ("tanh", "blocks_0_fc", "head", "iadd")] == [C, B, A, D]


def test_call_order_counts_within_one_module():
    mapping = fxq.QConfigMapping().set_module_name_object_type_order("blocks.1", "transpose", 1, A)
    assert [name for name, qconfig in qconfigs(mapping).items() if qconfig] == ["transpose_3"]


def test_either_name_of_a_shared_module_reaches_it():
    shared = linear()
    model = module(lambda self, x: self.b(self.a(x)), a=chain(shared), b=chain(shared, linear()))
    prepared = prepare(model, VECTOR, {"": DEFAULT, "module_name": [("b.0", None)]})
    assert fxq.summary(prepared).int8_mac_fraction == pytest.approx(1 / 3)


def test_rules_reach_layers_that_python_calls():
    model = module(
        lambda self, x: self.b(self.a(x)) if x.any() else x, a=linear(), b=linear(16, 48)
    )
    quantized = checked(
        model, VECTOR, {"object_type": [(nn.Linear, DEFAULT)], "module_name": [("a", None)]}
    )
    assert fxq.summary(quantized).int8_mac_fraction == 0.75
    assert isinstance(quantized.a.weight, nn.Parameter)


def test_a_pattern_takes_in_ops_without_a_rule_but_not_those_set_to_none():
    model, only_convs = chain(conv(), norm(), nn.ReLU()), {"object_type": [(nn.Conv2d, DEFAULT)]}
    assert called(checked(model, mapping=only_convs)) == ["Quantize", "Int8Conv"]
    without_relu = {"": DEFAULT, "module_name": [("2", None)]}
    assert called(checked(model, mapping=without_relu)) == ["Quantize", "Int8Conv", "ReLU"]


@pytest.mark.parametrize(
    "qconfig",
    [
        fxq.QConfig(fxq.MinMaxObserver, fxq.MinMaxObserver),
        fxq.QConfig(fxq.MovingAverageMinMaxObserver, fxq.MovingAveragePerChannelMinMaxObserver),
        fxq.QConfig(fxq.HistogramObserver.with_args(reduce_range=True), fxq.HistogramObserver),
        fxq.QConfig(
            fxq.MinMaxObserver.with_args(dtype=torch.int8, qscheme="per_tensor_symmetric"),
            fxq.PerChannelMinMaxObserver.with_args(dtype=torch.int8, quant_min=-32, quant_max=31),
        ),
    ],
)
def test_other_observers(qconfig):
    quantized = checked(chain(linear(), nn.ReLU(), linear()), VECTOR, {"": qconfig})
    activation, weight, first = qconfig.activation(), qconfig.weight(), int8(quantized, 0)
    assert (
        first.output_grid[3] - first.output_grid[2] == activation.quant_max - activation.quant_min
    )
    assert first.weight_int8.abs().max() <= (weight.quant_max - weight.quant_min) // 2
    assert (len(first.weight_scale.unique()) > 1) == weight.per_channel


def test_the_dict_form_round_trips():
    mapping = (
        fxq.QConfigMapping().set_global(A).set_object_type(F.relu, None).set_module_name("x", B)
    )
    mapping.set_module_name_regex("y.*", C).set_module_name_object_type_order("z", "add", 2, D)
    assert vars(fxq.QConfigMapping.from_dict(mapping.to_dict())) == vars(mapping)


@pytest.mark.parametrize(
    "mapping, message",
    [
        ({"module_names": []}, "key: 'module_names'. Did you mean 'module_name'?"),
        ({"module_name": [("haed", None)]}, "no module named 'haed'. Did you mean 'head'?"),
        ({"module_name": ("head", None)}, r"list of \(module_name, qconfig\)"),
        ({"module_name_regex": [("fc", None)]}, "'fc' matches no module"),
        ({"module_name_regex": [("(", None)]}, "not a valid regex"),
        ({"module_name_object_type_order": [("", nn.Linear, 1, None)]}, "call 1 of Linear"),
        ({"object_type": [(linear(), None)]}, "not an instance of Linear"),
        ({"": "default"}, "must be a QConfig or None"),
        (DEFAULT, "must be a QConfigMapping"),
        (
            {"": fxq.QConfig(fxq.PerChannelMinMaxObserver, DEFAULT.weight)},
            "one scale for each tensor",
        ),
        ({"": fxq.QConfig(nn.ReLU, DEFAULT.weight)}, "calculate_qparams"),
        (
            {
                "": fxq.QConfig(
                    A.activation, fxq.MinMaxObserver.with_args(qscheme="per_tensor_affine")
                )
            },
            "Weights are symmetric",
        ),
    ],
)
def test_bad_mappings(mapping, message):
    with pytest.raises(fxq.ConfigError, match=message):
        fxq.prepare_fx(Outer(), mapping, (batch(VECTOR),))


def test_a_qconfig_takes_factories():
    with pytest.raises(fxq.ConfigError, match="activation must make observers"):
        fxq.QConfig(fxq.MinMaxObserver(), fxq.MinMaxObserver)
