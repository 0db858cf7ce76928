"""Simulates the weights that are in no graph: functional ones, and those of recurrent layers.

While a module whose code uses one is running, a mode hands its rounded form to each layer's call.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxq._torch import Args, Function, Kwargs, children_of, current_function_mode, parameters_of
from fxq.capture.weight_log import Uses
from fxq.ir.weights import Route, WeightTable, WeightUse
from fxq.nn.qat import FakeQuantizeWeight, round_input
from fxq.observers.reading import Mode
from fxq.ops.weight_calls import Role, WeightCall, index_into_stack, is_transposing, weight_call
from fxq.paths import PRIVATE, fetch, join, layer_name
from fxq.runtime.graph_module import add_private, graphs_in, private_home
from fxq.runtime.state import state_of
from fxq.tracking.function_mode import FunctionMode


class Simulated(NamedTuple):
    owner: nn.Module
    name: str
    quantizer: FakeQuantizeWeight
    rounds_input: bool


def _expert_of_each_row(call: WeightCall) -> Tensor:
    x, count = call.input, len(call.weight)
    if "offs" not in call.options:
        return torch.arange(count, device=x.device).unsqueeze(1)
    rows = torch.arange(len(x), device=x.device)
    return torch.searchsorted(call.options["offs"], rows, right=True).clamp(max=count - 1)


class _Rounding(FunctionMode):
    def __init__(self, weights: list[Simulated]) -> None:
        super().__init__()
        self.weights = weights
        self._stored = {id(parameters_of(w.owner).get(w.name)): w for w in weights}
        self._rounded: dict[int, Tensor] = {}
        # Each rounded weight and view of one, which so keeps its id, and the expert that it is.
        self._views: dict[int, tuple[Tensor, Simulated, int]] = {}

    def _in_place_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or (weight := self._stored.get(id(value))) is None:
            return value
        if id(value) not in self._rounded:
            with torch.enable_grad():  # a later call may train
                self._rounded[id(value)] = rounded = weight.quantizer(value)[0]
            self._views[id(rounded)] = rounded, weight, 0
        return self._rounded[id(value)]

    def _as_layer(self, call: WeightCall, args: Args, kwargs: Kwargs) -> object:
        x, weight = call.input, self._in_place_of(call.weight)
        _, simulated, expert = self._views[id(weight)]
        if simulated.rounds_input and call.role is Role.LINEAR:
            which = _expert_of_each_row(call) if weight.dim() == 3 else expert
            x = round_input(x, simulated.quantizer, which)

        def swapped(value: object) -> object:
            return weight if value is call.weight else x if value is call.input else value

        return call.function(*map(swapped, args), **{k: swapped(v) for k, v in kwargs.items()})

    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        if func in (torch.lstm, torch.gru):
            lists: Any = (list(map(self._in_place_of, a)) if type(a) is list else a for a in args)
            return func(*lists, **kwargs)
        known = [
            value
            for value in (*args, *kwargs.values())
            if isinstance(value, Tensor) and (id(value) in self._stored or id(value) in self._views)
        ]
        call = weight_call(func, args, kwargs) if known else None
        if call and any(value is call.weight for value in known):
            return self._as_layer(call, args, kwargs)
        if known and args and args[0] is known[0]:
            index = index_into_stack(func, args)
            if index is not None or is_transposing(func, args):
                view = func(whole := self._in_place_of(args[0]), *args[1:], **kwargs)
                _, simulated, expert = self._views[id(whole)]
                self._views[id(view)] = view, simulated, expert if index is None else index
                return view
        return func(*args, **kwargs)


def start_rounding(weights: list[Simulated], *_: object) -> None:
    _Rounding(weights).__enter__()


def stop_rounding(weights: list[Simulated], *_: object) -> None:
    mode = current_function_mode()  # which is another if an earlier hook has raised
    if isinstance(mode, _Rounding) and mode.weights is weights:
        mode.__exit__(None, None, None)


def _untraced(table: WeightTable) -> Iterator[tuple[str, WeightUse]]:
    for weight, use in table.uses():
        if use.route is not Route.GRAPH:
            yield str(use.path) if use.route is Route.RECURRENT else weight.paths[0], use


def simulate_untraced(model: nn.Module, table: WeightTable, seen: dict[int, Uses]) -> None:
    # A graph runs no hook of ours on a module that it has taken in, so those around it need one.
    inlined = {
        join(path, guard.path)
        for path, graph in graphs_in(model)
        for guard in state_of(graph).guards[1:]
        if not isinstance(guard.module, nn.RNNBase)
    }
    by_module = defaultdict[nn.Module, list[Simulated]](list)
    for path, use in _untraced(table):
        place, _, name = path.rpartition(".")
        owner, weight = fetch(model, place), fetch(model, path)
        made = FakeQuantizeWeight(use, use.inputs_first or None, weight, repr(layer_name(path)))
        home = add_private(owner, private_home(owner), f"{name}_weight", made.to(weight.device))
        use.fake_quantizer = join(place, home)
        users = {path.rpartition(".")[0] for path in table.by_path[path].paths}
        for user in users | seen.get(id(weight), Uses()).macs.keys():
            outer = reversed(["", *itertools.accumulate(user.split("."), join)])
            inner = list(itertools.takewhile(inlined.__contains__, outer))
            users = users | {user, *(at.rpartition(".")[0] for at in inner)}
        for user in users:
            entry = Simulated(owner, name, made, use.mode is Mode.DYNAMIC)
            by_module[fetch(model, user)].append(entry)
    for module, weights in by_module.items():
        module.register_forward_pre_hook(partial(start_rounding, weights))
        module.register_forward_hook(partial(stop_rounding, weights), always_call=True)


def stop_simulating_untraced(model: nn.Module, table: WeightTable) -> None:
    """Notes in each weight's use how training rounded it, and takes out its quantizer."""
    for path, use in (pair for pair in _untraced(table) if pair[1].fake_quantizer):
        holder, _, name = use.fake_quantizer.rpartition(f"{PRIVATE}.")
        children, weight = children_of(fetch(model, holder[:-1])), fetch(model, path)
        quantizer = children_of(children[PRIVATE]).pop(name)
        if not children_of(children[PRIVATE]):
            del children[PRIVATE]
        tuning, use.fake_quantizer = quantizer.trained(weight, None), ""
        if quantizer.is_stack:
            outputs, inputs = (weight.mT if use.inputs_first else weight).shape[1:]
            use.experts = tuning.split(outputs, inputs, len(weight))
        else:
            use.tuning = tuning
