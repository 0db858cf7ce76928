"""Rounds the weights of many layers in one call, at the moment that the first of them is needed.

A weight is rounded ahead at most once in a forward of the model, or in a checkpoint's second one.
A layer that is called at any other time, or again, makes the same call for its own weight alone.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxq._torch import backward_number, buffers_of, parameters_of, version_of
from fxq.ops import native

# In one call. Weights that are frozen or checkpointed would otherwise take twice their memory.
_MOST_BYTES = 1 << 28
_PLAIN = (Tensor, nn.Parameter)  # a weight that FSDP has sharded is neither


def _arguments(quantizers: Sequence[Any], weights: Sequence[Tensor]) -> tuple[Any, ...]:
    switches: list[Tensor] = []
    held: list[Tensor | None] = []
    rules: list[int] = []
    for quantizer, weight in zip(quantizers, weights, strict=True):
        quantizer.add_arguments(weight, switches, held, rules)
    return weights, switches, held, rules


def rounded_alone(quantizer: nn.Module, weight: Tensor) -> Tensor:
    return torch.ops.fxq.round_weights.default(*_arguments([quantizer], [weight]))[0]


class _Call(NamedTuple):
    numbers: list[int]  # of the members
    arguments: tuple[Any, ...]
    device: torch.device
    contents: native.Contents  # of the tables that it was gathered from


class Member(NamedTuple):
    quantizer: nn.Module
    owner: nn.Module
    name: str  # of the owner's parameter
    block: int  # what activation checkpointing is likely to run again with it


class WeightBank:
    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self._calls: dict[tuple[int, bool], _Call] = {}  # by first member, and if in a forward
        self.run: int | None = None  # the number of a backward, or -1 in a forward
        self.ready: dict[int, tuple[Tensor, int, Tensor] | None] = {}  # None once it is taken

    def start(self, run: int | None) -> None:
        self.run = run
        self.ready.clear()

    def _call_from(self, first: int, device: torch.device) -> _Call:
        chosen, weights, tables, size = {}, [], list[object](), 0
        for number in range(first, len(self.members)):
            quantizer, owner, name, block = self.members[number]
            if number in self.ready:
                break
            weight: Any = parameters_of(owner).get(name)
            if weight is None:  # it is computed, as under pruning
                continue
            is_here = type(weight) in _PLAIN and weight.device == device
            is_due = self.run == -1 or block == self.members[first].block
            if not (is_here and is_due) or (size and size + weight.nbytes > _MOST_BYTES):
                break
            chosen[number] = quantizer
            weights.append(weight)
            tables += parameters_of(owner), buffers_of(quantizer)
            size += weight.nbytes
        arguments = _arguments(list(chosen.values()), weights)
        return _Call(list(chosen), arguments, device, native.Contents(tables))

    def _round_from(self, first: int, device: torch.device) -> None:
        # Whatever mode the first layer is in, the later ones may train.
        with torch.inference_mode(False):
            call = self._calls.get(key := (first, self.run == -1))
            is_current = call and call.contents.is_unchanged() and call.device == device
            if not (call and is_current and self.ready.keys().isdisjoint(call.numbers)):
                call = self._calls[key] = self._call_from(first, device)
            weights = call.arguments[0]
            results = torch.ops.fxq.round_weights.default(*call.arguments) if weights else []
        entries = zip(weights, map(version_of, weights), results, strict=True)
        self.ready.update(zip(call.numbers, entries, strict=True))

    def take(self, number: int, weight: Tensor) -> Tensor | None:
        """The rounded form of this member's weight, unless it has to be rounded alone."""
        if (run := backward_number()) != self.run:
            if run < 0:
                return None
            self.start(run)
        ready = self.ready
        if number not in ready:
            _, owner, name, _ = self.members[number]
            if parameters_of(owner).get(name) is not weight or weight.is_inference():
                return None
            self._round_from(number, weight.device)
        entry, ready[number] = ready.get(number), None
        is_current = entry is not None and entry[0] is weight and entry[1] == version_of(weight)
        return entry[2] if entry and is_current else None

    def __getstate__(self) -> dict[str, object]:
        return {"members": self.members, "_calls": {}, "run": None, "ready": {}}


def start_forward(bank: WeightBank, *_: object) -> None:
    if not torch.compiler.is_compiling() and backward_number() < 0:
        bank.start(-1)


def end_forward(bank: WeightBank, *_: object) -> None:
    if not torch.compiler.is_compiling():
        bank.start(None)
