"""The weights of a prepared model that the accuracy passes can work on."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from fxq.capture.copying import check_is_whole
from fxq.capture.normalise import op_of
from fxq.nn.graph_module import GraphModule, fetch, graphs_in
from fxq.nn.weight_use import Role
from fxq.observers.reading import Mode, weight_range
from fxq.ops import nibbles
from fxq.ops.vocabulary import Kind
from fxq.ops.weights import as_pairs, least_scale_for_pairs, per_output, round_weight
from fxq.passes.plan import Step, WeightPlan
from fxq.passes.planner import describe
from fxq.passes.tuning import Steps, Tuning
from fxq.passes.weight_plans import layer_name
from fxq.passes.weights import check_finite


@dataclass(frozen=True)
class Site:
    """Where a graph uses a weight."""

    graph: GraphModule
    step: Step
    last_op: str


@dataclass(eq=False)
class Layer:
    """One weight, and all the plans that round it alike, as those of a tied embedding do."""

    where: str
    stored: Tensor
    inputs_first: bool
    groups: int
    plans: list[WeightPlan] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)  # less those of embeddings

    @property
    def weight(self) -> Tensor:
        """With its outputs first, where the model has it."""
        return self.stored.detach().t() if self.inputs_first else self.stored.detach()

    @property
    def plan(self) -> WeightPlan:
        return next(plan for plan in self.plans if not plan.is_embedding)

    @property
    def is_tied(self) -> bool:
        return any(plan.is_embedding for plan in self.plans)

    @property
    def inputs(self) -> int:
        """How many each output has."""
        return self.weight[0].numel()

    @property
    def static_sites(self) -> list[Site]:
        return [s for s in self.sites if s.step.weight and s.step.weight.mode is Mode.STATIC]

    @cached_property
    def tuning(self) -> Tuning:
        tuning = self.plan.tuning or Tuning()
        for plan in self.plans:
            plan.tuning = tuning
        return tuning

    @cached_property
    def has_own_scales(self) -> bool:
        """Whether no two outputs share a scale."""
        if self.plan.group_size or len(self.weight) == 1:
            return True
        return weight_range(self.plan.factory, torch.ones(2, 1), self.where).per_channel

    def plain_steps(self, rows: Tensor) -> Steps:
        """What convert would choose for these outputs."""
        if size := self.plan.group_size:
            return Steps(*nibbles.group_steps(nibbles.in_groups(rows, size)))
        chosen = weight_range(self.plan.factory, rows, self.where)
        scale = chosen.scale.expand(len(rows))
        if self.plan.pair_limit:
            scale = scale.maximum(least_scale_for_pairs(as_pairs(rows)))
        return Steps(
            scale if chosen.per_channel else scale.max().expand_as(scale), None, chosen.limit
        )

    def rounded(self, rows: Tensor, steps: Steps) -> Tensor:
        """What the nearest codes on these steps stand for."""
        if steps.zero_point is None:
            codes, scale = round_weight(rows, steps.scale, steps.limit, self.plan.pair_limit)
            return codes * per_output(scale, codes)
        groups = nibbles.in_groups(rows, self.plan.group_size)
        codes = nibbles.round_groups(groups, steps.scale, steps.zero_point)
        codes.sub_(steps.zero_point.unsqueeze(2)).mul_(steps.scale.float().unsqueeze(2))
        return codes.flatten(1)[:, : rows.size(1)]


def _uses(model: nn.Module) -> Iterator[Layer]:
    """A layer for each plan."""
    for _, graph in graphs_in(model):
        nodes = {node.name: node for node in graph.graph.nodes}
        for step in graph._fxq_plan.steps:
            op = op_of(graph, head := nodes[step.nodes[0]]) if step.weight else None
            if not (step.weight and op and op.state):
                continue
            if op.type.kind is Kind.CONV and op.type.transposed:
                continue
            last = op_of(graph, nodes[step.nodes[-1]]) or op
            sites = [] if step.weight.is_embedding else [Site(graph, step, last.type.name)]
            stored, groups = fetch(graph, str(op.state["weight"])), op.options.get("groups", 1)
            yield Layer(describe(head), stored, op.type.transposed, groups, [step.weight], sites)
    for loose in vars(model)["_fxq_model_plan"].loose:
        stored, where = fetch(model, loose.paths[0]), repr(layer_name(loose.paths[0]))
        # Each call of such a conv brings its own groups, and a stack has one plan for many layers.
        if loose.role is not Role.CONV and stored.dim() == 2:
            yield Layer(where, stored, loose.inputs_first, 1, [loose.plan])


def _rule(layer: Layer) -> tuple[object, ...]:
    plan = layer.plans[0]
    return layer.inputs_first, layer.groups, plan.pair_limit, plan.group_size, plan.factory


def layers_of(model: nn.Module) -> list[Layer]:
    known: dict[Tensor, list[Layer]] = defaultdict(list)
    for use in _uses(model):
        alike = next((layer for layer in known[use.stored] if _rule(layer) == _rule(use)), None)
        if alike:
            alike.plans += use.plans
            alike.sites += use.sites
        elif use.stored.numel():
            check_is_whole(use.stored)
            check_finite([use.stored], use.where)
            known[use.stored].append(use)
    layers = (layer for same_weight in known.values() for layer in same_weight)
    return [layer for layer in layers if not all(plan.is_embedding for plan in layer.plans)]
