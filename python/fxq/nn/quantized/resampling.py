"""int8 pooling and upsampling."""

import math
from typing import Any

import torch
from torch import Tensor

from fxq.nn.quantized.base import Int8Module
from fxq.nn.saved import saved
from fxq.ops import definitions, in_float
from fxq.ops.devices import library
from fxq.ops.shapes import resized


@saved("kernel_size stride padding ceil_mode dilation")
class Int8MaxPool(Int8Module):
    def __init__(self, window: dict[str, Any], debug: bool) -> None:
        super().__init__(debug)
        self.kernel_size, self.stride = window["kernel_size"], window["stride"]
        self.padding, self.dilation = window["padding"], window["dilation"]
        self.ceil_mode = window["ceil_mode"]

    def forward(self, x: Tensor) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        if self.debug or x.is_floating_point():
            return definitions.max_pool(x, *window)
        return torch.ops.fxq.max_pool(x, *window)


@saved("kernel_size stride padding ceil_mode count_include_pad divisor_override")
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
        if x.is_floating_point():
            return in_float.avg_pool(x, *window, *divisor)
        if self.debug:
            return definitions.avg_pool(x, self.input_grid, self.output_grid, *window, *divisor)
        return torch.ops.fxq.avg_pool(x, self.input_grid, self.output_grid, *window, *divisor)


def resolved(x: Tensor, output_size: list[int]) -> list[int]:
    """A negative size, which float spells None, keeps the input's."""
    rank = len(output_size)
    return [x.size(axis - rank) if size < 0 else size for axis, size in enumerate(output_size)]


@saved("output_size")
class Int8AdaptiveMaxPool(Int8Module):
    def __init__(self, output_size: list[int], debug: bool) -> None:
        super().__init__(debug)
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        if self.debug or x.is_floating_point():
            return definitions.adaptive_max_pool(x, resolved(x, self.output_size))
        return torch.ops.fxq.adaptive_max_pool(x, resolved(x, self.output_size))


@saved("output_size")
class Int8AdaptiveAvgPool(Int8Module):
    def __init__(self, source: Tensor, output: Tensor, output_size: list[int], debug: bool) -> None:
        super().__init__(debug, input_grid=source, output_grid=output)
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return in_float.adaptive_avg_pool(x, resolved(x, self.output_size))
        arguments = (x, self.input_grid, self.output_grid, resolved(x, self.output_size))
        if self.debug:
            return definitions.adaptive_avg_pool(*arguments)
        return torch.ops.fxq.adaptive_avg_pool(*arguments)


@saved("dims keepdim")
class Int8Mean(Int8Module):
    def __init__(
        self, source: Tensor, output: Tensor, dims: list[int], keepdim: bool, debug: bool
    ) -> None:
        super().__init__(debug, input_grid=source, output_grid=output)
        self.dims, self.keepdim = dims, keepdim

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x.mean(self.dims, self.keepdim)
        # Such qparams tell the rank, so that this usual case can be recorded.
        if self.input_grid.dim() == 4 and self.keepdim and not self.debug:
            return torch.ops.fxq.adaptive_avg_pool(x, self.input_grid, self.output_grid, [1, 1])
        dims = sorted([dim % x.dim() for dim in self.dims])
        shape: list[int] = []
        for dim, size in enumerate(x.shape):
            if self.keepdim or dim not in dims:
                shape.append(1 if dim in dims else size)
        # As a one-dimensional pool. The mean of a channels-last image gets there without a copy.
        last = list(range(x.dim() - len(dims), x.dim()))
        rows = x.movedim(dims, last).flatten(-len(dims))
        rows = rows.flatten(0, -3) if rows.dim() > 2 else rows.reshape(-1, rows.size(-1))
        source = self.input_grid if self.input_grid.dim() == 1 else self.input_grid.flatten(2)
        arguments = (rows, source, self.output_grid, [1])
        if self.debug:
            return definitions.adaptive_avg_pool(*arguments).reshape(shape)
        return torch.ops.fxq.adaptive_avg_pool(*arguments).reshape(shape)


def _sampling(
    inputs: list[int], size: list[int], factors: list[float] | None, align_corners: bool
) -> tuple[list[float], list[float]]:
    """For each axis, the step from one output to the next among the inputs, and the first place."""
    if align_corners:
        return [(n - 1) / max(size[i] - 1, 1) for i, n in enumerate(inputs)], [0.0] * len(inputs)
    steps = [n / size[i] for i, n in enumerate(inputs)]
    if factors is not None:
        # Float copies an axis whose size does not change, whatever its factor.
        steps = [1.0 if n == size[i] else 1 / factors[i] for i, n in enumerate(inputs)]
    return steps, [(step - 1) / 2 for step in steps]


def _upsample_to(
    x: Tensor, size: list[int], factors: list[float] | None, align_corners: bool
) -> Tensor:
    """Works the steps out as it runs, since no op's argument can be a symbol for a float."""
    sampling = _sampling(list(x.shape[2:]), size, factors, align_corners)
    return torch.ops.fxq.upsample_linear(x, size, *sampling)


library.define(
    "upsample_to(Tensor x, SymInt[] size, float[]? factors, bool align_corners) -> Tensor"
)
library.impl("upsample_to", _upsample_to, "CompositeExplicitAutograd")
torch.library.register_fake("fxq::upsample_to", lambda x, size, *_: resized(x, size), lib=library)


@saved("factors steps_by_factor align_corners")
class Int8Upsample(Int8Module):
    """Linear interpolation. Nearest-neighbour needs no module, since it only copies values."""

    def __init__(self, options: dict[str, Any], rank: int, debug: bool) -> None:
        super().__init__(debug)
        factors = options["scale_factor"] or 1
        self.factors = [
            float(f) for f in (factors if isinstance(factors, list | tuple) else [factors] * rank)
        ]
        self.steps_by_factor = (
            bool(options["scale_factor"]) and not options["recompute_scale_factor"]
        )
        self.align_corners = bool(options["align_corners"])

    def forward(self, x: Tensor, size: list[int] | None = None) -> Tensor:
        inputs = x.shape[2:]
        if size is None:
            size = [math.floor(n * self.factors[i]) for i, n in enumerate(inputs)]
        elif isinstance(size, int):
            size = [size] * len(inputs)
        factors = self.factors if self.steps_by_factor else None
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript only skips a plain condition)
            if torch.compiler.is_compiling() and not x.is_floating_point():
                return torch.ops.fxq.upsample_to(x, size, factors, self.align_corners)
        steps, starts = _sampling(list(inputs), size, factors, self.align_corners)
        if x.is_floating_point():
            return definitions.interpolated(x, size, steps, starts)
        if self.debug:
            return definitions.upsample_linear(x, size, steps, starts)
        return torch.ops.fxq.upsample_linear(x, size, steps, starts)
