"""Weights that a layer computes on each call, as parametrizations and pruning make it do."""

import contextlib
from collections.abc import Iterator

from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fxq._torch import Conv, parameters_of, pre_hooks_of, pruned_name


def bake_parametrizations(module: nn.Module) -> None:
    """Replaces weights that are computed on every call by their values."""
    if parametrize.is_parametrized(module):
        # remove_parametrizations would edit a class that the copy shares with the user's model.
        values = {name: getattr(module, name).detach() for name in module.parametrizations}  # type: ignore[union-attr]
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, value in values.items():
            setattr(module, name, nn.Parameter(value, requires_grad=value.is_floating_point()))


def bake_weight_hooks(module: nn.Module) -> None:
    """Does the same for pruning and the old weight and spectral norms."""
    for hook in list(pre_hooks_of(module).values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            prune.remove(module, pruned_name(hook))


@contextlib.contextmanager
def weight_hooks_lifted(model: nn.Module) -> Iterator[None]:
    """Lets conv and linear layers be traced as plain ones. Then they get their hooks back."""
    kinds, kept = (WeightNorm, SpectralNorm, prune.BasePruningMethod), []
    for module in model.modules():
        hooks, parameters = pre_hooks_of(module), parameters_of(module)
        ours = {key: hook for key, hook in hooks.items() if isinstance(hook, kinds)}
        if not (ours and isinstance(module, nn.Linear | Conv)):
            continue
        kept.append((module, dict(hooks), dict(parameters)))
        for key, hook in ours.items():
            hooks.pop(key)(module, ())
            name = pruned_name(hook) if isinstance(hook, prune.BasePruningMethod) else hook.name
            parameters[name] = nn.Parameter(vars(module).pop(name))
    yield
    for module, hooks, parameters in kept:
        for name in parameters_of(module).keys() - parameters.keys():
            vars(module)[name] = parameters_of(module).pop(name).detach()
        pre_hooks_of(module).clear()
        pre_hooks_of(module).update(hooks)
