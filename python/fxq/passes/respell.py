"""Rewrites calls into the spellings that later passes need."""

from typing import Any

import torch.nn.functional as F
from torch import fx

from fxq.capture.normalise import Op, is_padded_same, normalise, product_with_weight
from fxq.ir.metadata import Effect, Facts, facts_of, set_facts
from fxq.nn.quantized.layers import output_padding_for
from fxq.ops.definitions import pad_order
from fxq.ops.vocabulary import Kind, op_type_of
from fxq.passes.aliasing import Aliasing
from fxq.passes.rewrite import add_node, first_argument, read_attribute
from fxq.paths import fetch
from fxq.runtime.graph_module import GraphModule

_COPYING: dict[object, str] = {"view": "reshape", "view_as": "reshape_as"}


def float_padding(op: Op) -> Any:
    """A conv's padding as torch's own layers take it."""
    before, after = op.options["padding"][::2], op.options["padding"][1::2]
    return before if before == after else "same"


def _replace(
    graph_module: GraphModule, node: fx.Node, function: Any, args: Any, kwargs: Any
) -> fx.Node:
    new = set_facts(graph_module.graph.call_function(function, args, kwargs), facts_of(node))
    node.replace_all_uses_with(new)
    graph_module.graph.erase_node(node)
    new.name = node.name
    return new


def as_function(graph_module: GraphModule, node: fx.Node, op: Op) -> fx.Node:
    """The same layer, under the same name, as `function(x, weight, bias, **options)`."""
    graph, facts, x = graph_module.graph, facts_of(node), first_argument(node)
    options = dict(op.options)
    with graph.inserting_before(node):
        if op.type.kind is Kind.CONV:
            mode, options["padding"] = options.pop("padding_mode", "zeros"), float_padding(op)
            options["padding"] = "same" if is_padded_same(node) else options["padding"]
            if mode != "zeros":
                arguments: Any = (x, pad_order(op.options["padding"]), mode)
                like = Facts(facts.scope, tensor=facts_of(x).tensor, qconfig=facts.qconfig)
                x, options["padding"] = (
                    add_node(graph, "call_function", F.pad, arguments, {}, like),
                    0,
                )
        state = {
            name: read_attribute(graph_module, path, facts.scope) for name, path in op.state.items()
        }
        weights = op.live_state or state
        arguments = (x, weights["weight"], weights["bias"])
        return _replace(graph_module, node, op.type.spellings[1], arguments, options)


def spell_products_as_layers(graph_module: GraphModule) -> None:
    for node in graph_module.graph.nodes:
        if layer := facts_of(node).qconfig and product_with_weight(graph_module, node):
            right = node.all_input_nodes[-1]
            with graph_module.graph.inserting_before(node):
                _replace(graph_module, node, *layer, {})
            if not right.users:  # the weight's transpose
                graph_module.graph.erase_node(right)


def spell_out_output_sizes(graph_module: GraphModule) -> None:
    """`layer(x, output_size=...)` only chooses the output padding, which the functions take."""
    graph = graph_module.graph
    for node in graph.find_nodes(op="call_module"):
        layer, facts = fetch(graph_module, str(node.target)), facts_of(node)
        size = node.kwargs.get("output_size", [*node.args, None][1]) if node.args else None
        op = op_type_of(type(layer))
        if not (op and op.transposed and size is not None and facts.effect is Effect.PURE):
            continue
        axes = zip(layer.kernel_size, layer.dilation, layer.padding, strict=True)
        reach = [(kernel - 1) * step + 1 - 2 * pad for kernel, step, pad in axes]
        options = {name: getattr(layer, name) for name in op.options}
        with graph.inserting_before(node):
            shape = add_node(graph, "call_method", "size", node.args[:1], {}, Facts(facts.scope))
            arguments = (shape, size, list(layer.stride), reach)
            options["output_padding"] = add_node(
                graph, "call_function", output_padding_for, arguments, {}, Facts(facts.scope)
            )
            paths = [
                f"{node.target}.{name}" if getattr(layer, name) is not None else None
                for name in op.state
            ]
            weights = [read_attribute(graph_module, path, facts.scope) for path in paths]
            _replace(graph_module, node, op.spellings[1], (node.args[0], *weights), options)


def spell_views_as_reshapes(graph_module: GraphModule) -> None:
    """Lowered values may lie in another order in memory than in float, where no view exists."""
    views = [node for node in graph_module.graph.nodes if node.target in _COPYING]
    ops = normalise(graph_module) if views else {}
    aliasing = Aliasing(graph_module.graph, ops)
    for node in views:
        if node in ops and not aliasing.is_volatile(node):
            node.target = _COPYING[node.target]
            node.kwargs = {"shape" if k == "size" else k: v for k, v in node.kwargs.items()}
