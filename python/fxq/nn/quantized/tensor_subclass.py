"""Tensor subclasses that keep `.weight` and `.bias` readable once the floats are freed."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._torch import (
    Args,
    Function,
    Kwargs,
    children_of,
    is_in_forward_ad,
    redispatch,
    schema_of,
    tree_map_only,
    without_subclasses,
    wrapper_subclass,
)
from fxq.errors import InputError
from fxq.nn.quantized.base import under_autocast
from fxq.ops.weight_calls import (
    Role,
    WeightCall,
    index_into_stack,
    is_transposing,
    looks_inside,
    weight_call,
    writes_to_first,
)
from fxq.ops.weights import per_output

# A write to what these return is meant for the original.
_VIEWS = (
    Tensor.data.__get__,  # type: ignore[attr-defined]
    *(getattr(Tensor, name) for name in ("__getitem__", "detach", "view", "narrow", "select")),
    *(getattr(Tensor, name) for name in ("reshape", "flatten", "chunk", "split", "unbind")),
)


_PLACES = [getattr(Tensor, name).__get__ for name in ("device", "is_cpu", "is_cuda", "is_meta")]
_LAYERS = (F.linear, *(getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in "123"))


def _refuse_writing() -> None:
    raise InputError(
        "The weight and bias of a converted layer are read-only. Change the float model, and "
        "quantize it again. Adapters are merged into the float model too."
    )


class _ReadOnlyView(Tensor):
    """A view of dequantized values, which raises on a write that would be lost."""

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Args = (), kwargs: Any = None
    ) -> object:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented  # a `WeightSubclass` among the arguments has more to say
        with without_subclasses():
            return _reading(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


def read_only(value: Any) -> Any:
    """Marks a temporary that stands for other tensors, so that a write to it raises."""
    return value.as_subclass(_ReadOnlyView) if type(value) is Tensor else value


def _reading(func: Function, args: Args, kwargs: Kwargs) -> object:
    first = args[0] if args else kwargs.get("tensor")  # as `nn.init` passes it
    is_ours = isinstance(first, WeightSubclass | _ReadOnlyView)
    if (is_ours and writes_to_first(func)) or isinstance(kwargs.get("out"), WeightSubclass):
        _refuse_writing()
    if isinstance(first, WeightSubclass) and func in (
        Tensor.tolist,
        Tensor.numpy,
        Tensor.__repr__,
        *_VIEWS,
    ):
        args = (first.dequantize(), *args[1:])
    result = func(*args, **kwargs)
    if is_ours and func in _VIEWS:
        return tree_map_only(Tensor, lambda view: view.as_subclass(_ReadOnlyView), result)
    return result


class WeightSubclass(Tensor):
    """A read-only tensor that has a shape and a dtype, and is computed whenever an op uses it.

    Code such as `x.to(self.fc.weight.dtype)` therefore costs nothing.
    """

    layer: Any

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        # Having this method also turns off torch's fused fast paths, which would bypass the layer.
        kwargs = kwargs or {}
        if looks_inside(func):
            return redispatch(func, types, args, kwargs)
        if func in _PLACES and hasattr(args[0], "layer"):  # which may have moved since
            return func(args[0].layer.like_float)
        is_recorded = torch.jit.is_tracing() or torch.compiler.is_exporting()
        if is_recorded and func in _LAYERS:  # neither can record a subclass
            args = tree_map_only(DequantizedWeight, lambda t: t.dequantize(True), args)
            args = tree_map_only(WeightSubclass, lambda t: t.dequantize(), args)
            return func(*args, **kwargs)
        with without_subclasses():
            call, first = weight_call(func, args, kwargs), args[0] if args else None
            result = None
            if call and isinstance(call.weight, DequantizedWeight):
                result = call.weight._serve(call)
            elif isinstance(first, DequantizedWeight):
                result = first._view(func, args)
            if (
                result is None
                and func in _LAYERS
                and isinstance([*args, None][1], DequantizedWeight)
            ):
                # What an erased channel holds is of no matter, since its norm erases it again.
                args = (args[0], args[1].dequantize(may_be_erased=True), *args[2:])
            return _reading(func, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if schema_of(func).is_mutable and isinstance(args[0], WeightSubclass):
            _refuse_writing()
        args, kwargs = tree_map_only(WeightSubclass, lambda t: t.dequantize(), (args, kwargs or {}))
        return func(*args, **kwargs)

    __deepcopy__ = None  # type: ignore[assignment]  # so that deepcopy uses __reduce_ex__


class StoredBias(WeightSubclass):
    @staticmethod
    def __new__(cls, layer: Any) -> Any:
        bias = wrapper_subclass(cls, layer.bias.shape, dtype=layer.weight_dtype)
        bias.layer = layer
        return bias

    def dequantize(self) -> Tensor:
        bias, gain = self.layer.bias, self.layer.output_gain
        return (bias if gain is None else bias / gain).to(self.dtype, copy=True)

    def __reduce_ex__(self, protocol: object) -> Any:
        return StoredBias, (self.layer,)


class FreedWeight(WeightSubclass):
    """A parameter that a layer's weight was computed from, as in weight standardization."""

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype) -> Any:
        return wrapper_subclass(cls, shape, dtype=dtype)

    def dequantize(self) -> NoReturn:
        raise InputError(
            "This parameter is gone: convert has kept only the int8 weight that was computed from "
            "it. Make this change, or this call, before you quantize."
        )

    def __reduce_ex__(self, protocol: object) -> Any:
        return FreedWeight, (tuple(self.shape), self.dtype)


class DequantizedWeight(WeightSubclass):
    """A call that uses it as a weight, such as `F.linear`, goes to the layer's kernels.

    With `unfolds`, the layer's `fold_gain`, which is what batch norm multiplied each channel by, is
    divided out again.
    """

    unfolds: bool
    is_flipped: bool

    @staticmethod
    def __new__(cls, layer: Any, unfolds: bool = False, is_flipped: bool = False) -> Any:
        shape = layer.stored_shape()
        shape = (*shape[:-2], shape[-1], shape[-2]) if is_flipped else shape
        weight = wrapper_subclass(cls, shape, dtype=layer.weight_dtype)
        weight.layer, weight.unfolds, weight.is_flipped = layer, unfolds, is_flipped
        return weight

    def dequantize(self, may_be_erased: bool = False) -> Tensor:
        weight = self._unfolded(may_be_erased) if self.unfolds else self.layer.dequantized()
        return weight.to(self.dtype).mT if self.is_flipped else weight.to(self.dtype)

    def _unfolded(self, may_be_erased: bool) -> Tensor:
        layer = self.layer
        is_erased, rows = layer.fold_gain.isnan(), getattr(layer, "erased_int8", None)
        weight = layer.dequantized(layer.fold_gain.masked_fill(is_erased, math.inf))
        if rows is not None and (torch.compiler.is_exporting() or len(rows) == is_erased.sum()):
            weight = layer.as_stored_in_float(weight)
            kept = rows * layer.erased_scale
            return layer.as_stored_in_float(
                weight.masked_scatter(per_output(is_erased, weight), kept)
            )
        if not may_be_erased and is_erased.any():
            raise InputError(
                "This weight cannot be read: it was folded with a batch norm that erased some "
                "of its channels. Set the norm's qconfig to None to keep the two apart."
            )
        return weight

    def _has_no_ranges(self) -> bool:
        return getattr(self.layer, "input_grid", None) is None

    def _serve(self, call: WeightCall) -> Tensor | None:
        tensors = (t for t in (call.input, call.bias) if t is not None)
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        is_upright = call.inputs_first == (self.is_flipped != self.layer.transposed)
        is_odd = is_in_forward_ad() or self.unfolds or isinstance(call.input, WeightSubclass)
        if is_odd or not is_upright:
            return None
        if not trains:
            result = self.layer.serve(call)
        elif call.role is Role.LINEAR and self.dim() == 2 and self._has_no_ranges():
            result = self.layer.in_training(call.input, call.bias, "none")
        else:
            return None
        dtype = self.dtype if call.role is Role.TABLE else under_autocast(call.input.dtype)
        return None if result is None else result.to(dtype)

    def _view(self, func: Any, args: Any) -> Tensor | None:
        if is_transposing(func, args):
            return DequantizedWeight(self.layer, self.unfolds, not self.is_flipped)
        index = index_into_stack(func, args) if "layers" in children_of(self.layer) else None
        if index is None:
            return None
        return DequantizedWeight(self.layer.layers[index], False, self.is_flipped)

    def __reduce_ex__(self, protocol: object) -> Any:
        return DequantizedWeight, (self.layer, self.unfolds, self.is_flipped)
