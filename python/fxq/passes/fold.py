"""Folds batch norm into the conv or linear before it."""

from typing import Any

import torch
from torch import Tensor, nn

from fxq.capture.normalise import Op, normalise
from fxq.nn.facts import Facts, facts_of, set_facts
from fxq.nn.folded import LinearNorm
from fxq.nn.graph_module import GraphModule, fetch
from fxq.nn.guards import expect_rank
from fxq.ops.vocabulary import LAYER_KINDS, Kind
from fxq.passes.aliasing import data_readers
from fxq.passes.match import Match
from fxq.passes.rewrite import home_of, replace_chain


def _gain_and_shift(owner: nn.Module, norm: Op) -> tuple[Tensor, Tensor]:
    mean, variance, weight, bias = (norm.tensor(owner, name) for name in norm.type.state)
    assert mean is not None and variance is not None
    gain = (variance.double() + norm.options["eps"]).rsqrt() * (1 if weight is None else weight)
    return gain, (0 if bias is None else bias) - mean * gain


def _stock_layer(owner: nn.Module, op: Op, weight: Tensor, bias: Tensor | None) -> Any:
    """A new nn.Linear or nn.ConvNd that does what the node does, with other weights."""
    cls: Any = op.type.spellings[0]
    if op.type.kind is Kind.LINEAR:
        layer = cls(weight.size(1), len(weight), device="meta")
    else:
        options = dict(op.options)
        before, after = options["padding"][::2], options["padding"][1::2]
        options["padding"] = before if before == after else "same"
        inputs = weight.size(1) * options["groups"]
        layer = cls(inputs, len(weight), tuple(weight.shape[2:]), **options, device="meta")
    original = fetch(owner, str(op.state["weight"]))
    # The weight's strides decide the layout of a conv's output.
    layer.weight = nn.Parameter(torch.empty_like(original).copy_(weight), original.requires_grad)
    layer.bias = (
        None if bias is None else nn.Parameter(bias.to(original.dtype), original.requires_grad)
    )
    return layer


def _folded_layer(owner: nn.Module, layer: Op, norm: Op) -> Any:
    gain, shift = _gain_and_shift(owner, norm)
    weight, bias = layer.weight(owner), layer.tensor(owner, "bias")
    weight = weight * gain.reshape(-1, *[1] * (weight.dim() - 1))
    return _stock_layer(owner, layer, weight, shift if bias is None else shift + bias * gain)


def fold_matches(graph_module: GraphModule, matches: list[Match]) -> dict[str, tuple[str, Tensor]]:
    """Folds the norms that `matches` contain, and updates them.

    Returns, by node name, where each folded layer's weight came from and what it was multiplied by.
    """
    origins, homes, graph = {}, {}, graph_module.graph
    for match in matches:
        if match.position_of(Kind.NORM) is None:
            continue
        (head, _), (layer, norm) = match.nodes[:2], match.ops[:2]
        # Read from the node, since folding an earlier layer may have replaced the input.
        x = head.args[0] if head.args else head.kwargs["input"]
        if layer.type.kind is Kind.LINEAR:
            label = f"The input of '{facts_of(head).owner.module_path}'"
            with graph.inserting_before(head):
                set_facts(
                    graph.call_function(expect_rank, (x, 2, label)), Facts(facts_of(head).scope)
                )
        origins[head.name] = (
            str(layer.state["weight"]),
            _gain_and_shift(graph_module, norm)[0].float(),
        )
        folded = _folded_layer(graph_module, layer, norm)
        node = replace_chain(graph_module, match.nodes[:2], folded, (x,), at=head)
        homes[node] = home_of(head, layer.state["weight"])
        match.nodes[:2] = [node]
    graph_module.tidy({node: home for node, home in homes.items() if home})
    ops = normalise(graph_module)
    for match in matches:
        match.ops = [ops[node] for node in match.nodes]
    return origins


def fold_all_norms(graph_module: GraphModule) -> None:
    """Folds every norm that is a layer's only reader. It needs no example."""
    ops, homes = normalise(graph_module), {}
    for head, layer in ops.items():
        readers = data_readers(head, ops)
        norm = ops.get(readers[0]) if len(readers) == 1 else None
        if layer.type.kind not in LAYER_KINDS or norm is None or norm.type.kind is not Kind.NORM:
            continue
        weight, (gain, shift) = layer.weight(graph_module), _gain_and_shift(graph_module, norm)
        if len(gain) != len(weight):
            continue
        folded = _folded_layer(graph_module, layer, norm)
        if layer.type.kind is Kind.LINEAR:
            plain = _stock_layer(graph_module, layer, weight, layer.tensor(graph_module, "bias"))
            folded = LinearNorm(folded, plain, gain.to(weight.dtype), shift.to(weight.dtype))
        x = head.args[0] if head.args else head.kwargs["input"]
        node = replace_chain(graph_module, [head, *readers], folded, (x,), at=head)
        homes[node] = home_of(head, layer.state["weight"])
    graph_module.tidy({node: home for node, home in homes.items() if home})
