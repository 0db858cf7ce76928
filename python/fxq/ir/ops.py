"""Canonical ops: one record for each node that fxq understands, however it is spelled."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxq.ir.input_guards import expect_rank, expect_tensor
from fxq.ir.metadata import Effect, meta_of
from fxq.ops.geometry import zero_padding
from fxq.ops.vocabulary import (
    BY_NAME,
    ELEMENTWISE_KINDS,
    LAYER_KINDS,
    REQUIRED,
    Kind,
    OpType,
    batch_norm_of,
    op_type_of,
    transposed_linear,
)
from fxq.ops.weights import swap_channels
from fxq.paths import fetch

_PER_AXIS = ("kernel_size", "stride", "padding", "output_padding", "dilation", "output_size")
# Options with only one value that the int8 ops can honour.
_ONLY = {
    "alpha": 1,
    "return_indices": False,
    "training": False,
    "antialias": False,
    "max_norm": None,
}
_SYNONYMS = {
    "axis": "dim",
    "pad": "padding",
    "keepdims": "keepdim",
    "min_val": "min",
    "max_val": "max",
}
_PRODUCTS = (operator.matmul, torch.matmul, torch.mm, "matmul", "mm")
_BOTH_DIMS = [(a, b) for a in range(-2, 2) for b in range(-2, 2) if (a - b) % 2]
_UPSAMPLING = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear")


@dataclass(frozen=True)
class Op:
    type: OpType
    inputs: tuple[fx.Node, ...]  # the tensors that it computes on
    state: Mapping[str, str | None] = field(default_factory=dict)  # paths from the graph's module
    options: Mapping[str, Any] = field(default_factory=dict)  # with one entry for each axis
    # In place of `state`, if the graph computes a layer's weight or bias, or takes it as an input.
    live_state: Mapping[str, fx.Node | None] = field(default_factory=dict)

    def tensor(self, owner: nn.Module, name: str) -> Tensor | None:
        path = self.state.get(name)
        return None if path is None else fetch(owner, path).detach()

    def weight_shape(self, owner: nn.Module) -> tuple[int, ...]:
        """The weight's shape, as it is stored."""
        node = self.live_state.get("weight")
        tensor = meta_of(node).tensor if node else self.tensor(owner, "weight")
        return () if tensor is None else tuple(tensor.shape)

    @property
    def transposed_groups(self) -> int | None:
        return self.options.get("groups", 1) if self.type.transposed else None

    def swapped(self, weight: Tensor) -> Tensor:
        """Turns the stored weight into one with the outputs first, or back."""
        return swap_channels(weight, self.transposed_groups) if self.transposed_groups else weight

    def weight(self, owner: nn.Module) -> Tensor:
        return self.swapped(fetch(owner, str(self.state["weight"])).detach())

    @property
    def can_fold_a_norm(self) -> bool:
        is_fixed = not self.live_state and not nodes_in(tuple(self.options.values()))
        is_product = (
            self.type.kind is Kind.LINEAR and self.type.transposed
        )  # no stock layer holds it
        return self.type.kind in LAYER_KINDS and is_fixed and not is_product


def is_padded_same(node: fx.Node) -> bool:
    return any(isinstance(a, str) and a == "same" for a in (*node.args, *node.kwargs.values()))


def nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return found


class _NotUnderstood(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotUnderstood


def _bind(defaults: Mapping[str, object], node: fx.Node) -> dict[str, Any]:
    keywords = {_SYNONYMS.get(name, name): value for name, value in node.kwargs.items()}
    _require(len(node.args) <= len(defaults) and keywords.keys() <= defaults.keys())
    values = {**defaults, **dict(zip(defaults, node.args, strict=False)), **keywords}
    _require(all(value is not REQUIRED for value in values.values()))
    return values


def _operands(op: OpType, values: Sequence[Any]) -> tuple[fx.Node, ...]:
    values = values[0] if op.kind is Kind.CAT and isinstance(values[0], list | tuple) else values
    if op.kind in ELEMENTWISE_KINDS:
        values = [value for value in values if not isinstance(value, int | float)]
    _require(values and all(isinstance(value, fx.Node) for value in values))
    return tuple(values)


def _from_function(op: OpType, node: fx.Node) -> Op:
    values = _bind({**dict.fromkeys(op.inputs, REQUIRED), **op.state, **op.options}, node)
    _require(op.kind is not Kind.CAT or not isinstance(values["tensors"], fx.Node))
    inputs = _operands(op, [values[name] for name in op.inputs])
    options = {name: values[name] for name in op.options}
    _require(not nodes_in([value for name, value in options.items() if name not in op.live]))
    tensors = {name: values[name] for name in op.state}
    if all(value is None or value.op == "get_attr" for value in tensors.values()):
        return Op(
            op, inputs, {name: value and value.target for name, value in tensors.items()}, options
        )
    _require(op.kind in LAYER_KINDS)
    return Op(op, inputs, {}, options, tensors)


def norm_path(node: fx.Node) -> str | None:
    """The module whose mode a batch norm follows. One that is spelled as a function has none."""
    holder: Any = node.args[1] if node.target is batch_norm_of else node
    return None if holder.op == "call_function" else holder.target


def _from_module(op: OpType, path: str, module: nn.Module, operands: Sequence[Any]) -> Op:
    present = [name for name in op.state if getattr(module, name) is not None]
    state = {name: f"{path}.{name}" if name in present else None for name in op.state}
    options = {name: getattr(module, name, default) for name, default in op.options.items()}
    return Op(op, _operands(op, operands), state, options)


def _per_axis(value: Any, rank: int) -> list[int]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    _require(len(values) in (1, rank))
    # Only an adaptive pool's size can be None.
    return [-1 if v is None else int(v) for v in values * (rank // len(values))]


def _is_matrix(value: Any) -> TypeGuard[nn.Parameter]:
    """Whether it is a dense 2D parameter. A buffer is more often a transform than a weight."""
    is_dense = isinstance(value, nn.Parameter) and value.layout == torch.strided
    return is_dense and value.dim() == 2 and value.is_floating_point() and value.numel() > 0


def _canonical(op: Op, owner: nn.Module) -> Op:
    options, kind = dict(op.options), op.type.kind
    _require(all(path or op.type.state[name] is not REQUIRED for name, path in op.state.items()))
    _require(all(options.get(name, only) == only for name, only in _ONLY.items()))
    _require(kind is not Kind.UPSAMPLE or options["mode"] in _UPSAMPLING)
    _require(kind is not Kind.PAD or not options["value"])
    _require(op.type.name != "mean" or options["dim"] not in (None, (), []))
    if "kernel_size" in options and not options["stride"]:
        options["stride"] = options["kernel_size"]
    for name in _PER_AXIS if op.type.rank else ():
        is_special = (name, kind) == ("padding", Kind.CONV) or nodes_in(options.get(name))
        if name in options and not is_special:
            options[name] = _per_axis(options[name], op.type.rank)
    if kind is Kind.EMBEDDING:
        _require(_is_matrix(fetch(owner, str(op.state["weight"]))))
    if kind in LAYER_KINDS:
        shape = op.weight_shape(owner)
        _require(len(shape) == op.type.rank + 2 and all(shape))
        if op.state:
            weight, bias = op.weight(owner), op.tensor(owner, "bias")
            _require(weight.is_floating_point() and weight.layout == torch.strided)
            _require(bias is None or bias.shape == weight.shape[:1])
    if kind is Kind.CONV:
        padding = options["padding"]
        padding = padding if isinstance(padding, str) else _per_axis(padding, op.type.rank)
        options["padding"] = zero_padding(padding, list(shape[2:]), options["dilation"])
    return replace(op, options=options)


def _first_input_only(op: OpType, node: fx.Node) -> Op:
    """The other arguments of these ops are sizes, and the node is kept as it is spelled."""
    rest = (*node.args[1:], *node.kwargs.values())
    _require(not any(isinstance(value, torch.dtype) for value in rest))
    return Op(op, _operands(op, list(node.args[:1])))


def _pointwise(op: OpType, node: fx.Node, module: nn.Module | None) -> Op:
    """Reads a pointwise op. Its lookup table comes from running it, so constants stay unread."""
    _require("out" not in node.kwargs)
    inputs = tuple(node.all_input_nodes)
    if op.name in ("hardtanh", "clamp", "clip") and len(inputs) == 1:
        if isinstance(module, nn.Hardtanh):
            bounds: Any = module.min_val, module.max_val
        else:
            low, high = (-1, 1) if op.name == "hardtanh" else (None, None)
            values = _bind({"input": REQUIRED, "min": low, "max": high, "inplace": False}, node)
            bounds = values["min"], values["max"]
        op = BY_NAME[{(0, None): "relu", (0, 6): "relu6"}.get(bounds, op.name)]
    return Op(op, inputs)


def _read(owner: nn.Module, node: fx.Node) -> Op:
    _require(node.op.startswith("call_") and meta_of(node).effect is not Effect.UNKNOWN)
    if meta_of(node).only_in_training:
        return _first_input_only(BY_NAME["dropout"], node)
    module = fetch(owner, str(node.target)) if node.op == "call_module" else None
    reads_sizes = node.target is getattr and node.args[1] in ("shape", "ndim", "device")
    if reads_sizes or (node.target in (expect_rank, expect_tensor) and not node.users):
        return _first_input_only(BY_NAME["size"], node)
    if node.target is batch_norm_of:
        norm, path = BY_NAME["batch_norm"], str(norm_path(node))
        return _canonical(_from_module(norm, path, fetch(owner, path), node.args[:1]), owner)
    op = op_type_of(node.target if module is None else type(module))
    if op is None:
        raise _NotUnderstood
    if op.kind is Kind.DROPOUT and module is not None and module.training:  # the user keeps it on
        raise _NotUnderstood
    if op.kind in (Kind.SHAPE, Kind.METADATA, Kind.DROPOUT):
        return _first_input_only(op, node)
    if op.kind is Kind.POINTWISE:
        return _pointwise(op, node, module)
    if module is None:
        return _canonical(_from_function(op, node), owner)
    operands = list(_bind(dict.fromkeys(op.inputs, REQUIRED), node).values())
    return _canonical(_from_module(op, str(node.target), module, operands), owner)


def _untransposed(node: object) -> object:
    """What `node` is the transpose of, if it is one."""
    if not isinstance(node, fx.Node) or node.kwargs or not node.args:
        return None
    rest = node.args[1:]
    swaps = node.target in (torch.transpose, "transpose") and rest in _BOTH_DIMS
    is_property = node.target is getattr and rest in (("T",), ("mT",))
    return node.args[0] if swaps or is_property or node.target in (torch.t, "t") else None


def product_with_weight(owner: nn.Module, node: fx.Node) -> tuple[Any, tuple[object, ...]] | None:
    """Reads a matrix product with a weight as a linear layer: a function, and its arguments."""
    if node.op not in ("call_function", "call_method") or node.kwargs:
        return None
    if node.target in _PRODUCTS and len(node.args) == 2:
        bias, x, right = None, *node.args
    elif node.target in (torch.addmm, "addmm") and len(node.args) == 3:
        bias, x, right = node.args
    else:
        return None

    def stored(value: Any) -> Any:
        return fetch(owner, value.target) if getattr(value, "op", "") == "get_attr" else None

    weight = _untransposed(right) or right
    matrix, offsets = stored(weight), stored(bias)
    if not _is_matrix(matrix) or stored(x) is not None:
        return None
    function, outputs = (transposed_linear, 1) if weight is right else (F.linear, 0)
    fits = bias is None or (offsets is not None and offsets.shape == (matrix.size(outputs),))
    return (function, (x, weight, bias)) if fits else None


def is_dropout(op: Op | None) -> bool:
    return op is not None and op.type.kind is Kind.DROPOUT


def op_of(owner: nn.Module, node: fx.Node) -> Op | None:
    """Returns a node's canonical op, or None unless every argument is understood."""
    try:
        return _read(owner, node)
    except _NotUnderstood:
        return None


def known_op(owner: nn.Module, node: fx.Node) -> Op:
    """Returns the op of a node that is known to have one."""
    return _read(owner, node)


def is_exact_gelu(owner: nn.Module, node: fx.Node) -> bool:
    op = op_of(owner, node)
    if op is None or op.type.name != "gelu":
        return False
    module = fetch(owner, str(node.target)) if node.op == "call_module" else None
    return bool(getattr(module, "approximate", node.kwargs.get("approximate", "none")) == "none")


def ops_of(gm: fx.GraphModule) -> dict[fx.Node, Op]:
    ops = {node: op_of(gm, node) for node in gm.graph.nodes}
    return {node: op for node, op in ops.items() if op is not None}
