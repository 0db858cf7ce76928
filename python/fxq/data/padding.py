"""Tells the positions that a call's masks mark as padding, in any value of that call."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import Function
from fxq.data.calling import outermost_calls
from fxq.tracking.batch_copy import copy_of
from fxq.tracking.calls import Call, signature_of


def _arguments(module: nn.Module, call: Call) -> Iterator[tuple[Any, object]]:
    yield from call.kwargs.items()
    for name, value in zip(signature_of(module).parameters, call.args, strict=False):
        yield from value.items() if isinstance(value, Mapping) else [(name, value)]


def _real_positions(name: object, mask: object) -> Tensor | None:
    if not (isinstance(name, str) and isinstance(mask, Tensor) and mask.dim() == 2):
        return None
    if name.endswith("attention_mask") and not name.startswith("global"):
        return mask != 0 if bool(((mask == 0) | (mask == 1)).all()) and mask.any() else None
    return mask == 0 if name.endswith("key_padding_mask") else None


@dataclass
class Padding:
    masks: list[Tensor] = field(default_factory=list)  # `[items, positions]`, true where real

    @classmethod
    def of(cls, module: nn.Module, call: Call) -> "Padding":
        found = (_real_positions(*argument) for argument in _arguments(module, call))
        return cls([mask.cpu() for mask in found if mask is not None])  # where they are read

    def real(self, shape: tuple[int, ...]) -> Tensor | None:
        """Returns where the real positions are, if a mask fits this shape and has padding."""
        fitting = []
        for mask in self.masks:
            if shape in (mask.shape, (mask.numel(),)):
                fitting.append(mask.reshape(shape))
            elif shape == mask.shape[::-1]:
                fitting.append(mask.T)
        # A source and a target of one length cannot be told apart.
        real = reduce(torch.logical_or, fitting) if fitting else None
        return None if real is None or real.all() or not real.any() else real

    def without(self, x: Tensor) -> Tensor:
        """The rows of a value whose last dimension holds features."""
        real = self.real(x.shape[:-1]) if self.masks and not x.is_nested else None
        return x if real is None else x[real.to(x.device)]


@contextlib.contextmanager
def watching_padding(model: nn.Module) -> Iterator[Padding]:
    """What it gives always has the masks of the call that is running."""
    current = Padding()

    def note(path: str, call: Call, proceed: Function) -> object:
        current.masks = Padding.of(model.get_submodule(path), call).masks
        return proceed()

    with outermost_calls(model, note):
        yield current


def padded_form(model: nn.Module, batch: object) -> Any:
    """The batch with its last positions made padding. None unless its mask is all ones."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not (isinstance(mask, Tensor) and mask.dim() == 2 and mask.size(1) > 1 and mask.all()):
        return None
    token = getattr(getattr(model, "config", None), "pad_token_id", None) or 0
    result, start = dict(copy_of(batch)), mask.size(1) // 2
    for name in result.keys() & {"input_ids", "attention_mask", "token_type_ids"}:
        result[name][:, start:] = token if name == "input_ids" else 0
    return result
