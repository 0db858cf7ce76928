"""Every private name of torch that fxq uses, so that a new release can break only this file."""

from collections.abc import Callable

from torch import nn


def add_load_pre_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Adds it once. The public way holds the module weakly, which fails if its dict is moved."""
    known = (
        getattr(wrapped, "hook", None) for wrapped in module._load_state_dict_pre_hooks.values()
    )
    if getattr(hook, "func", hook) not in (getattr(other, "func", other) for other in known):
        module._register_load_state_dict_pre_hook(hook)
