"""Plans and lowers LSTM and GRU. They need no calibration, so they need no graph either."""

from typing import Any

from torch import Tensor, nn

from fxq.config.request import Request
from fxq.config.resolve import qconfig_of_module
from fxq.nn.int8 import FloatFormat
from fxq.nn.recurrent import INT8_CLASSES, Direction, become_int8
from fxq.observers.reading import weight_observer
from fxq.ops.vocabulary import BY_NAME
from fxq.passes.builders import Lowering, linear_layer
from fxq.passes.plan import ModelPlan, WeightPlan
from fxq.passes.weight_plans import run_time_plan, weight_report
from fxq.passes.weights import rounded_weights

_PLAN = "_fxq_recurrent"


def plan_recurrent_layers(model: nn.Module, request: Request, whole: ModelPlan) -> None:
    sealed = {inner for module in request.sealed for inner in module.modules()}
    layers: list[Any] = [module for module in model.modules() if type(module) in INT8_CLASSES]
    for module in layers:
        if module in sealed or "forward" in vars(module):
            continue
        # Pruning and weight norm compute a weight in a hook, for as long as the model trains.
        if not set(module._flat_weights_names) <= module._parameters.keys():
            continue
        path = request.index.scope_of(module).module_path
        settings = request.settings_for(path)
        qconfig = qconfig_of_module(path, settings.mapping, request.index)
        entry = settings.backend._entry_for([BY_NAME["linear"]])
        dynamic = [dtypes for dtypes in (entry.dtype_configs if entry else ()) if dtypes.is_dynamic]
        if qconfig and dynamic:
            weight_observer(qconfig.weight)  # a bad factory should not cost a calibration run
            plan = run_time_plan(qconfig, dynamic[0].pair_limit, path, module.hidden_size)
            weights = [weight for weight in module.parameters() if weight.dim() == 2]
            macs, whole.macs[path], vars(module)[_PLAN] = whole.macs.get(path, 0), 0, plan
            whole.layers.append(weight_report(path, module.mode.lower(), macs, weights, plan))


def _layer(weight: Tensor, bias: Tensor | None, plan: WeightPlan, lowering: Lowering) -> nn.Module:
    rounded = rounded_weights(weight, bias, plan, repr(plan.path or "the model"))
    return linear_layer(rounded, plan, lowering, FloatFormat(weight.dtype))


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
    become_int8(module)
    module.directions = nn.ModuleList(directions).eval()


def lower_recurrent_layers(model: nn.Module, lowering: Lowering) -> None:
    for module in list(model.modules()):
        if plan := vars(module).pop(_PLAN, None):
            _lower(module, plan, lowering)
