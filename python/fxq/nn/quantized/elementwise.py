"""The int8 ops between layers. Each holds its grids as buffers, and calls one native op.

Given floats, which only happens for input far outside calibration, each computes in float.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._torch import MEMBERS, buffers_of
from fxq.errors import warn
from fxq.nn.quantized.bounds import checked_grid, fall_back, is_compiling, refuse
from fxq.ops import definitions, in_float
from fxq.ops.buffers import FixedDtypeModule
from fxq.ops.formulas import apply_formula, formula_of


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
        if any(prefix + name in state for name in buffers_of(self).keys() - self._FOLLOW_THE_STATE):
            for name in buffers_of(self).keys() & self._FOLLOW_THE_STATE:
                saved, own = state.get(prefix + name), buffers_of(self)[name]
                if saved is None or own is None:
                    buffers_of(self)[name] = (
                        None if saved is None else torch.empty(saved.shape, dtype=torch.float32)
                    )
        super()._load_from_state_dict(state, prefix, *args)

    def __getattr__(self, name: str) -> Any:
        # Tells type checkers that buffers exist, and finds them sooner than nn.Module does.
        buffers = self.__dict__.get(MEMBERS[2], ())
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
        if self.debug or x.is_floating_point() or self.input_grid.dim() > 1:
            y = in_float.real(x, self.input_grid)
        else:
            y = torch.ops.fxq.dequantize(x, self.input_grid)
        return self.as_float_was(y if self.reorders else y.contiguous())


@dataclass(frozen=True)
class Guard:
    """What an entry into an int8 region does about values far outside calibration."""

    bounds: Tensor | None = None  # without them, such values are clipped
    subject: str = ""  # names the value in errors
    falls_back: bool = True  # or else it raises, because the region has to write int8


class EntryPoint(Int8Module):
    _FOLLOW_THE_STATE = ("smoothing", "bounds")

    def __init__(self, grid: Tensor, debug: bool, guard: Guard, **buffers: Tensor | None) -> None:
        super().__init__(debug, **buffers, output_grid=grid, bounds=guard.bounds)
        self.subject, self.falls_back = guard.subject, guard.falls_back

    @property
    def guard(self) -> Guard:
        return Guard(self.bounds, self.subject, self.falls_back)

    __jit_unused_properties__ = ["guard"]  # noqa: RUF012

    def quantize(self, x: Tensor) -> Tensor:
        grid = checked_grid(x, self.output_grid, self.bounds, self.subject, self.debug)
        if grid is None:
            fall_back(self.subject, self.falls_back)
            return x.detach().to(torch.float32, copy=True)
        return definitions.quantize(x, grid) if self.debug else torch.ops.fxq.quantize(x, grid)


class Quantize(EntryPoint):
    """Quantizes a float value, after evening out its channels if it has a `smoothing`."""

    def __init__(
        self, grid: Tensor, debug: bool, smoothing: Tensor | None = None, guard: Guard | None = None
    ) -> None:
        super().__init__(grid, debug, guard or Guard(), smoothing=smoothing)

    def forward(self, x: Tensor) -> Tensor:
        warn_of_lost_gradient(x)
        return self.quantize(x if self.smoothing is None else x * self.smoothing)

    def extra_repr(self) -> str:
        if self.output_grid.dim() > 1:
            return f"channels={self.output_grid.size(1)}"
        return f"scale={self.output_grid[0]:.4g}, zero_point={self.output_grid[1]:.0f}"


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
            warn_of_lost_gradient(part)
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript only skips a plain condition)
            if not (self.debug or is_compiling()):
                codes = self._fused(parts)
                if codes is not None:
                    return codes
        x = definitions.normalized(parts, self.gain, self.shift)
        return self.quantize(in_float.activate(x, self.activation))


class _Binary(Int8Module):
    def __init__(self, a: Tensor, b: Tensor, output: Tensor, activation: str, debug: bool) -> None:
        super().__init__(debug, a_grid=a, b_grid=b, output_grid=output)
        self.activation = activation


class Int8Add(_Binary):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point() or b.is_floating_point():
            y = in_float.real(a, self.a_grid) + in_float.real(b, self.b_grid)
            return in_float.activate(y, self.activation)
        arguments = (a, self.a_grid, b, self.b_grid, self.output_grid, self.activation)
        if self.debug:
            return definitions.add(*arguments)
        return torch.ops.fxq.add(*arguments)


class Int8Mul(_Binary):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point() or b.is_floating_point():
            y = in_float.real(a, self.a_grid) * in_float.real(b, self.b_grid)
            return in_float.activate(y, self.activation)
        arguments = (a, self.a_grid, b, self.b_grid, self.output_grid, self.activation)
        if self.debug:
            return definitions.mul(*arguments)
        return torch.ops.fxq.mul(*arguments)


class Int8Gate(Int8Module):
    """Squeeze-and-excitation: multiplies each channel by a float, or by a function of one."""

    def __init__(self, source: Tensor, output: Tensor, activation: str, debug: bool) -> None:
        super().__init__(debug, input_grid=source, output_grid=output)
        self.function, self.activation = "none", activation

    def forward(self, x: Tensor, values: Tensor) -> Tensor:
        if x.is_floating_point():
            return in_float.activate(x * in_float.gates(values, self.function), self.activation)
        arguments = (x, self.input_grid, values, self.output_grid, self.function, self.activation)
        if self.debug:
            return definitions.gate(*arguments)
        return torch.ops.fxq.gate(*arguments)


def table_of(function: Callable[[Tensor], Tensor], source: Tensor, output: Tensor) -> Tensor:
    """What `function` makes of each of the 256 codes."""
    values = definitions.dequantize(torch.arange(256).to(torch.uint8), source)
    return definitions.quantize(function(values), output)


class Int8Lookup(Int8Module):
    def __init__(
        self, function: Callable[[Tensor], Tensor], source: Tensor, output: Tensor, debug: bool
    ) -> None:
        super().__init__(debug, table=table_of(function, source, output))
        self.formula = formula_of(function)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (a scripted model raises at its entries)
            if x.is_floating_point():
                return apply_formula(self.formula, x)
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
        if any([x.is_floating_point() for x in tensors]):  # noqa: C419  (for TorchScript)
            parts = [in_float.real(x, self.input_grids[i]) for i, x in enumerate(tensors)]
        elif self.debug:
            parts = [definitions.lookup(x, self.tables[i]) for i, x in enumerate(tensors)]
        else:
            parts = [torch.ops.fxq.lookup(x, self.tables[i]) for i, x in enumerate(tensors)]
        return torch.cat(parts, self.dim)


class Int8Pad(Int8Module):
    """Pads with the code of zero."""

    def __init__(self, grid: Tensor) -> None:
        super().__init__(False, output_grid=grid)

    def forward(self, x: Tensor, padding: list[int]) -> Tensor:
        if x.is_floating_point():
            return F.pad(x, padding)
        # A compiler cannot read a number out of a tensor.
        if is_compiling() or self.output_grid.dim() > 1:
            zero = self.output_grid[1].to(torch.uint8)
            return F.pad(x ^ zero, padding) ^ zero
        return F.pad(x, padding, "constant", float(self.output_grid[1]))


class Int8Clamp(Int8Module):
    """An activation that no layer absorbed. It keeps its input's grid, so nothing is rounded."""

    def __init__(self, grid: Tensor, activation: str) -> None:
        extremes = torch.tensor([0, 255], dtype=torch.uint8)
        super().__init__(False, bounds=definitions.activate(extremes, grid, activation))
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            if self.activation == "":  # the first release stored no name
                refuse("An input")
            return in_float.activate(x, self.activation)
        return x.clamp(self.bounds[0], self.bounds[1])
