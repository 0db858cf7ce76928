"""The reference form: float ops, with each 8-bit edge as a quantize and a dequantize."""

import torch
from torch import Tensor, fx

from fxq.capture.normalise import nodes_in
from fxq.nn.quantized.weighted import QuantizedWeight
from fxq.nn.reference import Bias, DequantizeWeight, RoundRows, RoundWeight, Smooth
from fxq.observers.reading import Mode
from fxq.ops.weights import per_output
from fxq.passes.builders import Lowering, Site
from fxq.passes.constants import drop_unread
from fxq.passes.lower import Rewriter
from fxq.passes.planner import describe
from fxq.passes.respell import as_function
from fxq.passes.rewrite import call_new_module
from fxq.runtime.graph_module import GraphModule

REFERENCE_REASON = "a reference model has no form of it"


def _codes_and_scales(weights: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """Whose product is the weight."""
    qdata, scale = weights.format.unpack(weights.packed, weights.shape[0])
    if not weights.format.group_size:
        return qdata.view(weights.shape), per_output(scale, weights.packed.qdata)
    scales, inputs = scale.unsqueeze(2).expand_as(qdata), weights.shape[1]
    return qdata.flatten(1)[:, :inputs].contiguous(), scales.flatten(1)[:, :inputs]


class _ReferenceRewriter(Rewriter):
    def run(self) -> None:
        arrived = {arrival.edge for arrival in self.plan.arrivals}
        departing = {
            departure.target
            for departure in self.plan.departures
            if departure.source != departure.target
        }
        used = {edge for step in self.plan.steps for edge in step.edges()}
        used |= {*arrived, *(departure.target for departure in self.plan.departures)}
        pending = [
            (i, e, self.nodes[e.value])
            for i, e in enumerate(self.plan.edges)
            if i in used - departing
        ]
        # Arrivals first: a float edge may start from the value that one of them dequantizes.
        for index, edge, value in sorted(pending, key=lambda item: item[0] not in arrived):
            readers = [self.nodes[name] for name in edge.readers] or list(value.users)
            if index not in arrived and readers:
                value = self._as_read_by(readers[0], value)
                self.dequantize(self.quantize(value, index, min(readers)), index, readers, value)
            else:
                self.dequantize(value, index, readers, value)
        for step in self.plan.steps:
            if step.weight:
                self._round_layer(self.site(step))
        self.depart(sources_are_int8=False)
        self.finish()

    @staticmethod
    def _as_read_by(reader: fx.Node, value: fx.Node) -> fx.Node:
        inputs = reader.all_input_nodes
        return value if value in inputs else next(n for n in inputs if value in n.all_input_nodes)

    def _round_layer(self, site: Site) -> None:
        op, plan, fixed = site.ops[0], site.weight_plan, site.fixed_weights()
        head = as_function(self.owner, site.nodes[0], op)
        x, weight = nodes_in(head.args[:2])
        smoothing = plan.tuning.smoothing if plan.tuning else None
        if plan.mode is not Mode.STATIC and smoothing is not None:
            head.update_arg(0, x := self.insert(Smooth(smoothing), x, "smooth", head))
        if plan.mode is Mode.DYNAMIC:
            head.update_arg(0, self.insert(RoundRows(plan.row_quant_max), x, "round_rows", head))
        if not fixed:
            groups = op.transposed_groups
            like = torch.ones(op.weight_shape(self.owner))
            rounder = RoundWeight(plan.int8_format, groups, like, describe(head))
            head.update_arg(1, self.insert(rounder, weight, "round", head))
            return
        rounded = site.rounded(*fixed)
        codes, scales = _codes_and_scales(rounded)
        if op.type.transposed:
            scales = op.swapped(scales.expand(-1, codes.size(1), *scales.shape[2:]))
        module = DequantizeWeight(op.swapped(codes), scales.contiguous(), fixed[0].dtype)
        is_tuned = (plan.tuning and not plan.fake_quantizer) or plan.input_mean is not None
        with self.owner.graph.inserting_before(head):
            head.update_arg(
                1, call_new_module(self.owner, f"{head.name}_weight", module, (), weight)
            )
            if rounded.bias is not None and is_tuned:
                bias = Bias(rounded.bias, rounded.dtype)
                head.update_arg(
                    2, call_new_module(self.owner, f"{head.name}_bias", bias, (), weight)
                )
        drop_unread(self.owner, [weight])


def lower_to_reference(graph_module: GraphModule, grids: list[Tensor], lowering: Lowering) -> None:
    _ReferenceRewriter(graph_module, grids, lowering).run()
