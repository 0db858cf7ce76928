"""The int8 ops that have no weights and no windows: add, multiply, lookup, cat, pad and clamp."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.nn.quantized.base import Int8Module
from fxq.nn.quantized.bounds import is_compiling, refuse
from fxq.nn.saved import saved
from fxq.ops import definitions, in_float
from fxq.ops.formulas import apply_formula, formula_of


class _Binary(Int8Module):
    def __init__(self, a: Tensor, b: Tensor, output: Tensor, activation: str, debug: bool) -> None:
        super().__init__(debug, a_grid=a, b_grid=b, output_grid=output)
        self.activation = activation


@saved("activation")
class Int8Add(_Binary):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point() or b.is_floating_point():
            y = in_float.real(a, self.a_grid) + in_float.real(b, self.b_grid)
            return in_float.activate(y, self.activation)
        arguments = (a, self.a_grid, b, self.b_grid, self.output_grid, self.activation)
        if self.debug:
            return definitions.add(*arguments)
        return torch.ops.fxq.add(*arguments)


@saved("activation")
class Int8Mul(_Binary):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point() or b.is_floating_point():
            y = in_float.real(a, self.a_grid) * in_float.real(b, self.b_grid)
            return in_float.activate(y, self.activation)
        arguments = (a, self.a_grid, b, self.b_grid, self.output_grid, self.activation)
        if self.debug:
            return definitions.mul(*arguments)
        return torch.ops.fxq.mul(*arguments)


@saved("function activation")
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
    """Makes the lookup table of `function`, for each of the 256 quantized values."""
    values = definitions.dequantize(torch.arange(256).to(torch.uint8), source)
    return definitions.quantize(function(values), output)


@saved("formula")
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


@saved("dim")
class Int8Cat(Int8Module):
    """Requantizes each input to the output's qparams, and concatenates them."""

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


@saved()
class Int8Pad(Int8Module):
    """Pads with the zero point."""

    def __init__(self, qparams: Tensor) -> None:
        super().__init__(False, output_grid=qparams)

    def forward(self, x: Tensor, padding: list[int]) -> Tensor:
        if x.is_floating_point():
            return F.pad(x, padding)
        # A compiler cannot read a number out of a tensor, and a device would have to wait for it.
        if is_compiling() or self.output_grid.dim() > 1 or x.device.type != "cpu":
            zero = self.output_grid[1].to(torch.uint8)
            return F.pad(x ^ zero, padding) ^ zero
        return F.pad(x, padding, "constant", float(self.output_grid[1]))


@saved("activation")
class Int8Clamp(Int8Module):
    """An activation that no layer absorbed. It keeps its input's qparams, so nothing is rounded."""

    def __init__(self, qparams: Tensor, activation: str) -> None:
        extremes = torch.tensor([0, 255], dtype=torch.uint8)
        super().__init__(False, bounds=definitions.activate(extremes, qparams, activation))
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            if self.activation == "":  # the first release stored no name
                refuse("An input")
            return in_float.activate(x, self.activation)
        return x.clamp(self.bounds[0], self.bounds[1])
