"""A batch's tensors, and the items along their first dimension."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxq.tracking.batch_copy import copy_of, leaves_of

_FEW_TOKENS, _MANY_TOKENS = 16, 128


def tensors_in(value: object) -> list[Tensor]:
    """The dense ones."""
    tensors = (leaf for _, leaf in leaves_of(value) if isinstance(leaf, Tensor))
    return [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]


def _parts(batch: object) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        return iter(batch.values())
    return iter(batch if isinstance(batch, tuple | list) else [batch])


def count_items(batch: object) -> int | None:
    """Returns the batch size, if the batch is only flags and tensors that agree on it."""
    parts = [part for part in _parts(batch) if not isinstance(part, bool | int | float | None)]
    are_rows = all(
        isinstance(p, Tensor) and p.dim() and p.layout == torch.strided and not p.is_nested
        for p in parts
    )
    sizes = {len(part) for part in parts} if are_rows else set()
    return sizes.pop() if len(sizes) == 1 and any(part.dim() > 1 for part in parts) else None


def take_items(batch: object, items: list[int]) -> object:
    return copy_of(batch, lambda tensor: tensor.detach()[items])


def on_device(batch: Any, device: torch.device | str) -> Any:
    return copy_of(batch, lambda tensor: tensor.detach().to(device, copy=True))


def is_empty(batch: object) -> bool:
    """Whether a batch has no input, as an empty text has none even if it has a label."""
    if isinstance(batch, list | tuple | Mapping) and not batch:
        return True
    parts = [part for part in _parts(batch) if isinstance(part, list | Tensor | np.ndarray)]
    if any(getattr(part, "is_nested", False) for part in parts):
        return False
    shapes = [(len(part),) if isinstance(part, list) else part.shape for part in parts]
    if not shapes or 0 not in shapes[0]:
        return False
    return all(0 in shape or len(shape) < len(shapes[0]) for shape in shapes)


def with_few_tokens(batch: Any) -> object:
    """Cuts long rows of token ids, from the first that is no padding. Other batches stay."""
    tensors = tensors_in(batch)
    are_tokens = all(t.dim() == 2 and not t.is_floating_point() for t in tensors)
    if not are_tokens or len({t.shape for t in tensors}) != 1 or tensors[0].size(1) <= _MANY_TOKENS:
        return batch
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    start = int(mask[0].int().argmax()) if isinstance(mask, Tensor) and len(mask) else 0
    start = min(start, tensors[0].size(1) - _FEW_TOKENS)
    return copy_of(batch, lambda tensor: tensor[:, start : start + _FEW_TOKENS].clone())
