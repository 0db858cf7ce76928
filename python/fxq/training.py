"""Switches for quantization-aware training, each for use as `prepared.apply(switch)`."""

from functools import partial

from torch import nn


def _call(module: nn.Module, method: str, enabled: bool) -> None:
    switch = getattr(module, method, None)
    if switch is not None:
        switch(enabled)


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


def _remember_mode(norm: nn.Module, mode: bool = True) -> nn.Module:
    vars(norm)["_fxq_mode"] = mode
    return norm


def freeze_bn_stats(module: nn.Module) -> None:
    """Makes batch norms use their running statistics and keep them, even after `train()`."""
    if isinstance(module, nn.modules.batchnorm._BatchNorm) and "_fxq_mode" not in vars(module):
        _remember_mode(module, module.training)
        vars(module).update(training=False, train=partial(_remember_mode, module))


def update_bn_stats(module: nn.Module) -> None:
    """Undoes `freeze_bn_stats`."""
    if "_fxq_mode" in vars(module):
        del vars(module)["train"]
        module.training = vars(module).pop("_fxq_mode")
