"""Replaces each step of a plan by its int8 module."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq.capture.normalise import Op, normalise
from fxq.errors import CalibrationError
from fxq.nn import int8
from fxq.nn.facts import facts_of
from fxq.nn.graph_module import GraphModule, fetch
from fxq.nn.layers import ConvGeometry, FloatFormat, Int8Conv, Int8Layer, Int8Linear, LayerState
from fxq.observers.reading import weight_range
from fxq.ops.vocabulary import Kind
from fxq.ops.weights import least_scale_for_bias, quantize_weight
from fxq.passes.plan import Plan, Step, WeightPlan
from fxq.passes.planner import describe
from fxq.passes.rewrite import call_new_module, home_of, replace_chain


@dataclass
class Lowering:
    """The choices and the results that all of one model's graphs share."""

    engine: str
    debug: bool
    # For each float weight that went into an int8 layer: its graph, its plan and that layer.
    layers: list[tuple[GraphModule, WeightPlan, Int8Layer]] = field(default_factory=list)
    _weights: dict[int, Tensor] = field(default_factory=dict)

    def shared(self, source: Tensor, codes: Tensor) -> Tensor:
        """One tensor for all the calls of a shared layer, where their codes came out equal."""
        known = self._weights.setdefault(id(source), codes)
        return known if known.shape == codes.shape and torch.equal(known, codes) else codes


@dataclass(frozen=True)
class _Site:
    """One step, with its names resolved."""

    lowering: Lowering
    owner: GraphModule
    step: Step
    nodes: list[fx.Node]
    ops: list[Op]
    grids: list[Tensor]

    def grid(self, edge: int | None) -> Any:
        return None if edge is None else self.grids[edge].clone()

    @property
    def activation(self) -> str:
        last = self.ops[-1].type
        return last.name if last.kind is Kind.ACTIVATION else "none"


def _layer_state(site: _Site) -> LayerState:
    op, step, where = site.ops[0], site.step, describe(site.nodes[0])
    assert step.weight is not None
    weight, bias = op.weight(site.owner).float().cpu(), op.tensor(site.owner, "bias")
    bias = None if bias is None else bias.to("cpu", torch.float32, copy=True).contiguous()
    if not all(tensor.isfinite().all() for tensor in (weight, bias) if tensor is not None):
        raise CalibrationError(f"The weight or bias of {where} has NaN or infinite values.")
    input_grid, residual_grid = map(site.grid, [*step.inputs, None][:2])
    chosen = weight_range(step.weight.factory, weight, where)
    scale = chosen.scale
    if bias is not None and step.output is not None:
        scale = scale.maximum(least_scale_for_bias(bias, input_grid[0]))
    limits = {"pair_limit": step.weight.pair_limit, "per_channel": len(chosen.scale) > 1}
    codes, scale = quantize_weight(weight, scale, chosen.limit, **limits)
    codes = site.lowering.shared(fetch(site.owner, str(op.state["weight"])), codes)
    grids = (input_grid, residual_grid, site.grid(step.output), site.grid(step.inner))
    return LayerState(codes, scale, bias, *grids)


def _layer(site: _Site) -> nn.Module:
    op, lowering, result = site.ops[0], site.lowering, facts_of(site.nodes[-1]).tensor
    assert result is not None and site.step.weight is not None
    common = (_layer_state(site), site.activation, FloatFormat(result.dtype, result.dim_order))
    arguments = (*common, lowering.engine, lowering.debug)
    is_conv = op.type.kind is Kind.CONV
    layer = Int8Conv(ConvGeometry(**op.options), *arguments) if is_conv else Int8Linear(*arguments)
    lowering.layers.append((site.owner, site.step.weight, layer))
    return layer


def _add(site: _Site) -> nn.Module:
    a, b, output = map(site.grid, (*site.step.inputs, site.step.output))
    return int8.Int8Add(a, b, output, site.activation, site.lowering.debug)


def _activation(site: _Site) -> nn.Module:
    return int8.Int8Clamp(site.grid(site.step.output), site.activation)


def _max_pool(site: _Site) -> nn.Module:
    options, debug = dict(site.ops[0].options), site.lowering.debug
    if "output_size" in options:
        return int8.Int8AdaptiveMaxPool(options["output_size"], debug)
    return int8.Int8MaxPool(options, debug)


def _avg_pool(site: _Site) -> nn.Module:
    options, debug = dict(site.ops[0].options), site.lowering.debug
    source, output = site.grid(site.step.inputs[0]), site.grid(site.step.output)
    if "output_size" in options:
        return int8.Int8AdaptiveAvgPool(source, output, options["output_size"], debug)
    return int8.Int8AvgPool(source, output, options, debug)


_BUILDERS: dict[Kind, Callable[[_Site], nn.Module]] = {
    Kind.CONV: _layer,
    Kind.LINEAR: _layer,
    Kind.ADD: _add,
    Kind.ACTIVATION: _activation,
    Kind.MAX_POOL: _max_pool,
    Kind.AVG_POOL: _avg_pool,
}


def lower(graph_module: GraphModule, grids: list[Tensor], lowering: Lowering) -> None:
    plan: Plan = graph_module._fxq_plan
    graph, ops = graph_module.graph, normalise(graph_module)
    nodes = {node.name: node for node in graph.nodes}
    replaced: dict[fx.Node, fx.Node] = {}
    quantized: dict[int, fx.Node] = {}
    homes: dict[fx.Node, str] = {}

    def operand(value: fx.Node, edge: int | None, before: fx.Node) -> fx.Node:
        value = replaced.get(value, value)
        if edge is None or plan.edges[edge].value != value.name or not plan.edges[edge].readers:
            return value
        if edge not in quantized:
            module = int8.Quantize(grids[edge].clone(), lowering.debug)
            with graph.inserting_before(before):
                name = f"{value.name}_quantize"
                quantized[edge] = call_new_module(graph_module, name, module, (value,), value)
        return quantized[edge]

    for step in plan.steps:
        chain = [nodes[name] for name in step.nodes]
        site = _Site(lowering, graph_module, step, chain, [ops[node] for node in chain], grids)
        if site.ops[0].type.kind is Kind.SHAPE:
            # The op works on codes as it is, except that they may lie in another order in memory.
            chain[0].target = "reshape" if chain[0].target == "view" else chain[0].target
            continue
        values = [value for op in site.ops for value in op.inputs if value not in chain]
        args = tuple(
            operand(v, edge, chain[-1]) for v, edge in zip(values, step.inputs, strict=True)
        )
        module = _BUILDERS[site.ops[0].type.kind](site)
        node = replaced[chain[-1]] = replace_chain(graph_module, chain, module, args, at=chain[-1])
        if home := home_of(chain[0], site.ops[0].state.get("weight")):
            homes[node] = home
    graph_module.tidy(homes)
