"""Lowers the weights that are in no graph: functional ones, and those of recurrent layers."""

from collections import defaultdict

from torch import Tensor, nn

from fxq._torch import parameters_of
from fxq.ir.weights import Route, WeightTable, WeightUse
from fxq.nn.quantized.elementwise import FloatFormat
from fxq.nn.quantized.experts import Experts
from fxq.nn.quantized.layers import ConvGeometry, Int8Conv, LayerState
from fxq.nn.quantized.recurrent import Direction, become_int8
from fxq.nn.quantized.weight_only import WeightOnlyEmbedding
from fxq.nn.quantized.weighted import WeightHolder
from fxq.ops.weight_calls import Role
from fxq.passes.builders import Lowering, linear_layer
from fxq.passes.weights import rounded_weights
from fxq.paths import fetch, layer_name


def _layer(
    use: WeightUse, weight: Tensor, bias: Tensor | None, where: str, lowering: Lowering
) -> WeightHolder:
    if use.role is Role.LINEAR and weight.dim() == 3:
        return Experts([_layer(use, matrix, None, where, lowering) for matrix in weight])
    rounded = rounded_weights(weight.t() if use.inputs_first else weight, bias, use, where)
    rounded = lowering.shared.of(weight, rounded) if use.route is Route.FUNCTIONAL else rounded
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
        lowering.retirement.loosened(weight.paths, layer, is_traced)


def lower_recurrent_layers(model: nn.Module, table: WeightTable, lowering: Lowering) -> None:
    # By module, then by layer and direction as in "l0_reverse", and then by part as in "ih".
    found = defaultdict[str, dict[str, dict[str, WeightHolder]]](lambda: defaultdict(dict))
    for _, use in table.uses(Route.RECURRENT):
        place, _, name = str(use.path).rpartition(".")
        stored, (_, part, direction) = parameters_of(fetch(model, place)), name.split("_", 2)
        weights = stored.pop(name), stored.pop(f"bias_{part}_{direction}", None)
        found[place][direction][part] = _layer(use, *weights, repr(place or "the model"), lowering)
    for place, directions in found.items():
        become_int8(module := fetch(model, place))
        made = (Direction(module.mode == "LSTM", "reverse" in k, v) for k, v in directions.items())
        module.directions = nn.ModuleList(made).eval()
