"""Applies the chosen techniques to a prepared model, a few layers at a time to bound the memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from fxq.data.calling import progress
from fxq.data.sample import FOR_4_BITS, FOR_STATISTICS, Data
from fxq.errors import ConfigError, warn
from fxq.formats.tuning import Spilled
from fxq.ops.native import release_freed_memory
from fxq.passes.prepare.observe import has_data
from fxq.ptq.techniques.gptq import LOW_BIT_WIDTH, WIDTH, compensate
from fxq.ptq.techniques.layers import Layer, layers_of
from fxq.ptq.techniques.range_search import search_ranges
from fxq.ptq.techniques.smoothing import Junction, junctions_of, smooth
from fxq.ptq.techniques.statistics import KEPT_ROWS, Needs, Statistics, blocks_for
from fxq.ptq.techniques.survey import Survey

_LEAST_BUDGET = 1 << 28  # bytes
_ROWS, _LOW_BIT_ROWS = 2048, 8192
_ROWS_FOR_A_MEAN, _LEAST_ROWS_AT_4_BITS = 16, 1024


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


# docs/accuracy.md has the measurements behind these.
_DEFAULTS = {
    "equalize": lambda layer: True,
    "smooth": lambda layer: True,
    "search_ranges": lambda layer: layer.is_low_bit,
    "compensate": lambda layer: True,
    "correct_bias": lambda layer: True,
}


@dataclass
class _Job:
    """Layers whose statistics are needed at the same time."""

    layers: list[Layer]
    techniques: Techniques
    junction: Junction | None = None

    def _does(self, name: str, layer: Layer) -> bool:
        if (
            name == "correct_bias"
        ):  # Python code brings its own bias, and calls differ in their mean
            is_possible = len(layer.sites) == 1
        else:
            is_possible = layer.has_own_scales and layer.tuning.qdata is None
        return is_possible and self.techniques.wants(name, layer)

    def needs(self) -> Iterator[tuple[Layer, Needs]]:
        for layer in self.layers:
            width, rows = (LOW_BIT_WIDTH, _LOW_BIT_ROWS) if layer.is_low_bit else (WIDTH, _ROWS)
            width = width if self._does("compensate", layer) else 0
            others = (self._does(name, layer) for name in ("search_ranges", "correct_bias"))
            if self.junction or width or any(others):
                smooths, is_static = self.junction is not None, bool(layer.static_sites)
                yield layer, Needs(rows, smooths, smooths and is_static, width)

    def size(self) -> int:
        """The bytes of its statistics."""
        total = 0
        for layer, needs in self.needs():
            width = blocks_for(layer.inputs, needs.hessian_width)[1] if needs.hessian_width else 0
            total += 4 * layer.groups * layer.inputs * (width + KEPT_ROWS * needs.some_rows)
        return total

    def run(self, found: dict[Layer, Statistics]) -> None:
        if self.junction:
            smooth(self.junction, found)
        for layer in self.layers:
            if statistics := found.pop(layer, None):
                if self._does("search_ranges", layer):
                    search_ranges(layer, statistics)
                if self._does("compensate", layer):
                    compensate(layer, statistics)
                if self._does("correct_bias", layer) and statistics.distinct >= _ROWS_FOR_A_MEAN:
                    layer.sites[0].step.weight.input_mean = statistics.mean  # type: ignore[union-attr]


def _check_order(name: str, junction: Junction) -> None:
    if any(layer.tuning.qparams for layer in junction.readers):
        raise ConfigError(f"{name} has to come before search_ranges and compensate.")
    if junction.observer and has_data(junction.observer[0][junction.observer[1]]):
        raise ConfigError(f"{name} changes the ranges, so it has to come before calibration.")


def _jobs(layers: list[Layer], techniques: Techniques) -> list[_Job]:
    """Groups the layers into jobs, in their order."""
    jobs = {layer: _Job([layer], techniques) for layer in layers}
    for junction in junctions_of(layers):
        name, first = "equalize" if junction.writer else "smooth", junction.readers[0]
        if techniques.wants(name, first) and first.tuning.smoothing is None:
            _check_order(name, junction)
            jobs |= dict.fromkeys(junction.readers, _Job(junction.readers, techniques, junction))
    return [job for job in {id(job): job for job in jobs.values()}.values() if any(job.needs())]


def _within(budget: int, jobs: list[_Job]) -> Iterator[list[_Job]]:
    group, total = list[_Job](), 0
    for job in jobs:
        if group and total + job.size() > budget:
            yield group
            group, total = [], 0
        group.append(job)
        total += job.size()
    if group:
        yield group


def apply(techniques: Techniques, model: nn.Module, data: Data, is_frugal: bool = False) -> None:
    """Runs the techniques. If `is_frugal`, a large model's results wait on disk."""
    if all(choice is False for choice in vars(techniques).values()):
        return
    layers = layers_of(model)
    if not (jobs := _jobs(layers, techniques)):
        return
    has_4_bits = any(layer.is_low_bit for layer in layers)
    survey = Survey(model, layers, data.sample(FOR_4_BITS if has_4_bits else FOR_STATISTICS))
    rows_at_4_bits = []
    size = sum(layer.stored.nbytes for layer in layers)
    budget = max(_LEAST_BUDGET, size // (10 if is_frugal else 2))
    with progress(jobs, "Tuning", "layer") as bar:
        for group in _within(budget, jobs):
            found = survey.gather({layer: needs for job in group for layer, needs in job.needs()})
            rows_at_4_bits += [s.distinct for layer, s in found.items() if layer.is_low_bit]
            for job in group:
                job.run(found)
                for tuning in (layer.tuning for layer in job.layers):
                    if is_frugal and size > budget and isinstance(tuning.qdata, Tensor):
                        tuning.qdata = Spilled(tuning.qdata)
                bar.update()
            release_freed_memory()
    if rows_at_4_bits and (most := max(rows_at_4_bits)) < _LEAST_ROWS_AT_4_BITS:
        warn(
            f"4-bit weights need about {_LOW_BIT_ROWS:,} different tokens or rows to be rounded "
            f"well, and at least {_LEAST_ROWS_AT_4_BITS:,}. These batches gave {most:,}."
        )
