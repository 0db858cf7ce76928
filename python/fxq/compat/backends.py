"""Translates a torch.ao BackendConfig."""

import contextlib
from collections.abc import Mapping
from typing import Any

from fxq.backends.config import (
    BackendConfig,
    BackendPatternConfig,
    DictForm,
    DTypeConfig,
    ObservationType,
    op_types_of,
)
from fxq.backends.native import get_native_backend_config
from fxq.compat.qconfigs import is_from_torch_ao
from fxq.errors import ConfigError, check_type

# These list ops and dtypes that fxq runs in float, which is no wish of the user's.
_STOCK = (
    "native",
    "_native_and_fp16",
    "x86",
    "fbgemm",
    "qnnpack",
    "onednn",
    "executorch",
    "tensorrt",
)
_HOOKS = ("fuser_method", "fused_module", "qat_module", "reference_quantized_module_for_root")


def _in_running_order(pattern: Any) -> list[object]:
    """Flattens torch.ao's nested pattern, which is `(op, first input, other inputs)`."""
    if not isinstance(pattern, tuple):
        return [] if getattr(pattern, "__name__", "") == "MatchAllNode" else [pattern]
    return [op for inner in pattern[1:] for op in _in_running_order(inner)] + [pattern[0]]


def _dtypes(config: Any, is_stock: bool) -> DTypeConfig:
    fields = dict(config if isinstance(config, Mapping) else config.to_dict())
    for role, value in fields.items():
        limits = dict(vars(value)) if is_from_torch_ao(type(value)) else {"dtype": value}
        fields[role] = limits.pop("dtype")
        for name in (name for name, limit in limits.items() if limit is not None and not is_stock):
            raise ConfigError(f"fxq cannot honour the constraint {name} on the {role}.")
    return DTypeConfig.from_dict({**fields, "bias_dtype": None} if is_stock else fields)


def _add_entry(backend: BackendConfig, entry: DictForm, is_stock: bool) -> None:
    pattern = entry.get("pattern") or tuple(_in_running_order(entry["pattern_complex_format"]))
    if any(map(is_from_torch_ao, pattern if isinstance(pattern, tuple) else [pattern])):
        return  # torch.ao's fused and QAT modules, which no fxq graph has
    known = backend._entry_for(op_types_of(pattern))
    if known is None:
        known = BackendPatternConfig(pattern)
        backend.set_backend_pattern_config(known)
        observation = getattr(entry.get("observation_type"), "name", "")
        known.set_observation_type(
            ObservationType.__members__.get(observation, known.observation_type)
        )
    for name in _HOOKS:
        known._check_is_torchs(name, entry.get(name))
    for config in entry.get("dtype_configs", ()):
        with contextlib.suppress(*[ConfigError] * is_stock):
            known.add_dtype_config(_dtypes(config, is_stock))


def is_torch_ao_backend(value: object) -> bool:
    """Whether `value` is torch.ao's BackendConfig, or the dict that its `to_dict` gives."""
    entries = value.get("configs") if isinstance(value, Mapping) else None
    if not isinstance(entries, list | tuple):
        return is_from_torch_ao(type(value)) and hasattr(value, "configs")
    kinds = (e.get("observation_type") if isinstance(e, Mapping) else e for e in entries)
    return any(is_from_torch_ao(type(kind)) for kind in kinds)


def translate_backend(config: Any) -> BackendConfig:
    data = config if isinstance(config, Mapping) else config.to_dict()
    backend = BackendConfig(data.get("name", ""))
    is_stock = backend.name in _STOCK
    for entry in data["configs"]:
        with contextlib.suppress(*[ConfigError] * is_stock):
            _add_entry(backend, entry if isinstance(entry, Mapping) else entry.to_dict(), is_stock)
    return backend


def as_backend(value: Any) -> BackendConfig:
    if value is None:
        return get_native_backend_config()
    if is_torch_ao_backend(value):
        return translate_backend(value)
    check_type(
        "backend_config", value, (BackendConfig, Mapping), "a BackendConfig or its dict form"
    )
    return value if isinstance(value, BackendConfig) else BackendConfig.from_dict(value)
