"""Recognises the calls of torch's functions that use a tensor as a layer's weight."""

import enum
import inspect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._torch import Args, Function, base_of, grouped_mm
from fxq.stored import Stored

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
_BATCHED = (torch.bmm, Tensor.bmm)
_TRANSPOSES = (torch.t, Tensor.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
_ASSIGNMENTS = {f"__{n}__" for n in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv")}
_LAYER = ("input", "weight", "bias")
_CONV = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TABLES = {f: tuple(inspect.signature(f).parameters) for f in (F.embedding, F.embedding_bag)}


class Role(Stored, enum.Enum):
    LINEAR = "linear"
    CONV = "conv"
    TABLE = "embedding"


@dataclass(frozen=True)
class WeightCall:
    role: Role
    function: Any
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    inputs_first: bool = False  # as in `x @ weight`
    options: Mapping[str, Any] = field(default_factory=dict)

    def rows_by_expert(self) -> list[Tensor]:
        """For a stack of matrices: the part of the input that each one multiplies."""
        if "offs" not in self.options:
            return list(self.input.unbind())
        ends = self.options["offs"].tolist()
        return [self.input[start:end] for start, end in itertools.pairwise([0, *ends])]


def base_id(tensor: Tensor) -> int:
    """The same for a weight and for its views, such as its transpose."""
    return id(tensor if (base := base_of(tensor)) is None else base)


def is_transposing(function: Function, args: Args) -> bool:
    """Whether this call swaps the last two dimensions of a matrix, or of a stack of them."""
    if function in (torch.transpose, Tensor.transpose) and len(args) == 3:
        rank = args[0].dim()
        return rank in (2, 3) and {args[1] % rank, args[2] % rank} == {rank - 2, rank - 1}
    ranks = (2, 3) if function == _TRANSPOSES[-1] else (2,)
    return function in _TRANSPOSES and len(args) == 1 and args[0].dim() in ranks


def index_into_stack(function: Function, args: Args) -> int | None:
    """Which matrix this call takes from a stack of them, if that is what it does."""
    if function is not Tensor.__getitem__ or args[0].dim() != 3:
        return None
    index = args[1]
    is_number = isinstance(index, Tensor) and not index.dim() and index.dtype == torch.int64
    return int(index) if is_number or type(index) is int else None


def writes_to_first(function: Any) -> bool:
    """Whether a function of torch's changes the values of its first argument."""
    name = getattr(function, "__name__", "")
    if name == "__set__":
        return function.__self__ is Tensor.data
    is_in_place = name.endswith("_") and name[0] != "_" and name != "requires_grad_"
    return is_in_place or name in _ASSIGNMENTS


def looks_inside(function: object) -> bool:
    """Whether it is worth going through this function's own calls, which use its weights."""
    return function is F.multi_head_attention_forward


def _read(function: object, args: Any, kwargs: Any) -> WeightCall | None:
    def named(*names: str) -> tuple[Any, Any, Any, dict[str, Any]]:
        rest = {**dict(zip(names, args, strict=False)), **kwargs}
        return rest.pop("input", None), rest.pop("weight", None), rest.pop("bias", None), rest

    if function in (*_PRODUCTS, *_BATCHED) and len(args) == 2 and not kwargs:
        return WeightCall(Role.LINEAR, function, args[0], args[1], None, True)
    if function in (torch.addmm, Tensor.addmm) and len(args) == 3 and not kwargs:
        return WeightCall(Role.LINEAR, function, args[1], args[2], args[0], True)
    if function is grouped_mm and len(args) == 2:
        options = {name: value for name, value in kwargs.items() if value is not None}
        call = WeightCall(Role.LINEAR, function, args[0], args[1], None, True, options)
        return call if options.keys() == {"offs"} else None
    if function is F.linear:
        x, weight, bias, options = named(*_LAYER)
        return None if options else WeightCall(Role.LINEAR, function, x, weight, bias)
    if function in (F.conv1d, F.conv2d, F.conv3d):
        x, weight, bias, options = named(*_LAYER, *_CONV)
        return WeightCall(Role.CONV, function, x, weight, bias, False, {**_CONV, **options})
    if function in _TABLES:
        x, weight, _, options = named(*_TABLES[function])
        return WeightCall(Role.TABLE, function, x, weight, None, False, options)
    return None


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def weight_call(function: object, args: Args, kwargs: object) -> WeightCall | None:
    """Reads a call as a layer's, or returns None if no quantized layer could serve it."""
    call = _read(function, args, kwargs)
    if call is None or not (_is_dense(call.input) and _is_dense(call.weight)):
        return None
    x, shape = call.input, call.weight.shape
    if call.role is Role.TABLE:
        return call if len(shape) == 2 and call.options.get("max_norm") is None else None
    if call.role is Role.CONV:
        fits = x.dim() == len(shape)
    elif function is grouped_mm:
        fits = (x.dim(), len(shape)) == (2, 3)
    elif len(shape) == 3:
        fits = call.inputs_first and x.dim() == 3 and len(x) == shape[0]
    else:
        fits = x.dim() > 0 and len(shape) == 2
    has_plain_bias = call.bias is None or (fits and call.bias.shape == (shape[call.inputs_first],))
    return call if fits and has_plain_bias and x.is_floating_point() else None
