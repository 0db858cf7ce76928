"""Makes the int8 module for one step of a plan."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq._torch import Args
from fxq.formats.base import Packed
from fxq.ir.metadata import describe, meta_of
from fxq.ir.ops import Op, is_padded_same, nodes_in
from fxq.ir.plan import Step
from fxq.ir.weights import WeightUse
from fxq.nn.quantized.base import FloatFormat
from fxq.nn.quantized.bounds import bounds_for
from fxq.nn.quantized.elementwise import (
    Int8Add,
    Int8Cat,
    Int8Clamp,
    Int8Gate,
    Int8Lookup,
    Int8Mul,
    Int8Pad,
)
from fxq.nn.quantized.layers import (
    ConvGeometry,
    Int8Conv,
    Int8Layer,
    Int8Linear,
    LayerState,
    LiveWeights,
)
from fxq.nn.quantized.resampling import (
    Int8AdaptiveAvgPool,
    Int8AdaptiveMaxPool,
    Int8AvgPool,
    Int8MaxPool,
    Int8Mean,
    Int8Upsample,
)
from fxq.nn.quantized.weight_only import WeightOnlyEmbedding, WeightOnlyLinear
from fxq.nn.quantized.weighted import QuantizedWeight, WeightedLayer
from fxq.observers.reading import Mode
from fxq.ops.definitions import input_scales
from fxq.ops.vocabulary import Kind
from fxq.passes.convert.free import FloatWeights
from fxq.passes.convert.weights import StoredWeights, rounded_weights
from fxq.passes.graph.constants import constant_value, evaluate
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import plan_of


@dataclass
class Lowering:
    """The choices and the results that all of one model's graphs share."""

    engine: str
    debug: bool
    check_ranges: bool = False
    floats: FloatWeights = field(init=False)
    stored: StoredWeights = field(default_factory=StoredWeights)


@dataclass(frozen=True)
class Site:
    """One step, with its names resolved."""

    lowering: Lowering
    owner: GraphModule
    step: Step
    nodes: list[fx.Node]
    ops: list[Op]
    all_qparams: list[Tensor]

    def qparams(self, edge: int | None) -> Any:
        return None if edge is None else self.all_qparams[edge].clone()

    @property
    def activation(self) -> str:
        last = self.ops[-1].type
        return last.name if last.kind in (Kind.ACTIVATION, Kind.POINTWISE) else "none"

    @property
    def weight_use(self) -> WeightUse:
        assert self.step.weight is not None
        return self.step.weight

    def residual_bounds(self) -> Tensor | None:
        """Bounds a float residual whose sum is rounded: the sum less the layer's own output."""
        step, edges = self.step, plan_of(self.owner).edges
        if step.inner is None or step.output is None or step.inputs[1] is not None:
            return None
        total, own = edges[step.output].seen, edges[step.inner].seen
        if not (self.lowering.check_ranges and total and own):
            return None
        # Past an end that the activation clamps, any residual gives the right result.
        low = total[0] - own[1] if self.activation == "none" else -math.inf
        return bounds_for(low, math.inf if self.activation == "relu6" else total[1] - own[0])

    def fixed_weights(self) -> tuple[Tensor, Tensor | None] | None:
        """The layer's weight, outputs first, and its bias. None if they change between calls."""
        op = self.ops[0]
        if op.state:
            return op.weight(self.owner), op.tensor(self.owner, "bias")
        nodes = op.live_state.values()
        weight, bias = (constant_value(self.owner, node) if node else None for node in nodes)
        if weight is None or (bias is None and op.live_state["bias"] is not None):
            return None
        weight = op.swapped(weight)
        return weight, None if bias is None else bias.expand(len(weight))

    def rounded(self, weight: Tensor, bias: Tensor | None) -> QuantizedWeight:
        use, step, lowering = self.weight_use, self.step, self.lowering
        input_scale = None
        if step.output is not None:
            input_scale = input_scales(self.qparams(step.inputs[0]), len(weight))
        rounded = rounded_weights(weight, bias, use, describe(self.nodes[0]), input_scale)
        return lowering.stored.of(weight, rounded)


def float_format(node: fx.Node) -> FloatFormat:
    tensor = meta_of(node).tensor
    assert tensor is not None
    return FloatFormat(tensor.dtype, tensor.dim_order)


# A builder takes the site and the 8-bit operands, and returns a module and what to call it with.
Built = tuple[nn.Module, tuple[object, ...]]


def linear_layer(
    weights: QuantizedWeight,
    use: WeightUse,
    lowering: Lowering,
    result: FloatFormat,
    transposed: bool = False,
    activation: str = "none",
    all_qparams: Sequence[Tensor | None] = (),
) -> WeightedLayer:
    if use.mode is Mode.WEIGHT_ONLY:
        return WeightOnlyLinear(weights, transposed, activation, result, lowering.debug)
    common = (
        LayerState(weights, *all_qparams),
        activation,
        result,
        lowering.engine,
        lowering.debug,
    )
    return Int8Linear(use.row_quant_max, transposed, *common)


def _embedding(site: Site, operands: list[fx.Node]) -> Built:
    op = site.ops[0]
    weights = site.rounded(op.weight(site.owner), None)
    return WeightOnlyEmbedding(weights, op.options["padding_idx"], site.lowering.debug), (
        *operands,
    )


def _hollow(site: Site) -> QuantizedWeight:
    """A layer with live weights holds none, but keeps their sizes for its attributes."""
    op = site.ops[0]
    shape = op.swapped(torch.empty(op.weight_shape(site.owner), device="meta")).shape
    qdata = torch.zeros((), dtype=torch.int8).expand(shape)
    return QuantizedWeight(
        site.weight_use.format, torch.float32, tuple(shape), Packed(qdata, torch.empty(0))
    )


def build_layer(site: Site, operands: list[fx.Node]) -> tuple[Any, Args]:
    op, step, use, fixed = site.ops[0], site.step, site.weight_use, site.fixed_weights()
    weights = site.rounded(*fixed) if fixed else _hollow(site)
    all_qparams = list(map(site.qparams, (*[*step.inputs, None][:2], step.output, step.inner)))
    all_qparams.append(site.residual_bounds())
    result, lowering, activation = float_format(site.nodes[-1]), site.lowering, site.activation
    options, args = dict(op.options), tuple[object, ...](operands)
    if nodes_in(options.get("output_padding")):
        args = (*args, None, options["output_padding"])
        options["output_padding"] = [0] * op.type.rank
    layer: Any
    if op.type.kind is Kind.CONV:
        common = (
            LayerState(weights, *all_qparams),
            activation,
            result,
            lowering.engine,
            lowering.debug,
        )
        layer = Int8Conv(ConvGeometry(**options), *common)
    else:
        layer = linear_layer(
            weights, use, lowering, result, op.type.transposed, activation, all_qparams
        )
    if isinstance(layer, Int8Layer):
        layer.falls_back = not plan_of(site.owner).has_ports
    if fixed:
        return layer, args
    layer.weight_int8 = torch.zeros([options.get("groups", 1), 1], dtype=torch.int8)
    chosen = use.int8_format.observe(torch.ones(2, 1), describe(site.nodes[0]))
    live = LiveWeights(
        layer,
        chosen.limit,
        use.int8_format.pair_limit,
        chosen.per_channel,
        is_padded_same(site.nodes[0]),
    )
    # Read from the node as it is now: lowering may have replaced what computes them.
    head = site.nodes[0]
    given = {**dict(zip(("input", "weight", "bias"), head.args, strict=False)), **head.kwargs}
    return live, (given["weight"], given.get("bias"), *args)


def _table(site: Site, operands: list[fx.Node]) -> Built:
    (source,) = {value for node in site.nodes for value in node.all_input_nodes} - set(site.nodes)
    all_qparams = site.qparams(site.step.inputs[0]), site.qparams(site.step.output)

    def function(x: Tensor) -> Tensor:
        return evaluate(site.owner, site.nodes, {source: x})

    return Int8Lookup(function, *all_qparams, site.lowering.debug), (*operands,)


def _binary(site: Site, operands: list[fx.Node]) -> Built:
    cls = Int8Add if site.ops[0].type.kind is Kind.ADD else Int8Mul
    a, b, output = map(site.qparams, (*site.step.inputs, site.step.output))
    if a is None or b is None:
        gate = Int8Gate(b if a is None else a, output, site.activation, site.lowering.debug)
        return gate, (*operands[:: -1 if a is None else 1],)
    return cls(a, b, output, site.activation, site.lowering.debug), (*operands,)


def _cat(site: Site, operands: list[fx.Node]) -> Built:
    all_qparams = [site.qparams(edge) for edge in site.step.inputs], site.qparams(site.step.output)
    return Int8Cat(*all_qparams, site.ops[0].options["dim"], site.lowering.debug), (operands,)


def _activation(site: Site, operands: list[fx.Node]) -> Built:
    return Int8Clamp(site.qparams(site.step.output), site.activation), (*operands,)


def _pad(site: Site, operands: list[fx.Node]) -> Built | None:
    options = site.ops[0].options
    if options["mode"] != "constant":
        return None
    return Int8Pad(site.qparams(site.step.output)), (*operands, options["padding"])


def _upsample(site: Site, operands: list[fx.Node]) -> Built | None:
    options, tensor = dict(site.ops[0].options), meta_of(site.nodes[0]).tensor
    if options["mode"].startswith("nearest") or tensor is None:
        return None
    rank, size = len(tensor.shape) - 2, options["size"]
    module = Int8Upsample(options, rank, site.lowering.debug)
    return module, (*operands, [size] * rank if isinstance(size, int) else size)


def _max_pool(site: Site, operands: list[fx.Node]) -> Built:
    options, debug = dict(site.ops[0].options), site.lowering.debug
    if "output_size" in options:
        return Int8AdaptiveMaxPool(options["output_size"], debug), (*operands,)
    return Int8MaxPool(options, debug), (*operands,)


def _average(site: Site, operands: list[fx.Node]) -> Built:
    options, debug = dict(site.ops[0].options), site.lowering.debug
    all_qparams = site.qparams(site.step.inputs[0]), site.qparams(site.step.output)
    if "output_size" in options:
        return Int8AdaptiveAvgPool(*all_qparams, options["output_size"], debug), (*operands,)
    if "dim" in options:
        dims = [options["dim"]] if isinstance(options["dim"], int) else list(options["dim"])
        return Int8Mean(*all_qparams, dims, options["keepdim"], debug), (*operands,)
    return Int8AvgPool(*all_qparams, options, debug), (*operands,)


_BUILDERS: dict[Kind, Callable[[Site, list[fx.Node]], Built | None]] = {
    Kind.CONV: build_layer,
    Kind.LINEAR: build_layer,
    Kind.EMBEDDING: _embedding,
    Kind.ADD: _binary,
    Kind.MUL: _binary,
    Kind.CAT: _cat,
    Kind.ACTIVATION: _activation,
    Kind.PAD: _pad,
    Kind.UPSAMPLE: _upsample,
    Kind.MAX_POOL: _max_pool,
    Kind.AVG_POOL: _average,
    **dict.fromkeys((Kind.SHAPE, Kind.DROPOUT), lambda *_: None),
}


def build(site: Site, operands: list[fx.Node]) -> Built | None:
    """Builds a step's module. None for an op that only moves values, and so works on uint8."""
    builder = _table if site.step.is_table else _BUILDERS[site.ops[0].type.kind]
    return builder(site, operands)
