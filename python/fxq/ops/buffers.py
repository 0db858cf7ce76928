"""A base for modules whose buffers are read by native ops."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn


class FixedDtypeModule(nn.Module):
    """Follows `.to(device)` but not `.half()` and the like, which would round scales and ranges."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(keeping_dtype, recurse)
