"""Node metadata: the scope, the example's tensor, the effect and the qconfig of each node."""

import enum
import sys
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Self

import torch
from torch import Tensor, fx, nn

from fxq.config.qconfig import QConfig
from fxq.stored import VERSION, Stored, add_kind, restore


def restore_scope(path: str, module: str, qualname: str) -> "Scope":
    # A traced model runs without the user's classes, so it must load without them too.
    found: object = reduce(
        lambda at, name: getattr(at, name, None), qualname.split("."), sys.modules.get(module)
    )
    if not isinstance(found, type):
        names = {"__module__": module, "__qualname__": qualname}
        found = type(qualname.rpartition(".")[2], (nn.Module,), names)
    return Scope(path, found)


class Scope(NamedTuple):
    """The module whose `forward` holds a node. The root's path is `""`."""

    module_path: str
    module_type: type

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        cls = self.module_type
        return restore, ("Scope", VERSION, self.module_path, cls.__module__, cls.__qualname__)


add_kind("Scope", restore_scope)


@dataclass(frozen=True)
class TensorMeta(Stored):
    dtype: torch.dtype
    shape: tuple[int, ...]
    dim_order: tuple[int, ...]  # outermost in memory first; empty if contiguous
    device: str = "cpu"

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        # Dimensions of size 1 make layouts coincide. Their strides still tell what a larger input
        # would give, except that convs report channels-last for either.
        plain, channels_last = [*range(tensor.dim())], [0, *range(2, tensor.dim()), 1]
        is_plain = by_stride == plain or (tensor.is_contiguous() and by_stride == channels_last)
        order = () if is_plain else tuple(by_stride)
        return cls(tensor.dtype, tuple(tensor.shape), order, str(tensor.device))


class Effect(Stored, enum.Enum):
    PURE = enum.auto()
    IN_PLACE = enum.auto()  # changes its first input and returns it
    UNKNOWN = enum.auto()  # may change or keep any input


@dataclass
class NodeMeta(Stored):
    scope: Scope
    called: Scope | None = None  # the user's module that a call_module node stands for
    tensor: TensorMeta | None = (
        None  # what the example gave here, if it was a dense tensor or its parts
    )
    effect: Effect = Effect.PURE
    macs: int = 0  # multiply-accumulates with weights, on the example
    qconfig: QConfig | None = None
    only_in_training: bool = False  # in eval mode it returns its input
    excluded: bool = False  # a rule other than the global one set the qconfig to None
    values: tuple[str, ...] = ()  # the nodes of the trace whose result this one gives
    is_int8: bool = False  # it gives that as uint8

    @property
    def owner(self) -> Scope:
        return self.called or self.scope


def meta_of(node: fx.Node) -> NodeMeta:
    return node.meta["fxq"]


def device_of(node: fx.Node) -> str:
    """Where the example's value was."""
    tensor = meta_of(node).tensor
    return tensor.device if tensor else "cpu"


def set_meta(node: fx.Node, meta: NodeMeta) -> fx.Node:
    node.meta = {"fxq": meta}
    return node


def qconfig_of(node: fx.Node) -> QConfig:
    """The qconfig of a node that is known to have one."""
    qconfig = meta_of(node).qconfig
    assert qconfig is not None
    return qconfig


def describe(node: fx.Node) -> str:
    meta = meta_of(node)
    path = meta.owner.module_path
    if meta.called or node.op == "placeholder":
        return repr(path if meta.called else str(node.target))
    return f"{node.name!r} in {path!r}" if path else repr(node.name)
