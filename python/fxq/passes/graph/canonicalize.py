"""Canonicalizes calls: rewrites them into the spellings that later passes need."""

from typing import Any

import torch.nn.functional as F
from torch import fx

from fxq._torch import Args, Kwargs
from fxq.ir.metadata import Effect, NodeMeta, meta_of, set_meta
from fxq.ir.ops import Op, is_padded_same, op_of, ops_of, product_with_weight
from fxq.ops.definitions import pad_order
from fxq.ops.geometry import output_padding_for
from fxq.ops.vocabulary import WEIGHTED_KINDS, Kind, op_type_of
from fxq.passes.graph.aliasing import Aliasing
from fxq.passes.graph.rewrite import add_node, first_argument, read_attribute
from fxq.paths import fetch
from fxq.runtime.graph_module import GraphModule

_COPYING: dict[object, str] = {"view": "reshape", "view_as": "reshape_as"}


def float_padding(op: Op) -> Any:
    """A conv's padding as torch's own layers take it."""
    before, after = op.options["padding"][::2], op.options["padding"][1::2]
    return before if before == after else "same"


def _replace(gm: GraphModule, node: fx.Node, function: Any, args: Args, kwargs: Kwargs) -> fx.Node:
    new = set_meta(gm.graph.call_function(function, args, kwargs), meta_of(node))
    node.replace_all_uses_with(new)
    gm.graph.erase_node(node)
    new.name = node.name
    return new


def as_function(gm: GraphModule, node: fx.Node, op: Op) -> fx.Node:
    """The same layer, under the same name, as `function(x, weight, bias, **options)`."""
    graph, meta, x = gm.graph, meta_of(node), first_argument(node)
    options = dict(op.options)
    with graph.inserting_before(node):
        if op.type.kind is Kind.CONV:
            mode, options["padding"] = options.pop("padding_mode", "zeros"), float_padding(op)
            options["padding"] = "same" if is_padded_same(node) else options["padding"]
            if mode != "zeros":
                arguments: Any = (x, pad_order(op.options["padding"]), mode)
                like = NodeMeta(meta.scope, tensor=meta_of(x).tensor, qconfig=meta.qconfig)
                x = add_node(graph, "call_function", F.pad, arguments, {}, like)
                options["padding"] = 0
        state = {name: read_attribute(gm, path, meta.scope) for name, path in op.state.items()}
        weights = op.live_state or state
        arguments = (x, *(weights[name] for name in op.type.state))
        if op.type.kind is Kind.EMBEDDING:
            options = {name: value for name, value in options.items() if value is not None}
        return _replace(gm, node, op.type.spellings[1], arguments, options)


def canonicalize_products(gm: GraphModule) -> None:
    for node in gm.graph.nodes:
        if layer := meta_of(node).qconfig and product_with_weight(gm, node):
            right = node.all_input_nodes[-1]
            with gm.graph.inserting_before(node):
                _replace(gm, node, *layer, {})
            if not right.users:  # the weight's transpose
                gm.graph.erase_node(right)


def canonicalize_output_sizes(gm: GraphModule) -> None:
    """Turns `layer(x, output_size=...)` into a function call with an output padding."""
    graph = gm.graph
    for node in graph.find_nodes(op="call_module"):
        layer, meta = fetch(gm, str(node.target)), meta_of(node)
        size = node.kwargs.get("output_size", [*node.args, None][1]) if node.args else None
        op = op_type_of(type(layer))
        if not (op and op.transposed and size is not None and meta.effect is Effect.PURE):
            continue
        axes = zip(layer.kernel_size, layer.dilation, layer.padding, strict=True)
        reach = [(kernel - 1) * step + 1 - 2 * pad for kernel, step, pad in axes]
        options = {name: getattr(layer, name) for name in op.options}
        with graph.inserting_before(node):
            shape = add_node(graph, "call_method", "size", node.args[:1], {}, NodeMeta(meta.scope))
            arguments = (shape, size, list(layer.stride), reach)
            options["output_padding"] = add_node(
                graph, "call_function", output_padding_for, arguments, {}, NodeMeta(meta.scope)
            )
            paths = [
                f"{node.target}.{name}" if getattr(layer, name) is not None else None
                for name in op.state
            ]
            weights = [read_attribute(gm, path, meta.scope) for path in paths]
            _replace(gm, node, op.spellings[1], (node.args[0], *weights), options)


def canonicalize_views(gm: GraphModule) -> None:
    """Turns views into reshapes, since lowered values may have another order in memory."""
    views = [node for node in gm.graph.nodes if node.target in _COPYING]
    ops = ops_of(gm) if views else {}
    aliasing = Aliasing(gm.graph, ops)
    for node in views:
        if node in ops and not aliasing.is_volatile(node):
            node.target = _COPYING[node.target]
            node.kwargs = {"shape" if k == "size" else k: v for k, v in node.kwargs.items()}


def canonicalize_layers(graph: GraphModule) -> None:
    """Spells each layer as a function, so that training can round its weight on the way in."""
    for node in graph.graph.nodes:
        op = op_of(graph, node)
        if op and op.type.kind in WEIGHTED_KINDS and meta_of(node).qconfig:
            as_function(graph, node, op)
