"""Fuses float activations into the int8 op beside them.

No format changes, so the plan need not know. After a static layer, such a one is a table instead.
"""

from fxq.capture.normalise import is_exact_gelu, op_of
from fxq.ir.metadata import facts_of
from fxq.nn.quantized.elementwise import Int8Gate
from fxq.nn.quantized.layers import Int8Linear
from fxq.passes.rewrite import bypass, module_of
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import plan_of


def fuse_gelus(owner: GraphModule) -> None:
    reports = {report.node: report for report in plan_of(owner).layers}
    for node in list(owner.graph.nodes):
        if not is_exact_gelu(owner, node) or facts_of(node).excluded:
            continue
        source = node.all_input_nodes[0]
        layer = module_of(owner, source)
        if type(layer) is not Int8Linear or len(source.users) > 1:
            continue
        if layer.is_dynamic and layer.activation == "none":
            layer.activation = "gelu"
            reports[source.name].pattern += "+gelu"
            bypass(owner, node)


def fuse_gate_functions(owner: GraphModule) -> None:
    for node in list(owner.graph.nodes):
        if not isinstance(gate := module_of(owner, node), Int8Gate):
            continue
        values = node.all_input_nodes[1]
        name = op.type.name if (op := op_of(owner, values)) else ""
        is_private = len(values.users) == 1 and not facts_of(values).excluded
        if (
            name in ("sigmoid", "hardsigmoid")
            and is_private
            and len(values.all_input_nodes[0].users) == 1
        ):
            gate.function = name
            bypass(owner, values)
