"""Finds the fewest changes to a mapping with which a metric holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from fxq.analysis.comparison import SAFER, unmeasured
from fxq.analysis.layer_errors import Meter
from fxq.config.mapping import QConfigMapping

Move = tuple[str, str]  # a module's name, and its safer mode
_MOST_PRUNED = 8  # each takes a trial


def ranked_moves(meter: Meter, sensitivity: dict[str, float]) -> list[Move]:
    """Sorts the mode changes by how much of the output's squared error each removes."""
    gains: dict[Move, float] = {}
    for name, tally in meter.tallies.items():
        error = sensitivity[name] ** 2 if sensitivity[name] >= 0 else float("inf")  # or NaN
        if tally.fix == "float":
            left = 1.0
        else:
            known = tally.safer.get(tally.fix)
            left = known.noise / max(tally.alone.noise, 1e-300) if known else 1 / 256
            gains[tally.module, tally.fix] = max(
                gains.get((tally.module, tally.fix), 0), error * (1 - left)
            )
        gains[tally.module, "float"] = max(gains.get((tally.module, "float"), 0), error * left)
    moves = sorted(gains, key=lambda move: -gains[move])
    return moves + [(module, "float") for module in dict.fromkeys(unmeasured(meter).values())]


def with_moves(mapping: QConfigMapping, moves: Sequence[Move]) -> QConfigMapping:
    result, order = QConfigMapping.from_dict(mapping.to_dict()), list(SAFER)
    for module, mode in sorted(moves, key=lambda move: order.index(move[1])):  # the safest holds
        result.set_module_name(module, SAFER[mode][0])
    return result


@dataclass
class Trial:
    moves: list[Move]
    model: nn.Module
    drop: float


@dataclass
class Search:
    """A search over mode changes. It keeps only the best trial, since each holds a model."""

    attempt: Callable[[list[Move]], Trial]
    max_drop: float
    best: Trial

    @property
    def has_succeeded(self) -> bool:
        return self.best.drop <= self.max_drop

    def _holds(self, moves: list[Move]) -> bool:
        trial = self.attempt(moves)
        holds = trial.drop <= self.max_drop
        if holds or not (self.has_succeeded or self.best.drop <= trial.drop):
            self.best = trial
        return holds

    def run(self, moves: list[Move]) -> None:
        """Doubles the number of moves until the metric holds, halves back, and drops the idle."""
        too_few, enough = 0, 1
        while not self._holds(moves[:enough]):
            if enough >= len(moves):
                return
            too_few, enough = enough, min(2 * enough, len(moves))
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if self._holds(moves[:middle]) else (middle, enough)
        for move in moves[: enough - 1][::-1][:_MOST_PRUNED]:
            self._holds([other for other in self.best.moves if other != move])
