"""Switches for quantization-aware training, each for use as `prepared.apply(switch)`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from fxq._torch import (
    BatchNorm,
    StateDict,
    add_load_pre_hook,
    buffers_of,
    hooks_of,
    load_hooks_of,
    load_pre_hooks_of,
    pre_hooks_of,
    state_hooks_of,
    state_pre_hooks_of,
)
from fxq.compat.qconfigs import is_from_torch_ao
from fxq.observers.switches import Observing, Rounding, Switched, switch
from fxq.paths import PRIVATE
from fxq.runtime.state import attach_state, state_of

FROZEN = "stats_frozen"  # a norm's buffer, by which a state_dict records `freeze_bn_stats`
_HOOK_TABLES = (
    hooks_of,
    pre_hooks_of,
    load_hooks_of,
    load_pre_hooks_of,
    state_hooks_of,
    state_pre_hooks_of,
)


def _call(module: nn.Module, method: str, enabled: bool) -> None:
    if hasattr(module, method):
        getattr(module, method)(enabled)


def enable_observer(module: nn.Module) -> None:
    _call(module, "enable_observer", True)


def disable_observer(module: nn.Module) -> None:
    """Holds activation ranges where they are."""
    _call(module, "enable_observer", False)


def enable_fake_quant(module: nn.Module) -> None:
    _call(module, "enable_fake_quant", True)


def disable_fake_quant(module: nn.Module) -> None:
    """Stops the rounding of activations and weights. Ranges are still observed."""
    _call(module, "enable_fake_quant", False)


def _is_frozen(norm: nn.Module) -> bool:
    return state_of(norm).thawed_mode is not None


def _record_freezing(module: nn.Module, *_: object) -> None:
    if FROZEN in buffers_of(module):
        module.get_buffer(FROZEN).fill_(_is_frozen(module))


def _remember_mode(norm: nn.Module, mode: bool = True) -> nn.Module:
    attach_state(norm).thawed_mode = mode
    return norm


def _keep_stats() -> None:
    """`update_bn` resets every norm, and would not refill one that is frozen."""


def freeze_bn_stats(module: nn.Module) -> None:
    """Makes batch norms use their running statistics and keep them, even after `train()`."""
    if isinstance(module, BatchNorm) and not _is_frozen(module):
        _remember_mode(module, module.training)
        vars(module).update(
            training=False, train=partial(_remember_mode, module), reset_running_stats=_keep_stats
        )
    _record_freezing(module)


def update_bn_stats(module: nn.Module) -> None:
    """Undoes `freeze_bn_stats`."""
    if (mode := state_of(module).thawed_mode) is not None:
        del vars(module)["train"]
        vars(module).pop("reset_running_stats", None)
        module.training, state_of(module).thawed_mode = mode, None
    _record_freezing(module)


def _freeze_as_loaded(norm: nn.Module, _: object) -> None:
    if not norm.get_buffer(FROZEN).is_meta:
        (freeze_bn_stats if norm.get_buffer(FROZEN) > 0.5 else update_bn_stats)(norm)


def _apply_switch(module: nn.Module, function: Callable[[nn.Module], object]) -> nn.Module:
    """The `apply` of a module with switches. torch.ao's know only its own classes."""
    ours = (enable_observer, disable_observer, enable_fake_quant, disable_fake_quant)
    by_name = {f.__name__: f for f in (*ours, freeze_bn_stats, update_bn_stats)}
    if is_from_torch_ao(function):
        function = by_name.get(getattr(function, "__name__", ""), function)
    return type(module).apply(module, function)  # type: ignore[arg-type]


def follow_torch_ao_switches(model: nn.Module) -> None:
    if theirs := sys.modules.get("torch.ao.quantization.fake_quantize"):
        theirs.FakeQuantizeBase.register(Switched)  # for a switch that is called on one module
    for module in model.modules():
        if isinstance(module, BatchNorm | Switched):
            vars(module)["apply"] = partial(_apply_switch, module)


def _take_float_state(
    model: nn.Module, fresh: StateDict, state: StateDict, prefix: str, *_: object
) -> None:
    """A float checkpoint has no switches or ranges. With other weights, ranges start anew."""
    if any(key.startswith(prefix) and PRIVATE in key for key in state):
        return
    own = model.state_dict()
    pairs = ((value, state[prefix + key]) for key, value in own.items() if prefix + key in state)
    is_same = all(
        type(a) is type(b) is Tensor and not a.is_meta and torch.equal(a, b.to(a)) for a, b in pairs
    )
    ours = {k: v for k, v in own.items() if PRIVATE in k or k.endswith(FROZEN)}
    if not is_same:  # what calibration has chosen goes too
        ours = {k: v for k, v in ours.items() if k in fresh or k.endswith((FROZEN, "_enabled"))}
        ours |= {k: v for k, v in fresh.items() if type(ours.get(k)) is Tensor}
    state.update({prefix + k: v for k, v in ours.items() if prefix + k not in state})


def accept_float_states(model: nn.Module, fresh: StateDict) -> None:
    """`fresh` is the state of its quantizers from before they had seen anything."""
    ranges = {key: value for key, value in fresh.items() if "_enabled" not in key}
    add_load_pre_hook(model, partial(_take_float_state, model, ranges))


def add_norm_switches(model: nn.Module, is_meta: bool) -> None:
    for norm in model.modules():
        if isinstance(norm, BatchNorm) and norm.running_mean is not None:
            norm.register_buffer(FROZEN, switch(_is_frozen(norm)).to(norm.running_mean.device))
            norm.register_load_state_dict_post_hook(_freeze_as_loaded)
            if is_meta:  # `to_empty` will leave anything in the switch
                norm.register_state_dict_pre_hook(_record_freezing)


def remove_hooks(model: nn.Module, is_unwanted: Callable[[object], bool]) -> None:
    """`is_unwanted` is asked of the function behind each hook of each module."""
    for table in (table_of(module) for module in model.modules() for table_of in _HOOK_TABLES):
        found = {key: getattr(hook, "hook", hook) for key, hook in table.items()}
        for key in [key for key, hook in found.items() if is_unwanted(getattr(hook, "func", hook))]:
            del table[key]


def remove_training_aids(model: nn.Module, *hooks: object) -> None:
    """Undoes `add_norm_switches`, and takes these functions out of every module's hooks."""
    for module in model.modules():
        update_bn_stats(module)
        if getattr(vars(module).get("apply"), "func", None) is _apply_switch:
            del vars(module)["apply"]
        if isinstance(module, BatchNorm):
            buffers_of(module).pop(FROZEN, None)
    remove_hooks(
        model, (_freeze_as_loaded, _record_freezing, _take_float_state, *hooks).__contains__
    )


@contextlib.contextmanager
def calibrating(model: nn.Module) -> Iterator[None]:
    """Makes a model that is prepared for training run as float does in eval mode, and observe."""
    modes = {module: module.training for module in model.modules()}
    rounding = {m: m.fake_quant_enabled.clone() for m in modes if isinstance(m, Rounding)}
    observing = [m for m in modes if isinstance(m, Observing)]
    if not rounding and not observing:
        modes = {}
    try:
        for module in modes:
            module.training = False
        for module in rounding:
            module.disable_fake_quant()
        for module in observing:
            module.calibrating = True
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for module, state in rounding.items():
            module.fake_quant_enabled.copy_(state)
        for module in observing:
            module.calibrating = False
