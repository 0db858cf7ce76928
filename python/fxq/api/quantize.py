"""`quantize`: prepare, calibrate and convert in one call, and check what comes of it."""

import contextlib
import gc
import signal
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch import nn

from fxq.analysis.summary import warn_of_low_coverage
from fxq.api.common import Config, ordinary_tensors
from fxq.api.convert import finished
from fxq.capture.copying import check_model, deep_copy, restored_on_failure
from fxq.config.mapping import QConfigMapping, as_mapping
from fxq.config.qconfig import default_dynamic_qconfig, default_qconfig, get_weight_only_qconfig
from fxq.data.batches import Batches
from fxq.data.calling import Forward
from fxq.data.sample import Data
from fxq.distributed.calibration import has_other_ranks, on_each_rank
from fxq.errors import ConfigError, check_choice
from fxq.ir.plan import Outcome
from fxq.ops.native import release_freed_memory
from fxq.passes import pipeline
from fxq.passes.convert.weights import check_convertible
from fxq.ptq.auto import ModeSearch, error_of, judge
from fxq.ptq.job import Job, converted, probe_for
from fxq.ptq.probe import RUINED
from fxq.ptq.techniques.driver import Techniques
from fxq.runtime.state import whole_plan


def mapping_for(mode: str, weight_bits: int, group_size: int, given: object) -> QConfigMapping:
    """Returns the qconfig mapping for these options. For "auto" it is the first one to try."""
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


@contextlib.contextmanager
def _interrupts_put_off() -> Iterator[None]:
    """Holds Ctrl-C back until the block has ended. Only the main thread is ever interrupted."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is None
    ):
        yield
        return
    received: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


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

    The last five switch those techniques on or off. By default each runs where it helps.

    With `inplace`, `model` itself is converted, and each float weight is freed as its layer is
    done. If this raises, it is left as it was. `check_ranges` is that of `convert_fx`, and
    `forward`, `tokenizer` and `merge_ranks` are those of `calibrate`.
    """
    mapping = mapping_for(mode, weight_bits, group_size, qconfig_mapping)
    is_auto = (mode, weight_bits) == ("auto", 8) and qconfig_mapping is None
    techniques = Techniques(equalize, smooth, search_ranges, compensate, correct_bias)
    check_model(model)
    read = partial(Batches, batches, model, forward, tokenizer)
    is_shard = merge_ranks and has_other_ranks()
    data = Data(on_each_rank(read) if is_shard else read(), is_shard)
    job = Job(model, data, techniques, inplace)
    finishing = contextlib.ExitStack()
    with restored_on_failure(model if inplace else nn.Module()) as restore:
        probe = probe_for(job, holds_out=is_auto)
        job.is_random = probe.is_random
        if is_auto:
            prepared, outcome = _searched(ModeSearch(job, probe, restore), mapping, check_ranges)
        else:
            prepared = job.calibrated(mapping)
        all_qparams = pipeline.read_calibration(prepared)
        if inplace:  # later on there is no way back
            check_convertible(prepared)
            finishing.enter_context(_interrupts_put_off())
    with finishing:
        del restore
        if inplace:
            gc.collect()  # the tracer's remains refer to the weights
        result = finished(converted(prepared, check_ranges, all_qparams))
    release_freed_memory()
    if not is_auto:
        outcome = Outcome(job.agreed(lambda: error_of(result, probe)), False)
    judge(_measured(result, outcome), outcome)
    return result


def _searched(
    search: ModeSearch, mapping: QConfigMapping, check_ranges: bool
) -> tuple[nn.Module, Outcome]:
    """Returns the prepared model with the best modes, which has by now seen all the data."""
    job, outcome = search.job, search.run(mapping)
    job.observe(search.prepared, job.data.held_out())
    if job.inplace and outcome.error > RUINED and not outcome.is_chaotic:
        best = finished(converted(deep_copy(search.prepared, True), check_ranges))
        judge(_measured(best, outcome), outcome)  # it raises, and the model is restored
    return search.prepared, outcome


def _measured(model: nn.Module, outcome: Outcome) -> nn.Module:
    whole_plan(model).outcome = outcome
    warn_of_low_coverage(model)
    return model
