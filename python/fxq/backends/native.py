"""What fxq's own engines can do."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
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
from fxq.ops.vocabulary import LAYER_KINDS, OP_TYPES, QPARAMS_KEEPING_KINDS, Kind, Spelling

_WEIGHTED = DTypeConfig(torch.uint8, torch.uint8, torch.int8, torch.float32, per_channel_input=True)
_DYNAMIC = DTypeConfig(torch.uint8, torch.float32, torch.int8, torch.float32, is_dynamic=True)
_PLAIN = DTypeConfig(torch.uint8, torch.uint8)
_OWN = ObservationType.OUTPUT_USE_DIFFERENT_OBSERVER_AS_INPUT
_SHARED = ObservationType.OUTPUT_SHARE_OBSERVER_WITH_INPUT

_ACTIVATIONS = (None, nn.ReLU, nn.ReLU6)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)  # by spatial rank


def _chains(*choices: tuple[Spelling | None, ...]) -> Iterator[Pattern]:
    for chain in itertools.product(*choices):
        ops = tuple(op for op in chain if op is not None)
        yield ops if len(ops) > 1 else ops[0]


def _entries() -> Iterator[tuple[Pattern, ObservationType, list[DTypeConfig]]]:
    for op in OP_TYPES:
        first = (op.spellings[0],)
        if op.kind in LAYER_KINDS:
            norms = (None, _NORMS[op.rank])
            alone = [_WEIGHTED, _DYNAMIC] if op.kind is Kind.LINEAR else [_WEIGHTED]
            yield from ((p, _OWN, alone) for p in _chains(first, norms, _ACTIVATIONS))
            if not op.transposed:
                with_add = _chains(first, norms, (torch.add,), _ACTIVATIONS)
                yield from ((p, _OWN, [_WEIGHTED]) for p in with_add)
        elif op.kind is Kind.EMBEDDING:
            yield first[0], _OWN, [_DYNAMIC]
        elif op.kind in (Kind.ADD, Kind.MUL):
            yield from ((p, _OWN, [_PLAIN]) for p in _chains(first, _ACTIVATIONS))
        elif op.kind not in (Kind.NORM, Kind.METADATA):
            # Averages get a scale of their own, since they span far less than their inputs do.
            yield first[0], _SHARED if op.kind in QPARAMS_KEEPING_KINDS else _OWN, [_PLAIN]


def get_native_backend_config() -> BackendConfig:
    """A fresh copy of the default backend config."""
    return BackendConfig("native").set_backend_pattern_configs(
        BackendPatternConfig(pattern).set_observation_type(observation).set_dtype_configs(dtypes)
        for pattern, observation, dtypes in _entries()
    )


def get_native_backend_config_dict() -> dict[str, Any]:
    return get_native_backend_config().to_dict()


def backend_without_pair_limit() -> BackendConfig:
    """For weights that are from other runtimes, or for them."""
    backend = get_native_backend_config()
    for entry in backend.configs:
        entry.set_dtype_configs(
            [replace(dtypes, pair_limit=False) for dtypes in entry.dtype_configs]
        )
    return backend
