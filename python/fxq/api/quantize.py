"""`quantize`: prepare, calibrate and convert in one call, and check what comes of it."""

import contextlib
import gc
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from fxq.analysis.summary import warn_of_low_coverage
from fxq.api.common import Config, ordinary_tensors
from fxq.api.convert import finished
from fxq.api.prepare import ready_for_calibration
from fxq.capture.copying import check_model, cpu_copy, deep_copy, restored_on_failure
from fxq.config.mapping import QConfigMapping, as_mapping
from fxq.config.qconfig import default_dynamic_qconfig, default_qconfig, get_weight_only_qconfig
from fxq.data.batches import Batches
from fxq.data.calling import Forward
from fxq.data.sample import MOST_TOKENS, Data
from fxq.distributed.ranks import Ranks, accelerator_of, has_other_ranks, talking_on
from fxq.errors import ConfigError, check_choice
from fxq.io.offloading import execution_device, is_offloaded, offloaded_copy, take_over
from fxq.ir.plan import Outcome
from fxq.ops.native import release_freed_memory
from fxq.ops.paging import read_into_memory
from fxq.passes import pipeline
from fxq.passes.convert.weights import check_convertible
from fxq.ptq.auto import ModeSearch, error_of, judge
from fxq.ptq.blocks.pager import Pager
from fxq.ptq.blocks.workplace import Workplace
from fxq.ptq.job import Job, converted, probe_for
from fxq.ptq.probe import RUINED, Probe
from fxq.ptq.techniques.tasks import Techniques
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


def chosen_device(device: object) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.zeros(1, device=device).cpu().to(device).device  # type: ignore[call-overload]
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise ConfigError(
            f"Cannot compute on the device {device!r:.40}: {str(error).splitlines()[0]}"
        ) from error


@dataclass(frozen=True)
class Options:
    """The keywords of `quantize` that say what to do, and how to read the batches."""

    mode: str = "auto"
    weight_bits: int = 8
    group_size: int = 32
    qconfig_mapping: QConfigMapping | Config | None = None
    techniques: Techniques = field(default_factory=lambda: Techniques(*[None] * 5))
    tokens: int | None = None
    check_ranges: bool = True
    forward: Forward | None = None
    tokenizer: Any = None
    merge_ranks: bool = True

    def __post_init__(self) -> None:
        self.mapping()
        if self.tokens is not None and not (
            type(self.tokens) is int and 0 < self.tokens <= MOST_TOKENS
        ):
            raise ConfigError(
                f"tokens must be a whole number from 1 to {MOST_TOKENS:,}, not {self.tokens!r:.40}."
            )

    def mapping(self) -> QConfigMapping:
        return mapping_for(self.mode, self.weight_bits, self.group_size, self.qconfig_mapping)

    @property
    def is_auto(self) -> bool:
        return (self.mode, self.weight_bits) == ("auto", 8) and self.qconfig_mapping is None

    def data(self, batches: Iterable[Any], model: nn.Module, place: Workplace) -> Data:
        is_shard = self.merge_ranks and has_other_ranks()
        given = (batches, model, self.forward, self.tokenizer)
        read = partial(Batches, *given, is_costly=place.is_streaming)
        return Data(Ranks(is_shard).each(read), is_shard, self.tokens)


@ordinary_tensors()
def quantize(
    model: nn.Module,
    batches: Iterable[Any],
    mode: str = "auto",
    *,
    weight_bits: int = 8,
    group_size: int = 32,
    inplace: bool = False,
    convert: bool = True,
    device: torch.device | str | int | None = None,
    tokens: int | None = None,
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

    The last five switch those techniques on or off, and `tokens` is the size of their sample. By
    default each runs where it helps. They go a block at a time, on `device` if that is given.

    With `inplace`, `model` itself is converted, and each float weight is freed as its layer is
    done. If this raises, it is left as it was. `check_ranges` is that of `convert_fx`, and
    `forward`, `tokenizer` and `merge_ranks` are those of `calibrate`.

    Without `convert`, it returns the calibrated model, for `prepare_qat_fx` or `convert_fx`.
    """
    techniques = Techniques(equalize, smooth, search_ranges, compensate, correct_bias)
    reading = (tokens, check_ranges, forward, tokenizer, merge_ranks)
    options = Options(mode, weight_bits, group_size, qconfig_mapping, techniques, *reading)
    check_model(model)
    place = Workplace(chosen_device(device), Pager(is_offloaded(model)), inplace)
    if place.pager.is_on and not convert:
        raise ConfigError(
            "convert=False keeps the float weights. Load the model without offloading."
        )
    if place.pager.is_on:
        place.device = place.device or chosen_device(execution_device(model))
        model = model if inplace else offloaded_copy(model)
    with contextlib.ExitStack() as undoing:
        if place.pager.is_on:
            undoing.enter_context(restored_on_failure(model))
            take_over(model)
        with working_at(place, model, forward):
            job = Job(
                model,
                options.data(batches, model, place),
                techniques,
                inplace or place.pager.is_on,
                place,
            )
            if not convert:
                with restored_on_failure(model if inplace else nn.Module()) as restore:
                    return ready_for_calibration(_calibrated(job, options, restore)[0])
            result, outcome = run_job(job, options, undoing.close)
    read_into_memory([*result.parameters(), *result.buffers()])
    judge(result, outcome)
    return result


@contextlib.contextmanager
def working_at(place: Workplace, model: nn.Module, forward: Forward | None) -> Iterator[None]:
    devices = list(dict.fromkeys(parameter.device for parameter in model.parameters()))
    with contextlib.ExitStack() as stack:
        stack.enter_context(talking_on(place.device or accelerator_of(model)))
        stack.enter_context(place.pager.paging())
        if devices in ([], [place.device]):
            place.device = None
        elif place.device and forward:
            stack.enter_context(place.following(devices[0]))
        yield


def _calibrated(
    job: Job, options: Options, restore: Callable[[], None]
) -> tuple[nn.Module, Outcome | Probe]:
    """Returns the prepared model, and what was measured of it, or else what can measure it."""
    probe = probe_for(job, holds_out=options.is_auto or bool(job.data.unseen))
    job.is_random = probe.is_random
    if not options.is_auto:
        return job.calibrated(options.mapping()), probe
    return _searched(ModeSearch(job, probe, restore), options.mapping(), options.check_ranges)


def run_job(
    job: Job, options: Options, on_no_return: Callable[[], object] = tuple
) -> tuple[nn.Module, Outcome]:
    """Returns the converted model, and what was measured of it."""
    finishing = contextlib.ExitStack()
    with restored_on_failure(job.model if job.inplace else nn.Module()) as restore:
        prepared, outcome = _calibrated(job, options, restore)
        all_qparams = pipeline.read_calibration(prepared)
        if job.inplace:  # later on there is no way back
            check_convertible(prepared)
            finishing.enter_context(
                _interrupts_put_off() if job.place.is_frugal else contextlib.nullcontext()
            )
    with finishing:
        del restore
        on_no_return()
        if job.inplace:
            gc.collect()  # the tracer's remains refer to the weights
        result = finished(converted(prepared, options.check_ranges, job.place, all_qparams))
    release_freed_memory()
    if isinstance(outcome, Probe):
        with job.as_served():
            outcome = Outcome(job.agreed(partial(error_of, result, outcome)), outcome.is_unseen)
    return _measured(result, outcome), outcome


def _searched(
    search: ModeSearch, mapping: QConfigMapping, check_ranges: bool
) -> tuple[nn.Module, Outcome]:
    """Returns the prepared model with the best modes, which has by now seen all the data."""
    job, outcome = search.job, search.run(mapping)
    job.observe(search.prepared, job.data.held_out())
    if job.inplace and outcome.error > RUINED and not outcome.is_chaotic:
        best = finished(
            converted(
                cpu_copy(search.prepared)
                if job.place.pager.is_on
                else deep_copy(search.prepared, True),
                check_ranges,
                job.place,
            )
        )
        judge(_measured(best, outcome), outcome)  # it raises, and the model is restored
    return search.prepared, outcome


def _measured(model: nn.Module, outcome: Outcome) -> nn.Module:
    whole_plan(model).outcome = outcome
    warn_of_low_coverage(model)
    return model
