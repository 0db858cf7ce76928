"""Keeps `.weight` readable after the float weight has gone."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fxq.errors import InputError
from fxq.ops.weights import per_output


class DequantizedWeight(Tensor):
    """A read-only tensor that has a shape and a dtype, and is computed whenever an op uses it.

    Code such as `x.to(self.fc.weight.dtype)` therefore costs nothing. With `unfolds`, the layer's
    `fold_gain`, which is what batch norm multiplied each channel by, is divided out again.
    """

    layer: Any
    unfolds: bool

    @staticmethod
    def __new__(cls, layer: Any, dtype: torch.dtype, unfolds: bool = False) -> Any:
        shape = layer.as_stored_in_float(layer.weight_int8.to("meta")).shape
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)
        weight.layer, weight.unfolds = layer, unfolds
        return weight

    def dequantize(self) -> Tensor:
        codes, scale = self.layer.weight_int8, self.layer.weight_scale
        if self.unfolds:
            scale = scale / self.layer.fold_gain
            if scale.isnan().any():
                raise InputError(
                    "This weight cannot be read: it was folded with a batch norm that erased some "
                    "of its channels. Set the norm's qconfig to None to keep the two apart."
                )
        return self.layer.as_stored_in_float(codes * per_output(scale, codes)).to(self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Having this method also turns off torch's fused fast paths, which would bypass the layer.
        with torch._C.DisableTorchFunctionSubclass():
            if func in (Tensor.tolist, Tensor.numpy, Tensor.__repr__):
                args = (args[0].dequantize(), *args[1:])
            return func(*args, **(kwargs or {}))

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
        return DequantizedWeight, (self.layer, self.dtype, self.unfolds)

    __deepcopy__ = None  # type: ignore[assignment]  # so that deepcopy uses __reduce_ex__
