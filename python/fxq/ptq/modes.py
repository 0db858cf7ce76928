"""Chooses each layer's mode: the fastest with which the model's result stays close to float's."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import nn

from fxq.analysis.comparison import SAFER
from fxq.analysis.summary import summary
from fxq.config.mapping import QConfigMapping
from fxq.config.qconfig import default_qconfig
from fxq.ptq.sensitivity import MODES, Choices

# Errors of the result, which docs/accuracy.md relates to what users measure. A dynamic layer costs
# little time, so it is worth a small gain. The other modes are for larger errors only.
CLOSE, FAIR, TOLERABLE = 0.04, 0.1, 0.25
MOST_FLOAT, MOST_FLOAT_IF_RUINED = 0.05, 0.5  # of the MACs
_TIME = {"static": 1, "dynamic": 1.2, "weight-only": 3, "float": 4}  # for each MAC
_OVERHEAD = 0.002  # as a share of the MACs, for a layer that leaves its int8 region
_WORTHWHILE = 0.03  # of the squared error, for a slow mode
_NEARLY = 1.15  # times the least squared error that dynamic layers could leave


def goal_for(model: nn.Module) -> float:
    """Returns the output error to aim for. Convs have no cheap way to a smaller one."""
    layers = [layer for layer in summary(model)._layers if not layer.reason]
    convs = sum(layer.macs for layer in layers if layer.pattern.startswith("conv"))
    return TOLERABLE if 2 * convs > sum(layer.macs for layer in layers) else CLOSE


@dataclass(frozen=True)
class _Move:
    module: str
    mode: str
    gain: float
    time: float


class Modes:
    """The mode of each module, and the error that they are expected to give together."""

    def __init__(self, choices: dict[str, Choices], measured: float) -> None:
        self.choices, self.factor = choices, 1.0
        self.modes = {module: own.mode for module, own in choices.items()}
        self.correct(measured)
        self.factor = max(self.factor, 1)  # a ruined result cannot get much worse

    def _expected(self) -> float:
        """The squared output error that the modes should give."""
        return self.factor * sum(self.choices[m].errors[mode] for m, mode in self.modes.items())

    def expected_error(self) -> float:
        return self._expected() ** 0.5

    def correct(self, measured: float) -> None:
        """Rescales the estimates to a measured error, since errors add up only roughly."""
        self.factor *= min(measured, 10) ** 2 / max(self._expected(), 1e-12)

    def _moves(self, allowed: Collection[str]) -> Iterator[_Move]:
        for module, now in self.modes.items():
            own = self.choices[module]
            for mode in (mode for mode in MODES[MODES.index(now) + 1 :] if mode in allowed):
                gain = self.factor * (own.errors[now] - own.errors[mode])
                if gain > 0:
                    yield _Move(
                        module, mode, gain, (own.macs + _OVERHEAD) * (_TIME[mode] - _TIME[now])
                    )

    def _take_dynamic(self) -> None:
        moves = sorted(self._moves(["dynamic"]), key=lambda move: -move.gain / move.time)
        left = self._expected()
        enough = max(CLOSE**2, _NEARLY * (left - sum(move.gain for move in moves)))
        for move in moves:
            if left > enough:
                self.modes[move.module], left = move.mode, left - move.gain

    def _take_slow(self, goal: float, most_float: float, least_gain: float) -> None:
        while (left := self._expected()) > goal**2:
            floats = (self.choices[m].macs for m, mode in self.modes.items() if mode == "float")
            room = most_float - sum(floats)
            moves = [
                move
                for move in self._moves(MODES[2:])
                if move.gain > least_gain * left
                and (move.mode != "float" or self.choices[move.module].macs <= room)
            ]
            if not moves:
                return
            best = max(moves, key=lambda move: move.gain / move.time)
            self.modes[best.module] = best.mode

    def improve(self, most_float: float) -> bool:
        """Whether any mode has changed."""
        before = dict(self.modes)
        self._take_dynamic()
        self._take_slow(FAIR, MOST_FLOAT, _WORTHWHILE)
        self._take_slow(TOLERABLE, most_float, _WORTHWHILE / 10)
        return self.modes != before

    def _changed(self) -> dict[str, str]:
        return {m: mode for m, mode in self.modes.items() if mode != self.choices[m].mode}

    def mapping(self) -> QConfigMapping:
        mapping, changed = QConfigMapping().set_global(default_qconfig), self._changed()
        for module in self.modes:
            # A rule reaches all that is inside its module.
            outer = (".".join(module.split(".")[:n]) for n in range(module.count(".") + 2))
            if any(path in changed for path in outer):
                qconfig = SAFER[changed[module]][0] if module in changed else default_qconfig
                mapping.set_module_name(module, qconfig)
        return mapping

    def reasons(self) -> dict[str, str]:
        def reason(module: str, mode: str) -> str:
            own, faster = self.choices[module], MODES[MODES.index(mode) - 1]
            name = faster if own.errors[faster] < own.errors[own.mode] else own.mode
            return f"{name} would give the result an error of about {own.errors[name] ** 0.5:.1%}"

        return {module: reason(module, mode) for module, mode in self._changed().items()}
