"""The modules at which values enter an int8 region, and leave it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fxq.nn.quantized.base import FloatFormat, FloatWriter, Int8Module, refuse_gradient
from fxq.nn.quantized.bounds import fall_back, is_compiling, qparams_if_in_range
from fxq.nn.saved import WRITES_FLOAT, saved
from fxq.ops import definitions, in_float


@saved(WRITES_FLOAT)
class Dequantize(FloatWriter):
    def __init__(self, qparams: Tensor, result: FloatFormat, debug: bool) -> None:
        super().__init__(result, debug, input_grid=qparams)

    def forward(self, x: Tensor) -> Tensor:
        if self.debug or x.is_floating_point() or self.input_grid.dim() > 1:
            y = in_float.real(x, self.input_grid)
        else:
            y = torch.ops.fxq.dequantize(x, self.input_grid)
        return self.as_float_was(y if self.reorders else y.contiguous())


@dataclass(frozen=True)
class RangeCheck:
    """What an entry into an int8 region does about values far outside calibration."""

    bounds: Tensor | None = None  # without them, such values are clipped
    subject: str = ""  # names the value in errors
    falls_back: bool = True  # or else it raises, because the region has to write int8


class EntryPoint(Int8Module):
    _FOLLOW_THE_STATE = ("smoothing", "bounds")

    def __init__(
        self, qparams: Tensor, debug: bool, guard: RangeCheck, **buffers: Tensor | None
    ) -> None:
        super().__init__(debug, **buffers, output_grid=qparams, bounds=guard.bounds)
        self.subject, self.falls_back = guard.subject, guard.falls_back

    @property
    def guard(self) -> RangeCheck:
        return RangeCheck(self.bounds, self.subject, self.falls_back)

    __jit_unused_properties__ = ["guard"]  # noqa: RUF012

    def quantize(self, x: Tensor) -> Tensor:
        qparams = qparams_if_in_range(x, self.output_grid, self.bounds, self.subject, self.debug)
        if qparams is None:
            fall_back(self.subject, self.falls_back)
            return x.detach().to(torch.float32, copy=True)
        return (
            definitions.quantize(x, qparams) if self.debug else torch.ops.fxq.quantize(x, qparams)
        )


@saved("subject falls_back")
class Quantize(EntryPoint):
    """Quantizes a float value, after evening out its channels if it has a `smoothing`."""

    def __init__(
        self,
        qparams: Tensor,
        debug: bool,
        smoothing: Tensor | None = None,
        guard: RangeCheck | None = None,
    ) -> None:
        super().__init__(qparams, debug, guard or RangeCheck(), smoothing=smoothing)

    def forward(self, x: Tensor) -> Tensor:
        refuse_gradient(x)
        return self.quantize(x if self.smoothing is None else x * self.smoothing)

    def extra_repr(self) -> str:
        if self.output_grid.dim() > 1:
            return f"channels={self.output_grid.size(1)}"
        return f"scale={self.output_grid[0]:.4g}, zero_point={self.output_grid[1]:.0f}"


@saved("activation subject falls_back")
class NormQuantize(EntryPoint):
    """Joins floats by their channels, and applies a batch norm and an activation as it rounds."""

    def __init__(self, gain: Tensor, shift: Tensor, activation: str, entry: Quantize) -> None:
        super().__init__(entry.output_grid, entry.debug, entry.guard, gain=gain, shift=shift)
        self.activation = activation

    def _fused(self, parts: list[Tensor]) -> Tensor | None:
        arguments = (parts, self.gain, self.shift, self.output_grid, self.activation, self.bounds)
        try:
            return torch.ops.fxq.quantize_normalized(*arguments)
        except IndexError:  # they are far out
            return None

    def forward(self, parts: list[Tensor]) -> Tensor:
        for part in parts:
            refuse_gradient(part)
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript only skips a plain condition)
            if not (self.debug or is_compiling()):
                qdata = self._fused(parts)
                if qdata is not None:
                    return qdata
        x = definitions.normalized(parts, self.gain, self.shift)
        return self.quantize(in_float.activate(x, self.activation))
