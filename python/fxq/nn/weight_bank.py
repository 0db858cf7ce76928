"""Rounds the weights of many layers in one call, at the moment that the first of them is needed.

A weight is rounded ahead at most once in a forward of the model, or in a checkpoint's second one.
A layer that is called at any other time, or again, makes the same call for its own weight alone.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxq._torch import backward_number, parameters_of, version_of

# In one call. Weights that are frozen or checkpointed would otherwise take twice their memory.
_MOST_BYTES = 1 << 28
_PLAIN = (Tensor, nn.Parameter)  # a weight that FSDP has sharded is neither


def rounded_together(quantizers: Sequence[Any], weights: Sequence[Tensor]) -> list[Tensor]:
    switches: list[Tensor] = []
    held: list[Tensor | None] = []
    rules: list[int] = []
    for quantizer, weight in zip(quantizers, weights, strict=True):
        quantizer.add_arguments(weight, switches, held, rules)
    return torch.ops.fxq.round_weights.default(weights, switches, held, rules)


class Member(NamedTuple):
    quantizer: nn.Module
    owner: nn.Module
    name: str  # of the owner's parameter
    block: int  # what activation checkpointing is likely to run again with it


class WeightBank:
    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.start(None)

    def start(self, run: int | None) -> None:
        self._run = run  # the number of a backward, or -1 in a forward
        self._ready: dict[int, tuple[Tensor, int, Tensor] | None] = {}  # None once it is taken

    def _round_from(self, first: int, device: torch.device) -> None:
        numbers, weights, size = [], [], 0
        for number in range(first, len(self.members)):
            _, owner, name, block = self.members[number]
            if number in self._ready:
                continue
            weight: Any = parameters_of(owner).get(name)
            if weight is None:  # it is computed, as under pruning
                continue
            is_here = type(weight) in _PLAIN and weight.device == device
            is_due = self._run == -1 or block == self.members[first].block
            if not (is_here and is_due) or (size and size + weight.nbytes > _MOST_BYTES):
                break
            numbers.append(number)
            weights.append(weight)
            size += weight.nbytes
        # Whatever mode the first layer is in, the later ones may train.
        with torch.inference_mode(False):
            quantizers = [self.members[number].quantizer for number in numbers]
            results = rounded_together(quantizers, weights) if weights else []
        entries = zip(weights, map(version_of, weights), results, strict=True)
        self._ready.update(zip(numbers, entries, strict=True))

    def take(self, number: int, weight: Tensor) -> Tensor | None:
        """The rounded form of this member's weight, unless it has to be rounded alone."""
        if (run := backward_number()) != self._run:
            if run < 0:
                return None
            self.start(run)
        ready = self._ready
        if number not in ready:
            _, owner, name, _ = self.members[number]
            if parameters_of(owner).get(name) is not weight or weight.is_inference():
                return None
            self._round_from(number, weight.device)
        entry, ready[number] = ready.get(number), None
        is_current = entry is not None and entry[0] is weight and entry[1] == version_of(weight)
        return entry[2] if entry and is_current else None

    def __getstate__(self) -> dict[str, object]:
        return {"members": self.members, "_run": None, "_ready": {}}


def start_forward(bank: WeightBank, *_: object) -> None:
    if not torch.compiler.is_compiling() and backward_number() < 0:
        bank.start(-1)


def end_forward(bank: WeightBank, *_: object) -> None:
    if not torch.compiler.is_compiling():
        bank.start(None)
