"""Where a checkpoint keeps the weights that transformers renames or stacks as it loads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from fxq.errors import ConfigError


@dataclass(frozen=True)
class Rows:
    """One linear layer of the checkpoint."""

    path: str  # of the model's weight
    numbers: Tensor  # of its outputs, counting through all the experts


def layers_in_checkpoint(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Rows]:
    """Takes each weight's row numbers through the way back, and sees where they end up."""
    found: dict[str, Rows] = {}
    for path, shape in shapes.items():
        numbers = torch.arange(math.prod(shape[:-1]), device="cpu").view(*shape[:-1], 1)
        try:
            parts = revert_weight_conversion(model, {path: numbers.expand(*shape[:-1], 2)})
        except Exception:  # of any kind, since each architecture brings its own steps
            parts = {}
        fit = (
            key.endswith(".weight")
            and rows.dim() == 2
            and rows.size(1) == 2
            and rows[:, 0].equal(rows[:, 1])
            for key, rows in parts.items()
        )
        names = [key.removesuffix(".weight") for key in parts]
        if not (parts and all(fit)) or found.keys() & names:
            raise ConfigError(
                f"This model's checkpoints do not keep {path!r} as linear layers of its own, which "
                "compressed-tensors needs. fxq's own format takes it."
            )
        found |= {
            name: Rows(path, rows[:, 0]) for name, rows in zip(names, parts.values(), strict=True)
        }
    return found
