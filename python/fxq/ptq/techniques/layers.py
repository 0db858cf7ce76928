"""The weights of a prepared model that the accuracy techniques can work on."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor, fx, nn

from fxq.capture.copying import check_is_whole
from fxq.formats.base import WeightFormat
from fxq.formats.tuning import Tuning, in_chunks
from fxq.ir.metadata import describe
from fxq.ir.ops import known_op
from fxq.ir.plan import Step
from fxq.ir.weights import Route, WeightUse
from fxq.locks import cached_property
from fxq.observers.reading import Mode
from fxq.ops.weight_calls import Role
from fxq.ops.weights import per_input
from fxq.passes.convert.weights import check_finite
from fxq.paths import fetch, layer_name
from fxq.runtime.graph_module import GraphModule, graphs_in
from fxq.runtime.state import plan_of, whole_plan


@dataclass(frozen=True)
class GraphSite:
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
    uses: list[WeightUse] = field(default_factory=list)
    sites: list[GraphSite] = field(default_factory=list)  # less those of embeddings
    expert: int | None = None  # which matrix of a stack it is
    fetched: Tensor | None = None  # the weight on the device, while the techniques work on it

    def part_of(self, stored: Tensor) -> Tensor:
        """This layer's view of the parameter or of a copy of it, with the outputs first."""
        weight = stored.detach() if self.expert is None else stored.detach()[self.expert]
        return weight.t() if self.inputs_first else weight

    @property
    def weight(self) -> Tensor:
        return self.part_of(self.stored) if self.fetched is None else self.fetched

    @property
    def use(self) -> WeightUse:
        return next(use for use in self.uses if not use.is_embedding)

    @property
    def is_low_bit(self) -> bool:
        return self.format.bits < 8

    @property
    def is_tied(self) -> bool:
        return any(use.is_embedding for use in self.uses)

    @property
    def inputs(self) -> int:
        """How many each output has."""
        return self.weight[0].numel()

    @property
    def static_sites(self) -> list[GraphSite]:
        return [s for s in self.sites if s.step.weight and s.step.weight.mode is Mode.STATIC]

    @cached_property
    def tuning(self) -> Tuning:
        if self.expert is not None:
            self.use.experts = self.use.experts or {}
            return self.use.experts.setdefault(self.expert, Tuning())
        tuning = self.use.tuning or Tuning()
        for use in self.uses:
            use.tuning = tuning
        return tuning

    @cached_property
    def has_own_scales(self) -> bool:
        """Whether no two outputs share a scale."""
        return len(self.weight) == 1 or self.format.is_per_channel(self.where)

    @property
    def format(self) -> WeightFormat:
        return self.uses[0].format

    def rounded(self) -> Tensor:
        """What its weight will stand for once it is converted."""
        weight, tuning = self.weight, replace(self.tuning.on(self.weight.device), gain=None)
        packed = self.format.quantize(weight, tuning, self.where, None)

        def of(at: slice) -> list[Tensor]:
            rows = self.format.dequantize(packed, tuple(weight.shape), at)
            if tuning.smoothing is not None:
                rows = rows * per_input(tuning.smoothing, weight, at)
            return [rows.to(weight.dtype)]

        return in_chunks(weight, of)[0]


def _uses(model: nn.Module) -> Iterator[Layer]:
    """A layer for each use in the weight table that the techniques can work on."""
    places: dict[WeightUse | None, tuple[GraphModule, Step, dict[str, fx.Node]]] = {}
    for _, graph in graphs_in(model):
        nodes = {node.name: node for node in graph.graph.nodes}
        places |= {step.weight: (graph, step, nodes) for step in plan_of(graph).steps}
    for weight, use in whole_plan(model).weights.uses():
        if (
            use.route is Route.GRAPH
            and use.path
            and not (use.role is Role.CONV and use.inputs_first)
        ):
            graph, step, nodes = places[use]
            op, last = (known_op(graph, nodes[step.nodes[i]]) for i in (0, -1))
            sites = [] if use.is_embedding else [GraphSite(graph, step, last.type.name)]
            stored, groups = fetch(graph, str(op.state["weight"])), op.options.get("groups", 1)
            yield Layer(
                describe(nodes[step.nodes[0]]), stored, use.inputs_first, groups, [use], sites
            )
        # Each call of a functional conv brings its own groups.
        elif use.route is Route.FUNCTIONAL and use.role is not Role.CONV:
            stored, where = fetch(model, weight.paths[0]), repr(layer_name(weight.paths[0]))
            for expert in range(len(stored)) if stored.dim() == 3 else [None]:
                yield Layer(where, stored, use.inputs_first, 1, [use], expert=expert)


def _rule(layer: Layer) -> tuple[object, ...]:
    return layer.inputs_first, layer.groups, layer.format, layer.expert


def layers_of(model: nn.Module) -> list[Layer]:
    known: dict[Tensor, list[Layer]] = defaultdict(list)
    for use in _uses(model):
        alike = next((layer for layer in known[use.stored] if _rule(layer) == _rule(use)), None)
        if alike:
            alike.uses += use.uses
            alike.sites += use.sites
        elif use.stored.numel():
            if not known[use.stored]:
                check_is_whole(use.stored)
                check_finite([use.stored], use.where)
            known[use.stored].append(use)
    layers = (layer for same_weight in known.values() for layer in same_weight)
    return [layer for layer in layers if not all(use.is_embedding for use in layer.uses)]
