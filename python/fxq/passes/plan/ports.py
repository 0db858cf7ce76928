"""Where int8 crosses a graph's border: its own marked ports, and those of standalone modules."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from fxq.config.custom import PrepareCustomConfig
from fxq.errors import ConfigError
from fxq.ir.input_guards import GUARDS
from fxq.ir.metadata import Effect, meta_of
from fxq.ir.ops import nodes_in, ops_of
from fxq.passes.graph.aliasing import Aliasing
from fxq.passes.plan.request import Request
from fxq.paths import fetch
from fxq.runtime.graph_module import GraphModule, graphs_in, installed_graph
from fxq.runtime.state import state_of


@dataclass(frozen=True)
class Port:
    name: str  # as "input_grid_0"
    module: str | None = None  # the standalone module that owns it, or None for this graph's own


@dataclass
class Ports:
    arriving: dict[fx.Node, Port] = field(default_factory=dict)
    departing: dict[tuple[fx.Node, int | str], Port] = field(default_factory=dict)  # reader, slot

    def takes_only_int8(self, reader: fx.Node, value: fx.Node) -> bool:
        """Whether every use that `reader` makes of `value` is through a port."""
        slots = (slot for slot, item in slots_of(reader).items() if value in nodes_in(item))
        return all((reader, slot) in self.departing for slot in slots)


def _returns_several(output: fx.Node) -> bool:
    return isinstance(output.args[0], tuple | list)


def slots_of(node: fx.Node) -> dict[int | str, Any]:
    """The arguments of a call, or the results of an output node."""
    values: Any = node.args[0] if node.op == "output" and _returns_several(node) else node.args
    return dict([*enumerate(values), *node.kwargs.items()])


def set_slot(node: fx.Node, slot: int | str, value: fx.Node) -> None:
    if isinstance(slot, str):
        node.update_kwarg(slot, value)
    elif node.op == "output" and _returns_several(node):
        results: Any = node.args[0]
        node.args = (type(results)(value if i == slot else old for i, old in enumerate(results)),)
    else:
        node.update_arg(slot, value)


def _check_tensor(values: dict[int | str, object], side: str, index: int, path: str) -> fx.Node:
    value = values.get(index)
    tensor = meta_of(value).tensor if isinstance(value, fx.Node) else None
    if tensor is None or not tensor.dtype.is_floating_point:
        raise ConfigError(
            f"{side} {index} of {path or 'the model'!r} is marked as int8, but in the example it "
            f"is not a floating-point tensor. There are {len(values)}, counted from 0."
        )
    return value  # type: ignore[return-value]


def _add_own(ports: Ports, gm: GraphModule, custom: PrepareCustomConfig, path: str) -> None:
    graph = gm.graph
    inputs: dict[int | str, object] = dict(enumerate(graph.find_nodes(op="placeholder")))
    for index in custom.input_quantized_indexes:
        node = _check_tensor(inputs, "Input", index, path)
        if Aliasing(graph, ops_of(gm)).is_changed_in_place(node):
            raise ConfigError(
                f"{path or 'The model'!r} changes input {index} in place, so it cannot be int8."
            )
        ports.arriving[node] = Port(f"input_grid_{index}")
    for index in custom.output_quantized_indexes:
        _check_tensor(slots_of(graph.output_node()), "Output", index, path)
        ports.departing[graph.output_node(), index] = Port(f"output_grid_{index}")


def _add_call(ports: Ports, call: fx.Node, unit: GraphModule, custom: PrepareCustomConfig) -> None:
    target = str(call.target)
    names = [node.target for node in unit.graph.find_nodes(op="placeholder")]
    for index in custom.input_quantized_indexes:
        slot = index if index < len(call.args) else str(names[index])
        ports.departing[call, slot] = Port(f"input_grid_{index}", target)
    output, results = unit.graph.output_node(), {call: 0}
    if _returns_several(output) and custom.output_quantized_indexes:
        items = [user for user in call.users if user.target not in (*GUARDS, len)]
        if not all(u.target is operator.getitem and isinstance(u.args[1], int) for u in items):
            raise ConfigError(f"{target!r} has int8 outputs, so its caller must unpack its result.")
        results = {item: item.args[1] % len(slots_of(output)) for item in items}  # type: ignore[operator,misc]
    for node, index in results.items():
        if index in custom.output_quantized_indexes:
            ports.arriving[node] = Port(f"output_grid_{index}", target)
    aliasing = Aliasing(unit.graph, ops_of(unit))
    if not any(map(aliasing.is_volatile, unit.graph.find_nodes(op="placeholder"))):
        # Unlike other modules that a graph calls, this one is known to leave its inputs alone.
        meta_of(call).effect, meta_of(call).macs = Effect.PURE, 0


def find_ports(
    gm: GraphModule, path: str, marked: Callable[[nn.Module], PrepareCustomConfig | None]
) -> Ports:
    """Finds a graph's ports. `marked` gives the config of the root or of a standalone module."""
    ports = Ports()
    if own := marked(gm):
        _add_own(ports, gm, own, path)
    for call in gm.graph.find_nodes(op="call_module"):
        unit = fetch(gm, str(call.target))
        if custom := marked(unit):
            _add_call(ports, call, unit, custom)
    return ports


def _called_by_graphs(model: nn.Module) -> set[nn.Module]:
    graphs = [graph for _, graph in graphs_in(model)]
    return {fetch(g, str(n.target)) for g in graphs for n in g.graph.find_nodes(op="call_module")}


def marked_modules(model: nn.Module, request: Request) -> dict[nn.Module, PrepareCustomConfig]:
    """The root and the standalone modules, where they have int8 inputs or outputs."""
    marked, called = dict[nn.Module, PrepareCustomConfig](), _called_by_graphs(model)
    for path, settings in request.settings.items():
        custom = settings.custom
        if custom.input_quantized_indexes or custom.output_quantized_indexes:
            module = fetch(model, path)
            view = installed_graph(module)
            module = view if view is not None and state_of(view).rooms is not None else module
            if not isinstance(module, GraphModule) or (path and module not in called):
                raise ConfigError(
                    f"{path or 'The model'!r} has int8 inputs or outputs, so it and its caller "
                    "must be traced. Without them, fxq.summary(prepared) says what was not."
                )
            marked[module] = custom
    return marked
