"""Puts an observer, or for training a fake quantizer, on each edge of a plan."""

from typing import Any

from torch import nn

from fxq.capture.normalise import op_of
from fxq.ir.metadata import device_of
from fxq.ir.plan import Edge
from fxq.observers.base import RangeObserver
from fxq.observers.channels import per_channel_form
from fxq.observers.fake_quantize import FakeQuantize
from fxq.observers.peaks import Peaks
from fxq.observers.reading import activation_observer, unwrapped
from fxq.observers.switches import Observing
from fxq.passes.rewrite import call_new_module
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import attach_state, plan_of, state_of


def _note_data(observer: nn.Module, *_: Any) -> None:
    attach_state(observer).saw_data = True


def has_data(observer: nn.Module) -> bool:
    return (
        observer.has_data() if isinstance(observer, RangeObserver) else state_of(observer).saw_data
    )


def _module_for(edge: Edge, training: bool) -> nn.Module:
    assert edge.factory is not None
    made = activation_observer(edge.factory)
    if edge.channels:
        made = per_channel_form(made, edge.channels, training)
    observer = unwrapped(made)
    if not isinstance(observer, RangeObserver):
        # There is no asking the user's own observer whether it has seen anything.
        observer.register_forward_hook(_note_data)
        observer.register_load_state_dict_post_hook(_note_data)
    if not training:
        return observer
    if not edge.is_rounded:
        return Observing(observer)
    return FakeQuantize(lambda: observer) if made is observer else made


def insert_observers(graph_module: GraphModule, training: bool) -> None:
    plan = plan_of(graph_module)
    graph = graph_module.graph
    nodes = {node.name: node for node in graph.nodes}
    layers = {
        step.inputs[0]: op_of(graph_module, nodes[step.nodes[0]])
        for step in plan.steps
        if step.weight
    }
    for index, edge in ((index, edge) for index, edge in enumerate(plan.edges) if edge.factory):
        value = nodes[edge.value]
        readers = [nodes[name] for name in edge.readers] or list(value.users)
        # Just before the first reader, in case the value changes until then.
        with graph.inserting_before(min(readers, default=graph.output_node())):
            module = _module_for(edge, training).to(device_of(value))
            if isinstance(module, RangeObserver):
                op = None if edge.channels else layers.get(index)
                module.peaks = Peaks(-1 - op.type.rank if op else None, is_entry=bool(edge.readers))
            node = call_new_module(graph_module, f"{value.name}_observer", module, (value,), value)
        for reader in readers:
            reader.replace_input_with(value, node)
        edge.observer = node.name
    graph_module.tidy({})
