"""Rounds the weights of many layers in one call, at the moment that the first of them is needed.

A weight is rounded ahead at most once in a forward of the model, or in a checkpoint's second one.
A layer that is called at any other time, or again, makes the same call for its own weight alone.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxq._torch import (
    backward_number,
    buffers_of,
    is_sharded,
    parameters_of,
    pre_hooks_of,
    tree_leaves,
    version_of,
)
from fxq.ops import native

# In one call. Weights that are frozen or checkpointed would otherwise take twice their memory.
_MOST_BYTES = 1 << 28
_HARMLESS = ("fxq.", "torch.distributed.")  # whose hooks write to no weight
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
    # Under FSDP: the number, the weight and the rounded one's storage, of those in this forward.
    lent: list[tuple[int, Tensor, weakref.ref[torch.UntypedStorage]]] | None = None

    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self._calls: dict[tuple[int, bool], _Call] = {}  # by first member, and if in a forward
        self.run: int | None = None  # the number of a backward, or -1 in a forward
        self.ready: dict[int, tuple[Tensor, object, Tensor] | None] = {}  # None once it is taken

    def start(self, run: int | None) -> None:
        self.run = run
        self.ready.clear()
        self.lent = None if self.lent is None else []

    def _call_from(self, first: int, device: torch.device) -> _Call:
        chosen, weights, tables, size = {}, [], list[object](), 0
        for number in range(first, len(self.members)):
            quantizer, owner, name, block = self.members[number]
            if number in self.ready:
                break
            weight: Any = parameters_of(owner).get(name)
            tables += parameters_of(owner), pre_hooks_of(owner), buffers_of(quantizer)
            hooks = (getattr(hook, "func", hook) for hook in pre_hooks_of(owner).values())
            may_change = any(
                not str(getattr(h, "__module__", "")).startswith(_HARMLESS) for h in hooks
            )
            if weight is None or (may_change and number != first):  # it is computed, or constrained
                continue
            # A shard is flat in the first FSDP, and empty in DeepSpeed.
            is_here = type(weight) in _PLAIN and weight.device == device and weight.dim() > 1
            is_due = self.run == -1 or block == self.members[first].block
            if not (is_here and is_due) or (size and size + weight.nbytes > _MOST_BYTES):
                break
            chosen[number] = quantizer
            weights.append(weight)
            size += weight.nbytes
        arguments = _arguments(list(chosen.values()), weights)
        return _Call(list(chosen), arguments, device, native.Contents(tables))

    def _round_from(self, first: int, device: torch.device) -> None:
        # Whatever mode the first layer is in, the later ones may train.
        with torch.inference_mode(False):
            call = self._calls.get(key := (first, self.run == -1))
            is_current = call and call.contents.is_unchanged() and call.device == device
            is_current = is_current and call and 1 not in map(Tensor.dim, call.arguments[0])
            if not (call and is_current and self.ready.keys().isdisjoint(call.numbers)):
                call = self._calls[key] = self._call_from(first, device)
            weights = call.arguments[0]
            results = torch.ops.fxq.round_weights.default(*call.arguments) if weights else []
        marks = zip(map(version_of, weights), map(Tensor.data_ptr, weights), strict=True)
        entries = zip(weights, marks, results, strict=True)
        if self.lent is not None and self.run == -1:
            storages = (weakref.ref(result.untyped_storage()) for result in results)
            self.lent += zip(call.numbers, weights, storages, strict=True)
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
        if entry is None or entry[0] is not weight:
            return None
        return entry[2] if entry[1] == (version_of(weight), weight.data_ptr()) else None

    def __getstate__(self) -> dict[str, object]:
        return {"members": self.members, "_calls": {}, "run": None, "ready": {}}


def _reshard(bank: WeightBank, _: nn.Module, __: object, output: object) -> None:
    """Frees the rounded weights where FSDP has freed the whole ones, until the backward."""
    if torch.compiler.is_compiling() or not bank.lent:
        return
    freed = [entry for entry in bank.lent if not entry[1].untyped_storage().nbytes()]
    bank.lent = [entry for entry in bank.lent if entry[1].untyped_storage().nbytes()]
    bank.ready.update(dict.fromkeys(number for number, *_ in freed))

    def refill(_: Tensor) -> None:
        while freed:
            number, weight, reference = freed.pop()
            if (storage := reference()) is not None:
                again = rounded_alone(bank.members[number].quantizer, weight.detach())
                storage.resize_(again.untyped_storage().nbytes()).copy_(again.untyped_storage())

    tracked = [y for y in tree_leaves(output) if isinstance(y, Tensor) and y.requires_grad]
    for y in tracked:
        y.register_hook(refill)
    for storage in (reference() for *_, reference in freed if tracked):
        if storage is not None:
            storage.resize_(0)


def start_forward(bank: WeightBank, model: nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling() and backward_number() < 0:
        if bank.lent is None and is_sharded(model):
            bank.lent = []
            for block in filter(is_sharded, model.modules()):  # only now are FSDP's hooks all there
                block.register_forward_hook(partial(_reshard, bank))
        bank.start(-1)


def end_forward(bank: WeightBank, *_: object) -> None:
    if not torch.compiler.is_compiling():
        bank.start(None)
