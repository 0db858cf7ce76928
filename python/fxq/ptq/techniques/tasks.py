"""Which techniques run on which layers, and what each group of layers needs for that."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from fxq.errors import ConfigError
from fxq.formats.tuning import Tuning
from fxq.ops.paging import release
from fxq.ops.weight_calls import Role
from fxq.passes.prepare.observe import has_data
from fxq.ptq.blocks.scouting import Scout
from fxq.ptq.blocks.workplace import Workplace
from fxq.ptq.techniques.gptq import LOW_BIT_WIDTH, WIDTH, compensate, factored
from fxq.ptq.techniques.layers import Layer
from fxq.ptq.techniques.range_search import search_ranges
from fxq.ptq.techniques.smoothing import Junction, apply_factors, smooth, static_junctions
from fxq.ptq.techniques.statistics import KEPT_ROWS, Needs, Statistics, blocks_for

_ROWS, _ALL_ROWS = 2048, 1 << 40
_ROWS_FOR_A_MEAN = 16

# For the weights that read one value: how its factors have to be rounded, or None if it takes none.
Foldable = Callable[[list[Tensor]], Callable[[Tensor], Tensor] | None]


@dataclass(frozen=True)
class Techniques:
    """Which techniques run, in the order in which they apply. None leaves it to each layer."""

    equalize: bool | None = False
    smooth: bool | None = False
    search_ranges: bool | None = False
    compensate: bool | None = False
    correct_bias: bool | None = False

    def __post_init__(self) -> None:
        for name, choice in vars(self).items():
            if choice is not None and not isinstance(choice, bool):
                raise ConfigError(f"{name} must be True, False or None, not {choice!r:.60}.")

    def wants(self, name: str, layer: Layer) -> bool:
        choice = getattr(self, name)
        return _DEFAULTS[name](layer) if choice is None else choice

    def does(self, name: str, layer: Layer) -> bool:
        if name == "correct_bias":
            # Python code brings its own bias, and calls differ in their mean.
            is_possible = len(layer.sites) == 1
        else:
            is_possible = layer.has_own_scales and layer.tuning.qdata is None
        return is_possible and self.wants(name, layer)


# docs/accuracy.md has the measurements behind these.
_DEFAULTS = {
    "equalize": lambda layer: True,
    "smooth": lambda layer: True,
    "search_ranges": lambda layer: layer.is_low_bit,
    "compensate": lambda layer: True,
    "correct_bias": lambda layer: True,
}


def _likeness(layer: Layer, scout: Scout) -> object:
    """What is equal for the layers that read one value alike, as query, key and value do."""
    seen, use = scout.uses.get(id(layer.stored)), layer.use
    if not seen or use.role is not Role.LINEAR or layer.expert is not None:
        return layer
    how = (use.mode, use.row_quant_max, layer.format.layout, layer.is_tied, layer.inputs)
    return *how, *seen.inputs, *seen.stages


def _alike(layers: list[Layer], key: Callable[[Layer], object]) -> list[list[Layer]]:
    groups = defaultdict[object, list[Layer]](list)
    for layer in layers:
        groups[key(layer)].append(layer)
    return list(groups.values())


class Task:
    """Layers whose statistics are needed at the same time."""

    def __init__(
        self,
        layers: list[Layer],
        techniques: Techniques,
        junctions: list[Junction],
        scout: Scout,
        rows: int | None,
    ) -> None:
        self.layers, self.techniques, self.junctions = layers, techniques, junctions
        needs = {layer: own for layer in layers if (own := self._needs_of(layer, rows))}
        groups = _alike(list(needs), lambda layer: (_likeness(layer, scout), needs[layer]))
        # Each list has one set of statistics, which is taken at its first layer.
        self.sharers = [(group, needs[group[0]]) for group in groups]

    def _needs_of(self, layer: Layer, rows: int | None) -> Needs | None:
        does = self.techniques.does
        width, most = (LOW_BIT_WIDTH, _ALL_ROWS) if layer.is_low_bit else (WIDTH, rows or _ROWS)
        width = width if does("compensate", layer) else 0
        if not (
            self.junctions or width or does("search_ranges", layer) or does("correct_bias", layer)
        ):
            return None
        smooths = bool(self.junctions)
        # A language model's first token is a thousand times the others in some layers, and all the
        # later ones attend to it. At 4 bits, rounding has to get it right.
        return Needs(most, smooths, smooths and bool(layer.static_sites), width, layer.is_low_bit)

    def size(self) -> int:
        """The bytes of its statistics."""
        total = 0
        for (layer, *_), needs in self.sharers:
            width = blocks_for(layer.inputs, needs.hessian_width)[1] if needs.hessian_width else 0
            total += 4 * layer.groups * layer.inputs * (width + KEPT_ROWS * needs.some_rows)
        return total

    def work(self) -> int:
        return sum(layer.weight.numel() * min(layer.inputs, LOW_BIT_WIDTH) for layer in self.layers)

    @contextlib.contextmanager
    def fetched(self, place: Workplace) -> Iterator[None]:
        """Has its weights on the device."""
        try:
            for layer in self.layers:
                weight = layer.part_of(place.copies.get(layer.stored, layer.stored))
                layer.fetched = weight.to(place.device or weight.device)
            yield
        finally:
            for layer in self.layers:
                layer.fetched = None
                release([layer.stored, *layer.tuning.as_tensors().values()])

    def solve(self, found: dict[Layer, Statistics]) -> dict[str, Tensor]:
        """Runs the techniques. It returns their choices, and takes its statistics from `found`."""
        does, means = self.techniques.does, {}
        seen = [(group, s) for group, _ in self.sharers if (s := found.pop(group[0])).count]
        for layer in self.layers:
            vars(layer.tuning).update(vars(layer.tuning.on(layer.weight.device)))
        # At 4 bits all the error is the weights', so the other techniques aim at what GPTQ leaves.
        early = {s: factored(group, s) for group, s in seen if group[0].is_low_bit}
        for statistics, factorization in early.items():
            statistics.pivots = factorization.pivots if factorization else None
        for junction in self.junctions:
            smooth(junction, {layer: s for group, s in seen for layer in group})
        for group, statistics in seen:
            for layer in group:
                if does("search_ranges", layer):
                    search_ranges(layer, statistics)
                if does("correct_bias", layer) and statistics.distinct >= _ROWS_FOR_A_MEAN:
                    means[layer] = {"input_mean": statistics.mean}
            factorization = (
                early[statistics] if statistics in early else factored(group, statistics)
            )
            for layer in group:
                if factorization:
                    compensate(layer, statistics.needs.hessian_width, factorization)
        choices: dict[str, Tensor] = {}
        for i, layer in enumerate(self.layers):
            own = replace(layer.tuning, gain=None).as_tensors() | means.get(layer, {})
            choices |= {f"{i}.{name}": value.to("cpu", copy=True) for name, value in own.items()}
        return choices

    def take(self, choices: Mapping[str, Tensor]) -> None:
        """Applies what `solve` has returned: here, on another rank, or before a restart."""
        for i, layer in enumerate(self.layers):
            own = {k.partition(".")[2]: v for k, v in choices.items() if k.startswith(f"{i}.")}
            gain = None if layer.tuning.gain is None else layer.tuning.gain.cpu()
            vars(layer.tuning).update(vars(Tuning.of_tensors(own.get)), gain=gain)
            if (mean := own.get("input_mean")) is not None:
                layer.sites[0].step.weight.input_mean = mean  # type: ignore[union-attr]

    def finish(self) -> None:
        for junction in self.junctions:
            apply_factors(junction)


def _check_order(name: str, junction: Junction) -> None:
    if any(layer.tuning.qparams for layer in junction.readers):
        raise ConfigError(f"{name} has to come before search_ranges and compensate.")
    if junction.observer and has_data(junction.observer[0][junction.observer[1]]):
        raise ConfigError(f"{name} changes the ranges, so it has to come before calibration.")


def tasks_for(
    layers: list[Layer],
    techniques: Techniques,
    scout: Scout,
    rows: int | None,
    foldable: Foldable | None,
) -> list[Task]:
    """Groups the layers into tasks, in their order."""

    def is_wanted(junction: Junction) -> bool:
        name, first = "equalize" if junction.writer else "smooth", junction.readers[0]
        if not techniques.wants(name, first) or first.tuning.smoothing is not None:
            return False
        _check_order(name, junction)
        return True

    def junctions_in(group: list[Layer]) -> list[Junction]:
        """Each of these layers can multiply its input itself, unless the factors are folded."""
        if foldable is None:
            return [Junction([layer]) for layer in group]
        rounding = foldable([layer.stored for layer in group])
        return [Junction(group, representable=rounding)] if rounding else []

    groups = {layer: ([layer], list[Junction]()) for layer in layers}
    others = [layer for layer in layers if not layer.static_sites]
    for group in _alike(others, lambda layer: _likeness(layer, scout)):
        groups |= dict.fromkeys(group, (group, list(filter(is_wanted, junctions_in(group)))))
    for junction in filter(is_wanted, static_junctions(layers)):
        groups |= dict.fromkeys(junction.readers, (junction.readers, [junction]))
    distinct = {id(group): (group, junctions) for group, junctions in groups.values()}.values()
    tasks = (Task(group, techniques, junctions, scout, rows) for group, junctions in distinct)
    return [task for task in tasks if task.sharers]
