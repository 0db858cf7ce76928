"""Shorter code to record in place of some of torch's and fxq's own, with the same effect."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._torch import schema_of
from fxq.executor.intrinsics import intrinsic, refuse, stands_in_for
from fxq.nn.quantized.edges import EntryPoint
from fxq.nn.quantized.tensor_subclass import DequantizedWeight, StoredBias, WeightSubclass
from fxq.nn.quantized.weight_only import WeightOnly
from fxq.ops import definitions
from fxq.ops.devices import DEFINITIONS, INT8_OPS
from fxq.ops.weight_calls import Role, WeightCall


@stands_in_for(WeightOnly.rows)
def _rows(self: WeightOnly, ids: Tensor) -> Tensor:
    weights = (self.qdata(), self.weight_scale, self.weight_zero_point, self.shape)
    ids = ids.long() if ids.dtype == torch.int32 else ids
    return self.smoothed(torch.ops.fxq_private.weight_rows(ids, *weights, self.group_size))


def _functional(input: Any, weight: Any, bias: Any = None) -> Tensor:
    if isinstance(input, WeightSubclass) or not isinstance(weight, DequantizedWeight):
        refuse("it computes with a converted layer's bias")
    if weight.unfolds or weight.is_flipped != weight.layer.transposed or weight.ndim != 2:
        refuse("it computes with a dequantized weight")
    bias = bias.dequantize() if isinstance(bias, StoredBias) else bias
    result = weight.layer.serve(WeightCall(Role.LINEAR, F.linear, input, weight, bias))
    if result is None:
        refuse("it computes with a dequantized weight")
    return result.to(input.dtype)


@stands_in_for(WeightSubclass.__torch_function__.__func__)  # type: ignore[attr-defined]
def _on_weights(cls: type, func: Any, types: object, args: Any, kwargs: Any) -> Tensor:
    if func is F.linear:
        return _functional(*args, **kwargs)
    if func is not Tensor.clone or not isinstance(args[0], StoredBias):
        refuse("it computes with a converted layer's weight, other than in F.linear")
    return args[0].dequantize()


@stands_in_for(EntryPoint.quantize)
def _quantize(self: EntryPoint, x: Tensor) -> Tensor:
    """A value that is far out raises, which leaves the call to Python. That alone needs the
    layer's name, with which no two layers could share a recording."""
    qparams, bounds = self.output_grid, self.bounds
    if bounds is not None:
        ops = torch.ops.fxq_definitions if self.debug else torch.ops.fxq
        qparams = ops.bounded_qparams(x, qparams, bounds)
    return definitions.quantize(x, qparams) if self.debug else torch.ops.fxq.quantize(x, qparams)


# With `debug`, a definition is one step of the program, which calls it. The float ops around it are
# then fused as they are around the native op, and so the two models give the same bits.
_library = torch.library.Library("fxq_definitions", "DEF")
for _name, _kernel in INT8_OPS.items():
    _schema = str(schema_of(getattr(torch.ops.fxq, _name).default))
    _library.define(_schema.removeprefix("fxq::"))
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
for _name in DEFINITIONS.keys() - {"conv"}:
    _op = getattr(torch.ops.fxq_definitions, _name)
    intrinsic(DEFINITIONS[_name])(
        lambda recorder, *args, op=_op: recorder.tensors.dispatch(op, args, {})
    )


@stands_in_for(definitions.conv)
def _conv(*args: Any) -> Tensor:
    ops = torch.ops.fxq_definitions
    return (ops.conv_transpose if args[15:] == (True,) else ops.conv)(*args[:15])


@stands_in_for(torch.autocast.__init__)
def _autocast(
    self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
) -> None:
    """Nothing is replayed under autocast, so turning it off changes nothing."""
    if enabled:
        refuse("it turns autocast on")


stands_in_for(torch.autocast.__enter__)(lambda self: self)
stands_in_for(torch.autocast.__exit__)(lambda self, *error: False)
