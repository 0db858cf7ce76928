"""Plans LSTM and GRU. They need no calibration, so they need no graph either."""

from dataclasses import replace

from torch import nn

from fxq._torch import parameters_of, rnn_weight_names
from fxq.ir.plan import ModelPlan
from fxq.ir.weights import Route
from fxq.nn.quantized.recurrent import INT8_CLASSES, matrices_of
from fxq.ops.vocabulary import BY_NAME
from fxq.ops.weight_calls import Role
from fxq.passes.plan.request import Request
from fxq.passes.plan.weights import plan_use, weight_report
from fxq.paths import join


def plan_recurrent_layers(model: nn.Module, request: Request, whole: ModelPlan) -> None:
    sealed = {inner for module in request.sealed for inner in module.modules()}
    for place, module in model.named_modules():
        if not isinstance(module, nn.RNNBase) or type(module) not in INT8_CLASSES:
            continue
        if module in sealed or "forward" in vars(module):
            continue
        # Pruning and weight norm compute a weight in a hook, for as long as the model trains.
        if not set(rnn_weight_names(module)) <= parameters_of(module).keys():
            continue
        path = request.index.scope_of(module).module_path
        settings, qconfig = request.settings_for(path), request.qconfig_of(path)
        entry = settings.backend._entry_for([BY_NAME["linear"]])
        dynamic = [dtypes for dtypes in (entry.dtype_configs if entry else ()) if dtypes.is_dynamic]
        if qconfig and dynamic:
            weights = {getattr(module, name) for name in matrices_of(module)}
            sizes = (module.hidden_size, dynamic[0].pair_limit)
            use = plan_use(Route.RECURRENT, Role.LINEAR, None, qconfig, *sizes)
            for name in matrices_of(module):
                whole.weights.add(replace(use, path=join(place, name)))
            macs, whole.macs[path], kind = whole.macs.get(path, 0), 0, module.mode.lower()
            whole.layers.append(weight_report(path, kind, macs, list(weights), use))
