"""Keeps the techniques' choices in a prepared model's `state_dict`, as plain tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import StateDict, add_load_pre_hook
from fxq.formats.tuning import Tuning
from fxq.ir.plan import Edge
from fxq.ir.weights import WeightUse
from fxq.observers.reading import unwrapped
from fxq.observers.scaled import Scaled
from fxq.paths import join
from fxq.ptq.calibration import observer_slots
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.state import plan_of, whole_plan

CHOICES = "_fxq_choices."
_EXPERT = re.compile(r"(.*)\.expert_(\d+)\.\w+")


def _uses(model: nn.Module) -> Iterator[tuple[str, WeightUse]]:
    for index, (weight, use) in enumerate(whole_plan(model).weights.uses()):
        yield join(weight.paths[0], str(index)), use


def _edges(model: nn.Module) -> Iterator[tuple[str, Edge, dict[str, Any], str]]:
    for path, graph in graphs_in(model):
        for index, members, name in observer_slots(graph):
            yield join(path, name), plan_of(graph).edges[index], members, name


def _choices_of(use: WeightUse) -> dict[str, Tensor | None]:
    found = {"input_mean": use.input_mean, **(use.tuning or Tuning()).as_tensors()}
    for index, tuning in (use.experts or {}).items():
        found |= {f"expert_{index}.{name}": value for name, value in tuning.as_tensors().items()}
    return found


def _tuning_from(find: Callable[[str], Any]) -> Tuning | None:
    tuning = Tuning.of_tensors(find)
    return tuning if tuning.as_tensors() else None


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

    stacks = defaultdict[str, set[int]](set)
    for found in filter(None, (_EXPERT.fullmatch(key, len(prefix + CHOICES)) for key in state)):
        stacks[found[1]].add(int(found[2]))
    for at, use in _uses(model):
        use.input_mean, use.tuning = take(at, "input_mean"), _tuning_from(partial(take, at))
        experts = {i: Tuning.of_tensors(partial(take, f"{at}.expert_{i}")) for i in stacks[at]}
        use.experts = experts or None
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
