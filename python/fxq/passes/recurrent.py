"""Plans and lowers LSTM and GRU. They are dynamic, so it is the same in or out of a graph."""

from typing import Any

from torch import Tensor, nn

from fxq.config.request import Request
from fxq.config.resolve import qconfig_of_module
from fxq.errors import CalibrationError
from fxq.nn.int8 import FloatFormat
from fxq.nn.layers import Int8Linear, LayerState
from fxq.nn.recurrent import Direction, Int8GRU, Int8LSTM
from fxq.observers.reading import row_quant_max, weight_observer, weight_range
from fxq.ops.vocabulary import BY_NAME
from fxq.ops.weights import quantize_weight
from fxq.passes.builders import Lowering
from fxq.passes.plan import WeightPlan

_INT8_CLASSES: dict[type, type] = {nn.LSTM: Int8LSTM, nn.GRU: Int8GRU}
_PLAN = "_fxq_recurrent"


def recurrent_plan(module: nn.Module) -> WeightPlan | None:
    """Its `path` is that of the module."""
    return vars(module).get(_PLAN)


def plan_recurrent_layers(model: nn.Module, request: Request) -> None:
    sealed = {inner for module in request.sealed for inner in module.modules()}
    for module in model.modules():
        if type(module) not in _INT8_CLASSES or module in sealed or "forward" in vars(module):
            continue
        # Pruning and weight norm compute a weight in a hook, for as long as the model trains.
        if not set(module._flat_weights_names) <= module._parameters.keys():  # type: ignore[arg-type]
            continue
        path = request.index.scope_of(module).module_path
        settings = request.settings_for(path)
        qconfig = qconfig_of_module(path, settings.mapping, request.index)
        entry = settings.backend._entry_for([BY_NAME["linear"]])
        dynamic = [dtypes for dtypes in (entry.dtype_configs if entry else ()) if dtypes.is_dynamic]
        if qconfig and dynamic:
            weight_observer(qconfig.weight)  # a bad factory should not cost a calibration run
            steps = row_quant_max(qconfig.activation) or 255
            vars(module)[_PLAN] = WeightPlan(qconfig.weight, dynamic[0].pair_limit, path, steps)


def _layer(weight: Tensor, bias: Tensor | None, plan: WeightPlan, lowering: Lowering) -> nn.Module:
    where, result = repr(plan.path or "the model"), FloatFormat(weight.dtype)
    weight, bias = weight.detach().float(), None if bias is None else bias.detach().float().clone()
    if not all(tensor.isfinite().all() for tensor in (weight, bias) if tensor is not None):
        raise CalibrationError(f"A weight or bias of {where} has NaN or infinite values.")
    chosen = weight_range(plan.factory, weight, where)
    codes = quantize_weight(weight, chosen.scale, chosen.limit, plan.pair_limit, chosen.per_channel)
    state = LayerState(*codes, bias, None, None, None, None)
    options = ("none", result, lowering.engine, lowering.debug)
    return Int8Linear(plan.row_quant_max or 0, False, state, *options)


def _lower(module: Any, plan: WeightPlan, lowering: Lowering) -> None:
    stored, directions = module._parameters, []
    for number in range(module.num_layers):
        for suffix in (f"l{number}", f"l{number}_reverse")[: 1 + module.bidirectional]:
            layers = {
                part: _layer(weight, stored.pop(f"bias_{part}_{suffix}", None), plan, lowering)
                for part in ("ih", "hh", "hr")
                if (weight := stored.pop(f"weight_{part}_{suffix}", None)) is not None
            }
            directions.append(Direction(module.mode == "LSTM", "reverse" in suffix, layers))
    module.__class__ = _INT8_CLASSES[type(module)]
    del module._flat_weights, module._flat_weight_refs
    module.directions = nn.ModuleList(directions).eval()


def lower_recurrent_layers(model: nn.Module, lowering: Lowering | None) -> None:
    """Without a lowering, as for a reference model, they stay in float."""
    for module in list(model.modules()):
        if type(module) in _INT8_CLASSES and (plan := recurrent_plan(module)):
            _lower(module, plan, lowering) if lowering else vars(module).pop(_PLAN)
