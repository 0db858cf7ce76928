"""The private copy of the user's model that fxq works on."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fxq.errors import CaptureError
from fxq.nn.graph_module import graphs_in


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise CaptureError(f"The model must be an eager nn.Module, not {type(model).__name__}.")
    if any(graph._fxq_plan is not None for _, graph in graphs_in(model)):
        raise CaptureError("This model is already prepared or converted. Pass the float model.")
    for path, module in model.named_modules():
        where = repr(path) if path else "The model"
        if "_orig_mod" in module._modules:
            raise CaptureError(f"{where} is compiled. Quantize first, and compile the result.")
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise CaptureError(f"{where} has lazy parameters. Run the model once first.")


def deep_copy(model: nn.Module) -> nn.Module:
    # deepcopy rejects computed tensors, such as the weight that the old weight_norm leaves behind.
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo = {
        id(v): v.detach().clone() for v in attributes if isinstance(v, Tensor) and not v.is_leaf
    }
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise CaptureError(
            f"fxq works on a copy of the model, but copy.deepcopy failed: {error}. Remove the "
            "attribute that cannot be copied, or give the model a __deepcopy__ method."
        ) from error


def _bake_weights(module: nn.Module) -> None:
    """Replaces weights that are computed on every call by their values."""
    if parametrize.is_parametrized(module):
        # remove_parametrizations would edit a class that the copy shares with the user's model.
        values = {name: getattr(module, name).detach() for name in module.parametrizations}  # type: ignore[union-attr]
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, value in values.items():
            setattr(module, name, nn.Parameter(value, requires_grad=value.is_floating_point()))
    for hook in list(module._forward_pre_hooks.values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            prune.remove(module, hook._tensor_name)


def _close_fast_paths(module: nn.Module) -> None:
    """These paths read their children's weights without calling the children."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def working_copy(model: nn.Module) -> nn.Module:
    check_model(model)
    result = deep_copy(model).eval()
    for module in list(result.modules()):
        _bake_weights(module)
        _close_fast_paths(module)
    return result
