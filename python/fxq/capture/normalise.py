"""One record for each node that fxq understands, however the user spelled it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq.capture.refusal import has_hooks
from fxq.nn.facts import Effect, facts_of
from fxq.nn.graph_module import fetch
from fxq.nn.guards import expect_rank, expect_tensor
from fxq.ops.vocabulary import BY_NAME, REQUIRED, Kind, OpType, op_type_of

_PER_AXIS = ("kernel_size", "stride", "padding", "dilation", "output_size")
# Options with only one value that the int8 ops can honour.
_ONLY = {"alpha": 1, "return_indices": False, "training": False}


@dataclass(frozen=True)
class Op:
    type: OpType
    inputs: tuple[fx.Node, ...]  # the tensors that it computes on
    state: Mapping[str, str | None]  # where its weights are, from the graph's module
    options: Mapping[str, Any]  # constants, with one entry for each axis where that applies

    def tensor(self, owner: nn.Module, name: str) -> Tensor | None:
        path = self.state[name]
        return None if path is None else fetch(owner, path).detach()

    def weight(self, owner: nn.Module) -> Tensor:
        return fetch(owner, str(self.state["weight"])).detach()


class _NotUnderstood(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotUnderstood


def _bind(defaults: Mapping[str, Any], node: fx.Node) -> dict[str, Any]:
    _require(len(node.args) <= len(defaults) and node.kwargs.keys() <= defaults.keys())
    values = {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}
    _require(all(value is not REQUIRED for value in values.values()))
    return values


def _state_path(value: Any) -> str | None:
    _require(value is None or (isinstance(value, fx.Node) and value.op == "get_attr"))
    return None if value is None else str(value.target)


def _from_function(op: OpType, node: fx.Node) -> Op:
    values = _bind({**dict.fromkeys(op.inputs, REQUIRED), **op.state, **op.options}, node)
    state = {name: _state_path(values[name]) for name in op.state}
    options = {name: values[name] for name in op.options}
    fx.map_arg(tuple(options.values()), lambda _: _require(False))
    return Op(op, tuple(values[name] for name in op.inputs), state, options)


def _from_module(op: OpType, node: fx.Node, module: nn.Module) -> Op:
    values = _bind(dict.fromkeys(op.inputs, REQUIRED), node)
    present = [name for name in op.state if getattr(module, name) is not None]
    state = {name: f"{node.target}.{name}" if name in present else None for name in op.state}
    options = {name: getattr(module, name, default) for name, default in op.options.items()}
    return Op(op, tuple(values.values()), state, options)


def _per_axis(value: Any, rank: int) -> list[int]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    _require(len(values) in (1, rank))
    # Only an adaptive pool's size can be None.
    return [-1 if v is None else int(v) for v in values * (rank // len(values))]


def _conv_padding(padding: Any, kernel: tuple[int, ...], dilation: list[int]) -> list[int]:
    """Before and after each axis in turn. "same" puts an odd pixel after."""
    if padding == "same":
        totals = [step * (size - 1) for size, step in zip(kernel, dilation, strict=True)]
        return [amount for total in totals for amount in (total // 2, total - total // 2)]
    amounts = _per_axis(0 if padding == "valid" else padding, len(kernel))
    return [amount for amount in amounts for _ in range(2)]


def _canonical(op: Op, owner: nn.Module) -> Op:
    options = dict(op.options)
    _require(all(isinstance(value, fx.Node) for value in op.inputs))
    _require(all(op.state[name] for name, default in op.type.state.items() if default is REQUIRED))
    _require(all(options.get(name, only) == only for name, only in _ONLY.items()))
    if "kernel_size" in options and not options["stride"]:
        options["stride"] = options["kernel_size"]
    for name in _PER_AXIS:
        if name in options and (name, op.type.kind) != ("padding", Kind.CONV):
            options[name] = _per_axis(options[name], op.type.rank)
    if op.type.kind in (Kind.CONV, Kind.LINEAR):
        weight, bias = op.weight(owner), op.tensor(owner, "bias")
        _require(
            weight.dim() == op.type.rank + 2 and weight.numel() and weight.layout == torch.strided
        )
        _require(weight.is_floating_point() and (bias is None or bias.shape == weight.shape[:1]))
    if op.type.kind is Kind.CONV:
        options["padding"] = _conv_padding(
            options["padding"], weight.shape[2:], options["dilation"]
        )
    return Op(op.type, op.inputs, op.state, options)


def _first_input_only(op: OpType, node: fx.Node) -> Op:
    """The other arguments of these ops are sizes, and the node is kept as it is spelled."""
    rest = (*node.args[1:], *node.kwargs.values())
    _require(node.args and isinstance(node.args[0], fx.Node))
    _require(not any(isinstance(value, torch.dtype) for value in rest))
    return Op(op, (node.args[0],), {}, {})  # type: ignore[arg-type]


def _read(owner: nn.Module, node: fx.Node) -> Op:
    _require(node.op.startswith("call_") and facts_of(node).effect is not Effect.UNKNOWN)
    module = fetch(owner, str(node.target)) if node.op == "call_module" else None
    _require(module is None or not (has_hooks(module) or "forward" in vars(module)))
    reads_sizes = node.target is getattr and node.args[1] in ("shape", "ndim", "device")
    if reads_sizes or (node.target in (expect_rank, expect_tensor) and not node.users):
        return _first_input_only(BY_NAME["size"], node)
    op = op_type_of(node.target if module is None else type(module))
    if op is None:
        raise _NotUnderstood
    if op.kind in (Kind.SHAPE, Kind.METADATA):
        return _first_input_only(op, node)
    return _canonical(
        _from_function(op, node) if module is None else _from_module(op, node, module), owner
    )


def op_of(owner: nn.Module, node: fx.Node) -> Op | None:
    """None unless every argument of the node is understood."""
    try:
        return _read(owner, node)
    except _NotUnderstood:
        return None


def normalise(graph_module: fx.GraphModule) -> dict[fx.Node, Op]:
    ops = {node: op_of(graph_module, node) for node in graph_module.graph.nodes}
    return {node: op for node, op in ops.items() if op is not None}
