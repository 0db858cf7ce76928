"""Every entry of the native backend config, and the architectures that lean on them."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import fxq
from fxq.backends.config import op_types_of
from fxq.ops.vocabulary import LAYER_KINDS, Kind
from fxq.testing import NodeSpec, QuantType, check_graph_mode_op
from helpers import batch, called, chain, checked, conv, int8, linear, module, norm

QUANTIZE, CONV, LINEAR = map(NodeSpec.call_module, ("Quantize", "Int8Conv", "Int8Linear"))
NORMS = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d]
ARGUMENTS = {
    "clamp": (-0.5, 0.5), "clip": (-0.5, 0.5), "clamp_min": (-0.2,), "clamp_max": (0.2,),
    "pow": (2,), "sub": (1,), "div": (3,), "truediv": (3,), "mean": (3, True), "pad": ((1, 1),),
    "upsample": (None, 2), "reshape": ((-1, 4, 2, 18),), "transpose": (2, 3), "movedim": (2, 3),
    "permute": ((0, 1, 3, 2),), "narrow": (2, 1, 3), "flip": ((1,),), "roll": (1, 2),
    "repeat": (1, 1, 2, 1), "channel_shuffle": (2,), "expand": (-1, -1, -1, -1),
}  # fmt: skip
WHOLE = {
    "cat": lambda h, other: torch.cat([h, other]),
    "getitem": lambda h, _: h[:, :, 1:],
    "chunk": lambda h, _: h.chunk(2, 2)[1],
    "split": lambda h, _: h.split(3, 2)[1],
    "flatten": lambda h, _: h.flatten(2).unflatten(2, (4, 9)),
    "squeeze": lambda h, _: h.unsqueeze(2).squeeze(2),
    "pixel_shuffle": lambda h, _: F.pixel_unshuffle(F.pixel_shuffle(h, 2), 2),
    "edge_pad": nn.ReflectionPad2d(1),
}
SAME_AS = {"unflatten": "flatten", "unsqueeze": "squeeze", "pixel_unshuffle": "pixel_shuffle"}
# Embeddings read no floats, and have tests of their own.
ENTRIES = [e for e in fxq.get_native_backend_config().configs if e.pattern is not nn.Embedding]


def layer_of(rank):
    return getattr(nn, f"Conv{rank}d")(4, 4, 1) if rank else linear(4, 4)


def stage_for(op, rank):
    """A module that applies `op` to its first argument, and perhaps its second."""
    spelling, name = op.spellings[0], SAME_AS.get(op.name, op.name)
    if op.kind in LAYER_KINDS:
        spelling = spelling(4, 4, 1) if rank else spelling(4, 4)
    elif op.kind is Kind.NORM:
        spelling = norm(4, NORMS[rank])
    elif name in WHOLE:
        spelling = WHOLE[name]
    elif isinstance(spelling, type):
        spelling = spelling(*ARGUMENTS.get(name, (2,) if op.rank else ()))
    if isinstance(spelling, nn.Module):
        return module(lambda self, h, other: self.op(h), op=spelling)
    if name in WHOLE or op.kind in (Kind.ADD, Kind.MUL):
        return module(lambda self, h, other: spelling(h, other))
    function = getattr(torch.Tensor, spelling) if isinstance(spelling, str) else spelling
    call = (lambda h, *a: getattr(h, spelling)(*a)) if isinstance(spelling, str) else function
    return module(lambda self, h, other: call(h, *ARGUMENTS.get(name, ())))


def sandwich(self, x):
    h = self.first(x)
    other = h.flip(-1)
    for stage in self.stages:
        h = stage(h, other)
    return self.last(h), self.side(other)


@pytest.mark.parametrize(
    "entry", ENTRIES, ids=lambda e: "+".join(op.name for op in op_types_of(e.pattern))
)
@pytest.mark.slow
def test_every_native_entry(entry):
    ops = op_types_of(entry.pattern)
    rank = ops[0].rank or (0 if ops[0].kind is Kind.LINEAR else 2)
    layers = {name: layer_of(rank) for name in ("first", "last", "side")}
    model = module(sandwich, stages=nn.ModuleList(stage_for(op, rank) for op in ops), **layers)
    x, layer = batch((4, *[6] * rank)), CONV if rank else LINEAR
    counts = {
        QUANTIZE: 1,
        layer: 3 + (ops[0].kind in LAYER_KINDS),
        NodeSpec.call_module(NORMS[rank]): 0,
    }
    for quant_type in (QuantType.STATIC, QuantType.QAT):
        quantized = check_graph_mode_op(
            model, (x,), quant_type, layer, counts, [QUANTIZE, layer, layer]
        )
        assert not {"ReLU", "ReLU6", "add", "mul"} & set(called(quantized))
    if any(dtypes.is_dynamic for dtypes in entry.dtype_configs):
        check_graph_mode_op(model, (x,), QuantType.DYNAMIC, None, {**counts, QUANTIZE: 0})
    checked(model, x.shape[1:], floor=20)


@pytest.mark.parametrize(
    "expected",
    [
        {"expected_node": NodeSpec.call_module(nn.Conv2d)},
        {"expected_node": NodeSpec.call_method("Int8Conv")},
        {"expected_node_occurrence": {CONV: 2}},
        {"expected_node_list": [CONV, QUANTIZE]},
    ],
)
def test_the_checker_fails_when_it_should(expected):
    model = module(lambda self, x: torch.exp(self.conv(x)).sum(), conv=conv())
    in_order = [QUANTIZE, NodeSpec.call_function(torch.exp), NodeSpec.call_method("sum")]
    checked = check_graph_mode_op(
        model, batch(), QuantType.STATIC, CONV, {CONV: 1}, in_order, debug=True
    )
    assert int8(checked, "conv").debug
    with pytest.raises(AssertionError, match="Expected"):
        check_graph_mode_op(model, (batch(),), QuantType.STATIC, **expected)


def test_the_checker_notices_an_engine_that_differs(monkeypatch):
    monkeypatch.setattr(
        "fxq.ops.definitions.quantize", lambda x, qparams: torch.ops.fxq.quantize(x * 1.1, qparams)
    )
    with pytest.raises(AssertionError, match="differs from debug"):
        check_graph_mode_op(chain(conv()), (batch(),), QuantType.STATIC)


@pytest.mark.parametrize(
    "name", ["mobilenet_v2", "mobilenet_v3_small", "mobilenet_v3_large", "efficientnet_b0"]
)
@pytest.mark.parametrize("quant_type", [QuantType.STATIC, QuantType.QAT])
@pytest.mark.slow
def test_mobile_networks_make_no_float_round_trip(name, quant_type):
    model = torchvision.models.get_model(name, num_classes=10)
    quantized = check_graph_mode_op(
        model, (batch((3, 32, 32), 4),), quant_type, None, {QUANTIZE: 1}
    )
    assert all(name.startswith("Int8") or name == "flatten" for name in called(quantized)[1:])
    assert fxq.summary(quantized).int8_mac_fraction == 1
