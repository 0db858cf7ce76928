"""Records the calls of a converted model's layers, so that each can be made again on other inputs.

A replay gives the layer's own product, in float: no residual, activation or rounding of the result.
"""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from fxq._torch import buffers_of, parameters_of, set_members
from fxq.nn.quantized.experts import Experts
from fxq.nn.quantized.layers import Int8Conv, Int8Linear
from fxq.nn.quantized.weight_only import WeightOnlyEmbedding
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.ops import in_float
from fxq.ops.paging import Keep
from fxq.ops.weight_calls import Role, WeightCall


def _bare(layer: nn.Module, is_padded: bool) -> nn.Module:
    bare = copy.copy(layer)
    set_members(
        bare,
        {},
        parameters_of(layer),
        {**buffers_of(layer), "output_grid": None, "residual_grid": None},
    )
    vars(bare).update(activation="none", float_dtype=torch.float32, reorders=False)
    if is_padded:
        vars(bare)["pads_first"] = False
    return bare


class Replays:
    """Copies of layers that share their tensors. Dropping one would drop its packed weights."""

    def __init__(self, keep: Keep) -> None:
        self.keep = keep  # for the inputs that are recorded
        self._bare: dict[tuple[nn.Module, bool], Any] = {}

    def bare(self, layer: nn.Module, is_padded: bool = False) -> nn.Module:
        if (layer, is_padded) not in self._bare:
            self._bare[layer, is_padded] = _bare(layer, is_padded)
        return self._bare[layer, is_padded]


@dataclass
class LayerCall:
    layer: WeightedLayer
    replays: Replays
    input: Tensor
    seconds: float
    use: WeightCall | None = None  # set if Python code passed the weight to a function
    has_residual: bool = False
    output_padding: Any = None

    @property
    def is_lookup(self) -> bool:
        if self.use:
            return self.use.role is Role.TABLE
        return isinstance(self.layer, WeightOnlyEmbedding)

    @property
    def qparams(self) -> Tensor | None:
        """The qparams of the layer's input, if it is calibrated."""
        return None if self.use else buffers_of(self.layer).get("input_grid")

    def along_channels(self, values: Tensor) -> Tensor:
        rank = len(self.layer.stride) if isinstance(self.layer, Int8Conv) else 0
        return values.view(-1, *[1] * rank)

    def smoothed(self, x: Tensor) -> Tensor:
        factors = self.layer.smoothing
        return x if factors is None else x * self.along_channels(factors)

    def _product(self, x: Tensor, is_padded: bool) -> Tensor:
        if self.use:
            return cast(Tensor, self.layer.serve(replace(self.use, input=x)))
        bare = self.replays.bare(self.layer, is_padded)
        if self.qparams is None:
            return bare(x)
        y, gain = bare(x, None, self.output_padding), self.layer.output_gain
        return y if gain is None else y / self.along_channels(gain)

    def as_it_was(self) -> Tensor:
        return self._product(self.input, False)

    def on(self, x: Tensor) -> Tensor:
        """Runs the int8 layer on `x`, the input that the float op was given."""
        if self.qparams is not None:
            x = torch.ops.fxq.quantize(self.smoothed(x), self.qparams)
        return self._product(x, True)

    def output_error(self, y: Tensor) -> Tensor:
        """What rounding its result adds to the product `y`."""
        layer, qparams = self.layer, self.layer.output_grid
        gain = 1 if layer.output_gain is None else self.along_channels(layer.output_gain)
        y = in_float.activate(y, layer.activation) * gain
        return (in_float.real(torch.ops.fxq.quantize(y, qparams), qparams) - y) / gain

    def in_safer_modes(self, x: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The product with the same weights, and finer inputs."""
        layer = self.layer
        if not isinstance(layer, Int8Linear) or self.is_lookup:
            return
        bias = layer.bias
        if self.use:
            bias = None if self.use.bias is None else self.use.bias.float().contiguous()
        elif bias is not None and layer.output_gain is not None:
            bias = bias / layer.output_gain
        operands = (layer.smoothed(x), layer.weight_int8, layer.float_scale(), bias, "none")
        if self.qparams is not None:
            yield "dynamic", torch.ops.fxq.dynamic_linear(*operands, layer.engine, 255)
        yield "weight-only", torch.ops.fxq.weight_only_8(*operands)


def replayable(model: nn.Module) -> list[WeightedLayer]:
    holders = (module for module in model.modules() if isinstance(module, WeightedLayer))
    return [layer for layer in holders if layer.source and not isinstance(layer, Experts)]


@contextlib.contextmanager
def recording(model: nn.Module, replays: Replays) -> Iterator[list[LayerCall]]:
    calls: list[LayerCall] = []

    def forward(
        layer: WeightedLayer, run: Callable[..., Tensor], x: Tensor, *rest: object
    ) -> Tensor:
        kept, start = replays.keep([x.clone()])[0], time.perf_counter()
        result = run(x, *rest)
        residual, output_padding = [*rest, None, None][:2]
        call = LayerCall(layer, replays, kept, time.perf_counter() - start)
        call.has_residual, call.output_padding = residual is not None, output_padding
        calls.append(call)
        return result

    def serve(
        layer: WeightedLayer, run: Callable[..., Tensor | None], use: WeightCall
    ) -> Tensor | None:
        kept, start = replays.keep([use.input.clone()])[0], time.perf_counter()
        if (result := run(use)) is not None:
            seconds, use = time.perf_counter() - start, replace(use, input=kept)
            calls.append(LayerCall(layer, replays, kept, seconds, use))
        return result

    layers = replayable(model)
    try:
        for layer in layers:
            vars(layer)["forward"] = partial(forward, layer, layer.forward)
            vars(layer)["serve"] = partial(serve, layer, layer.serve)
        yield calls
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
            vars(layer).pop("serve", None)
