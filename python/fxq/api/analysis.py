"""The verbs that find where accuracy went, and get it back."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn

from fxq.analysis.autotune import Move, Search, Trial, ranked_moves, with_moves
from fxq.analysis.comparison import Comparison, comparison_of
from fxq.analysis.layer_errors import Meter
from fxq.analysis.pairing import Twins
from fxq.analysis.summary import warn_of_low_coverage
from fxq.api.common import ordinary_tensors
from fxq.api.convert import finished
from fxq.api.quantize import chosen_device, mapping_for, working_at
from fxq.capture.copying import check_model, sharing_copy
from fxq.config.mapping import QConfigMapping
from fxq.data.batches import Batches
from fxq.data.calling import Forward, progress
from fxq.data.sample import Data
from fxq.errors import AccuracyError, ConfigError
from fxq.ptq.blocks.workplace import Workplace
from fxq.ptq.job import Job, converted
from fxq.ptq.techniques.driver import Techniques
from fxq.runtime.graph_module import check_unchanged
from fxq.runtime.state import find_model_plan


@ordinary_tensors()
def _measured(
    float_model: nn.Module, quantized: nn.Module, batches: Iterable[object], forward: Forward | None
) -> Meter:
    whole = find_model_plan(quantized)
    if whole is None or not whole.is_converted or whole.engine == "reference":
        raise ConfigError(
            "compare takes the float model, and then the result of quantize, convert_fx or load."
        )
    check_unchanged(quantized, "compared")
    meter = Meter(Twins(float_model, quantized, forward))
    data = Batches(batches, meter.twins.float, forward)
    meter.measure(data, data.count)
    return meter


def compare(
    float_model: nn.Module,
    quantized: nn.Module,
    batches: Iterable[object],
    *,
    forward: Forward | None = None,
) -> Comparison:
    """Each layer's own error, the accumulated error, what it clips, and its time."""
    return comparison_of(_measured(float_model, quantized, batches, forward))


class Tuned(NamedTuple):
    model: nn.Module
    qconfig_mapping: QConfigMapping


def _number(score: Any) -> float:
    try:
        return float(score)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(f"evaluate must return one number, not {score!r:.60}.") from None


def _leaving_some(moves: list[Move], most: int | None) -> list[Move]:
    """The first moves, as long as they change at most so many layers and leave one quantized."""
    modules, changed, floats = {module for module, _ in moves}, set[str](), set[str]()

    def is_allowed(move: Move) -> bool:
        changed.add(move[0])
        floats.update(move[:1] if move[1] == "float" else ())
        return floats != modules and (most is None or len(changed) <= most)

    return list(itertools.takewhile(is_allowed, (move for move in moves if move != ("", "float"))))


def autotune(
    model: nn.Module,
    batches: Iterable[object],
    evaluate: Callable[[nn.Module], float],
    max_drop: float = 0.01,
    *,
    higher_is_better: bool = True,
    max_layers: int | None = None,
    mode: str = "static",
    weight_bits: int = 8,
    group_size: int = 32,
    qconfig_mapping: object = None,
    forward: Forward | None = None,
    **options: Any,
) -> Tuned:
    """Moves the fewest layers to safer modes, until `evaluate` is within `max_drop` of float's.

    `max_drop` is in the metric's own units. It raises `AccuracyError` if that takes more than
    `max_layers`, or leaves nothing quantized. The other arguments are those of `quantize`.
    """
    if not (isinstance(max_drop, int | float) and max_drop >= 0):
        raise ConfigError(f"max_drop must be a number, zero or more, not {max_drop!r:.60}.")
    if options.keys() & {"inplace", "merge_ranks"}:
        raise ConfigError(
            "autotune takes no inplace or merge_ranks: it works on copies, and alone."
        )
    check_model(model)
    start = mapping_for(mode, weight_bits, group_size, qconfig_mapping)
    check_ranges, tokenizer = options.pop("check_ranges", True), options.pop("tokenizer", None)
    place, tokens = (
        Workplace(chosen_device(options.pop("device", None))),
        options.pop("tokens", None),
    )
    techniques = Techniques(**{**dict.fromkeys(vars(Techniques())), **options})
    with ordinary_tensors(), working_at(place, model, forward):
        job = Job(
            model,
            Data(Batches(batches, model, forward, tokenizer), tokens=tokens),
            techniques,
            place=place,
        )
        sample = [batch for _, batch in job.data.sample().named()]
        baseline = _number(evaluate(sharing_copy(model).eval()))
    if not math.isfinite(baseline):
        raise ConfigError(f"evaluate gave {baseline} for the float model.")

    def calibrated(moves: list[Move]) -> nn.Module:
        with working_at(place, model, forward):
            return job.calibrated(with_moves(start, moves))

    def attempt(moves: list[Move]) -> Trial:
        with ordinary_tensors():
            quantized = finished(converted(calibrated(moves), check_ranges, job.place))
            drop = (baseline - _number(evaluate(quantized))) * (1 if higher_is_better else -1)
        bar.update()
        return Trial(moves, quantized, math.inf if math.isnan(drop) else drop)

    with progress(itertools.count(), "Trying", "model") as bar:
        search = Search(attempt, max_drop, attempt([]))
        if not search.has_succeeded:
            meter = _measured(model, search.best.model, sample, forward)
            with ordinary_tensors():
                moves = ranked_moves(meter, meter.sensitivities(sample[0]))
            del meter
            if moves := _leaving_some(moves, max_layers):
                search.run(moves)
    best = search.best
    result = Tuned(best.model, with_moves(start, best.moves))
    if not search.has_succeeded:
        error = AccuracyError(
            f"No model that was tried is within {max_drop:g} of float's {baseline:.6g}. The best, "
            f"with {len(dict(best.moves))} layers in safer modes, drops by {best.drop:.3g}, and is "
            "this error's .best. Allow more, calibrate on other data, or train with prepare_qat_fx."
        )
        error.best = result
        raise error
    warn_of_low_coverage(result.model)
    return result
