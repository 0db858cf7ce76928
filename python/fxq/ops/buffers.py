"""A base for modules whose buffers are read by native ops."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from fxq._torch import buffers_of


class FixedDtypeModule(nn.Module):
    """Follows `.to(device)` but not `.half()` and the like, which would round scales and ranges."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(keeping_dtype, recurse)

    def follow(self, x: Tensor) -> None:
        """Moves to the device of `x`."""
        for buffer in buffers_of(self).values():
            if buffer is not None:
                if buffer.device != x.device:
                    with torch.inference_mode(False):
                        self.to(x.device)
                return
