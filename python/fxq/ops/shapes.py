"""The shapes and strides of the int8 ops' results, for `torch.compile` and `torch.export`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxq.ops.devices import library

Sizes = Sequence[Any]  # numbers, or symbols for them


def _image(x: Tensor, sizes: Sizes, rank: int, dtype: torch.dtype, channels_last: bool) -> Tensor:
    if not channels_last:
        return x.new_empty(sizes, dtype=dtype)
    order = [*sizes[: -rank - 1], *sizes[-rank:], sizes[-rank - 1]]
    return x.new_empty(order, dtype=dtype).movedim(-1, -rank - 1)


def _quantized(x: Tensor, grid: Tensor) -> Tensor:
    if grid.dim() > 1:
        return _image(x, x.shape, grid.dim() - 2, torch.uint8, channels_last=True)
    return torch.empty_like(x, dtype=torch.uint8)


def _joined(parts: list[Tensor], *_: Any) -> Tensor:
    x = torch.cat(parts, 1)
    return _image(x, x.shape, x.dim() - 2, torch.uint8, channels_last=True)


def _dtype_for(grid: Tensor | None) -> torch.dtype:
    return torch.float32 if grid is None else torch.uint8


def _with_residual(y: Tensor, residual: Tensor | None) -> Tensor:
    """A residual that is larger than the layer's own output widens it."""
    sizes = y.shape if residual is None else torch.broadcast_shapes(y.shape, residual.shape)
    return y if sizes == y.shape else y.new_empty(sizes)


def _linear(x: Tensor, x_grid: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    _scale, _bias, residual, _residual_grid, grid, *_ = rest
    y = x.new_empty([*x.shape[:-1], weight.size(0)], dtype=_dtype_for(grid))
    return _with_residual(y, residual)


def _binary(a: Tensor, a_grid: Tensor, b: Tensor, *_: Any) -> Tensor:
    # These may be real tensors, if only a grid is on the meta device, and none has been checked.
    return torch.empty_like(a) + torch.empty_like(b)


def _rows(x: Tensor, outputs: int) -> Tensor:
    return x.new_empty([*x.shape[:-1], outputs], dtype=torch.float32)


def _conv(transposed: bool) -> Callable[..., Tensor]:
    def shape(x: Tensor, x_grid: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        residual, _, grid, _, _, stride, padding, dilation, _, channels_last = rest[2:]
        rank = weight.dim() - 2
        sizes = [*x.shape[: -rank - 1], weight.size(0)]
        for d, size in enumerate(x.shape[-rank:]):
            slack = padding[2 * d] + padding[2 * d + 1] - (weight.size(2 + d) - 1) * dilation[d] - 1
            step = stride[d]
            sizes.append((size - 1) * step - slack if transposed else (size + slack) // step + 1)
        return _with_residual(_image(x, sizes, rank, _dtype_for(grid), channels_last), residual)

    return shape


def _resized(x: Tensor, size: Sizes) -> Tensor:
    return _image(x, [*x.shape[: -len(size)], *size], len(size), torch.uint8, True)


def _pooled(
    x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Tensor:
    def count(size: Any, d: int) -> Any:
        last = size + 2 * padding[d] - (kernel[d] - 1) * dilation[d] - 1
        if ceil_mode:  # a window may run over the end, but not start in the padding
            last = torch.sym_min(last + stride[d] - 1, size + padding[d] - 1)
        return last // stride[d] + 1

    return _resized(x, [count(size, d) for d, size in enumerate(x.shape[-len(kernel) :])])


def _avg_pool(x: Tensor, x_grid: Tensor, grid: Tensor, kernel: Sizes, *rest: Any) -> Tensor:
    stride, padding, ceil_mode, *_ = rest
    return _pooled(x, kernel, stride, padding, [1] * len(kernel), ceil_mode)


def _recurrent(driven: Tensor, counts: Sizes, h: Tensor, c: Any, *_: Any) -> tuple[Tensor, ...]:
    cell = h if c is None else c
    return h.new_empty(driven.size(0), h.size(1)), h.new_empty(h.shape), h.new_empty(cell.shape)


_SHAPES: dict[str, Callable[..., Any]] = {
    "quantize": _quantized,
    "quantize_normalized": _joined,
    "dequantize": lambda x, _: torch.empty_like(x, dtype=torch.float32),
    "lookup": lambda x, _: torch.empty_like(x),
    "fitted_grid": lambda x: x.new_empty(4, dtype=torch.float32),
    "bounded_grid": lambda x, grid, _: torch.empty_like(grid),
    "add": _binary,
    "mul": _binary,
    "gate": lambda x, x_grid, *_: _quantized(x, x_grid),
    "linear": _linear,
    "dynamic_linear": lambda x, weight, *_: _rows(x, weight.size(0)),
    "weight_only_8": lambda x, weight, *_: _rows(x, weight.size(0)),
    "weight_only_4": lambda x, weight, scale, zero_point, shape, *_: _rows(x, shape[0]),
    "conv": _conv(transposed=False),
    "conv_transpose": _conv(transposed=True),
    "max_pool": _pooled,
    "avg_pool": _avg_pool,
    "adaptive_max_pool": _resized,
    "adaptive_avg_pool": lambda x, x_grid, grid, size: _resized(x, size),
    "upsample_linear": lambda x, size, *_: _resized(x, size),
    "recurrent": _recurrent,
}


def _shape_of(name: str, *args: Any) -> Any:
    try:
        return _SHAPES[name](*args)
    except (AttributeError, ArithmeticError) as error:  # the native op's checks have not run
        raise ValueError(f"fxq::{name}: an argument is missing or out of range.") from error


for _name in _SHAPES:
    torch.library.register_fake(f"fxq::{_name}", partial(_shape_of, _name), lib=library)
