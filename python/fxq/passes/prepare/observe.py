"""Puts an observer, or for training a fake quantizer, on each edge of a plan."""

from collections.abc import Iterator

from torch import nn

from fxq.ir.metadata import device_of
from fxq.ir.ops import op_of
from fxq.ir.plan import Edge
from fxq.observers.base import RangeObserver
from fxq.observers.channels import per_channel_form
from fxq.observers.fake_quantize import FakeQuantize
from fxq.observers.peaks import Peaks
from fxq.observers.reading import activation_observer, unwrapped
from fxq.observers.steps import end_step, start_step
from fxq.observers.switches import Observing
from fxq.passes.graph.rewrite import call_new_module
from fxq.paths import fetch
from fxq.runtime.graph_module import GraphModule, graphs_in
from fxq.runtime.state import attach_state, plan_of, state_of


def _note_data(observer: nn.Module, *_: object) -> None:
    attach_state(observer).saw_data = True


def has_data(observer: nn.Module) -> bool:
    return (
        observer.has_data() if isinstance(observer, RangeObserver) else state_of(observer).saw_data
    )


def modules_of(gm: GraphModule) -> Iterator[tuple[Edge, nn.Module]]:
    """Each edge's observer, or in training the module around it."""
    targets = {node.name: node.target for node in gm.graph.nodes}
    for edge in plan_of(gm).edges:
        if edge.observer:
            yield edge, fetch(gm, targets[edge.observer])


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


def insert_observers(gm: GraphModule, training: bool) -> None:
    plan = plan_of(gm)
    graph = gm.graph
    nodes = {node.name: node for node in graph.nodes}
    layers = {step.inputs[0]: op_of(gm, nodes[step.nodes[0]]) for step in plan.steps if step.weight}
    for index, edge in ((index, edge) for index, edge in enumerate(plan.edges) if edge.factory):
        value = nodes[edge.value]
        readers = [nodes[name] for name in edge.readers] or list(value.users)
        # Just before the first reader, in case the value changes until then.
        with graph.inserting_before(min(readers, default=graph.output_node())):
            module = _module_for(edge, training).to(device_of(value))
            if isinstance(module, RangeObserver):
                op = None if edge.channels else layers.get(index)
                module.peaks = Peaks(-1 - op.type.rank if op else None, is_entry=bool(edge.readers))
            node = call_new_module(gm, f"{value.name}_observer", module, (value,), value)
        for reader in readers:
            reader.replace_input_with(value, node)
        edge.observer = node.name
    gm.tidy({})


def cover_repeated_calls(model: nn.Module, paths: list[str]) -> None:
    """Has the quantizers of these graphs, which a step calls several times, cover every call."""
    graphs = (graph for path, graph in graphs_in(model) if path in paths)
    quantizers = (m for graph in graphs for _, m in modules_of(graph) if isinstance(m, Observing))
    if sum(quantizer.expect_several_calls() for quantizer in quantizers):
        model.register_forward_pre_hook(start_step)
        model.register_forward_hook(end_step, always_call=True)
