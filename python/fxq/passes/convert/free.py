"""Frees each float weight in the user's own modules as soon as int8 layers have taken it over.

It gives way to a tensor subclass, so Python code that reads it, or calls the layer on a path that
the example did not take, still gets the right answer.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor, fx, nn

from fxq._torch import is_erased, parameters_of
from fxq.ir.weights import WeightUse
from fxq.nn.quantized.tensor_subclass import DequantizedWeight, FreedWeight, StoredBias
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.ops.weights import per_output
from fxq.paths import PRIVATE, fetch, join
from fxq.runtime.graph_module import (
    GraphModule,
    add_private,
    graphs_in,
    installed_graph,
    private_home,
)
from fxq.runtime.state import state_of

Slot = tuple[nn.Module, str]  # a module, and the name of one of its parameters


def _slot(host: nn.Module, path: str) -> Slot:
    owner, _, name = path.rpartition(".")
    return fetch(host, owner), name


def _exists(model: nn.Module, path: str) -> bool:
    """A traced root drops what it no longer uses."""
    try:
        return isinstance(fetch(model, path), Tensor)
    except AttributeError:
        return False


def _fold_gain(layer: WeightedLayer, weight: Tensor) -> Tensor:
    """What the fold multiplied each channel by, or NaN where it shrank one too far to recover.

    It is measured, since a loaded state may have changed the norm and the layer since the fold.
    """
    # The swap is its own inverse.
    folded, plain = (
        layer.as_stored_in_float(w).flatten(1).double() for w in (layer.dequantized(), weight)
    )
    gain = ((folded * plain).sum(1) / plain.square().sum(1)).where(plain.any(1), 1)
    error = (folded / gain.unsqueeze(1) - plain).abs().amax(1)
    return gain.where(error <= plain.abs().amax(1) / 4, math.nan).float()


def _keep_erased(layer: WeightedLayer, rows: Tensor) -> None:
    """Keeps the channels that only a hook before the norm sees. No `state_dict` could fit them."""
    if len(rows):
        scale = per_output(rows.flatten(1).abs().amax(1) / 127, rows)
        layer.register_buffer(
            "erased_int8", (rows / scale).round().to(torch.int8), persistent=False
        )
        layer.register_buffer("erased_scale", scale, persistent=False)


class FloatWeights:
    """Tracks who reads each float weight. It holds none, so each is freed with its last module."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {graph: path for path, graph in graphs_in(model)}
        self._hosts = {graph: fetch(model, path) for graph, path in self._paths.items()}
        self._model = model
        self._functional: list[tuple[list[str], WeightedLayer]] = []
        self._readers: dict[Slot, list[fx.Node]] = defaultdict(list)
        self._waiting: list[tuple[Slot, WeightUse, WeightedLayer]] = []
        self._biases: list[tuple[Slot, WeightedLayer]] = []
        self._subclasses: dict[tuple[int, bool], DequantizedWeight] = {}
        for graph, host in self._hosts.items():
            for node in graph.graph.find_nodes(op="get_attr"):
                self._readers[_slot(host, str(node.target))].append(node)
            for node in graph.graph.find_nodes(op="call_module"):
                module = fetch(graph, str(node.target))
                # Dropping the old nodes must free the private modules that they call.
                if PRIVATE not in str(node.target).split(".") and not installed_graph(module):
                    for name, _ in module.named_parameters(recurse=False):
                        self._readers[module, name].append(node)

    def _is_read(self, slot: Slot) -> bool:
        nodes = self._readers[slot]
        return any(not is_erased(n) and (n.op == "call_module" or n.users) for n in reversed(nodes))

    def _subclass_for(self, layer: WeightedLayer) -> DequantizedWeight:
        """Returns the tensor subclass of a layer. Tied weights stay one object."""
        key = id(layer.qdata()), layer.transposed
        return self._subclasses.setdefault(key, DequantizedWeight(layer))

    def _replace(self, slot: Slot, layer: WeightedLayer, unfolds: bool = False) -> None:
        owner, name = slot
        del parameters_of(owner)[name]
        vars(owner)[name] = DequantizedWeight(layer, True) if unfolds else self._subclass_for(layer)

    def _free(self, slot: Slot, use: WeightUse, layer: WeightedLayer) -> None:
        weight = parameters_of(slot[0]).get(slot[1])
        if weight is None:
            return
        if self._is_read(slot):
            self._waiting.append((slot, use, layer))
            return
        if use.gain is not None:
            layer.register_buffer("fold_gain", gain := _fold_gain(layer, weight))
            _keep_erased(layer, layer.as_stored_in_float(weight.detach())[gain.isnan()].float())
        self._replace(slot, layer, use.gain is not None)

    def taken_over(
        self, graph: GraphModule, use: WeightUse, bias: str | None, layer: WeightedLayer, turn: int
    ) -> None:
        layer.place = self._paths[graph], turn
        layer.source = join(self._paths[graph], use.path) if use.path else ""
        layer.has_norm = use.gain is not None
        if state_of(graph).is_installed and use.path and PRIVATE not in use.path.split("."):
            self._free(_slot(self._hosts[graph], use.path), use, layer)
            if bias and use.gain is None:
                self._biases.append((_slot(self._hosts[graph], bias), layer))

    def taken_from_python(
        self, paths: list[str], layer: WeightedLayer, is_also_traced: bool
    ) -> None:
        """Notes that `layer` now serves a functional weight."""
        layer.source = paths[0]
        self._subclass_for(layer)  # so that Python's calls go to this layer, and not to a graph's
        # A graph that owns its modules drops or rebuilds them as it is lowered.
        if is_also_traced or not all(state_of(graph).is_installed for graph in self._hosts):
            self._functional.append((paths, layer))
        else:
            self._replace_everywhere(paths, layer)

    def _replace_everywhere(self, paths: list[str], layer: WeightedLayer) -> None:
        slots = [_slot(self._model, path) for path in paths if _exists(self._model, path)]
        for owner, name in slots:
            if name in parameters_of(owner):
                self._replace((owner, name), layer)
        for owner, name in slots[:1]:
            add_private(owner, private_home(owner), name, layer)

    def finish(self) -> None:
        """Frees the weights that had to wait for all the graphs."""
        for waiting in list(self._waiting):
            self._free(*waiting)
        for (owner, name), layer in self._biases:
            bias = parameters_of(owner).get(name)
            if (
                bias is not None
                and bias.shape == layer.bias.shape
                and not self._is_read((owner, name))
            ):
                del parameters_of(owner)[name]
                vars(owner)[name] = StoredBias(layer)
        for paths, layer in self._functional:
            self._replace_everywhere(paths, layer)
        for graph in (graph for graph in self._hosts if state_of(graph).rooms is not None):
            self._free_sources(graph)

    def _free_sources(self, graph: GraphModule) -> None:
        """Frees what a whole model's graph has read only to compute a weight that is now int8."""
        called = (fetch(graph, str(n.target)) for n in graph.graph.find_nodes(op="call_module"))
        in_python = {inner for module in called for inner in module.modules()}
        for guard in state_of(graph).guards:
            for name, value in list(parameters_of(owner := guard.module).items()):
                is_source = self._readers[owner, name] and not self._is_read((owner, name))
                if is_source and value is not None and value.dim() > 1 and owner not in in_python:
                    del parameters_of(owner)[name]
                    vars(owner)[name] = FreedWeight(value.shape, value.dtype)
