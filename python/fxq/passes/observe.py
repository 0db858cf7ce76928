"""Puts an observer on each edge of a plan."""

from fxq.nn.graph_module import GraphModule
from fxq.observers.reading import activation_observer, weight_observer
from fxq.passes.plan import Plan
from fxq.passes.rewrite import call_new_module


def insert_observers(graph_module: GraphModule, plan: Plan) -> None:
    graph = graph_module.graph
    nodes = {node.name: node for node in graph.nodes}
    for edge in plan.edges:
        value = nodes[edge.value]
        readers = [nodes[name] for name in edge.readers] or list(value.users)
        # Just before the first reader, which is after the guards on the value.
        with graph.inserting_before(min(readers)):
            observer = activation_observer(edge.factory)
            node = call_new_module(
                graph_module, f"{value.name}_observer", observer, (value,), value
            )
        for reader in readers:
            reader.replace_input_with(value, node)
        edge.observer = node.name
    # Weights are observed at convert, but a bad factory should not cost a calibration run.
    for step in plan.steps:
        if step.weight:
            weight_observer(step.weight.factory)
    graph_module._fxq_plan = plan
    graph_module.recompile()
