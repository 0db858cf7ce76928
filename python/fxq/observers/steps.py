"""Makes all the calls of a quantizer in one training step count as one batch.

A moving average of each call's range would cover none of the wider ones. And in the first step it
would start from the first call alone, which in a recurrence is all zeros.
"""

from typing import cast

import torch
from torch import Tensor, nn

from fxq._torch import (
    buffers_of,
    children_of,
    copy_each,
    zero_each,
)
from fxq.observers.min_max import MinMaxBase
from fxq.ops.buffers import FixedDtypeModule

_STATE = ("min_val", "max_val", "seen")


class StepRange(FixedDtypeModule):
    """Holds its observer's range from before the step, and that of the step's calls so far."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.is_open = False  # a call that bypasses the model's hooks is a batch by itself
        for name in (f"{part}_{name}" for part in ("before", "step") for name in _STATE):
            self.register_buffer(name, torch.zeros_like(like), persistent=False)

    def _part(self, part: str) -> list[Tensor]:
        return [buffers_of(self)[f"{part}_{name}"] for name in _STATE]

    def start(self, observer: MinMaxBase) -> None:
        self.is_open = True
        self.follow(observer.min_val)
        copy_each(self._part("before"), [getattr(observer, name) for name in _STATE])
        zero_each(self._part("step"))

    def take_in(self, observer: MinMaxBase, x: Tensor, enabled: Tensor) -> None:
        self.follow(x)
        low, high, seen = self._part("step")
        torch.ops.fxq.observe_min_max(
            x, low, high, observer.skipped, observer.axis, None, seen, enabled
        )
        for name, before in zip(_STATE, self._part("before"), strict=True):
            own = getattr(observer, name)
            own.copy_(before.where(enabled.reshape(()) != 0, own))
        axis = None if observer.axis is None else 1
        observer.take_in(torch.stack([low, high]), axis, observer.averaging_constant, enabled)


def start_step(model: nn.Module, _: object) -> None:
    """The forward pre-hook of a model that has such quantizers."""
    for module in model.modules() if model.training else ():
        if isinstance(step := children_of(module).get("step_range"), StepRange):
            step.start(cast(MinMaxBase, module.activation_post_process))


def end_step(model: nn.Module, *_: object) -> None:
    for module in model.modules():
        if isinstance(module, StepRange):
            module.is_open = False
