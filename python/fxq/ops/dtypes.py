"""Reads dtypes and schemes by name, so that torch's deprecated ones work without being imported."""

import torch

from fxq.errors import ConfigError, check_choice

_DTYPES = {
    "uint8": torch.uint8,
    "quint8": torch.uint8,
    "int8": torch.int8,
    "qint8": torch.int8,
    "float32": torch.float32,
}
_SCHEMES = (
    "per_tensor_affine",
    "per_tensor_symmetric",
    "per_channel_affine",
    "per_channel_symmetric",
)


def name_of(value: object) -> str:
    return str(value).removeprefix("torch.")


def plain_dtype(what: str, dtype: object, *allowed: torch.dtype) -> torch.dtype:
    found = _DTYPES.get(name_of(dtype))
    if found is None or found not in allowed:
        raise ConfigError(f"{what} must be {' or '.join(map(str, allowed))}, not {dtype!r}.")
    return found


def scheme_name(qscheme: object) -> str:
    check_choice("qscheme", name_of(qscheme), _SCHEMES)
    return name_of(qscheme)


def quant_range(observer: object) -> tuple[torch.dtype, int, int]:
    """An observer's dtype, and its quant_min and quant_max. It need not be one of fxq's."""
    what = f"The dtype of {type(observer).__name__}"
    dtype = plain_dtype(what, getattr(observer, "dtype", torch.uint8), torch.uint8, torch.int8)
    low, high = getattr(observer, "quant_min", None), getattr(observer, "quant_max", None)
    limits = torch.iinfo(dtype)
    return dtype, limits.min if low is None else low, limits.max if high is None else high
