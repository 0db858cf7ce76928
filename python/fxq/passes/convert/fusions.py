"""Fuses float ops into the int8 module beside them. No edge changes, so the plan need not know."""

import torch
from torch import fx

from fxq.ir.metadata import meta_of
from fxq.ir.ops import is_exact_gelu, known_op, op_of
from fxq.nn.quantized.edges import NormQuantize, Quantize
from fxq.nn.quantized.elementwise import Int8Gate
from fxq.nn.quantized.layers import Int8Conv, Int8Linear
from fxq.ops.vocabulary import Kind
from fxq.passes.graph.match import Chain, Fusion, Label, fuse
from fxq.passes.graph.rewrite import bypass, module_of, replace_chain
from fxq.passes.prepare.fold import gain_and_shift, note_fold
from fxq.paths import fetch
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import plan_of


def _is_entry_norm(owner: GraphModule, chain: Chain) -> bool:
    """Whether a batch norm feeds only convs, as in DenseNets and pre-activation ResNets."""
    *floats, entry = chain
    is_cat = (first := known_op(owner, floats[0])).type.kind is Kind.CAT
    tensors = [meta_of(node).tensor for node in (*floats, *(first.inputs if is_cat else ()))]
    return (
        all(t and t.dtype == torch.float32 and (len(t.shape) > 2 or not is_cat) for t in tensors)
        and all(meta_of(node).qconfig for node in floats)
        and (not is_cat or first.options["dim"] == 1)
        and fetch(owner, str(entry.target)).output_grid.dim() == 1
        and all(type(module_of(owner, reader)) is Int8Conv for reader in entry.users)
    )


def _fuse_entry_norm(owner: GraphModule, chain: Chain) -> None:
    """Fuses the norm into the quantize. Its input stays float: its gains magnify rounding."""
    ops = {op.type.kind: op for node in chain[:-1] if (op := op_of(owner, node))}
    gain, shift = (values.float() for values in gain_and_shift(owner, ops[Kind.NORM]))
    activation = ops[Kind.ACTIVATION].type.name if Kind.ACTIVATION in ops else "none"
    fused = NormQuantize(gain, shift, activation, fetch(owner, str(chain[-1].target)))
    parts = ops.get(Kind.CAT, ops[Kind.NORM]).inputs
    node = replace_chain(owner, chain, fused, (list(parts),), at=chain[0])
    note_fold(owner, node, ops[Kind.NORM])


def _is_dynamic_gelu(owner: GraphModule, chain: Chain) -> bool:
    """Whether a dynamic layer can apply the GELU. After a static one, that is a lookup table."""
    layer, is_free = fetch(owner, str(chain[0].target)), not meta_of(chain[1]).excluded
    return (
        layer.is_dynamic
        and layer.activation == "none"
        and is_free
        and is_exact_gelu(owner, chain[1])
    )


def _fuse_gelu(owner: GraphModule, chain: Chain) -> None:
    fetch(owner, str(chain[0].target)).activation = "gelu"
    next(r for r in plan_of(owner).layers if r.node == chain[0].name).pattern += "+gelu"
    meta_of(chain[0]).values = meta_of(chain[1]).values
    bypass(owner, chain[1])


def _is_gate_function(owner: GraphModule, chain: Chain) -> bool:
    function, gate = chain
    is_private = len(function.all_input_nodes[0].users) == 1 and not meta_of(function).excluded
    return is_private and gate.all_input_nodes[1] is function


def _fuse_gate_function(owner: GraphModule, chain: Chain) -> None:
    fetch(owner, str(chain[1].target)).function = known_op(owner, chain[0]).type.name
    bypass(owner, chain[0])


_ENTRY_NORM: list[list[Label]] = [
    [Kind.CAT, None],
    [Kind.NORM],
    [Kind.ACTIVATION, None],
    [Quantize],
]
FUSIONS = (
    Fusion(_ENTRY_NORM, _is_entry_norm, _fuse_entry_norm),
    Fusion([[Int8Linear], ["gelu"]], _is_dynamic_gelu, _fuse_gelu),
    Fusion([["sigmoid", "hardsigmoid"], [Int8Gate]], _is_gate_function, _fuse_gate_function),
)


def _write_channels_last(owner: GraphModule) -> None:
    """Has convs write channels-last where a `NormQuantize` gains, and no reader can tell."""
    gains: dict[fx.Node, bool] = {}  # for each value whose layout nothing can notice

    def reads(reader: fx.Node, value: fx.Node) -> bool | None:
        module, op = module_of(owner, reader), op_of(owner, reader)
        if type(module) is NormQuantize:
            return True
        if type(module) is Int8Conv and reader.args[1:2] == (value,):  # as its residual
            return False
        is_pool = op and op.type.kind in (Kind.MAX_POOL, Kind.AVG_POOL) and op.type.rank
        return gains.get(reader) if is_pool else None

    for node in reversed(owner.graph.nodes):
        verdicts = [reads(reader, node) for reader in node.users]
        if None not in verdicts:
            gains[node] = any(verdicts)
        if gains.get(node) and type(conv := module_of(owner, node)) is Int8Conv:
            conv.channels_last = True


def fuse_float_ops(owner: GraphModule) -> None:
    fuse(owner, FUSIONS)
    if any(type(module_of(owner, node)) is NormQuantize for node in owner.graph.nodes):
        _write_channels_last(owner)
