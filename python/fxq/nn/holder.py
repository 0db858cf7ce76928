"""What all the modules that hold a rounded weight share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq.nn.int8 import FloatFormat, FloatWriter
from fxq.nn.stand_in import DequantizedWeight
from fxq.nn.weight_use import Role, WeightUse
from fxq.ops import definitions
from fxq.ops.weights import per_output, swap_channels


@dataclass(frozen=True)
class Rounded:
    """A layer's weights as its kernels take them."""

    dtype: torch.dtype  # of the float weight
    shape: tuple[int, ...]  # [outputs, inputs / groups, kernel...], for transposed convs too
    codes: Tensor
    scale: Tensor
    bias: Tensor | None
    zero_point: Tensor | None = None  # set if the codes are 4-bit groups


class WeightHolder(FloatWriter):
    """Its `weight_int8` has the outputs first, however float stored it."""

    __jit_unused_properties__ = ["weight"]  # noqa: RUF012
    transposed: Final[bool] = False

    def __init__(
        self, weight_dtype: torch.dtype, result: FloatFormat, debug: bool, **buffers: Tensor | None
    ) -> None:
        super().__init__(result, debug, **buffers)
        self.weight_dtype, self.groups = weight_dtype, 1
        # Models ask `next(self.parameters())` for their device and dtype.
        self.like_float = nn.Parameter(torch.empty(0, dtype=weight_dtype), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        """The float weight that the codes stand for, with any batch norm folded in."""
        return DequantizedWeight(self)

    def as_stored_in_float(self, weight: Tensor) -> Tensor:
        return swap_channels(weight, self.groups) if self.transposed else weight

    def codes(self) -> Tensor:
        return self.weight_int8

    def operands(self) -> list[Tensor | None]:
        """As `ops.recurrent` takes them."""
        tensors: list[Tensor | None] = [self.weight_int8, self.weight_scale, None, self.bias]
        return tensors

    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.as_stored_in_float(self.weight_int8.to("meta")).shape)

    def dequantized(self, gain: Tensor | None = None) -> Tensor:
        """In float32, as float stored it, with each output divided by its `gain`."""
        codes, scale = self.weight_int8, self.weight_scale
        return self.as_stored_in_float(
            codes * per_output(scale if gain is None else scale / gain, codes)
        )

    def rows(self, ids: Tensor) -> Tensor:
        """The float32 weights of these outputs. No others are read."""
        return definitions.embedding(ids, self.weight_int8, self.weight_scale)

    def product(self, use: WeightUse, bias: Tensor | None) -> Tensor | None:
        """The float32 result of a linear or conv call, if this layer has a kernel for it."""
        raise NotImplementedError

    def serve(self, use: WeightUse) -> Tensor | None:
        """The result of a call that Python code makes with this weight."""
        if use.role is not Role.TABLE:
            return self.product(use, None if use.bias is None else use.bias.float().contiguous())
        if use.function is F.embedding:
            return self.rows(use.input)
        ids, positions = use.input.unique(return_inverse=True)
        options, rows = dict(use.options), self.rows(ids).to(self.weight_dtype)
        if (padding := options.get("padding_idx")) is not None:
            found = (ids == padding % self.stored_shape()[0]).nonzero()
            options["padding_idx"] = int(found) if len(found) else None
        return use.function(positions.to(use.input.dtype), rows, **options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype)).dtype
        self.like_float.data = self.like_float.to(self.weight_dtype)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}like_float"]

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(
            {**state, f"{prefix}like_float": self.like_float}, prefix, *args
        )
