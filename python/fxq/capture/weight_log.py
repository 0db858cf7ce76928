"""Watches how a real run uses the model's matrices and kernels, in graphs or not."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxq._torch import Args, Function, Kwargs, tree_leaves
from fxq.ops.weight_calls import (
    Role,
    WeightCall,
    index_into_stack,
    is_transposing,
    weight_call,
    writes_to_first,
)
from fxq.tracking.function_mode import FunctionMode

_GRADIENTS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_RANKINGS = ("topk", "sort", "argsort", "argmax", "max")
_MOST_EXPERTS = 1024


@dataclass
class Uses:
    """What the example did with one parameter."""

    roles: set[tuple[Role, bool]] = field(default_factory=set)  # and whether its inputs come first
    is_read: bool = False  # by something that is not a layer
    is_router: bool = False  # its outputs are ranked, and more layers run after that
    macs: Counter[str] = field(default_factory=Counter)  # by the innermost running module


def _is_scoring(given: list[object]) -> bool:
    """Whether a call works on one tensor of rows, and so joins it with no other."""
    return sum(isinstance(value, Tensor) and value.dim() > 1 for value in given) == 1


class WeightLog(FunctionMode):
    """Notes each call that involves a weight in `uses`, by the parameter's id."""

    def __init__(self, model: nn.Module, uses: dict[int, Uses], place: Callable[[], str]) -> None:
        super().__init__()
        self.place = place
        self.differentiates = False  # the model's own code takes gradients
        weights = (p for p in model.parameters() if p.dim() > 1 and p.is_floating_point())
        # The tensors are kept, so that no other can get their ids. The flag marks a transpose.
        self._views = {id(p): (p, uses.setdefault(id(p), Uses()), False) for p in weights}
        self._scores = (
            WeakIdKeyDictionary()
        )  # what has come of a narrow layer's result, and its uses
        self._ranked: list[Uses] = []

    def _follow_scores(self, func: Function, given: list[object], result: object) -> None:
        scores = (t for t in given if isinstance(t, Tensor) and t in self._scores)
        if (score := next(scores, None)) is None:
            return
        if getattr(func, "__name__", "") in _RANKINGS and _is_scoring(given):
            self._ranked.append(self._scores[score])
        # A residual add or a product is where a layer's own result ends.
        elif isinstance(result, Tensor) and result.numel() == score.numel() and _is_scoring(given):
            self._scores[result] = self._scores[score]

    def _note(self, call: WeightCall, result: Tensor) -> None:
        _, uses, is_flipped = self._views[id(call.weight)]
        uses.roles.add((call.role, call.inputs_first != is_flipped))
        # A stack's matrices only serve as linear layers, and a kernel only as it is stored.
        uses.is_read |= call.role is not Role.LINEAR and not isinstance(call.weight, nn.Parameter)
        if call.role is not Role.TABLE:
            is_conv = call.role is Role.CONV
            each = math.prod(call.weight.shape[1:]) if is_conv else call.input.size(-1)
            uses.macs[self.place()] += result.numel() * each
            while self._ranked:
                self._ranked.pop().is_router = True
        if call.role is Role.LINEAR and result.dim() and result.size(-1) <= _MOST_EXPERTS:
            self._scores[result] = uses

    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        self.differentiates |= func in _GRADIENTS
        result = func(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        self._follow_scores(func, given, result)
        known = [v for v in given if id(v) in self._views]
        changes = writes_to_first(func)
        if not known or (result is known[0] and not changes):  # as `.to` the dtype that it has
            return result
        call = weight_call(func, args, kwargs)
        if call and id(call.weight) in self._views:
            self._note(call, result)
            known = [value for value in (call.input, call.bias) if id(value) in self._views]
        elif args and args[0] is known[0]:
            _, uses, is_flipped = self._views[id(args[0])]
            flips = is_transposing(func, args)
            if flips or index_into_stack(func, args) is not None:
                self._views[id(result)], known = (result, uses, is_flipped != flips), []
        if changes or any(isinstance(value, Tensor) for value in tree_leaves(result)):
            for value in known:
                self._views[id(value)][1].is_read = True
        return result
