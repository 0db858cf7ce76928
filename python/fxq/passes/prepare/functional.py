"""Simulates the weights that are in no graph: functional ones, and those of recurrent layers.

While a module whose code uses one is running, a mode hands its rounded form to each layer's call.
"""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, MethodType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from fxq._torch import Args, Function, Kwargs, children_of, parameters_of
from fxq.capture.weight_log import Uses
from fxq.errors import InputError
from fxq.ir.weights import Route, WeightTable, WeightUse
from fxq.nn.qat import FakeQuantizeWeight, round_input, round_items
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
        if not torch.compiler.is_compiling():
            _check_checkpoints(simulated)
        if simulated.rounds_input and call.role is Role.LINEAR:
            which = _expert_of_each_row(call) if weight.dim() == 3 else expert
            x = round_input(x, simulated.quantizer, which)
        elif simulated.rounds_input and call.role is Role.CONV and x.dim() == weight.dim():
            x = round_items(x, simulated.quantizer)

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


class _RoundingForward:
    """A module's `forward`, around the one that it had."""

    def __init__(self, module: nn.Module, weights: list[Simulated]) -> None:
        self.module, self.weights, self.inner = module, weights, vars(module).get("forward")

    @property
    def __wrapped__(self) -> Function:
        """Trainers and `generate` ask it for its parameters."""
        return self.inner or MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> CodeType:
        return self.__wrapped__.__code__

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        with _Rounding(self.weights):
            if self.inner is not None:
                return self.inner(*args, **kwargs)
            return type(self.module).forward(self.module, *args, **kwargs)


def _check_checkpoints(weight: Simulated) -> None:
    """A checkpoint's second forward would use the float weight, unless it calls the module."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _RoundingForward.__call__.__code__:
        if frame.f_globals is vars(torch.utils.checkpoint):
            owner = type(weight.owner).__name__
            raise InputError(
                f"{owner}.{weight.name} is used in a checkpoint around a function, whose second "
                "forward could not round it. Checkpoint the module that uses it, or give that "
                "module a rule with None."
            )
        frame = frame.f_back


def _untraced(table: WeightTable) -> Iterator[tuple[str, WeightUse]]:
    for weight, use in table.uses():
        if use.route is not Route.GRAPH:
            yield str(use.path) if use.route is Route.RECURRENT else weight.paths[0], use


def simulate_untraced(model: nn.Module, table: WeightTable, seen: dict[int, Uses]) -> None:
    # A graph does not call a module that it has taken in, so those around that need the mode too.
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
        made = FakeQuantizeWeight(
            use, int(use.inputs_first) or None, weight, repr(layer_name(path))
        )
        home = add_private(owner, private_home(owner), f"{name}_weight", made.to(weight.device))
        use.fake_quantizer = join(place, home)
        users = {path.rpartition(".")[0] for path in table.by_path[path].paths}
        for user in users | seen.get(id(weight), Uses()).macs.keys():
            outer = reversed(["", *itertools.accumulate(user.split("."), join)])
            inner = list(itertools.takewhile(inlined.__contains__, outer))
            users = users | {user, *(at.rpartition(".")[0] for at in inner)}
        for user in users:
            entry = Simulated(owner, name, made, use.mode is not Mode.WEIGHT_ONLY)
            by_module[fetch(model, user)].append(entry)
    for module, weights in by_module.items():
        vars(module)["forward"] = _RoundingForward(module, weights)


def remove_rounding_forwards(model: nn.Module) -> None:
    """Takes off the autocast too that accelerate puts around a model for its training."""
    for module in model.modules():
        forward = vars(module).pop("_original_forward", None) or vars(module).get("forward")
        forward = forward.inner if isinstance(forward, _RoundingForward) else forward
        if forward is None or getattr(forward, "__func__", None) is type(module).forward:
            vars(module).pop("forward", None)
        else:
            vars(module)["forward"] = forward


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
