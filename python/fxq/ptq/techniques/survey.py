"""Gathers the statistics of some layers, as a stage of the model runs on the sample."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fxq._torch import Args, Function, Kwargs, base_of, without_autocast
from fxq.data.padding import watching_padding
from fxq.ops.weight_calls import Role, WeightCall, weight_call
from fxq.ptq.blocks.walk import Enough, Walk
from fxq.ptq.blocks.workplace import Workplace
from fxq.ptq.techniques.layers import Layer
from fxq.ptq.techniques.statistics import Statistics
from fxq.tracking.function_mode import FunctionMode


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class _Uses(FunctionMode):
    def __init__(
        self, layers: Collection[Layer], place: Workplace, note: Callable[[Layer, WeightCall], None]
    ) -> None:
        super().__init__()
        self.note, self.place, self.layers = note, place, defaultdict[int, list[Layer]](list)
        for layer in layers:
            self.layers[id(layer.stored)].append(layer)

    def _by_layer(self, call: WeightCall) -> Iterator[tuple[Layer, WeightCall]]:
        base = call.weight if (base := base_of(call.weight)) is None else base
        layers = self.layers.get(id(self.place.originals.get(id(base), base)), ())
        upright = call.weight.mT if call.inputs_first else call.weight
        is_stack = layers and call.role is Role.LINEAR and upright.dim() == 3
        inputs = call.rows_by_expert() if is_stack else []
        for layer in layers:
            if is_stack and layer.expert is not None:
                weight, own = upright[layer.expert], replace(call, input=inputs[layer.expert])
            else:
                weight, own = upright, call
            is_same = _geometry(weight) == _geometry(layer.part_of(base))
            # A wrong input is for the layer itself to complain of.
            width = own.input.size(1 if call.role is Role.CONV else -1)
            if is_same and call.options.get("groups", 1) == layer.groups == width / weight.size(1):
                yield layer, own

    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        call = weight_call(func, args, kwargs)
        if call and call.role is not Role.TABLE:
            with torch.no_grad(), without_autocast():
                for layer, own in self._by_layer(call):
                    self.note(layer, own)
        return func(*args, **kwargs)


def gather(
    walk: Walk,
    found: Mapping[Layer, Statistics],
    numbers: list[int],
    advances: bool,
    runs_once: bool,
) -> None:
    """Fills `found`. If each layer `runs_once` in a batch, that ends when all have.

    `numbers` are the places of the walk's batches in the whole sample.
    """
    waiting: set[Layer] = set()

    def start() -> None:
        waiting.update(found)
        for statistics in found.values():
            statistics.start_batch(numbers[walk.turn])

    def note(layer: Layer, call: WeightCall) -> None:
        is_rows = call.role is Role.LINEAR and layer.expert is None
        found[layer].add(replace(call, input=padding.without(call.input)) if is_rows else call)
        waiting.discard(layer)
        if runs_once and not (waiting or advances):
            raise Enough

    with watching_padding(walk.model) as padding, _Uses(found, walk.place, note):
        walk.run(advances, start)
