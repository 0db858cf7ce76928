"""Fuses a GELU into the dynamic linear layer before it.

Both work in float, so no format changes and the plan need not know. After a static layer, a GELU
is a table instead.
"""

from torch import fx

from fxq.capture.normalise import op_of
from fxq.nn.facts import facts_of
from fxq.nn.graph_module import GraphModule
from fxq.nn.layers import Int8Linear
from fxq.passes.rewrite import bypass, module_of


def _is_exact_gelu(owner: GraphModule, node: fx.Node) -> bool:
    op = op_of(owner, node)
    if op is None or op.type.name != "gelu" or facts_of(node).excluded:
        return False
    form = getattr(module_of(owner, node), "approximate", node.kwargs.get("approximate", "none"))
    return bool(form == "none")


def fuse_gelus(owner: GraphModule) -> None:
    reports = {report.node: report for report in owner._fxq_plan.layers}
    for node in list(owner.graph.nodes):
        if not _is_exact_gelu(owner, node):
            continue
        source = node.all_input_nodes[0]
        layer = module_of(owner, source)
        if type(layer) is not Int8Linear or len(source.users) > 1:
            continue
        if layer.is_dynamic and layer.activation == "none":
            layer.activation = "gelu"
            reports[source.name].pattern += "+gelu"
            bypass(owner, node)
