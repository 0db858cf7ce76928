"""Frees the float weights that int8 layers have taken over in the user's own modules.

Each gives way to a stand-in, so Python code that reads the weight, or calls the layer on a path
that the example did not take, still gets the right answer.
"""

from torch import Tensor, nn

from fxq.nn.graph_module import fetch, graphs_in, installed_graph, used_paths
from fxq.nn.stand_in import DequantizedWeight
from fxq.passes.lower import Lowering


def _weights_in_use(model: nn.Module) -> set[tuple[nn.Module, int]]:
    """Each tensor that a graph still computes with, and the module that holds it."""
    used = set()
    for path, graph_module in graphs_in(model):
        host = fetch(model, path)
        for target in used_paths(graph_module.graph):
            value = fetch(graph_module, target)
            if isinstance(value, Tensor):
                used.add((fetch(host, target.rpartition(".")[0]), id(value)))
            elif not installed_graph(value):
                used.update((value, id(tensor)) for tensor in value.parameters(recurse=False))
    return used


def _is_faithful(stand_in: DequantizedWeight, weight: Tensor) -> bool:
    """A norm that multiplies a channel by nearly zero leaves too little of its weights."""
    if stand_in.gain is None:
        return True
    error = (stand_in.dequantize() - weight).flatten(1).abs().amax(1)
    return bool((error <= weight.flatten(1).abs().amax(1) / 16).all())


def retire_float_weights(model: nn.Module, lowering: Lowering) -> None:
    in_use = _weights_in_use(model)
    hosts = {graph_module: fetch(model, path) for path, graph_module in graphs_in(model)}
    for graph_module, plan, layer in lowering.layers:
        if not graph_module._fxq_installed:
            continue
        owner_path, _, name = plan.path.rpartition(".")
        owner = fetch(hosts[graph_module], owner_path)
        weight = owner._parameters.get(name)
        if weight is None or (owner, id(weight)) in in_use:
            continue
        stand_in = DequantizedWeight(layer, weight.dtype, plan.gain)
        if _is_faithful(stand_in, weight):
            del owner._parameters[name]
            vars(owner)[name] = stand_in
