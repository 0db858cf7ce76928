"""The shapes and strides of the int8 ops' results, for `torch.compile` and `torch.export`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxq._torch import tree_map_only
from fxq.ops.devices import DEFINITIONS, library

Sizes = Sequence[int]  # or symbols for them


def _image(x: Tensor, sizes: Sizes, rank: int, dtype: torch.dtype, channels_last: bool) -> Tensor:
    if not channels_last:
        return x.new_empty(sizes, dtype=dtype)
    order = [*sizes[: -rank - 1], *sizes[-rank:], sizes[-rank - 1]]
    return x.new_empty(order, dtype=dtype).movedim(-1, -rank - 1)


def _quantized(x: Tensor, qparams: Tensor) -> Tensor:
    if qparams.dim() > 1:
        return _image(x, x.shape, qparams.dim() - 2, torch.uint8, channels_last=True)
    return torch.empty_like(x, dtype=torch.uint8)


def _joined(parts: list[Tensor], *_: object) -> Tensor:
    x = torch.cat(parts, 1)
    return _image(x, x.shape, x.dim() - 2, torch.uint8, channels_last=True)


def _dtype_for(qparams: Tensor | None) -> torch.dtype:
    return torch.float32 if qparams is None else torch.uint8


def _with_residual(y: Tensor, residual: Tensor | None) -> Tensor:
    """A residual that is larger than the layer's own output widens it."""
    sizes = y.shape if residual is None else torch.broadcast_shapes(y.shape, residual.shape)
    return y if sizes == y.shape else y.new_empty(sizes)


def _linear(x: Tensor, x_qparams: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    _scale, _bias, residual, _residual_qparams, qparams, *_ = rest
    y = x.new_empty([*x.shape[:-1], weight.size(0)], dtype=_dtype_for(qparams))
    return _with_residual(y, residual)


def _binary(a: Tensor, a_grid: Tensor, b: Tensor, *_: object) -> Tensor:
    # These may be real tensors, if only the qparams are on the meta device. None has been checked.
    return torch.empty_like(a) + torch.empty_like(b)


def _rows(x: Tensor, outputs: int) -> Tensor:
    return x.new_empty([*x.shape[:-1], outputs], dtype=torch.float32)


def _conv(transposed: bool) -> Callable[..., Tensor]:
    def shape(x: Tensor, x_qparams: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        residual, _, qparams, _, _, stride, padding, dilation, _, channels_last = rest[2:]
        rank = weight.dim() - 2
        sizes = [*x.shape[: -rank - 1], weight.size(0)]
        for d, size in enumerate(x.shape[-rank:]):
            slack = padding[2 * d] + padding[2 * d + 1] - (weight.size(2 + d) - 1) * dilation[d] - 1
            step = stride[d]
            sizes.append((size - 1) * step - slack if transposed else (size + slack) // step + 1)
        return _with_residual(_image(x, sizes, rank, _dtype_for(qparams), channels_last), residual)

    return shape


def resized(x: Tensor, size: Sizes) -> Tensor:
    return _image(x, [*x.shape[: -len(size)], *size], len(size), torch.uint8, True)


def _pooled(
    x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Tensor:
    def count(size: Any, d: int) -> int:
        last = size + 2 * padding[d] - (kernel[d] - 1) * dilation[d] - 1
        if ceil_mode:  # a window may run over the end, but not start in the padding
            last = torch.sym_min(last + stride[d] - 1, size + padding[d] - 1)
        return last // stride[d] + 1

    return resized(x, [count(size, d) for d, size in enumerate(x.shape[-len(kernel) :])])


def _avg_pool(x: Tensor, x_qparams: Tensor, qparams: Tensor, kernel: Sizes, *rest: Any) -> Tensor:
    stride, padding, ceil_mode, *_ = rest
    return _pooled(x, kernel, stride, padding, [1] * len(kernel), ceil_mode)


def _recurrent(
    driven: Tensor, counts: Sizes, h: Tensor, c: Tensor | None, *_: object
) -> tuple[Tensor, ...]:
    cell = h if c is None else c
    return h.new_empty(driven.size(0), h.size(1)), h.new_empty(h.shape), h.new_empty(cell.shape)


_SHAPES: dict[str, Callable[..., object]] = {
    "quantize": _quantized,
    "quantize_normalized": _joined,
    "lookup": lambda x, _: torch.empty_like(x),
    "bounded_qparams": lambda x, qparams, _: torch.empty_like(qparams),
    "add": _binary,
    "mul": _binary,
    "gate": lambda x, x_qparams, *_: _quantized(x, x_qparams),
    "linear": _linear,
    "dynamic_linear": lambda x, weight, *_: _rows(x, weight.size(0)),
    "weight_only_8": lambda x, weight, *_: _rows(x, weight.size(0)),
    "weight_only_4": lambda x, weight, scale, zero_point, shape, *_: _rows(x, shape[0]),
    "conv": _conv(transposed=False),
    "conv_transpose": _conv(transposed=True),
    "max_pool": _pooled,
    "avg_pool": _avg_pool,
    "adaptive_max_pool": resized,
    "adaptive_avg_pool": lambda x, x_qparams, qparams, size: resized(x, size),
    "upsample_linear": lambda x, size, *_: resized(x, size),
    "recurrent": _recurrent,
}


def _shape_of(name: str, *args: object) -> object:
    try:
        if name in _SHAPES:
            return _SHAPES[name](*args)
        # Some arguments may be real tensors that nothing has checked, so their data is not read.
        return DEFINITIONS[name](*tree_map_only(Tensor, torch.empty_like, args))
    except (AttributeError, ArithmeticError) as error:  # the native op's checks have not run
        raise ValueError(f"fxq::{name}: an argument is missing or out of range.") from error


# An op with no entry of its own has its definition run on fake tensors.
SHAPED = sorted({*_SHAPES, *DEFINITIONS})
for _name in SHAPED:
    torch.library.register_fake(f"fxq::{_name}", partial(_shape_of, _name), lib=library)
