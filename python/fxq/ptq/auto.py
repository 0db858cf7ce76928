"""`mode="auto"`: tries modes until the model's result is close to float's, and judges the end."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from fxq.capture.copying import cpu_copy, sharing_copy
from fxq.config.mapping import QConfigMapping
from fxq.errors import AccuracyError, FxqWarning, warn
from fxq.ir.plan import Outcome
from fxq.ptq.job import Job, converted
from fxq.ptq.modes import MOST_FLOAT, MOST_FLOAT_IF_RUINED, Modes, goal_for
from fxq.ptq.probe import POOR, RUINED, Probe
from fxq.ptq.sensitivity import Sensitivity

_RETRIES = 3
_BETTER, _SURPRISE = 0.9, 1.3  # times the best error so far, and times the expected one
# A model of so many layers, whose result moves so far for a jitter, is chaotic.
_DEEP, _AMPLIFIED = 16, RUINED / 10


def error_of(model: nn.Module, probe: Probe) -> float:
    try:
        return probe.error_of(model)
    except Exception as error:
        warn(
            "The quantized model's error is unknown, since it did not run on the CPU with a "
            f"calibration batch: {type(error).__name__}: {error}"
        )
        return math.nan


class ModeSearch:
    """Tries static, and then the modes that the layers' sensitivities call for."""

    def __init__(self, job: Job, probe: Probe, restore: Callable[[], None]) -> None:
        self.job, self.probe, self.restore = job, probe, restore
        self.float_model = sharing_copy(job.model) if job.inplace else job.model
        self.prepared: Any = None

    def _try(self, mapping: QConfigMapping) -> tuple[nn.Module, float]:
        """Measures a mapping, with no range checks, since running in float would hide errors."""
        self.prepared = None
        self.restore()
        self.prepared = self.job.calibrated(mapping)
        with warnings.catch_warnings(action="ignore", category=FxqWarning):
            trial = converted(cpu_copy(self.prepared), False, self.job.place)
        return trial, self.job.agreed(lambda: error_of(trial, self.probe))

    def _survey(self, trial: nn.Module, error: float) -> tuple[Modes | None, bool]:
        sensitivity = Sensitivity(self.float_model, trial, self.probe)
        if sensitivity.of_nothing() > error / 2:
            return None, False
        is_deep = len(sensitivity.meter.tallies) >= _DEEP
        is_chaotic = is_deep and error > RUINED and sensitivity.of_jitter() > _AMPLIFIED
        return Modes(sensitivity.choices(), error), is_chaotic

    def run(self, mapping: QConfigMapping) -> Outcome:
        """Leaves the best that it found in `prepared`."""
        trial, error = self._try(mapping)
        best, goal = Outcome(error, self.probe.is_unseen, {}), goal_for(trial)
        if not error > goal:
            return best
        modes, best.is_chaotic = self.job.agreed(partial(self._survey, trial, error))
        del trial
        if modes is None:
            warn("The model's result changes from run to run, so its modes could not be measured.")
            return Outcome(math.nan, False)
        tried = mapping
        for retry in range(_RETRIES):
            is_ruined = best.error > RUINED and not best.is_chaotic
            has_moved = not (is_ruined and retry) and modes.improve(MOST_FLOAT)
            if not (has_moved or (is_ruined and modes.improve(MOST_FLOAT_IF_RUINED))):
                break
            error = self._try(tried := modes.mapping())[1]
            if error < best.error * _BETTER:
                mapping, best.error, best.choices = tried, error, modes.reasons()
            if not error > max(goal, modes.expected_error() * _SURPRISE) and error <= RUINED:
                break
            modes.correct(error)
        if tried is not mapping:
            self.prepared = None
            self.restore()
            self.prepared = self.job.calibrated(mapping)
        return best


def judge(model: nn.Module, outcome: Outcome) -> None:
    figure = f"The quantized model's result is off by {outcome.error:.0%}"
    if outcome.choices is None:
        if outcome.error > RUINED:
            warn(f'{figure}. Try mode="auto" at 8 bits, or find the cause with fxq.compare.')
    elif math.isnan(outcome.error):
        warn(
            "The model's result has no numbers to compare with float's, so its modes are untested."
        )
    elif outcome.is_chaotic and outcome.error > POOR:
        warn(f"{figure}. The model amplifies any rounding, even bfloat16's, as untrained ones do.")
    elif outcome.error <= RUINED:
        if outcome.error > POOR:
            warn(f"{figure}, with the best modes that were found. fxq.compare shows where.")
    else:
        error = AccuracyError(
            f"{figure}, with the best modes that were found. That model is this error's .best. "
            "Check the calibration data, find the layers at fault with fxq.compare, or train with "
            "prepare_qat_fx."
        )
        error.best = model
        raise error
