"""Gives the ops their kernels for devices other than the CPU."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fxq._torch import schema_of, without_autocast
from fxq.errors import warn
from fxq.ops import definitions, in_float, neutral
from fxq.ops.neutral.rounding import empty_in_order
from fxq.ops.recurrent import recurrent

library = torch.library.Library("fxq", "FRAGMENT")


def _triton_failure(device: torch.device) -> str | None:
    """Triton builds a launcher with a C compiler, which a slim container lacks."""
    try:
        kernels = importlib.import_module("fxq.ops.triton")
        mask = torch.zeros(1, dtype=torch.uint8, device=device)
        with torch.cuda.device(device if device.type == "cuda" else -1):
            kernels.masked_gradient(torch.zeros(8, device=device), mask, [0])
    except Exception as error:
        return f"{type(error).__name__}: {error!s:.200}"
    return None


@functools.cache
def _warn_of_no_triton(failure: str) -> None:
    warn(
        f"Triton cannot launch a kernel here ({failure}), so fxq uses plain PyTorch on the GPU, "
        "which is slower. Triton needs a C compiler and Python's headers."
    )


@functools.cache
def cuda_kernels(device: torch.device) -> ModuleType:
    """Returns Triton's kernels, or the plain ones if it cannot run or the GPU is too old."""
    if not importlib.util.find_spec("triton") or torch.cuda.get_device_capability(device)[0] < 8:
        return neutral
    if failure := _triton_failure(device):
        _warn_of_no_triton(failure)
    return neutral if failure else importlib.import_module("fxq.ops.triton")


def _checked(name: str, kernel: Callable[..., object], *arguments: Any) -> object:
    """The dispatcher sends here any call with a tensor that is not dense, or not on the CPU."""
    schema = schema_of(getattr(torch.ops.fxq, name).default).arguments
    pairs = zip(schema, arguments, strict=False)  # which may leave out defaults
    given = [(p, v) for p, value in pairs for v in (value if type(value) is list else [value])]
    tensors = [(p, v) for p, v in given if isinstance(v, Tensor) or str(p.type) == "Tensor"]
    for parameter, value in tensors:
        if value is None or value.layout != torch.strided or value.is_nested:
            raise ValueError(f"fxq::{name}: {parameter.name} must be a dense tensor.")
        if value.device != tensors[0][1].device:
            raise ValueError(
                f"fxq::{name}: {parameter.name} is on {value.device}, but {schema[0].name} is on "
                f"{tensors[0][1].device}. Move the model with .to()."
            )
    return kernel(*arguments)


def _on_cuda(name: str, *arguments: Any) -> object:
    """A kernel would read another device's address as its own."""
    first = arguments[0][0] if type(arguments[0]) is list else arguments[0]
    kernel = getattr(neutral, name)
    if first.is_cuda:
        kernel = getattr(cuda_kernels(first.device), name, kernel)
    device = first.device
    for given in arguments:
        for value in given if type(given) is list else (given,):
            if isinstance(value, Tensor) and value.device != device:
                return _checked(name, kernel, *arguments)  # which says where
    with torch.cuda.device(device):  # Triton launches on the current one
        return kernel(*arguments)


# ---- Results without data, for torch.compile


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _fake_quantize(
    x: Tensor, qparams: object, ratio: Tensor | None, axis: object, activation: object, masked: bool
) -> tuple[Tensor, Tensor]:
    size = (x.numel() + 7) // 8 if masked and ratio is None else 0
    return torch.empty_like(x), x.new_empty(size, dtype=torch.uint8)


def _observe_fake_quantize(x: Tensor, min_val: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _max_val, _seen, _skipped, _observing, _rounding, ratio, *_ = rest
    return *_fake_quantize(x, None, ratio, None, None, True), _floats(x, min_val.numel(), 4)


_SHAPES: dict[str, Callable[..., object]] = {
    "fake_quantize": _fake_quantize,
    "observe_fake_quantize": _observe_fake_quantize,
    "masked_gradient": lambda dy, mask, order: empty_in_order(dy, order),
    "learned_gradient": lambda dy, x, qparams, *_: (
        torch.empty_like(x),
        _floats(x, qparams.size(0)),
    ),
    "weight_qparams": lambda w, *_: (_floats(w, w.size(0), 4), _floats(w, w.size(0))),
    "round_weights": lambda weights, *_: list(map(torch.empty_like, weights)),
    "round_per_token": lambda x, *_: x.new_empty(x.shape),
    "round_in_turn": lambda x, *_: (_floats(x, *x.shape), _floats(x, *x.shape)),
    "observe_min_max": lambda *_: None,
    "observe_histogram": lambda *_: None,
    "search_range": lambda min_val, *_: _floats(min_val, 2),
}


def _register(name: str) -> None:
    plain, shapes = (
        functools.partial(_checked, name, f) for f in (getattr(neutral, name), _SHAPES[name])
    )
    library.impl(name, plain, "CompositeExplicitAutograd")
    library.impl(name, functools.partial(_on_cuda, name), "CUDA")
    torch.library.register_fake(f"fxq::{name}", shapes, lib=library)


for _name in neutral.__all__:
    _register(_name)


# ---- The int8 ops, which there are their definitions


def _bounded_qparams(x: Tensor, qparams: Tensor, bounds: Tensor) -> Tensor:
    if definitions.is_far_out(x, bounds):
        raise IndexError("fxq: a value is far outside its bounds.")
    return qparams.clone()


def _quantize_normalized(
    parts: list[Tensor],
    gain: Tensor,
    shift: Tensor,
    qparams: Tensor,
    activation: str,
    bounds: Tensor | None = None,
) -> Tensor:
    if bounds is not None:
        x = in_float.activate(definitions.normalized(parts, gain, shift), activation)
        _bounded_qparams(x, qparams, bounds)
    return definitions.quantize_normalized(parts, gain, shift, qparams, activation)


def _defined(name: str, kernel: Callable[..., object], *arguments: object) -> object:
    with without_autocast():  # under which sums would overflow
        return _checked(name, kernel, *arguments)


DEFINITIONS = {
    name: definition
    for name, definition in vars(definitions).items()
    if name[0] != "_" and hasattr(torch.ops.fxq, name)
}
_INT8_KERNELS: dict[str, Callable[..., object]] = {
    **DEFINITIONS,
    "conv_transpose": functools.partial(definitions.conv, transposed=True),
    "bounded_qparams": _bounded_qparams,
    "quantize_normalized": _quantize_normalized,
    "recurrent": recurrent,
}
INT8_OPS = {name: functools.partial(_defined, name, f) for name, f in _INT8_KERNELS.items()}
for _name, _kernel in INT8_OPS.items():
    library.impl(_name, _kernel, "CompositeExplicitAutograd")
