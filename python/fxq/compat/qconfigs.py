"""Translates torch.ao's observer factories, by making one observer and reading its attributes."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from fxq import observers
from fxq.errors import ConfigError
from fxq.observers.base import Factory
from fxq.observers.markers import DynamicRange, GroupRange, WideRange
from fxq.observers.reading import ObserverFactory
from fxq.ops.dtypes import name_of, plain_dtype, scheme_name

_NATIVE = {name: getattr(observers, name) for name in observers.__all__ if "Observer" in name}
_FAKE_QUANTIZERS = {
    "FakeQuantize": observers.FakeQuantize,
    "FusedMovingAvgObsFakeQuantize": observers.FakeQuantize,
    "FixedQParamsFakeQuantize": observers.FakeQuantize,
    "_LearnableFakeQuantize": observers.LearnableFakeQuantize,
}


def is_from_torch_ao(value: object) -> bool:
    home = getattr(value, "__module__", None) or ""
    return home.startswith(("torch.ao.", "torch.quantization"))


@dataclass(frozen=True)
class Unsupported:
    """Raises only when used, since torch.ao's default mappings hold qconfigs that no op reads."""

    message: str

    def __call__(self) -> NoReturn:
        raise ConfigError(self.message)


def _arguments(observer: Any) -> dict[str, object]:
    what = f"The dtype of torch.ao's {type(observer).__name__}"
    # Its quant_min and quant_max already have reduce_range in them.
    names = ("quant_min", "quant_max", "ch_axis", "averaging_constant", "bins")
    arguments = {name: getattr(observer, name) for name in names if hasattr(observer, name)}
    dtype = plain_dtype(what, observer.dtype, torch.uint8, torch.int8)
    return {**arguments, "dtype": dtype, "qscheme": scheme_name(observer.qscheme)}


def _from_observer(observer: Any, factory: ObserverFactory) -> ObserverFactory:
    name = type(observer).__name__
    if getattr(observer, "is_dynamic", False):
        return DynamicRange.with_args(
            **{
                k: v
                for k, v in _arguments(observer).items()
                if k in ("dtype", "quant_min", "quant_max")
            }
        )
    if not is_from_torch_ao(observer) or name == "FixedQParamsObserver":
        return factory
    if name == "PlaceholderObserver" and name_of(observer.dtype) in ("float32", "quint8"):
        return WideRange.with_args()
    if name_of(getattr(observer, "qscheme", "")) == "per_channel_affine_float_qparams":
        if name_of(observer.dtype) == "quint4x2":
            return GroupRange.with_args()
        return observers.PerChannelMinMaxObserver.with_args(dtype=torch.int8)
    if name in _FAKE_QUANTIZERS:
        inner = _from_observer(observer.activation_post_process, factory)
        return (
            _FAKE_QUANTIZERS[name].with_args(observer=inner)
            if isinstance(inner, Factory)
            else factory
        )
    if name == "ReuseInputObserver":
        # Ops that take this qconfig keep their input's qparams anyway, and never make the observer.
        return observers.HistogramObserver.with_args()
    if name not in _NATIVE:
        raise ConfigError(
            f"fxq cannot honour torch.ao's {name} with dtype {name_of(observer.dtype)}."
        )
    eps = float(observer.eps)
    least = {} if eps == torch.finfo(torch.float32).eps else {"eps": eps}
    return _NATIVE[name].with_args(**_arguments(observer), **least)


def translate_factory(factory: Any) -> ObserverFactory:
    """Translates a torch.ao observer factory. Any other comes back as it is."""
    try:
        made = factory() if is_from_torch_ao(factory) else None
        return factory if made is None else _from_observer(made, factory)
    except ConfigError as error:
        return Unsupported(
            f"{error} fxq runs 8-bit integers. Set this op's qconfig to None to keep it in float."
        )
