"""What fxq's own engines can do."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxq.backends.config import (
    BackendConfig,
    BackendPatternConfig,
    DTypeConfig,
    ObservationType,
    Pattern,
)
from fxq.errors import check_type
from fxq.ops.vocabulary import OP_TYPES, Kind, Spelling

_WEIGHTED = DTypeConfig(torch.uint8, torch.uint8, torch.int8, torch.float32)
_PLAIN = DTypeConfig(torch.uint8, torch.uint8)
_OWN = ObservationType.OUTPUT_USE_DIFFERENT_OBSERVER_AS_INPUT
_SHARED = ObservationType.OUTPUT_SHARE_OBSERVER_WITH_INPUT

_ACTIVATIONS = (None, nn.ReLU, nn.ReLU6)
_NORM_AFTER = {
    nn.Linear: nn.BatchNorm1d,
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}
_SINGLE_OPS = {
    Kind.ACTIVATION: _SHARED,
    Kind.MAX_POOL: _SHARED,
    Kind.SHAPE: _SHARED,
    # An average spans far less than its inputs do, so their scale would waste most of its bits.
    Kind.AVG_POOL: _OWN,
}


def _chains(*choices: tuple[Spelling | None, ...]) -> Iterator[Pattern]:
    for chain in itertools.product(*choices):
        ops = tuple(op for op in chain if op is not None)
        yield ops if len(ops) > 1 else ops[0]


def _entries() -> Iterator[tuple[Pattern, ObservationType, DTypeConfig]]:
    for layer, norm in _NORM_AFTER.items():
        for pattern in _chains((layer,), (None, norm), (None, torch.add), _ACTIVATIONS):
            yield pattern, _OWN, _WEIGHTED
    for pattern in _chains((torch.add,), _ACTIVATIONS):
        yield pattern, _OWN, _PLAIN
    for op in OP_TYPES:
        if op.kind in _SINGLE_OPS:
            yield op.spellings[0], _SINGLE_OPS[op.kind], _PLAIN


def get_native_backend_config() -> BackendConfig:
    """A fresh copy of the default backend config."""
    return BackendConfig("native").set_backend_pattern_configs(
        BackendPatternConfig(pattern).set_observation_type(observation).add_dtype_config(dtypes)
        for pattern, observation, dtypes in _entries()
    )


def get_native_backend_config_dict() -> dict[str, Any]:
    return get_native_backend_config().to_dict()


def as_backend(value: BackendConfig | Mapping[str, Any] | None) -> BackendConfig:
    if value is None:
        return get_native_backend_config()
    check_type(
        "backend_config", value, (BackendConfig, Mapping), "a BackendConfig or its dict form"
    )
    return value if isinstance(value, BackendConfig) else BackendConfig.from_dict(value)
