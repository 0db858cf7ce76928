"""Takes the user's own modules from their float to their observed and quantized classes."""

from typing import Any

from torch import Tensor, nn

from fxq.config.custom import ConvertCustomConfig
from fxq.config.qconfig import QConfig
from fxq.errors import ConfigError
from fxq.observers.reading import Mode, activation_observer, mode_of, unwrapped
from fxq.passes.plan.request import Request
from fxq.runtime.graph_module import replace_module
from fxq.runtime.state import attach_state, state_of


def _observe_output(module: Any, args: object, output: object) -> object:
    is_float = isinstance(output, Tensor) and output.is_floating_point()
    return module.activation_post_process(output) if is_float else None


def _observe(
    model: nn.Module, module: nn.Module, classes: dict[str, Any], qconfig: QConfig, training: bool
) -> None:
    dynamic = mode_of(qconfig.activation) is not Mode.STATIC
    quant_type = "dynamic" if dynamic else "qat" if training and "qat" in classes else "static"
    if quant_type not in classes:
        raise ConfigError(
            f"The qconfig of a {type(module).__name__} is {quant_type}, but its observed class is "
            f"only given for {' and '.join(classes)}."
        )
    vars(module)["qconfig"] = qconfig
    observed = classes[quant_type].from_float(module)
    attach_state(observed).quant_type = quant_type
    if not dynamic and not hasattr(observed, "activation_post_process"):
        made = activation_observer(qconfig.activation)
        observed.activation_post_process = made if training else unwrapped(made)
        for parameter in list(module.parameters())[:1]:
            made.to(parameter.device)
        observed.register_forward_hook(_observe_output)
    replace_module(model, module, observed.train(module.training))


def observe_custom_modules(model: nn.Module, request: Request, training: bool) -> None:
    for module, classes in request.custom_modules.items():
        if qconfig := request.qconfig_of(request.index.scope_of(module).module_path):
            _observe(model, module, classes, qconfig, training)


def convert_custom_modules(model: nn.Module, config: ConvertCustomConfig) -> None:
    for path, observed in list(model.named_modules()):
        # A dynamic one needs no observers, so torch.ao's recipe gives it no observed class.
        is_dynamic = type(observed) in config.observed_to_quantized_mapping.get("dynamic", {})
        if not (quant_type := state_of(observed).quant_type or ("dynamic" if is_dynamic else "")):
            continue
        quantized: Any = config.observed_to_quantized_mapping.get(quant_type, {}).get(
            type(observed)
        )
        if quantized is None:
            raise ConfigError(
                f"{path!r} is a custom {type(observed).__name__}. Say what it becomes with "
                f"ConvertCustomConfig.set_observed_to_quantized_mapping(..., {quant_type!r})."
            )
        replace_module(model, observed, quantized.from_observed(observed).eval())
