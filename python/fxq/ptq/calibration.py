"""Runs batches through a prepared model, for its observers to see."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import children_of
from fxq.data.batches import Batches, Numbered, bytes_of
from fxq.data.calling import progress, run_batch
from fxq.data.padding import Padding, padded_form, watching_padding
from fxq.errors import warn
from fxq.io.shards import within
from fxq.ir.plan import Edge
from fxq.observers.switches import Observing
from fxq.paths import fetch
from fxq.ptq.blocks.scouting import Scout
from fxq.ptq.blocks.walk import Named, Walk
from fxq.ptq.blocks.workplace import Workplace
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.state import find_model_plan, plan_of
from fxq.runtime.training import calibrating
from fxq.tracking.batch_copy import copy_of
from fxq.tracking.snapshot import undone

_BYTES_AT_ONCE = 1 << 28  # of batches


def observer_slots(graph: Any) -> Iterator[tuple[int, dict[str, Any], str]]:
    """Each edge that has an observer, and the dict and key under which that is."""
    targets = {node.name: node.target for node in graph.graph.nodes}
    for index, edge in enumerate(plan_of(graph).edges):
        if edge.observer:
            parent, _, name = targets[edge.observer].rpartition(".")
            yield index, children_of(fetch(graph, parent)), name


@contextlib.contextmanager
def observers_replaced(
    model: nn.Module, substitute: Callable[[Edge, nn.Module], nn.Module]
) -> Iterator[None]:
    slots = [
        (plan_of(graph).edges[index], members, name, members[name])
        for _, graph in graphs_in(model)
        for index, members, name in observer_slots(graph)
    ]
    try:
        for edge, members, name, observer in slots:
            members[name] = substitute(edge, observer)
        yield
    finally:
        for _, members, name, observer in slots:
            members[name] = observer


class _Unpadded(nn.Module):
    """Hides padding from an observer. It counts toward the bounds, being ordinary input."""

    def __init__(self, padding: Padding, edge: Edge, observer: nn.Module) -> None:
        super().__init__()
        self.padding, self.edge, self.observer = padding, edge, observer

    def forward(self, x: Any) -> Any:
        edge = self.edge
        if edge.channels or not isinstance(x, Tensor) or (real := self.padding.without(x)) is x:
            return self.observer(x)
        self.observer(real)
        seen = (x if edge.smoothing is None else x * edge.smoothing.to(x.device)).nan_to_num(
            0, 0, 0
        )
        low, high = edge.padding_seen
        edge.padding_seen = min(low, float(seen.min())), max(high, float(seen.max()))
        return x


def _unpadded(padding: Padding, edge: Edge, observer: nn.Module) -> nn.Module:
    """Wraps an observer in `_Unpadded`, except in training, which rounds the padding too."""
    return observer if isinstance(observer, Observing) else _Unpadded(padding, edge, observer)


@contextlib.contextmanager
def _watching_unplanned(model: nn.Module) -> Iterator[None]:
    """Warns of the layers that calibration runs, and that the example did not."""
    whole = find_model_plan(model)
    paths = {module: path for path, module in model.named_modules()}
    missed = set(whole.uncalled()) if whole else set()
    ran: dict[str, None] = {}
    with contextlib.ExitStack() as hooks:
        for module in (module for module, path in paths.items() if path in missed):
            hooks.enter_context(
                module.register_forward_pre_hook(partial(_note, ran, paths[module]))
            )
        yield
    if ran:
        warn(
            f"Calibration ran {', '.join(map(repr, ran))}, which the example did not. They stay in "
            "float. To quantize them, use an example that runs them too."
        )


def _note(ran: dict[str, None], path: str, *_: Any) -> None:
    ran[path] = None


def _note_padding(model: nn.Module, batch: object, batches: Batches, padding: Padding) -> None:
    """A model that is calibrated on single texts will still be called on padded batches."""
    if (padded := padded_form(model, batch)) is not None:
        with (
            observers_replaced(model, lambda edge, _: _Unpadded(padding, edge, nn.Identity())),
            undone(module for module in model.modules() if not isinstance(module, _Unpadded)),
            contextlib.suppress(Exception),  # it may take no padding
        ):
            run_batch(model, padded, batches.forward, "a padded batch")


class _InStage(nn.Module):
    """Hides from an observer the code that a walk runs again for each stage."""

    def __init__(self, walk: Walk, observer: nn.Module) -> None:
        super().__init__()
        self.walk, self.observer = walk, observer

    def forward(self, x: object) -> object:
        return self.observer(x) if self.walk.is_in_stage else x


def _observe_by_blocks(
    model: nn.Module, named: Iterator[Named], batches: Batches, padding: Padding, place: Workplace
) -> None:
    """Fetches each block's weights once for many batches."""
    chain = None
    for some in within(_BYTES_AT_ONCE, ((pair, bytes_of(pair[1])) for pair in named)):
        name, first = some[0]
        if chain is None:
            with observers_replaced(model, lambda *_: nn.Identity()):
                chain = Scout(
                    model, (name, batches.shortened(first, None)), batches.forward
                ).chain()
        walk = Walk(model, chain, some, batches.forward, place)
        with (
            observers_replaced(model, lambda _, observer, walk=walk: _InStage(walk, observer)),  # type: ignore[misc]
            walk.running() as stages,
            progress(
                stages, "Calibrating", "block", len(chain.blocks) + 1, place.shows_progress
            ) as bar,
        ):
            for _ in bar:
                walk.run(advances=True)
        with place.running(model):
            _note_padding(model, place.fetched(first), batches, padding)


def observe(
    model: nn.Module, numbered: Iterable[Numbered], batches: Batches, place: Workplace | None = None
) -> None:
    """Runs `numbered`, which is all or a part of `batches`, through the observers."""
    named = ((f"calibration batch {number}", batch) for number, batch in numbered)
    with (
        calibrating(model),
        torch.no_grad(),
        _watching_unplanned(model),
        watching_padding(model) as padding,
        observers_replaced(model, partial(_unpadded, padding)),
    ):
        if place and place.is_streaming:
            copies = ((name, copy_of(batch)) for name, batch in named)  # a loader may reuse tensors
            return _observe_by_blocks(model, copies, batches, padding, place)
        with progress(named, "Calibrating", "batch", batches.count) as bar:
            for turn, (name, batch) in enumerate(bar, 1):
                run_batch(model, batch, batches.forward, name)
                if not turn & (turn - 1):
                    _note_padding(model, batch, batches, padding)
    return None
