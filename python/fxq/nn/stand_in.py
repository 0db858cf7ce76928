"""Keeps `.weight` readable after the float weight has gone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fxq.errors import InputError


class DequantizedWeight(Tensor):
    """A read-only tensor that has a shape and a dtype, and is computed whenever an op uses it.

    Code such as `x.to(self.fc.weight.dtype)` therefore costs nothing. `gain` is what batch norm
    multiplied each output channel by, to be divided out again.
    """

    layer: Any
    gain: Tensor | None

    @staticmethod
    def __new__(cls, layer: nn.Module, dtype: torch.dtype, gain: Tensor | None = None) -> Any:
        weight = Tensor._make_wrapper_subclass(
            cls, layer.get_buffer("weight_int8").shape, dtype=dtype
        )
        weight.layer, weight.gain = layer, gain
        return weight

    def dequantize(self) -> Tensor:
        codes, scale = self.layer.weight_int8, self.layer.weight_scale
        scale = scale if self.gain is None else scale / self.gain
        return (codes * scale.reshape(-1, *[1] * (codes.dim() - 1))).to(self.dtype)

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
        return DequantizedWeight, (self.layer, self.dtype, self.gain)

    __deepcopy__ = None  # type: ignore[assignment]  # so that deepcopy uses __reduce_ex__
