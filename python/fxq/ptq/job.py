"""Prepares, tunes and calibrates one model on one set of data, for any qconfig mapping."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxq.backends.config import BackendConfig
from fxq.capture.copying import move_to_cpu, sharing_copy
from fxq.config.mapping import QConfigMapping
from fxq.data.batches import Numbered
from fxq.data.calling import BATCH_FORMS, example_of
from fxq.data.items import on_device
from fxq.data.sample import FOR_ERRORS, Data
from fxq.data.variety import Variety
from fxq.distributed.calibration import merging_ranks
from fxq.distributed.ranks import Ranks, Result
from fxq.errors import CaptureError
from fxq.passes import pipeline
from fxq.passes.convert.builders import Lowering
from fxq.passes.convert.weights import StoredWeights
from fxq.ptq.blocks.workplace import Workplace
from fxq.ptq.calibration import observe
from fxq.ptq.probe import Probe
from fxq.ptq.techniques.driver import apply
from fxq.ptq.techniques.tasks import Foldable, Techniques
from fxq.runtime.graph_module import GraphModule, graphs_in
from fxq.runtime.state import plan_of, whole_plan
from fxq.tracking.calls import Call, Example
from fxq.tracking.randomness import private_draws

_LARGE_BATCH = 1 << 20  # values


def _prepared(
    model: nn.Module,
    example: Example,
    mapping: QConfigMapping,
    inplace: bool,
    backend: BackendConfig | None = None,
) -> nn.Module:
    """Prepares a model. Capture runs its example four times, so a large batch is cut to two items.

    They can if the whole model traces, since a graph takes any batch size.
    """
    is_plain = isinstance(example, Call) and len(example.args) == 1 and not example.kwargs
    x: Any = example.args[0] if is_plain else None  # type: ignore[union-attr]
    is_large = isinstance(x, torch.Tensor) and x.dim() > 3 and x.numel() >= _LARGE_BATCH
    if is_large and len(x) > 2 and not inplace:
        with contextlib.suppress(CaptureError):
            prepared = pipeline.prepare(model, Call((x[:2],)), mapping, (None, backend))
            if not whole_plan(prepared).untraced:
                return prepared
    try:
        return pipeline.prepare(model, example, mapping, (None, backend), inplace=inplace)
    except CaptureError as error:
        error.add_note(f"The example was the first batch. {BATCH_FORMS}")
        raise


def _has_ranges(prepared: nn.Module) -> bool:
    return any(plan_of(graph).edges for _, graph in graphs_in(prepared))


@dataclass
class Job:
    model: nn.Module
    data: Data
    techniques: Techniques
    inplace: bool = False
    place: Workplace = field(default_factory=Workplace)
    backend: BackendConfig | None = None
    foldable: Foldable | None = None
    # Makes the result compute as it will in the runtime that it is for.
    as_served: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    is_random: bool = False  # the model draws as it runs
    example: Example = field(init=False)

    def __post_init__(self) -> None:
        batches = self.data.batches
        self.example = example_of(
            self.model, batches.shortened(batches.first, None), batches.forward
        )
        if self.place.device and isinstance(self.example, Call):
            self.example = on_device(self.example, next(self.model.parameters()).device)

    def observe(self, prepared: nn.Module, numbered: Iterable[Numbered]) -> None:
        if _has_ranges(prepared):
            ranks = merging_ranks(prepared) if self.data.is_shard else contextlib.nullcontext()
            with (
                ranks,
                private_draws(prepared.modules()) if self.is_random else contextlib.nullcontext(),
            ):
                observe(prepared, numbered, self.data.batches, self.place)

    def calibrated(self, mapping: QConfigMapping) -> nn.Module:
        prepared = _prepared(self.model, self.example, mapping, self.inplace, self.backend)
        if _has_ranges(prepared):
            variety = Variety(self.data.batches)
            any(variety.note(batch) for batch in self.data.from_all_over())
            variety.check()
        apply(self.techniques, prepared, self.data, self.place, self.foldable)
        self.observe(prepared, self.data)
        return prepared

    def agreed(self, work: Callable[[], Result]) -> Result:
        """Returns the first rank's result, since floats may differ between machines."""
        return Ranks(self.data.is_shard).of_first(work)


def converted(
    prepared: nn.Module,
    check_ranges: bool,
    place: Workplace,
    all_qparams: dict[GraphModule, list[Tensor]] | None = None,
) -> nn.Module:
    """Changes `prepared`."""
    all_qparams = pipeline.read_calibration(prepared) if all_qparams is None else all_qparams
    lowering = Lowering("", False, check_ranges, StoredWeights(place.pager.keep))
    pipeline.convert(move_to_cpu(prepared), all_qparams, lowering, False)
    return prepared


def probe_for(job: Job, holds_out: bool) -> Probe:
    unseen = job.data.hold_out() if holds_out else None
    sample = unseen or job.data.sample(FOR_ERRORS)
    try:
        return Probe(job.model, sample, bool(unseen), job.place)
    except Exception:
        # If the first batch fails too, capture has more to say of that.
        _prepared(sharing_copy(job.model), job.example, QConfigMapping(), inplace=True)
        raise
