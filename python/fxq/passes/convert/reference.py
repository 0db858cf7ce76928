"""The reference model: the QDQ lowering, with each quantize followed at once by its dequantize.

All values between them are floats, so the ops that have no weights stay as the user wrote them.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxq._torch import Function, parameters_of
from fxq.ir.metadata import describe, meta_of, set_meta
from fxq.ir.ops import nodes_in
from fxq.ir.weights import WeightUse
from fxq.nn.quantized.edges import Dequantize, Quantize
from fxq.nn.quantized.weight_only import WeightOnly
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.nn.reference import Bias, DequantizeWeight, RoundPerToken, RoundWeight, Smooth
from fxq.observers.reading import Mode
from fxq.ops.vocabulary import transposed_linear
from fxq.ops.weights import per_output
from fxq.passes.convert.builders import Lowering, Site, build_layer, float_format
from fxq.passes.convert.lower import Rewriter
from fxq.passes.convert.qdq import QdqLowering, activated, node_of
from fxq.passes.graph.canonicalize import as_function
from fxq.passes.graph.constants import drop_unread
from fxq.passes.graph.rewrite import read_attribute
from fxq.passes.plan.patterns import outside_reads
from fxq.paths import PRIVATE, fetch
from fxq.runtime.graph_module import GraphModule, used_paths
from fxq.runtime.state import state_of

REFERENCE_REASON = "a reference model has no form of it"


def _dequantize_weight(layer: WeightedLayer) -> DequantizeWeight:
    """Makes the module that gives a layer's weight, in the layout that the float op takes."""
    qdata, scale = layer.qdata(), per_output(layer.weight_scale, layer.qdata())
    if isinstance(layer, WeightOnly) and layer.is_packed:
        qdata, scale = layer.unpacked()
        qdata, scale = (
            t.flatten(1)[:, : layer.shape[1]] for t in (qdata, scale[..., None].expand_as(qdata))
        )
    if layer.transposed:
        scale = layer.as_stored_in_float(scale.expand(-1, qdata.size(1), *scale.shape[2:]))
    qdata = layer.as_stored_in_float(qdata.contiguous())
    return DequantizeWeight(qdata, scale.contiguous(), layer.weight_dtype)


class _ReferenceDialect(QdqLowering):
    """Lowers one step. Its modules are named after the step's nodes, as `state_dict`s have them."""

    def __init__(self, site: Site) -> None:
        super().__init__(site.owner)
        self.site, self.head = site, site.nodes[0]

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        return set_meta(
            super().create_node(*args, **kwargs), replace(meta_of(self.head), macs=0, values=())
        )

    def _rounded(self, y: Tensor, qparams: Tensor | None, like: fx.Node) -> Tensor:
        node_of(y).name, meta_of(node_of(y)).tensor = like.name, meta_of(like).tensor
        if qparams is None:
            return y
        y = self.call(f"{like.name}_quantize", Quantize(qparams, False), y)
        y = self.call(
            f"{node_of(y).name}_dequantize",
            Dequantize(qparams.clone(), float_format(like), False),
            y,
        )
        meta_of(node_of(y)).tensor = meta_of(like).tensor
        return y

    def read(self, x: Tensor, qparams: Tensor | None, by_layer: bool = False) -> Tensor:
        return x

    def write(
        self, y: Tensor, qparams: Tensor | None, activation: str, by_layer: bool = False
    ) -> Tensor:
        y = self._rounded(activated(y, activation), qparams, self.site.nodes[-1])
        meta_of(node_of(y)).values = meta_of(self.site.nodes[-1]).values
        return y

    def before_residual(self, layer: WeightedLayer, y: Tensor) -> Tensor:
        return self._rounded(y, layer.inner_grid, self.head)

    def read_per_token(self, layer: WeightedLayer, x: Tensor) -> Tensor:
        if layer.smoothing is not None:
            x = self.call(f"{node_of(x).name}_smooth", Smooth(layer.smoothing), x)
        if isinstance(layer, WeightOnly):
            return x
        return self.call(f"{node_of(x).name}_round_rows", RoundPerToken(layer.row_quant_max), x)

    def multiply(self, layer: WeightedLayer, function: Function, x: Tensor) -> Tensor:
        use, op, name = self.site.weight_use, self.site.ops[0], self.head.name
        weight = self.call(f"{name}_weight", _dequantize_weight(layer))
        is_tuned = (use.tuning and not use.fake_quantizer) or use.input_mean is not None
        if is_tuned and layer.bias is not None:
            bias: object = self.call(f"{name}_bias", Bias(layer.bias, layer.weight_dtype))
        else:
            scope = meta_of(self.head).scope
            bias = op.live_state.get("bias") or read_attribute(
                self.owner, op.state.get("bias"), scope
            )
        if layer.transposed and function is F.linear:
            function = self.as_node(transposed_linear)
        y = function(x, weight, self.proxy(bias) if isinstance(bias, fx.Node) else bias)
        node_of(y).name = name
        return y


class _ReferenceRewriter(Rewriter):
    def run(self) -> None:
        plan, arrived = self.plan, [arrival.edge for arrival in self.plan.arrivals]
        floats = {index: self.nodes[edge.value] for index, edge in enumerate(plan.edges)}
        for index in arrived:
            floats[index] = self.dequantize(
                floats[index], index, list(floats[index].users), floats[index]
            )
        entries = {
            index for step in plan.steps for index in step.edges() if plan.edges[index].readers
        }
        for index in sorted(entries):
            sources = (floats[i] for i in arrived if plan.edges[i].value == plan.edges[index].value)
            readers = [self.nodes[name] for name in plan.edges[index].readers]
            self._round(next(sources, floats[index]), index, readers)
        for step in plan.steps:
            self._lower(self.site(step))
        self.depart(sources_are_int8=False)
        self.finish()

    def _round(self, value: fx.Node, edge: int, readers: list[fx.Node]) -> None:
        if readers:
            self.dequantize(self.quantize(value, edge, min(readers)), edge, readers, value)

    def _lower(self, site: Site) -> None:
        step, op = site.step, site.ops[0]
        if step.weight and site.fixed_weights():
            layer, args = build_layer(
                site, [value for value, _ in outside_reads(site.nodes, site.ops, False)]
            )
            (dialect := _ReferenceDialect(site)).replace(
                site.nodes, partial(dialect.layer, layer), args
            )
            drop_unread(self.owner, [value for value in op.live_state.values() if value])
            if state_of(self.owner).rooms is not None:
                self.lowering.floats.taken_over(self.owner, step.weight, None, layer, 0)
                self._drop_folded(op.state.get("weight"))
            return
        if step.weight:
            self._round_computed_weight(site, step.weight)
        for index in (
            i for i in (step.inner, step.output) if i is not None and i not in step.inputs
        ):
            value = self.nodes[self.plan.edges[index].value]
            self._round(value, index, list(value.users))

    def _drop_folded(self, path: str | None) -> None:
        """The graph may go on reading the bias of a layer that a fold has added."""
        if path and PRIVATE in path.split("."):
            parameters = parameters_of(fetch(self.owner, layer := path.rpartition(".")[0]))
            del parameters["weight"]
            if f"{layer}.bias" not in used_paths(self.owner.graph):
                del parameters["bias"]

    def _round_computed_weight(self, site: Site, use: WeightUse) -> None:
        op, head = site.ops[0], as_function(self.owner, site.nodes[0], site.ops[0])
        self.nodes[head.name], (x, weight) = head, nodes_in(head.args[:2])
        if use.mode is Mode.DYNAMIC:
            head.update_arg(0, self.insert(RoundPerToken(use.row_quant_max), x, "round_rows", head))
        like = torch.ones(op.weight_shape(self.owner))
        rounder = RoundWeight(use, op.transposed_groups, like, describe(head))
        head.update_arg(1, self.insert(rounder, weight, "round", head))


def lower_to_reference(gm: GraphModule, all_qparams: list[Tensor], lowering: Lowering) -> None:
    _ReferenceRewriter(gm, all_qparams, lowering).run()
