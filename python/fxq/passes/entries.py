"""Fuses a batch norm that comes before convs into the quantize step between them.

DenseNets and pre-activation ResNets are built so. What the norm reads stays float, since its gains
would magnify any rounding. But one pass over those floats does for four and a transpose.
"""

import torch
from torch import fx

from fxq.capture.normalise import Op, op_of
from fxq.ir.metadata import facts_of
from fxq.nn.quantized import elementwise as int8
from fxq.nn.quantized.layers import Int8Conv
from fxq.ops.vocabulary import Kind
from fxq.passes.fold import gain_and_shift
from fxq.passes.rewrite import module_of, replace_chain
from fxq.runtime.graph_module import GraphModule


def _feeding(owner: GraphModule, node: fx.Node, kind: Kind) -> Op | None:
    """The node's op, if it is of this kind, has one reader, and may be taken over."""
    op, facts = op_of(owner, node), facts_of(node)
    is_float = facts.tensor is not None and facts.tensor.dtype == torch.float32
    is_free = len(node.users) == 1 and facts.qconfig is not None and is_float
    return op if op and op.type.kind is kind and is_free else None


def _joins_channels(cat: Op) -> bool:
    tensors = [facts_of(part).tensor for part in cat.inputs]
    are_images = all(t and t.dtype == torch.float32 and len(t.shape) > 2 for t in tensors)
    return cat.options["dim"] == 1 and are_images


def _fuse(owner: GraphModule, node: fx.Node, quantize: int8.Quantize) -> None:
    chain, activation = [node.all_input_nodes[0], node], "none"
    if clamp := _feeding(owner, chain[0], Kind.ACTIVATION):
        chain, activation = [*clamp.inputs, *chain], clamp.type.name
    if not (norm := _feeding(owner, chain[0], Kind.NORM)):
        return
    parts = norm.inputs
    if (cat := _feeding(owner, parts[0], Kind.CAT)) and _joins_channels(cat):
        chain, parts = [*parts, *chain], cat.inputs
    gain, shift = (values.float() for values in gain_and_shift(owner, norm))
    fused = int8.NormQuantize(gain, shift, activation, quantize)
    replace_chain(owner, chain, fused, (list(parts),), at=chain[0])


def _write_channels_last(owner: GraphModule) -> None:
    """Wherever no reader can tell, and one gains."""
    gains: dict[fx.Node, bool] = {}  # for each value whose layout nothing can notice

    def reads(reader: fx.Node, value: fx.Node) -> bool | None:
        module, op = module_of(owner, reader), op_of(owner, reader)
        if type(module) is int8.NormQuantize:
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


def fuse_entry_norms(owner: GraphModule) -> None:
    for node in owner.graph.find_nodes(op="call_module"):
        if not node._erased and type(module := module_of(owner, node)) is int8.Quantize:
            readers = (module_of(owner, reader) for reader in node.users)
            if module.output_grid.dim() == 1 and all(type(r) is Int8Conv for r in readers):
                _fuse(owner, node, module)
    if any(type(module_of(owner, node)) is int8.NormQuantize for node in owner.graph.nodes):
        _write_channels_last(owner)
