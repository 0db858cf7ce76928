"""Keeps `.weight` usable after the float weight has gone."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fxq.errors import InputError
from fxq.nn.weight_use import WeightUse, index_into_stack, is_transposing, looks_inside, weight_use


class DequantizedWeight(Tensor):
    """A read-only tensor that has a shape and a dtype, and is computed whenever an op uses it.

    Code such as `x.to(self.fc.weight.dtype)` therefore costs nothing. A call that uses it as a
    weight, such as `F.linear`, goes to the layer's kernels. With `unfolds`, the layer's
    `fold_gain`, which is what batch norm multiplied each channel by, is divided out again.
    """

    layer: Any
    unfolds: bool
    is_flipped: bool

    @staticmethod
    def __new__(cls, layer: Any, unfolds: bool = False, is_flipped: bool = False) -> Any:
        shape = layer.stored_shape()
        shape = (*shape[:-2], shape[-1], shape[-2]) if is_flipped else shape
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.weight_dtype)
        weight.layer, weight.unfolds, weight.is_flipped = layer, unfolds, is_flipped
        return weight

    def dequantize(self) -> Tensor:
        gain = self.layer.fold_gain if self.unfolds else None
        if gain is not None and gain.isnan().any():
            raise InputError(
                "This weight cannot be read: it was folded with a batch norm that erased some "
                "of its channels. Set the norm's qconfig to None to keep the two apart."
            )
        weight = self.layer.dequantized(gain).to(self.dtype)
        return weight.mT if self.is_flipped else weight

    def _serve(self, use: WeightUse) -> Tensor | None:
        tensors = (t for t in (use.input, use.bias) if t is not None)
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        is_upright = use.inputs_first == (self.is_flipped != self.layer.transposed)
        if trains or self.unfolds or not is_upright or type(use.input) is not Tensor:
            return None
        result = self.layer.serve(use)
        dtype = use.input.dtype if use.input.is_floating_point() else self.dtype
        return None if result is None else result.to(dtype)

    def _view(self, func: Any, args: Any) -> Tensor | None:
        if is_transposing(func, args):
            return DequantizedWeight(self.layer, self.unfolds, not self.is_flipped)
        index = index_into_stack(func, args) if "layers" in self.layer._modules else None
        if index is None:
            return None
        return DequantizedWeight(self.layer.layers[index], False, self.is_flipped)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Having this method also turns off torch's fused fast paths, which would bypass the layer.
        kwargs = kwargs or {}
        if looks_inside(func):
            return torch.overrides.redispatch_function(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            use = weight_use(func, args, kwargs)
            if use and isinstance(use.weight, cls):
                result = use.weight._serve(use)
                if result is not None:
                    return result
            if (
                args
                and isinstance(args[0], cls)
                and (view := args[0]._view(func, args)) is not None
            ):
                return view
            if func in (Tensor.tolist, Tensor.numpy, Tensor.__repr__):
                args = (args[0].dequantize(), *args[1:])
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise InputError(
                "The weight of a converted layer is read-only. Change the float model, and "
                "quantize it again."
            )
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return DequantizedWeight, (self.layer, self.unfolds, self.is_flipped)

    __deepcopy__ = None  # type: ignore[assignment]  # so that deepcopy uses __reduce_ex__
