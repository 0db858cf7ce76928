"""SmoothQuant and cross-layer equalization: rescales channels, and divides the weights to match.

Where the value is float, that costs a multiplication (SmoothQuant, Xiao et al. 2023). Where one
int8 layer writes it, that layer's scales take the factors at no cost (cross-layer equalization,
Nagel et al. 2019). Either way, several strengths are tried, and the error of each is measured.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fxq.ir.plan import Edge, Plan
from fxq.locks import cached_property
from fxq.observers.reading import Mode
from fxq.observers.scaled import Scaled
from fxq.ops import definitions
from fxq.ops.weights import SMALLEST_SCALE, per_input
from fxq.ptq.calibration import observer_slots
from fxq.ptq.techniques.layers import GraphSite, Layer
from fxq.ptq.techniques.statistics import Statistics, with_silence_filled
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import plan_of

_STRENGTHS = (0.4, 0.55, 0.7, 0.85)  # of the inputs' peaks, against the weights'
_WEIGHT_ONLY_STRENGTHS = (0.2, 0.35, 0.5, 0.65)  # of the inputs' RMS over the weights'
_LEAST_ROWS, _MOST_OUTPUTS, _WIDEST_SPREAD = 32, 256, 1024
_RELU6_ROOM = 4.0  # a channel is raised only this far, so that new data stays below 6


@dataclass(eq=False)
class Junction:
    """A value, and all the layers that read it as one."""

    readers: list[Layer]
    edge: Edge | None = None  # if it has calibrated qparams
    observer: tuple[dict[str, nn.Module], str] | None = None  # where that edge's is kept
    writer: Layer | None = None  # if it is 8-bit from the start
    # Moves factors to the nearest that can be applied, if not all can.
    representable: Callable[[Tensor], Tensor] = field(default=lambda factors: factors)


def _is_sole_use(layer: Layer) -> bool:
    return len(layer.uses) == 1 and len(layer.static_sites) == 1


def _taken_edges(plan: Plan) -> set[int | None]:
    """Finds the edges that something besides a layer's main input depends on."""
    ports = (*plan.ports.values(), *(arrival.edge for arrival in plan.arrivals))
    departures = (edge for d in plan.departures for edge in (d.source, d.target))
    return {*ports, *departures, *(edge for step in plan.steps for edge in step.inputs[1:])}


def _junctions_in(graph: GraphModule, layers: dict[int, Layer]) -> Iterator[Junction]:
    """Yields a graph's junctions. `layers` is by the id of each one's step."""
    plan, taken = plan_of(graph), _taken_edges(plan_of(graph))
    readers, writers = defaultdict[int | None, list[Layer | None]](list), {}
    for step in plan.steps:
        readers[step.inputs[0]].append(layers.get(id(step)))
        writers[step.output] = layers.get(id(step)) if len(step.inputs) == 1 else None
    slots = {index: (members, name) for index, members, name in observer_slots(graph)}
    for index, found in readers.items():
        known = [layer for layer in found if layer]
        if index is None or index not in slots or index in taken or len(known) < len(found):
            continue
        if plan.edges[index].channels:  # per-channel qparams do more
            continue
        ranks, writer = {layer.weight.dim() for layer in known}, writers.get(index)
        if plan.edges[index].readers and ranks == {2}:
            yield Junction(known, plan.edges[index], slots[index])
        elif writer and _is_sole_use(writer) and ranks == {writer.weight.dim()}:
            yield Junction(known, plan.edges[index], slots[index], writer)


def static_junctions(layers: list[Layer]) -> Iterator[Junction]:
    by_graph: dict[GraphModule, dict[int, Layer]] = defaultdict(dict)
    for layer in layers:
        sites: list[GraphSite] = layer.static_sites
        if len(sites) == 1:
            by_graph[sites[0].graph][id(sites[0].step)] = layer
    for graph, by_step in by_graph.items():
        yield from _junctions_in(graph, by_step)


def _some_outputs(layer: Layer) -> Tensor:
    """Samples the outputs of a weight, equally many of each group."""
    by_group = layer.weight.unflatten(0, (layer.groups, -1))
    return by_group[:, :: -(-by_group.size(1) // _MOST_OUTPUTS)].flatten(0, 1).float()


def _by_channel(values: Tensor, layer: Layer) -> Tensor:
    """Reshapes `[groups, rows, inputs]` to `[channels, the rest]`."""
    return values.unflatten(2, (layer.weight.size(1), -1)).transpose(1, 2).flatten(0, 1).flatten(1)


class _Reader:
    """One layer's part in measuring a choice of factors."""

    def __init__(self, layer: Layer, statistics: Statistics) -> None:
        self.layer, self.statistics = layer, statistics
        self.weight, self.x = _some_outputs(layer), statistics.rows.transpose(0, 1)

    @cached_property
    def wanted(self) -> Tensor:
        return self.x @ self._by_group(self.weight).mT

    def _by_group(self, weight: Tensor) -> Tensor:
        return weight.flatten(1).unflatten(0, (self.layer.groups, -1))

    def weight_sizes(self) -> Tensor:
        return _by_channel(self._by_group(self.weight).abs(), self.layer)

    def _rounded_inputs(self, factors: Tensor) -> Tensor:
        use, taps = self.layer.use, self.layer.inputs // self.weight.size(1)
        x = self.x * factors.repeat_interleave(taps).view(len(self.x), 1, -1)
        if self.layer.static_sites:
            low, high = (end * factors for end in self.statistics.extremes)
            step = ((high.max() - low.min()) / 255).clamp(min=SMALLEST_SCALE)
            return x.div_(step).round_().mul_(step)
        if use.mode is Mode.WEIGHT_ONLY:
            return x
        return torch.mul(*definitions.quantize_per_token(x, use.row_quant_max))

    def error(self, factors: Tensor) -> float:
        weight = self.weight / per_input(factors, self.weight, slice(None))
        format = self.layer.format
        rounded = format.fake_quantize(weight, format.choose_qparams(weight, self.layer.where))
        if (pivots := self.statistics.pivots) is not None:
            return float((((rounded - weight) * factors).square().sum(0) * pivots).sum())
        got = self._rounded_inputs(factors) @ self._by_group(rounded).mT
        return float(torch.linalg.vector_norm(got - self.wanted, dtype=torch.float64)) ** 2


def _with_prior(sizes: Tensor, rows: int) -> Tensor:
    """A channel that was quiet in a small sample may not stay so."""
    sizes = with_silence_filled(sizes)
    return sizes + sizes.mean() * 4 / rows**0.5


def _candidates(readers: list[_Reader], peaks: Tensor) -> Iterator[Tensor]:
    layer, statistics = readers[0].layer, readers[0].statistics
    weights = torch.cat([reader.weight_sizes() for reader in readers], 1)
    if all(reader.weight.size(1) == 1 for reader in readers):
        weights = torch.ones_like(weights)  # each channel has a scale of its own to absorb it
    if layer.use.mode is Mode.WEIGHT_ONLY:
        squares = statistics.mean_square if statistics.pivots is None else statistics.pivots
        inputs = _with_prior(squares.flatten().sqrt(), statistics.distinct)
        ratio = _with_prior(weights.square().mean(1).sqrt(), 4096) / inputs
        yield from (ratio**strength for strength in _WEIGHT_ONLY_STRENGTHS)
    else:
        inputs, tops = _with_prior(peaks, statistics.positions), _with_prior(weights.amax(1), 4096)
        yield from (tops ** (1 - strength) / inputs**strength for strength in _STRENGTHS)


def _least_gain(junction: Junction, statistics: Statistics) -> float:
    """The share of the error that has to go, for the factors to be worth their cost."""
    use = junction.readers[0].use
    if junction.writer:
        return 0.5
    if use.mode is not Mode.WEIGHT_ONLY:
        return 0.2
    return 0.5 if use.format.bits == 8 else 0.2 if statistics.pivots is None else 0.03


def _best_factors(junction: Junction, readers: list[_Reader]) -> Tensor | None:
    statistics, best = readers[0].statistics, None
    low, high = statistics.extremes
    peaks = high.maximum(-low) if junction.edge else statistics.row_peaks
    least = sum(reader.error(torch.ones_like(peaks)) for reader in readers)
    least *= 1 - _least_gain(junction, statistics)
    # A fixed range clips a channel that later passes its peak. Factors that know only half of the
    # sample meet such channels in the other half, which counts against them and widens the range.
    known = statistics.half_peaks if junction.edge else peaks
    for raw in _candidates(readers, known):
        factors = (raw / raw.min()).clamp(max=_WIDEST_SPREAD)
        if junction.writer and junction.writer.sites[0].last_op == "relu6":
            room = _RELU6_ROOM / _with_prior(peaks, statistics.positions)
            factors = factors.minimum(room.clamp(min=1))
        elif not junction.writer:
            factors /= factors.max()  # so that a narrow dtype cannot overflow
        factors = junction.representable(factors)
        if (error := sum(reader.error(factors) for reader in readers)) < least:
            best, least = factors, error
    return best


def smooth(junction: Junction, found: Mapping[Layer, Statistics]) -> None:
    if not all(
        layer in found and found[layer].distinct >= _LEAST_ROWS for layer in junction.readers
    ):
        return
    factors = _best_factors(junction, [_Reader(layer, found[layer]) for layer in junction.readers])
    if factors is None:
        return
    for layer in junction.readers:
        layer.tuning.smoothing = factors


def apply_factors(junction: Junction) -> None:
    """Has the value that the readers take multiplied by what their weights are divided by."""
    if (factors := junction.readers[0].tuning.smoothing) is None:
        return
    if junction.writer:
        junction.writer.tuning.gain = factors
    elif junction.edge:
        junction.edge.smoothing = factors
    if junction.observer:
        members, name = junction.observer
        shape = [-1] + [1] * (junction.readers[0].weight.dim() - 2)
        members[name] = Scaled(members[name], factors.view(shape)).eval()
