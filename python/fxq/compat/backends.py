"""Translates a torch.ao BackendConfig."""

from typing import Any

from fxq.backends.config import (
    BackendConfig,
    BackendPatternConfig,
    DTypeConfig,
    ObservationType,
    op_types_of,
)
from fxq.compat.qconfigs import is_from_torch_ao
from fxq.errors import ConfigError

# These list ops and dtypes that fxq runs in float, which is no wish of the user's.
_STOCK = ("native", "_native_and_fp16", "x86", "fbgemm", "qnnpack", "onednn")
_ROLES = ("input", "output", "weight")
_HOOKS = ("fuser_method", "fused_module", "qat_module", "reference_quantized_module")


def _in_running_order(pattern: Any) -> list[Any]:
    """From the nested form, which is `(op, its first input, its other inputs)`."""
    if not isinstance(pattern, tuple):
        return [] if getattr(pattern, "__name__", "") == "MatchAllNode" else [pattern]
    return [op for inner in pattern[1:] for op in _in_running_order(inner)] + [pattern[0]]


def _dtypes(config: Any) -> DTypeConfig:
    for role in _ROLES:
        limits = vars(getattr(config, f"{role}_dtype_with_constraints"))
        for name in (
            name for name, value in limits.items() if name != "dtype" and value is not None
        ):
            raise ConfigError(f"fxq cannot honour the constraint {name} on the {role} dtype.")
    dtypes = {f"{role}_dtype": getattr(config, f"{role}_dtype") for role in (*_ROLES, "bias")}
    return DTypeConfig(**dtypes, is_dynamic=bool(config.is_dynamic))


def _lenient_dtypes(config: Any) -> list[DTypeConfig]:
    dtypes = {f"{role}_dtype": getattr(config, f"{role}_dtype") for role in _ROLES}
    try:
        return [DTypeConfig(**dtypes, is_dynamic=bool(config.is_dynamic))]
    except ConfigError:
        return []


def _add_entry(backend: BackendConfig, entry: Any, is_stock: bool) -> None:
    pattern = entry.pattern or tuple(_in_running_order(entry._pattern_complex_format))
    if any(map(is_from_torch_ao, pattern if isinstance(pattern, tuple) else [pattern])):
        return  # torch.ao's fused and QAT modules, which no fxq graph has
    for name in _HOOKS:
        value = getattr(entry, name)
        if value is not None and not is_from_torch_ao(value):
            raise ConfigError(f"Pattern {pattern!r}: fxq cannot honour its {name}, {value!r}.")
    try:
        known = backend._entry_for(op_types_of(pattern))
    except ConfigError:
        if is_stock:
            return
        raise
    if known is None:
        known = BackendPatternConfig(pattern)
        backend.set_backend_pattern_config(known)
        if entry.observation_type.name in ObservationType.__members__:
            known.set_observation_type(ObservationType[entry.observation_type.name])
    for config in entry.dtype_configs:
        for dtypes in _lenient_dtypes(config) if is_stock else [_dtypes(config)]:
            known.add_dtype_config(dtypes)


def translate_backend(config: Any) -> BackendConfig:
    backend = BackendConfig(config.name)
    for entry in config.configs:
        _add_entry(backend, entry, config.name in _STOCK)
    return backend
