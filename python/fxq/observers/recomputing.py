"""Lets activation checkpointing's second forward round as its first did.

Later forwards, or other ranks, may have moved a range in between. So a module remembers what its
last few calls used, each with the number of the autograd node that came next. The node that asks
for the second forward lies after the first one's call, and before any later forward's.
"""

import torch
from torch import Tensor

from fxq._torch import is_in_backward, next_autograd_number, running_autograd_number

Memory = list[tuple[int, Tensor]]
_REMEMBERED = 16


def is_recomputing() -> bool:
    return not torch.compiler.is_compiling() and is_in_backward()


def now() -> int:
    if torch.compiler.is_compiling():
        return 0
    # A reentrant checkpoint makes its one node, and then runs the forward without gradients.
    return next_autograd_number() - (not torch.is_grad_enabled())


def remember(memory: Memory, value: Tensor, when: int) -> None:
    if not torch.compiler.is_compiling():
        memory[:] = *memory[1 - _REMEMBERED :], (when, value)


def recall(memory: Memory) -> Tensor | None:
    """What the forward that is being repeated used, or else the latest."""
    if torch.compiler.is_compiling() or not memory:
        return None
    running = running_autograd_number()
    earlier = [value for when, value in memory if running is not None and when <= running]
    return earlier[-1] if earlier else memory[-1][1]
