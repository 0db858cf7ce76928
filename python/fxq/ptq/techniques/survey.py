"""Runs the float model on a sample, and gathers the statistics of some of its layers."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import Args, Function, Kwargs, without_autocast
from fxq.data.calling import progress, run_batch
from fxq.data.padding import watching_padding
from fxq.data.sample import Sample
from fxq.ops.weight_calls import Role, WeightCall, base_id, weight_call
from fxq.ptq.calibration import observers_replaced
from fxq.ptq.techniques.layers import Layer
from fxq.ptq.techniques.statistics import Needs, Statistics
from fxq.tracking.function_mode import FunctionMode
from fxq.tracking.snapshot import undone


class _Enough(BaseException):
    """Ends a batch early, once no layer that is wanted will run again."""


class _Uses(FunctionMode):
    def __init__(
        self, layers: Collection[Layer], note: Callable[[Layer, WeightCall], None]
    ) -> None:
        super().__init__()
        self.note, self.layers = note, defaultdict[int, list[Layer]](list)
        for layer in layers:
            self.layers[base_id(layer.stored)].append(layer)

    def _layers_in(self, call: WeightCall) -> Iterator[Layer]:
        upright = call.weight.mT if call.inputs_first else call.weight
        for layer in self.layers.get(base_id(call.weight), ()):
            is_same = _geometry(upright) == _geometry(layer.weight)
            if is_same and call.options.get("groups", 1) == layer.groups:
                yield layer

    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        call = weight_call(func, args, kwargs)
        # A wrong input is for the layer itself to complain of.
        result = func(*args, **kwargs)
        if call and call.role is not Role.TABLE:
            with torch.no_grad(), without_autocast():
                for layer in self._layers_in(call):
                    self.note(layer, call)
        return result


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class Survey:
    """Gathers statistics. Its first run counts each layer's calls, so later ones can stop early."""

    def __init__(self, model: nn.Module, layers: list[Layer], sample: Sample) -> None:
        self.model, self.layers, self.sample = model, layers, sample
        self._calls: list[Counter[Layer]] = []  # for each batch

    def _run(self, number: int, name: str, batch: Any, found: Mapping[Layer, Statistics]) -> None:
        is_known, calls = number < len(self._calls), Counter[Layer]()
        left = sum(self._calls[number][layer] for layer in found) if is_known else -1

        def note(layer: Layer, call: WeightCall) -> None:
            nonlocal left
            calls[layer] += 1
            if layer in found:
                is_rows = call.role is Role.LINEAR
                found[layer].add(
                    replace(call, input=padding.without(call.input)) if is_rows else call
                )
                if not (left := left - 1):
                    raise _Enough

        with (
            watching_padding(self.model) as padding,
            contextlib.suppress(_Enough),
            _Uses(self.layers, note),
        ):
            if left:
                run_batch(self.model, batch, self.sample.forward, name)
        if not is_known:
            self._calls.append(calls)

    def gather(self, needs: Mapping[Layer, Needs]) -> dict[Layer, Statistics]:
        """Returns the statistics of those of these layers that saw data."""
        count = len(self.sample)
        found = {layer: Statistics(layer.groups, own, count) for layer, own in needs.items()}
        with (
            observers_replaced(self.model, lambda *_: nn.Identity()),
            undone(self.model.modules()),
            progress(self.sample.named(), "Measuring", "batch", count) as bar,
        ):
            for number, (name, batch) in enumerate(bar):
                self._run(number, name, batch, found)
        return {layer: statistics for layer, statistics in found.items() if statistics.count}
