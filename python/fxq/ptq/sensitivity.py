"""Estimates what each layer, in each mode, adds to the error of the model's result."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fxq.analysis.layer_errors import Meter
from fxq.analysis.pairing import Pair, Twins, Visitor
from fxq.analysis.summary import summary
from fxq.data.calling import progress
from fxq.ptq.probe import Probe, replay

MODES = ("static", "dynamic", "weight-only", "float")  # from the fastest
_MOST_RUNS = 28  # of the float model
_JITTER = 2**-9  # about what rounding to bfloat16 does, and a fifth of what int8 does at best


@dataclass
class Choices:
    """The expected errors of one module, which is what a qconfig rule can name."""

    mode: str  # the one that it had when it was measured
    macs: float = 0  # its share of the model's
    errors: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # squared


class Sensitivity:
    """Runs the float model with some of its layers' results swapped for their int8 ones."""

    def __init__(self, float_model: nn.Module, quantized: nn.Module, probe: Probe) -> None:
        self.probe, self.twins = (
            probe,
            Twins(float_model, quantized, replay, probe.place.pager.keep),
        )
        count = min(len(probe.calls), max(3, len(probe.calls) // 4))
        self.calls = probe.calls[:count]
        self.meter = Meter(self.twins)
        with probe.replaying(quantized, self.twins.float):
            self.meter.measure_batch(self.calls, "the sample")

    def _error(self, visit: Visitor) -> float:
        with self.probe.replaying(self.twins.float):
            return self.probe.error_in(self.twins.run_float(self.calls, "the sample", visit))

    def _squared_error_with(self, names: Collection[str]) -> float:
        error = self._error(lambda pair: self.meter.alone(pair) if pair.name in names else None)
        return self._local(names) if math.isnan(error) else min(error, 10) ** 2

    def _local(self, names: Collection[str]) -> float:
        errors = (self.meter.tallies[name].alone.relative for name in names)
        return sum(1e-12 + (0 if math.isnan(e) else min(e, 10) ** 2) for e in errors)

    def of_nothing(self) -> float:
        """The float model's error against itself, which it has if it draws noise of its own."""
        return self._error(lambda pair: None)

    def of_jitter(self) -> float:
        """The error if each layer's result is off by far less than any int8 mode leaves it."""
        chance = torch.Generator().manual_seed(0)

        def jitter(pair: Pair) -> Tensor:
            y = pair.wanted
            return y * (1 + _JITTER * torch.randn(y.shape, generator=chance))

        return self._error(jitter)

    def _groups(self) -> list[list[str]]:
        """Groups layers whose names differ only in numbers, which mostly behave alike."""
        by_role = defaultdict[str, list[str]](list)
        for name in self.meter.tallies:
            by_role[re.sub(r"\d+", "", name)].append(name)
        groups = list(by_role.values())
        size = -(-len(groups) // (_MOST_RUNS // 2))
        return [
            list(itertools.chain(*groups[i : i + size])) for i in range(0, len(groups), size or 1)
        ]

    def by_layer(self) -> dict[str, float]:
        """Each layer's squared error. It splits the worst group for as long as the runs last."""
        with progress(itertools.count(), "Ranking", "run", _MOST_RUNS) as bar:

            def measured(names: list[str]) -> tuple[float, list[str]]:
                bar.update()
                return self._squared_error_with(set(names)), names

            found = list(map(measured, self._groups()))
            for _ in range((_MOST_RUNS - len(found)) // 2):
                if not (larger := [entry for entry in found if len(entry[1]) > 1]):
                    break
                found.remove(worst := max(larger))
                middle = len(worst[1]) // 2
                found += [measured(worst[1][:middle]), measured(worst[1][middle:])]
        return {n: e * self._local([n]) / self._local(names) for e, names in found for n in names}

    def choices(self) -> dict[str, Choices]:
        layers = summary(self.twins.quantized)._layers
        total, macs = sum(layer.macs for layer in layers) or 1, defaultdict[str, float](float)
        for layer in layers:
            macs[layer.name or layer.path] += layer.macs / total
        result: dict[str, Choices] = {}
        for name, error in self.by_layer().items():
            tally = self.meter.tallies[name]
            module = result.setdefault(tally.module, Choices(tally.mode))
            module.mode = min(module.mode, tally.mode, key=MODES.index)
            module.macs = module.macs + macs[name]
            left = {mode: e / (tally.by_row[tally.mode] or 1) for mode, e in tally.by_row.items()}
            for mode in MODES[:-1]:
                share = left.get(mode, 1) if MODES.index(mode) > MODES.index(tally.mode) else 1
                module.errors[mode] += error * (share if share < 1 else 1)
        return result
