"""Runs a float model beside its int8 form, and pairs each float layer's call with the int8 one."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._torch import Args, Function, Kwargs, tree_leaves
from fxq.analysis.replay import LayerCall, Replays, recording, replayable
from fxq.capture.adapters import adapt_again
from fxq.capture.architecture import architecture_of, conflicts
from fxq.capture.copying import check_model, cpu_copy, make_ready, move_to_cpu
from fxq.data.calling import Forward, run_batch
from fxq.errors import ConfigError
from fxq.nn.quantized.recurrent import INT8_CLASSES
from fxq.ops.paging import Keep, release
from fxq.ops.weight_calls import Role, base_id, weight_call
from fxq.paths import fetch, layer_name
from fxq.tracking.function_mode import FunctionMode

_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_NORMS = (F.batch_norm, torch.batch_norm)


@dataclass
class Pair:
    """One call of a layer. Its products compare with `wanted`, which is after any folded norm."""

    name: str
    module: str  # the name for a qconfig rule
    wanted: Tensor
    alone: Callable[[], Tensor]  # the int8 product of float's own input
    accumulated: Callable[[], Tensor]  # of the input that the int8 model gave it
    seconds: float
    float_seconds: float
    call: LayerCall | None = None  # None for a recurrent layer
    input: Tensor | None = None


# It may return what the float model is to go on with.
Visitor = Callable[[Pair], Tensor | None]


def float_twin(float_model: nn.Module, quantized: nn.Module) -> nn.Module:
    """A copy as capture saw it, in which the int8 layers' sources can be found."""
    check_model(float_model)
    twin = move_to_cpu(make_ready(cpu_copy(float_model)))
    saved = architecture_of(quantized)
    if not saved["trainable"]:  # training leaves parametrizations as they are
        for is_fatal, text in conflicts(saved, architecture_of(twin), twin):
            if is_fatal:
                text = text.replace("in the file", "in the model that was quantized")
                raise ConfigError(f"Pass the float model that was quantized: {text}.")
    return adapt_again(twin, saved["adapted"])


def _layer_call(func: object, args: Args, kwargs: object) -> tuple[Tensor, tuple[int, bool]] | None:
    """Returns a layer call's input, and its key: the weight's id, and whether it is a lookup."""
    if func in _TRANSPOSED and len(args) > 1:
        return args[0], (base_id(args[1]), False)
    use = weight_call(func, args, kwargs)
    return None if use is None else (use.input, (base_id(use.weight), use.role is Role.TABLE))


def _in_floats_order(calls: Iterable[LayerCall]) -> Iterator[LayerCall]:
    """A fused layer runs where its last op was, which may be after another call of its weight."""
    run: dict[tuple[str, int], LayerCall] = {}  # from one call of one graph
    for call in calls:
        place = call.layer.place
        if run and (call.use or place in run or place[0] != next(iter(run))[0]):
            yield from (run.pop(key) for key in sorted(run))
        if call.use:
            yield call
        else:
            run[place] = call
    yield from (run[key] for key in sorted(run))


class _Pairing(FunctionMode):
    def __init__(self, calls: dict[tuple[int, bool], deque[LayerCall]], visit: Visitor) -> None:
        super().__init__()
        self.calls, self.visit = calls, visit
        self.before_norms: dict[int, Pair] = {}

    def _visited(self, pair: Pair) -> Tensor:
        other = self.visit(pair)
        release([pair.call.input, *pair.call.layer.buffers()] if pair.call else [])
        return pair.wanted if other is None else torch.empty_like(pair.wanted).copy_(other)

    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        start = time.perf_counter()
        result = func(*args, **kwargs)
        seconds = time.perf_counter() - start
        if func in _NORMS and args and (pair := self.before_norms.pop(id(args[0]), None)):
            pair.wanted, pair.float_seconds = result, pair.float_seconds + seconds
            return self._visited(pair)
        x, key = _layer_call(func, args, kwargs) or (None, None)
        if x is None or key is None or not self.calls.get(key):
            return result
        call = self.calls[key].popleft()
        source, x = call.layer.source, x.clone() if call.layer.has_norm else x
        products = (partial(call.on, x), call.as_it_was)
        names = (layer_name(source), source.rpartition(".")[0])
        pair = Pair(*names, result, *products, call.seconds, seconds, call, x)
        if not call.layer.has_norm:
            return self._visited(pair)
        self.before_norms[id(result)] = pair
        return result


@contextlib.contextmanager
def _timing(modules: dict[str, nn.Module], note: Callable[..., object]) -> Iterator[None]:
    """Times these modules, and sends each call's path, time, arguments and result to `note`."""

    def forward(path: str, run: Callable[..., object], *args: object, **kwargs: object) -> object:
        start = time.perf_counter()
        result = run(*args, **kwargs)
        return note(path, time.perf_counter() - start, (args, kwargs), result)

    try:
        for path, module in modules.items():
            vars(module)["forward"] = partial(forward, path, module.forward)
        yield
    finally:
        for module in modules.values():
            vars(module).pop("forward", None)


class Twins:
    def __init__(
        self,
        float_model: nn.Module,
        quantized: nn.Module,
        forward: Forward | None,
        keep: Keep = list,
    ) -> None:
        self.quantized, self.forward, self.replays = quantized, forward, Replays(keep)
        self.float = float_twin(float_model, quantized)
        kinds = tuple(INT8_CLASSES.values())
        modules: list[tuple[str, Any]] = list(quantized.named_modules())
        self.recurrent: dict[str, Any] = {p: m for p, m in modules if isinstance(m, kinds)}
        self.weights = {}
        for layer in replayable(quantized):
            with contextlib.suppress(AttributeError):  # a constant of the graph's own
                self.weights[layer] = base_id(fetch(self.float, layer.source))
        self._calls: list[LayerCall] = []
        self._sequences: list[tuple[str, float, Tensor]] = []

    def run_int8(self, batch: object, name: str) -> object:
        def note(path: str, seconds: float, _: object, result: object) -> object:
            self._sequences.append((path, seconds, tree_leaves(result)[0].clone()))
            return result

        self._sequences = []
        with recording(self.quantized, self.replays) as self._calls, _timing(self.recurrent, note):
            return run_batch(self.quantized, batch, self.forward, name)

    def run_float(self, batch: object, name: str, visit: Visitor) -> Any:
        """Pairs its layers' calls with those of the latest `run_int8`, each in their order."""
        calls, sequences = defaultdict[Any, deque[Any]](deque), defaultdict[str, deque[Any]](deque)
        for call in self._calls:
            calls[self.weights.get(call.layer), call.is_lookup].append(call)
        calls.update({key: deque(_in_floats_order(found)) for key, found in calls.items()})
        for path, *rest in self._sequences:
            sequences[path].append(rest)

        def note(path: str, float_seconds: float, call: Any, result: object) -> Any:
            if sequences[path]:
                (seconds, got), wanted = sequences[path].popleft(), tree_leaves(result)[0]
                alone = tree_leaves(self.recurrent[path](*call[0], **call[1]))[0]
                other = visit(
                    Pair(path, path, wanted, lambda: alone, lambda: got, seconds, float_seconds)
                )
                wanted.copy_(wanted if other is None else other)
            return result

        floats = {path: fetch(self.float, path) for path in self.recurrent}
        with _timing(floats, note), _Pairing(calls, visit):
            return run_batch(self.float, batch, self.forward, name)
