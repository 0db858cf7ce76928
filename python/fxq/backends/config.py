"""A backend is a list of patterns, each with the dtypes that it runs in."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partialmethod
from typing import Any, Self

import torch

from fxq.errors import ConfigError, check_choice, check_type
from fxq.ops.dtypes import plain_dtype
from fxq.ops.vocabulary import LAYER_KINDS, Kind, OpType, Spelling, op_type_of

DictForm = Mapping[str, Any]  # of any config
Pattern = Spelling | tuple[Spelling, ...]

# What may follow the first op of a pattern, in this order.
_TAILS = {
    **dict.fromkeys(LAYER_KINDS, (Kind.NORM, Kind.ADD, Kind.ACTIVATION)),
    **dict.fromkeys((Kind.ADD, Kind.MUL), (Kind.ACTIVATION,)),
}


class ObservationType(enum.Enum):
    """Whether a pattern's output has a scale of its own."""

    OUTPUT_USE_DIFFERENT_OBSERVER_AS_INPUT = 0
    OUTPUT_SHARE_OBSERVER_WITH_INPUT = 1


def _check_keys(what: str, data: Mapping[str, object], known: Iterable[str]) -> None:
    check_type(f"A {what}", data, Mapping, "a dict")
    for key in data:
        check_choice(f"{what} key", key, known)


@dataclass(frozen=True)
class DTypeConfig:
    """One combination of dtypes. Those left as None take fxq's own: uint8, int8 and float32.

    `pair_limit` keeps weights safe for x86 CPUs without VNNI. Weights made without it are slightly
    more precise and still exact everywhere, but up to twice as slow. With `per_channel_input`, a
    depthwise conv's input may have a scale and a zero point for each channel.
    """

    input_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    weight_dtype: torch.dtype | None = None
    bias_dtype: torch.dtype | None = None
    is_dynamic: bool = False
    pair_limit: bool = True
    per_channel_input: bool = False

    def __post_init__(self) -> None:
        activations = (torch.uint8, torch.int8, torch.float32)
        for name, allowed in {
            "input_dtype": activations,
            "output_dtype": activations,
            "weight_dtype": (torch.int8, torch.float32),
            "bias_dtype": (torch.float32,),
        }.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, plain_dtype(name, getattr(self, name), *allowed))

    @classmethod
    def from_dict(cls, dtype_config_dict: DictForm) -> Self:
        _check_keys("dtype config", dtype_config_dict, [field.name for field in fields(cls)])
        return cls(**dtype_config_dict)

    def to_dict(self) -> dict[str, Any]:
        changed = (field for field in fields(self) if getattr(self, field.name) != field.default)
        return {field.name: getattr(self, field.name) for field in changed}


def op_types_of(pattern: Pattern) -> tuple[OpType, ...]:
    """The ops of a pattern, checked to be a sequence that fxq can fuse and lower."""
    types: list[OpType] = []
    for spelling in pattern if isinstance(pattern, tuple) else (pattern,):
        op = op_type_of(spelling) if callable(spelling) or isinstance(spelling, str) else None
        if op is None or op.kind is Kind.METADATA:
            raise ConfigError(f"Pattern {pattern!r}: fxq has no int8 form of {spelling!r}.")
        types.append(op)
    if types and types[0].transposed and any(op.kind is Kind.ADD for op in types):
        raise ConfigError(f"Pattern {pattern!r}: a transposed conv cannot take in an add.")
    allowed = iter(_TAILS.get(types[0].kind, ())) if types else iter(())
    if not types or types[0].kind is Kind.NORM or not all(op.kind in allowed for op in types[1:]):
        raise ConfigError(
            f"Pattern {pattern!r} cannot be fused. List ops in the order that they run: a conv or "
            "linear, then any of batch norm, add and activation."
        )
    return tuple(types)


class BackendPatternConfig:
    """One op, or a chain of ops in the order that they run, that the backend does in int8.

    Any spelling of an op stands for all of them: `nn.ReLU` also matches `F.relu` and `x.relu()`.
    """

    def __init__(self, pattern: Pattern | None = None) -> None:
        self.pattern = pattern
        self.observation_type = ObservationType.OUTPUT_USE_DIFFERENT_OBSERVER_AS_INPUT
        self.dtype_configs: list[DTypeConfig] = []

    def set_pattern(self, pattern: Pattern) -> Self:
        self.pattern = pattern
        return self

    def set_observation_type(self, observation_type: ObservationType) -> Self:
        check_type("observation_type", observation_type, ObservationType, "an ObservationType")
        self.observation_type = observation_type
        return self

    def _check_is_torchs(self, what: str, value: object) -> Self:
        """Accepts a torch.ao setter's value if it is torch's own, which fxq does as anyway."""
        if value is not None and not str(getattr(value, "__module__", "")).startswith("torch."):
            raise ConfigError(f"Pattern {self.pattern!r}: fxq cannot honour its {what}, {value!r}.")
        return self

    # torch.ao's scripts call these.
    set_root_module = partialmethod(_check_is_torchs, "root_module")
    set_qat_module = partialmethod(_check_is_torchs, "qat_module")
    set_fused_module = partialmethod(_check_is_torchs, "fused_module")
    set_fuser_method = partialmethod(_check_is_torchs, "fuser_method")
    set_reference_quantized_module = partialmethod(_check_is_torchs, "reference_quantized_module")

    def add_dtype_config(self, dtype_config: DTypeConfig) -> Self:
        check_type("A dtype config", dtype_config, DTypeConfig, "a DTypeConfig")
        self.dtype_configs.append(dtype_config)
        return self

    def set_dtype_configs(self, dtype_configs: Iterable[DTypeConfig]) -> Self:
        self.dtype_configs = []
        for dtype_config in dtype_configs:
            self.add_dtype_config(dtype_config)
        return self

    @classmethod
    def from_dict(cls, backend_pattern_config_dict: DictForm) -> Self:
        data = backend_pattern_config_dict
        _check_keys("pattern config", data, ("pattern", "observation_type", "dtype_configs"))
        config = cls(data.get("pattern"))
        config.set_observation_type(data.get("observation_type", config.observation_type))
        dtypes = data.get("dtype_configs", ())
        check_type("dtype_configs", dtypes, (list, tuple), "a list")
        return config.set_dtype_configs(
            d if isinstance(d, DTypeConfig) else DTypeConfig.from_dict(d) for d in dtypes
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "pattern": self.pattern,
            "observation_type": self.observation_type,
            "dtype_configs": [dtypes.to_dict() for dtypes in self.dtype_configs],
        }

    def __repr__(self) -> str:
        return f"BackendPatternConfig.from_dict({self.to_dict()})"


class BackendConfig:
    """The patterns that may be quantized. An op that is in none of them stays in float."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self._entries: dict[tuple[str, ...], BackendPatternConfig] = {}

    @property
    def configs(self) -> list[BackendPatternConfig]:
        return list(self._entries.values())

    def set_name(self, name: str) -> Self:
        self.name = name
        return self

    def set_backend_pattern_config(self, config: BackendPatternConfig) -> Self:
        """Adds an entry, or replaces the one for the same ops."""
        check_type("A pattern config", config, BackendPatternConfig, "a BackendPatternConfig")
        if config.pattern is None:
            raise ConfigError("A pattern config needs a 'pattern', such as nn.Linear.")
        self._entries[tuple(op.name for op in op_types_of(config.pattern))] = config
        return self

    def set_backend_pattern_configs(self, configs: Iterable[BackendPatternConfig]) -> Self:
        for config in configs:
            self.set_backend_pattern_config(config)
        return self

    def _entry_for(self, types: Iterable[OpType]) -> BackendPatternConfig | None:
        return self._entries.get(tuple(op.name for op in types))

    @classmethod
    def from_dict(cls, backend_config_dict: DictForm) -> Self:
        _check_keys("backend config", backend_config_dict, ("name", "configs"))
        entries = backend_config_dict.get("configs", ())
        check_type("'configs'", entries, (list, tuple), "a list")
        return cls(backend_config_dict.get("name", "")).set_backend_pattern_configs(
            e if isinstance(e, BackendPatternConfig) else BackendPatternConfig.from_dict(e)
            for e in entries
        )

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "configs": [config.to_dict() for config in self.configs]}

    def __repr__(self) -> str:
        return f"<BackendConfig {self.name!r} with {len(self._entries)} patterns>"
