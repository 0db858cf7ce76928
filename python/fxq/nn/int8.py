"""The int8 ops between layers. Each holds its grids as buffers, and calls one native op."""

from typing import Any, Final

import torch
from torch import Tensor

from fxq.ops import definitions
from fxq.ops.buffers import FixedDtypeModule


class Int8Module(FixedDtypeModule):
    """With `debug`, a module runs the op's definition in place of its kernel."""

    debug: Final[bool]

    def __init__(self, debug: bool, **buffers: Tensor | None) -> None:
        super().__init__()
        self.debug = debug
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def __getattr__(self, name: str) -> Any:
        # Tells type checkers that buffers exist, and finds them sooner than nn.Module does.
        buffers = self.__dict__.get("_buffers", ())
        return buffers[name] if name in buffers else super().__getattr__(name)


class Quantize(Int8Module):
    def __init__(self, grid: Tensor, debug: bool) -> None:
        super().__init__(debug, output_grid=grid)

    def forward(self, x: Tensor) -> Tensor:
        if self.debug:
            return definitions.quantize(x, self.output_grid)
        return torch.ops.fxq.quantize(x, self.output_grid)

    def extra_repr(self) -> str:
        return f"scale={self.output_grid[0]:.4g}, zero_point={self.output_grid[1]:.0f}"


class Int8Add(Int8Module):
    def __init__(self, a: Tensor, b: Tensor, output: Tensor, activation: str, debug: bool) -> None:
        super().__init__(debug, a_grid=a, b_grid=b, output_grid=output)
        self.activation = activation

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        arguments = (a, self.a_grid, b, self.b_grid, self.output_grid, self.activation)
        if self.debug:
            return definitions.add(*arguments)
        return torch.ops.fxq.add(*arguments)


class Int8Clamp(Int8Module):
    """An activation that no layer absorbed. It keeps its input's grid, so nothing is rounded."""

    def __init__(self, grid: Tensor, activation: str) -> None:
        extremes = torch.tensor([0, 255], dtype=torch.uint8)
        super().__init__(False, bounds=definitions.activate(extremes, grid, activation))

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(self.bounds[0], self.bounds[1])


class Int8MaxPool(Int8Module):
    def __init__(self, window: dict[str, Any], debug: bool) -> None:
        super().__init__(debug)
        self.kernel_size, self.stride = window["kernel_size"], window["stride"]
        self.padding, self.dilation = window["padding"], window["dilation"]
        self.ceil_mode = window["ceil_mode"]

    def forward(self, x: Tensor) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        if self.debug:
            return definitions.max_pool(x, *window)
        return torch.ops.fxq.max_pool(x, *window)


class Int8AvgPool(Int8Module):
    def __init__(self, source: Tensor, output: Tensor, window: dict[str, Any], debug: bool) -> None:
        super().__init__(debug, input_grid=source, output_grid=output)
        self.kernel_size, self.stride = window["kernel_size"], window["stride"]
        self.padding, self.ceil_mode = window["padding"], window["ceil_mode"]
        self.count_include_pad = window["count_include_pad"]
        self.divisor_override = window["divisor_override"]

    def forward(self, x: Tensor) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding, self.ceil_mode)
        divisor = (self.count_include_pad, self.divisor_override)
        if self.debug:
            return definitions.avg_pool(x, self.input_grid, self.output_grid, *window, *divisor)
        return torch.ops.fxq.avg_pool(x, self.input_grid, self.output_grid, *window, *divisor)


def _resolved(x: Tensor, output_size: list[int]) -> list[int]:
    """A negative size, which float spells None, keeps the input's."""
    rank = len(output_size)
    return [x.size(axis - rank) if size < 0 else size for axis, size in enumerate(output_size)]


class Int8AdaptiveMaxPool(Int8Module):
    def __init__(self, output_size: list[int], debug: bool) -> None:
        super().__init__(debug)
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        if self.debug:
            return definitions.adaptive_max_pool(x, _resolved(x, self.output_size))
        return torch.ops.fxq.adaptive_max_pool(x, _resolved(x, self.output_size))


class Int8AdaptiveAvgPool(Int8Module):
    def __init__(self, source: Tensor, output: Tensor, output_size: list[int], debug: bool) -> None:
        super().__init__(debug, input_grid=source, output_grid=output)
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        arguments = (x, self.input_grid, self.output_grid, _resolved(x, self.output_size))
        if self.debug:
            return definitions.adaptive_avg_pool(*arguments)
        return torch.ops.fxq.adaptive_avg_pool(*arguments)
