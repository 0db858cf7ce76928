"""The int8 ops between layers. Each holds its grids as buffers, and calls one native op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.errors import warn
from fxq.ops import definitions
from fxq.ops.buffers import FixedDtypeModule


def is_autocasting() -> bool:
    if not torch.jit.is_scripting():  # TorchScript only skips a plain condition
        return torch.is_autocast_enabled("cpu")
    return False


def under_autocast(dtype: torch.dtype) -> torch.dtype:
    """What a float conv or linear would now write, if it writes `dtype` otherwise."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if is_autocasting() and dtype != torch.float64:
            return torch.get_autocast_dtype("cpu")
    return dtype


def warn_of_lost_gradient(x: Tensor) -> None:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            warn(
                "No gradient passes back through an int8 layer. Call the model under "
                "torch.no_grad(), or train the result of prepare_qat_fx."
            )


class Int8Module(FixedDtypeModule):
    """With `debug`, a module runs the op's definition in place of its kernel."""

    debug: Final[bool]
    # Buffers that it has or lacks depending on the calibration data.
    _FOLLOW_THE_STATE = tuple[str, ...]()

    def __init__(self, debug: bool, **buffers: Tensor | None) -> None:
        super().__init__()
        self.debug = debug
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        if any(prefix + name in state for name in self._buffers.keys() - self._FOLLOW_THE_STATE):
            for name in self._buffers.keys() & self._FOLLOW_THE_STATE:
                saved, own = state.get(prefix + name), self._buffers[name]
                if saved is None or own is None:
                    self._buffers[name] = (
                        None if saved is None else torch.empty(saved.shape, dtype=torch.float32)
                    )
        super()._load_from_state_dict(state, prefix, *args)

    def __getattr__(self, name: str) -> Any:
        # Tells type checkers that buffers exist, and finds them sooner than nn.Module does.
        buffers = self.__dict__.get("_buffers", ())
        return buffers[name] if name in buffers else super().__getattr__(name)


@dataclass(frozen=True)
class FloatFormat:
    """The tensor that float gave where an int8 region ends."""

    dtype: torch.dtype = torch.float32
    dim_order: tuple[int, ...] = ()  # outermost first; empty if contiguous


def _in_order(y: Tensor, dim_order: list[int]) -> Tensor:
    if y.dim() != len(dim_order):
        return y
    inverse = [dim_order.index(dim) for dim in range(y.dim())]
    return y.permute(dim_order).contiguous().permute(inverse)


class FloatWriter(Int8Module):
    reorders: Final[bool]

    def __init__(self, result: FloatFormat, debug: bool, **buffers: Tensor | None) -> None:
        super().__init__(debug, **buffers)
        self.float_dtype, self.reorders = result.dtype, bool(result.dim_order)
        self.dim_order = list(result.dim_order) or [0]  # TorchScript cannot type an empty list

    def as_float_was(self, y: Tensor, follows_autocast: bool = False) -> Tensor:
        if y.dtype != torch.uint8:
            dtype = under_autocast(self.float_dtype) if follows_autocast else self.float_dtype
            y = y if y.dtype == dtype else y.to(dtype)
        if self.reorders:
            y = _in_order(y, self.dim_order)
        return y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # After `.half()` and the like, the float ops around this one expect the new dtype.
        self.float_dtype = fn(torch.empty(0, dtype=self.float_dtype)).dtype
        return super()._apply(fn, recurse)


class Dequantize(FloatWriter):
    def __init__(self, grid: Tensor, result: FloatFormat, debug: bool) -> None:
        super().__init__(result, debug, input_grid=grid)

    def forward(self, x: Tensor) -> Tensor:
        if self.debug:
            y = definitions.dequantize(x, self.input_grid)
        else:
            y = torch.ops.fxq.dequantize(x, self.input_grid)
        return self.as_float_was(y if self.reorders else y.contiguous())


class Entry(Int8Module):
    """It quantizes a float value, after evening out its channels if it has a `smoothing`."""

    _FOLLOW_THE_STATE = ("smoothing",)

    def smoothed(self, x: Tensor) -> Tensor:
        warn_of_lost_gradient(x)
        return x if self.smoothing is None else x * self.smoothing

    def quantize(self, x: Tensor, grid: Tensor) -> Tensor:
        if self.debug:
            return definitions.quantize(x, grid)
        return torch.ops.fxq.quantize(x, grid)


class Quantize(Entry):
    def __init__(self, grid: Tensor, debug: bool, smoothing: Tensor | None = None) -> None:
        super().__init__(debug, output_grid=grid, smoothing=smoothing)

    def forward(self, x: Tensor) -> Tensor:
        return self.quantize(self.smoothed(x), self.output_grid)

    def extra_repr(self) -> str:
        return f"scale={self.output_grid[0]:.4g}, zero_point={self.output_grid[1]:.0f}"


class NormQuantize(Int8Module):
    """Joins floats by their channels, and applies a batch norm and an activation as it rounds."""

    def __init__(
        self, gain: Tensor, shift: Tensor, grid: Tensor, activation: str, debug: bool
    ) -> None:
        super().__init__(debug, gain=gain, shift=shift, output_grid=grid)
        self.activation = activation

    def forward(self, parts: list[Tensor]) -> Tensor:
        for part in parts:
            warn_of_lost_gradient(part)
        arguments = (parts, self.gain, self.shift, self.output_grid, self.activation)
        if self.debug:
            return definitions.quantize_normalized(*arguments)
        return torch.ops.fxq.quantize_normalized(*arguments)


class _Binary(Int8Module):
    def __init__(self, a: Tensor, b: Tensor, output: Tensor, activation: str, debug: bool) -> None:
        super().__init__(debug, a_grid=a, b_grid=b, output_grid=output)
        self.activation = activation


class Int8Add(_Binary):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        arguments = (a, self.a_grid, b, self.b_grid, self.output_grid, self.activation)
        if self.debug:
            return definitions.add(*arguments)
        return torch.ops.fxq.add(*arguments)


class Int8Mul(_Binary):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        arguments = (a, self.a_grid, b, self.b_grid, self.output_grid, self.activation)
        if self.debug:
            return definitions.mul(*arguments)
        return torch.ops.fxq.mul(*arguments)


def table_of(function: Callable[[Tensor], Tensor], source: Tensor, output: Tensor) -> Tensor:
    """What `function` makes of each of the 256 codes."""
    values = definitions.dequantize(torch.arange(256).to(torch.uint8), source)
    return definitions.quantize(function(values), output)


class Int8Lookup(Int8Module):
    def __init__(self, table: Tensor, debug: bool) -> None:
        super().__init__(debug, table=table)

    def forward(self, x: Tensor) -> Tensor:
        if self.debug:
            return definitions.lookup(x, self.table)
        return torch.ops.fxq.lookup(x, self.table)


class Int8Cat(Int8Module):
    """Moves each input onto the output's grid, and joins them."""

    def __init__(self, sources: list[Tensor], output: Tensor, dim: int, debug: bool) -> None:
        tables = torch.stack([table_of(torch.clone, source, output) for source in sources])
        super().__init__(debug, tables=tables, input_grids=torch.stack(sources), output_grid=output)
        self.dim = dim

    def forward(self, tensors: list[Tensor]) -> Tensor:
        if self.debug:
            parts = [definitions.lookup(x, self.tables[i]) for i, x in enumerate(tensors)]
        else:
            parts = [torch.ops.fxq.lookup(x, self.tables[i]) for i, x in enumerate(tensors)]
        return torch.cat(parts, self.dim)


class Int8Pad(Int8Module):
    """Pads with the code of zero."""

    def __init__(self, grid: Tensor) -> None:
        super().__init__(False, output_grid=grid)

    def forward(self, x: Tensor, padding: list[int]) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():  # which cannot read a number out of a tensor
                zero = self.output_grid[1].to(torch.uint8)
                return F.pad(x ^ zero, padding) ^ zero
        return F.pad(x, padding, "constant", float(self.output_grid[1]))


class Int8Clamp(Int8Module):
    """An activation that no layer absorbed. It keeps its input's grid, so nothing is rounded."""

    def __init__(self, grid: Tensor, activation: str) -> None:
        extremes = torch.tensor([0, 255], dtype=torch.uint8)
        super().__init__(False, bounds=definitions.activate(extremes, grid, activation))

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(self.bounds[0], self.bounds[1])
