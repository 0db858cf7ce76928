"""Makes one call of the linear layers that read one input, such as query, key and value.

They then round that input once, and weight-only ones share one parallel region.
"""

from typing import Any, NamedTuple

import torch

from fxq.executor.patterns import Rewriter, aten
from fxq.executor.trace import Node

_ours, _fxq = torch.ops.fxq_private, torch.ops.fxq


class _Member(NamedTuple):
    x: Node
    op: Any  # that takes several such layers
    options: tuple[object, ...]  # which they must have in common
    tensors: tuple[Node | None, ...]
    sizes: tuple[int, ...] = ()
    absorbed: Node | None = None


def _weight_only(rewriter: Rewriter, node: Node) -> _Member:
    if node.op is _fxq.weight_only_8.default:
        (x, weight, scale, bias, _), zero_point, sizes = node.args, None, (0, 0, 0)
    else:
        x, weight, scale, zero_point, shape, group_size, bias, _ = node.args
        sizes = (*shape, group_size)
    absorbed = smoothing = None
    if x.op is aten.mul.Tensor and rewriter.is_private(node, {x}):
        rows, factors = x.args
        is_vector = (factors.op, factors.rank, factors.dtype) == ("input", 1, torch.float32)
        if is_vector and rows.rank and rows.dtype.is_floating_point and x.dtype == torch.float32:
            absorbed, x, smoothing = x, rows, factors
    tensors = weight, scale, zero_point, bias, smoothing
    return _Member(x, _ours.weight_only_many.default, (), tensors, sizes, absorbed)


def _member(rewriter: Rewriter, node: Node) -> _Member | None:
    """A layer can move up to its sibling if all its tensors are there from the start."""
    is_linear = node.op in (
        _fxq.dynamic_linear.default,
        _fxq.weight_only_8.default,
        _fxq.weight_only_4.default,
    )
    if not is_linear or any(each.op != "input" for each in node.operands()[1:]):
        return None
    if node.op is not _fxq.dynamic_linear.default:
        return _weight_only(rewriter, node) if node.args[-1] == "none" else None
    x, weight, scale, bias, activation, engine, quant_max, smoothing = node.args
    member = _Member(
        x, _ours.dynamic_many.default, (engine, quant_max), (weight, scale, bias, smoothing)
    )
    return member if activation == "none" else None


def merge_siblings(rewriter: Rewriter) -> None:
    trace, families = rewriter.trace, dict[object, dict[Node, _Member]]()
    for node in trace.nodes:
        if member := _member(rewriter, node):
            families.setdefault((*member[:3], rewriter.epochs[node]), {})[node] = member
    before: dict[Node, list[Node]] = {}
    for family in families.values():
        first, members = next(iter(family)), list(family.values())
        if len(family) == 1 and not members[0].absorbed:
            continue
        tensors = Node("optional_tensors", tuple(t for member in members for t in member.tensors))
        sizes = [size for member in members for size in member.sizes]
        call = Node(members[0].op, (members[0].x, tensors, *(members[0].options or [sizes])))
        before[first] = [tensors, call]
        for index, node in enumerate(family):
            node.op, node.args = "item", (call, index)
        rewriter.gone.update(member.absorbed for member in members if member.absorbed)
    kept = (node for node in trace.nodes if node not in rewriter.gone)
    trace.nodes = [each for node in kept for each in (*before.get(node, ()), node)]
