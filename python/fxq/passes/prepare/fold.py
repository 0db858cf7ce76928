"""Folds batch norm into the conv or linear before it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq.ir.input_guards import expect_rank
from fxq.ir.metadata import meta_of
from fxq.ir.ops import Op, known_op, op_of, ops_of
from fxq.nn.folded import LinearNorm
from fxq.ops.vocabulary import LAYER_KINDS, Kind
from fxq.ops.weights import per_output
from fxq.passes.graph.aliasing import data_readers
from fxq.passes.graph.canonicalize import float_padding
from fxq.passes.graph.match import Chain, Fusion, fuse
from fxq.passes.graph.rewrite import add_guard, first_argument, home_of, replace_chain
from fxq.paths import fetch
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import plan_of, state_of


def _on_cpu(tensor: Tensor | None) -> Tensor | None:
    """Moves a tensor to the CPU, since folding is done in float64, which not every device has."""
    return None if tensor is None else tensor.cpu()


def gain_and_shift(owner: nn.Module, norm: Op) -> tuple[Tensor, Tensor]:
    mean, variance, weight, bias = (_on_cpu(norm.tensor(owner, name)) for name in norm.type.state)
    assert mean is not None and variance is not None
    gain = (variance.double() + norm.options["eps"]).rsqrt() * (1 if weight is None else weight)
    return gain, (0 if bias is None else bias) - mean * gain


def _stock_layer(owner: nn.Module, op: Op, weight: Tensor, bias: Tensor | None) -> Any:
    """A new layer of torch's that does what the op does, with other weights."""
    cls: Any = op.type.spellings[0]
    if op.type.kind is Kind.LINEAR:
        layer = cls(weight.size(1), len(weight), device="meta")
    else:
        options = {**op.options, "padding": float_padding(op)}
        inputs = weight.size(1) * options["groups"]
        layer = cls(inputs, len(weight), tuple(weight.shape[2:]), **options, device="meta")
    original = fetch(owner, str(op.state["weight"]))
    trains = original.requires_grad
    # The weight's strides decide the layout of a conv's output.
    layer.weight = nn.Parameter(
        torch.empty_like(original).copy_(op.swapped(weight).to(original.dtype)), trains
    )
    layer.bias = (
        None if bias is None else nn.Parameter(bias.to(original.dtype).to(original.device), trains)
    )
    return layer


def _folded_layer(owner: nn.Module, layer: Op, norm: Op) -> Any:
    gain, shift = gain_and_shift(owner, norm)
    weight, bias = layer.weight(owner).cpu(), _on_cpu(layer.tensor(owner, "bias"))
    shift = shift if bias is None else shift + bias * gain
    return _stock_layer(owner, layer, weight * per_output(gain, weight), shift)


def note_fold(gm: GraphModule, node: fx.Node, norm: Op) -> None:
    if outline := state_of(gm).outline:
        outline.norms[str(node.target)] = str(norm.state["running_mean"]).rpartition(".")[0]


def fold_planned_norms(gm: GraphModule) -> None:
    """Folds the norms that the plan's steps contain, and takes them out of the plan."""
    plan = plan_of(gm)
    graph = gm.graph
    nodes, homes, renamed = {node.name: node for node in graph.nodes}, {}, {}
    for step in plan.steps:
        chain = [nodes[name] for name in step.nodes[:2]]
        norm = op_of(gm, chain[1]) if step.weight and chain[1:] else None
        if not (step.weight and norm and norm.type.kind is Kind.NORM):
            continue
        head, layer = chain[0], known_op(gm, chain[0])
        x, meta = first_argument(head), meta_of(head)
        if layer.type.kind is Kind.LINEAR:
            label = f"The input of '{meta.owner.module_path}'"
            with graph.inserting_before(head):
                add_guard(graph, expect_rank, (x, 2, label), meta.scope)
        step.weight.gain = gain_and_shift(gm, norm)[0].float()
        node = replace_chain(gm, chain, _folded_layer(gm, layer, norm), (x,), at=head)
        note_fold(gm, node, norm)
        homes[node] = home_of(head, layer.state["weight"])
        renamed[step.nodes.pop(1)] = head.name
    for edge in plan.edges:
        edge.value = renamed.get(edge.value, edge.value)
    gm.tidy({node: home for node, home in homes.items() if home})


def fold_all_norms(gm: GraphModule) -> None:
    """Folds every norm that is a layer's only reader. It needs no example."""
    ops, homes = ops_of(gm), {}

    def fits(owner: GraphModule, chain: Chain) -> bool:
        layer, norm = (ops[node] for node in chain)
        return layer.can_fold_a_norm and len(gain_and_shift(owner, norm)[0]) == len(
            layer.weight(owner)
        )

    def fold(owner: GraphModule, chain: Chain) -> None:
        head, layer, norm = chain[0], *(ops[node] for node in chain)
        folded, weight = _folded_layer(owner, layer, norm), layer.weight(owner)
        if layer.type.kind is Kind.LINEAR:
            plain = _stock_layer(owner, layer, weight, layer.tensor(owner, "bias"))
            parts = (t.to(weight.dtype).to(weight.device) for t in gain_and_shift(owner, norm))
            folded = LinearNorm(folded, plain, *parts)
        node = replace_chain(owner, chain, folded, (first_argument(head),), at=head)
        homes[node] = home_of(head, layer.state["weight"])

    fuse(gm, [Fusion([LAYER_KINDS, [Kind.NORM]], fits, fold)], partial(data_readers, ops=ops))
    gm.tidy({node: home for node, home in homes.items() if home})
