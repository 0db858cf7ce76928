"""Keeps the techniques' choices in a prepared model's `state_dict`, as plain tensors."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import StateDict, add_load_pre_hook
from fxq.formats.tuning import Tuning, WeightQParams
from fxq.ir.plan import Edge
from fxq.ir.weights import WeightUse
from fxq.observers.reading import unwrapped
from fxq.observers.scaled import Scaled
from fxq.paths import join
from fxq.ptq.calibration import observer_slots
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.state import plan_of, whole_plan

CHOICES = "_fxq_choices."


def _uses(model: nn.Module) -> Iterator[tuple[str, WeightUse]]:
    for index, (weight, use) in enumerate(whole_plan(model).weights.uses()):
        yield join(weight.paths[0], str(index)), use


def _edges(model: nn.Module) -> Iterator[tuple[str, Edge, dict[str, Any], str]]:
    for path, graph in graphs_in(model):
        for index, members, name in observer_slots(graph):
            yield join(path, name), plan_of(graph).edges[index], members, name


def _choices_of(use: WeightUse) -> dict[str, Tensor | None]:
    tuning = use.tuning or Tuning()
    found = {"input_mean": use.input_mean, "smoothing": tuning.smoothing, "gain": tuning.gain}
    if (qparams := tuning.qparams) is None:
        return found
    rule = [
        qparams.limit,
        qparams.per_channel,
        *([] if tuning.checksum is None else [tuning.checksum]),
    ]
    found |= {"scale": qparams.scale, "zero_point": qparams.zero_point, "rule": torch.tensor(rule)}
    return found | {"qdata": tuning.chosen_qdata()}


def _peaks(observer: nn.Module) -> Any:
    return getattr(unwrapped(observer), "peaks", None)


def _save(model: nn.Module, state: StateDict, prefix: str, _: object) -> None:
    if whole_plan(model).is_converted:
        return
    found = {at: _choices_of(use) for at, use in _uses(model)}
    for at, edge, members, name in _edges(model):
        factors = members[name].factors if isinstance(members[name], Scaled) else None
        padding = (
            torch.tensor(edge.padding_seen, dtype=torch.float64) if any(edge.padding_seen) else None
        )
        found[at] = {"smoothing": edge.smoothing, "factors": factors, "padding": padding}
        found[at]["faintest"] = getattr(_peaks(members[name]), "faintest", None)
    for at, choices in found.items():
        kept = {name: value for name, value in choices.items() if value is not None}
        # Copies, since uses share some, which safetensors would refuse.
        state.update({f"{prefix}{CHOICES}{at}.{k}": v.clone() for k, v in kept.items()})


def _load(model: nn.Module, state: StateDict, prefix: str, *_: object) -> None:
    """Whatever is left over is for another configuration, and torch reports it."""
    if whole_plan(model).is_converted or not any(key.startswith(prefix + CHOICES) for key in state):
        return

    def take(at: str, name: str) -> Any:
        value = state.pop(f"{prefix}{CHOICES}{at}.{name}", None)
        return None if value is None else value.to("cpu", copy=True)

    for at, use in _uses(model):
        use.input_mean, tuning = (
            take(at, "input_mean"),
            Tuning(take(at, "smoothing"), take(at, "gain")),
        )
        if (rule := take(at, "rule")) is not None:
            limit, per_channel, *checksum = rule.tolist()
            tuning.qparams = WeightQParams(
                take(at, "scale"), take(at, "zero_point"), limit, bool(per_channel)
            )
            tuning.qdata, tuning.checksum = take(at, "qdata"), next(iter(checksum), None)
        use.tuning = tuning if any(value is not None for value in vars(tuning).values()) else None
    for at, edge, members, name in _edges(model):
        edge.smoothing, factors, padding = (
            take(at, k) for k in ("smoothing", "factors", "padding")
        )
        edge.padding_seen = (0, 0) if padding is None else tuple(padding.tolist())
        observer = members[name]
        observer = observer.activation_post_process if isinstance(observer, Scaled) else observer
        members[name] = observer if factors is None else Scaled(observer, factors).eval()
        if (peaks := _peaks(observer)) is not None:
            peaks.faintest = take(at, "faintest")


def keep_choices_in_state(model: nn.Module) -> None:
    model.register_state_dict_post_hook(_save)
    add_load_pre_hook(model, partial(_load, model))
