"""Frees the float weights that int8 layers have taken over in the user's own modules.

Each gives way to a stand-in, so Python code that reads the weight, or calls the layer on a path
that the example did not take, still gets the right answer.
"""

import math

import torch
from torch import Tensor, nn

from fxq.nn.graph_module import PRIVATE, fetch, graphs_in, installed_graph, used_paths
from fxq.nn.layers import Int8Layer
from fxq.nn.stand_in import DequantizedWeight
from fxq.ops.weights import per_output
from fxq.passes.builders import Lowering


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


def _recoverable(gain: Tensor, layer: Int8Layer, weight: Tensor) -> Tensor:
    """`gain`, with NaN for each channel that it shrank too far to be recovered."""
    codes, original = layer.weight_int8, weight
    if layer.transposed:
        original = layer.as_stored_in_float(weight)  # the swap is its own inverse
    error = codes * per_output(layer.weight_scale / gain, codes) - original
    close = error.flatten(1).abs().amax(1) <= original.flatten(1).abs().amax(1) / 4
    return torch.where(close, gain, math.nan)


def retire_float_weights(model: nn.Module, lowering: Lowering) -> None:
    in_use = _weights_in_use(model)
    hosts = {graph_module: fetch(model, path) for path, graph_module in graphs_in(model)}
    # A layer without a norm goes first, since it can always give its weight back.
    for graph_module, plan, layer in sorted(lowering.layers, key=lambda x: x[1].gain is not None):
        if not (graph_module._fxq_installed and plan.path) or PRIVATE in plan.path.split("."):
            continue
        owner_path, _, name = plan.path.rpartition(".")
        owner = fetch(hosts[graph_module], owner_path)
        weight = owner._parameters.get(name)
        if weight is None or (owner, id(weight)) in in_use:
            continue
        if plan.gain is not None:
            layer.register_buffer("fold_gain", _recoverable(plan.gain, layer, weight))
        del owner._parameters[name]
        vars(owner)[name] = DequantizedWeight(layer, weight.dtype, plan.gain is not None)
