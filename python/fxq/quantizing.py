"""`quantize`: prepare, calibrate and convert in one call, and check what comes of it."""

import contextlib
import gc
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from fxq.accuracy.modes import MOST_FLOAT, MOST_FLOAT_IF_RUINED, Modes, goal_for
from fxq.accuracy.probe import POOR, RUINED, Probe
from fxq.accuracy.sensitivity import Sensitivity
from fxq.accuracy.techniques import Techniques, apply
from fxq.api import Config, make_prepared, ordinary_tensors
from fxq.calibration import observe
from fxq.capture.calls import Call, Example
from fxq.capture.copying import (
    check_model,
    cpu_copy,
    deep_copy,
    move_to_cpu,
    restored_on_failure,
    sharing_copy,
)
from fxq.config.mapping import QConfigMapping, as_mapping
from fxq.config.qconfig import default_dynamic_qconfig, default_qconfig, get_weight_only_qconfig
from fxq.data.batches import Batches
from fxq.data.running import BATCH_FORMS, Forward, example_of
from fxq.data.sample import FOR_ERRORS, Data
from fxq.data.variety import Variety
from fxq.distributed.calibration import from_all_ranks, has_other_ranks, merging_ranks, on_each_rank
from fxq.errors import AccuracyError, CaptureError, ConfigError, FxqWarning, check_choice, warn
from fxq.finishing import finished
from fxq.ir.plan import Outcome
from fxq.ops.native import release_freed_memory
from fxq.passes import pipeline
from fxq.passes.builders import Lowering
from fxq.passes.weights import check_convertible
from fxq.report import warn_of_low_coverage
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.state import plan_of, whole_plan

_LARGE_BATCH = 1 << 20  # values
_RETRIES = 3
_BETTER, _SURPRISE = 0.9, 1.3  # times the best error so far, and times the expected one
# A model of so many layers, whose result moves so far for a jitter, is chaotic.
_DEEP, _AMPLIFIED = 16, RUINED / 10


def mapping_for(mode: str, weight_bits: int, group_size: int, given: Any) -> QConfigMapping:
    """For "auto", the one that it starts from."""
    if given is not None:
        if mode not in ("auto", "static") or (weight_bits, group_size) != (8, 32):
            raise ConfigError(
                "A qconfig_mapping sets each layer's mode, so leave out mode, weight_bits and "
                "group_size. Give it a global qconfig, such as fxq.default_dynamic_qconfig."
            )
        return as_mapping(given)
    weight_only = get_weight_only_qconfig(weight_bits, group_size)
    modes = {
        "auto": default_qconfig if weight_bits == 8 else weight_only,
        "static": default_qconfig,
        "dynamic": default_dynamic_qconfig,
        "weight_only": weight_only,
    }
    check_choice("mode", mode, modes)
    if weight_bits != 8 and modes[mode] is not weight_only:
        raise ConfigError(f'weight_bits={weight_bits} needs mode="weight_only", not {mode!r}.')
    return QConfigMapping().set_global(modes[mode])


def _prepared(
    model: nn.Module, example: Example, mapping: QConfigMapping, inplace: bool
) -> nn.Module:
    """Capture runs its example four times, so two items stand for a large batch where they can.

    They can if the whole model traces, since a graph takes any batch size.
    """
    is_plain = isinstance(example, Call) and len(example.args) == 1 and not example.kwargs
    x: Any = example.args[0] if is_plain else None  # type: ignore[union-attr]
    is_large = isinstance(x, torch.Tensor) and x.dim() > 3 and x.numel() >= _LARGE_BATCH
    if is_large and len(x) > 2 and not inplace:
        with contextlib.suppress(CaptureError):
            prepared = make_prepared(model, Call((x[:2],)), mapping)
            if not whole_plan(prepared).untraced:
                return prepared
    try:
        return make_prepared(model, example, mapping, inplace=inplace)
    except CaptureError as error:
        error.add_note(f"The example was the first batch. {BATCH_FORMS}")
        raise


def _has_ranges(prepared: nn.Module) -> bool:
    return any(plan_of(graph).edges for _, graph in graphs_in(prepared))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore", category=FxqWarning):
        yield


@dataclass
class Job:
    model: nn.Module
    data: Data
    techniques: Techniques
    inplace: bool = False
    example: Example = field(init=False)

    def __post_init__(self) -> None:
        self.example = example_of(self.model, self.data.batches.first, self.data.forward)

    def observe(self, prepared: nn.Module, numbered: Iterable[tuple[int, Any]]) -> None:
        if _has_ranges(prepared):
            with merging_ranks(prepared) if self.data.is_shard else contextlib.nullcontext():
                observe(prepared, numbered, self.data.batches)

    def calibrated(self, mapping: QConfigMapping) -> nn.Module:
        prepared = _prepared(self.model, self.example, mapping, self.inplace)
        if _has_ranges(prepared):
            variety = Variety(self.data.batches)
            any(variety.note(batch) for batch in self.data.from_all_over())
            variety.check()
        apply(self.techniques, prepared, self.data, self.inplace)
        self.observe(prepared, self.data)
        return prepared

    def agreed(self, work: Callable[[], Any]) -> Any:
        """The first rank's result, since floats may differ from one machine to the next."""
        if not self.data.is_shard:
            return work()
        return from_all_ranks(on_each_rank(lambda: torch.distributed.get_rank() or work()), None)[0]


def converted(prepared: nn.Module, check_ranges: bool, grids: Any = None) -> nn.Module:
    """Changes `prepared`."""
    grids = pipeline.read_calibration(prepared) if grids is None else grids
    pipeline.convert(move_to_cpu(prepared), grids, Lowering("", False, check_ranges), False)
    return prepared


def _error_of(model: nn.Module, probe: Probe) -> float:
    try:
        return probe.error_of(model)
    except Exception as error:
        warn(
            "The quantized model's error is unknown, since it did not run on the CPU with a "
            f"calibration batch: {type(error).__name__}: {error}"
        )
        return math.nan


class _Auto:
    """Tries static, and then the modes that the layers' sensitivities call for."""

    def __init__(self, job: Job, probe: Probe, restore: Callable[[], None]) -> None:
        self.job, self.probe, self.restore = job, probe, restore
        self.float_model = sharing_copy(job.model) if job.inplace else job.model
        self.prepared: Any = None

    def _try(self, mapping: QConfigMapping) -> tuple[nn.Module, float]:
        """Without guards, since running in float would hide the error."""
        self.prepared = None
        self.restore()
        self.prepared = self.job.calibrated(mapping)
        with _quietly():
            trial = converted(cpu_copy(self.prepared), check_ranges=False)
        return trial, self.job.agreed(lambda: _error_of(trial, self.probe))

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


def _probe(job: Job, holds_out: bool) -> Probe:
    unseen = job.data.hold_out() if holds_out else None
    sample = unseen or job.data.sample(FOR_ERRORS)
    try:
        return Probe(job.model, sample, bool(unseen))
    except Exception:
        # If the first batch fails too, capture has more to say of that.
        _prepared(sharing_copy(job.model), job.example, QConfigMapping(), inplace=True)
        raise


def _judge(model: nn.Module, outcome: Outcome) -> None:
    figure = f"The quantized model's result is off by {outcome.error:.0%}"
    if outcome.choices is None:
        if outcome.error > RUINED:
            warn(f'{figure}. Try mode="auto", or find the layers at fault with fxq.compare.')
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


@ordinary_tensors()
def quantize(
    model: nn.Module,
    batches: Iterable[Any],
    mode: str = "auto",
    *,
    weight_bits: int = 8,
    group_size: int = 32,
    inplace: bool = False,
    check_ranges: bool = True,
    forward: Forward | None = None,
    tokenizer: Any = None,
    merge_ranks: bool = True,
    qconfig_mapping: QConfigMapping | Config | None = None,
    equalize: bool | None = None,
    smooth: bool | None = None,
    search_ranges: bool | None = None,
    compensate: bool | None = None,
    correct_bias: bool | None = None,
) -> nn.Module:
    """Prepares, calibrates and converts with the best defaults. The first batch is the example.

    `mode="auto"` gives each layer the fastest mode that keeps the result close to float's, and
    raises `AccuracyError` if none does. `"static"`, `"dynamic"` and `"weight_only"` are obeyed, and
    warn if they ruin the result. The last two quantize linear layers and embeddings.
    `weight_bits=4` is weight-only, with a scale for each `group_size` weights. A `qconfig_mapping`
    takes the place of these three.

    The last five switch the passes of those names on or off. By default each runs where it helps.

    With `inplace`, `model` itself is converted, and each float weight is freed as its layer is
    done. If this raises, it is left as it was. `check_ranges` is that of `convert_fx`, and
    `forward`, `tokenizer` and `merge_ranks` are those of `calibrate`.
    """
    mapping = mapping_for(mode, weight_bits, group_size, qconfig_mapping)
    is_auto = (mode, weight_bits) == ("auto", 8) and qconfig_mapping is None
    techniques = Techniques(equalize, smooth, search_ranges, compensate, correct_bias)
    check_model(model)
    read, is_shard = (
        partial(Batches, batches, model, forward, tokenizer),
        merge_ranks and has_other_ranks(),
    )
    data = Data(on_each_rank(read) if is_shard else read(), is_shard)
    job = Job(model, data, techniques, inplace)
    with restored_on_failure(model if inplace else nn.Module()) as restore:
        probe = _probe(job, holds_out=is_auto)
        if is_auto:
            outcome = (auto := _Auto(job, probe, restore)).run(mapping)
            job.observe(prepared := auto.prepared, data.held_out())
            del auto
            if inplace and outcome.error > RUINED and not outcome.is_chaotic:
                _judge(
                    _finished(converted(deep_copy(prepared, True), check_ranges), outcome), outcome
                )
        else:
            prepared = job.calibrated(mapping)
        grids = pipeline.read_calibration(prepared)
        if inplace:  # later on there is no way back
            check_convertible(prepared)
    del restore
    gc.collect()  # the tracer's remains refer to the weights
    result = converted(prepared, check_ranges, grids)
    release_freed_memory()
    if not is_auto:
        outcome = Outcome(job.agreed(lambda: _error_of(result, probe)), False)
    _judge(_finished(result, outcome), outcome)
    return result


def _finished(model: nn.Module, outcome: Outcome) -> nn.Module:
    whole_plan(model).outcome = outcome
    warn_of_low_coverage(model)
    return finished(model)
