"""Lowers the weights that are in no graph: functional ones, and those of recurrent layers."""

from collections import defaultdict
from dataclasses import replace

from torch import Tensor, nn

from fxq._torch import parameters_of
from fxq.ir.weights import Route, WeightTable, WeightUse
from fxq.nn.quantized.base import FloatFormat
from fxq.nn.quantized.experts import Experts
from fxq.nn.quantized.layers import ConvGeometry, Int8Conv, LayerState
from fxq.nn.quantized.recurrent import Direction, become_int8, matrices_of
from fxq.nn.quantized.weight_only import WeightOnlyEmbedding
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.ops.weight_calls import Role
from fxq.passes.convert.builders import Lowering, linear_layer
from fxq.passes.convert.weights import rounded_weights
from fxq.paths import fetch, join, layer_name


def _layer(
    use: WeightUse, weight: Tensor, bias: Tensor | None, where: str, lowering: Lowering
) -> WeightedLayer:
    if use.role is Role.LINEAR and weight.dim() == 3:
        uses = (replace(use, tuning=(use.experts or {}).get(i)) for i in range(len(weight)))
        return Experts(
            [_layer(*pair, None, where, lowering) for pair in zip(uses, weight, strict=True)]
        )
    rounded = rounded_weights(weight.t() if use.inputs_first else weight, bias, use, where)
    rounded = lowering.stored.of(weight if use.route is Route.FUNCTIONAL else None, rounded)
    result = FloatFormat(weight.dtype)
    if use.role is Role.TABLE:
        return WeightOnlyEmbedding(rounded, None, lowering.debug)
    if use.role is Role.LINEAR:
        return linear_layer(rounded, use, lowering, result, use.inputs_first)
    ones = [1] * (weight.dim() - 2)  # each call brings its own geometry
    options = ("none", result, lowering.engine, lowering.debug)
    return Int8Conv(ConvGeometry(ones, [0, 0] * len(ones), ones, 1), LayerState(rounded), *options)


def lower_functional_weights(model: nn.Module, table: WeightTable, lowering: Lowering) -> None:
    for weight, use in table.uses(Route.FUNCTIONAL):
        path, is_traced = weight.paths[0], any(u.route is Route.GRAPH for u in weight.uses)
        layer = _layer(use, fetch(model, path), None, repr(layer_name(path)), lowering).eval()
        lowering.floats.taken_from_python(weight.paths, layer, is_traced)


def lower_recurrent_layers(model: nn.Module, table: WeightTable, lowering: Lowering) -> None:
    uses = {str(use.path): use for _, use in table.uses(Route.RECURRENT)}
    for place in dict.fromkeys(path.rpartition(".")[0] for path in uses):
        module, where = fetch(model, place), repr(place or "the model")
        stored, directions = parameters_of(module), defaultdict[str, dict[str, WeightedLayer]](dict)
        for name in matrices_of(module):
            _, part, direction = name.split("_", 2)  # as in "weight_ih_l0_reverse"
            weights = stored.pop(name), stored.pop(f"bias_{part}_{direction}", None)
            directions[direction][part] = _layer(uses[join(place, name)], *weights, where, lowering)
        become_int8(module)
        made = (Direction(module.mode == "LSTM", "reverse" in k, v) for k, v in directions.items())
        module.directions = nn.ModuleList(made).eval()
