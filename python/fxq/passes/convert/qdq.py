"""The QDQ lowering: an int8 layer as float ops between quantize and dequantize nodes.

The reference model and ONNX both come from it. Each is a dialect, which spells the primitives.
"""

import abc
from collections.abc import Callable, Sequence
from typing import cast

import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxq._torch import Args, Function, Kwargs, buffers_of
from fxq.nn.quantized.layers import Int8Conv
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.ops import definitions
from fxq.runtime.graph_module import GraphModule


class QdqLowering(fx.proxy.GraphAppendingTracer, abc.ABC):
    """Adds nodes at the graph's insertion point. Its tensors are proxies of those nodes."""

    def __init__(self, owner: GraphModule) -> None:
        super().__init__(owner.graph)
        self.owner = owner

    @abc.abstractmethod
    def read(self, x: Tensor, qparams: Tensor | None, by_layer: bool = False) -> Tensor:
        """The floats that an operand stands for. One without qparams is float already."""

    @abc.abstractmethod
    def write(
        self, y: Tensor, qparams: Tensor | None, activation: str, by_layer: bool = False
    ) -> Tensor:
        """A result, after its activation and its rounding."""

    @abc.abstractmethod
    def read_per_token(self, layer: WeightedLayer, x: Tensor) -> Tensor:
        """The input of a dynamic or weight-only layer."""

    @abc.abstractmethod
    def before_residual(self, layer: WeightedLayer, y: Tensor) -> Tensor:
        """Rounds a layer's own output, as other runtimes do before they add to it."""

    @abc.abstractmethod
    def multiply(self, layer: WeightedLayer, function: Function, x: Tensor) -> Tensor:
        """Calls `function(x, weight, bias)`, with the weight dequantized."""

    def conv_input(self, layer: Int8Conv, x: Tensor) -> Tensor:
        return self.read(x, layer.input_grid, True)

    def call(self, name: str, module: nn.Module, *args: object) -> Tensor:
        target = self.owner.add_private(name, module)
        return cast(Tensor, self.create_proxy("call_module", target, args, {}, name))

    def as_node(self, function: Function, **options: object) -> Function:
        """Wraps a function, so that a call of it adds one node."""
        return lambda *args: self.create_proxy("call_function", function, args, options)

    def _product(self, layer: WeightedLayer, x: Tensor, extra: object) -> Tensor:
        if not isinstance(layer, Int8Conv):
            qparams = buffers_of(layer).get("input_grid")
            x = self.read_per_token(layer, x) if qparams is None else self.read(x, qparams, True)
            return self.multiply(layer, F.linear, x)
        x = F.pad(x, layer.edge_padding, layer.padding_mode) if layer.pads_first else x
        x, padding = self.conv_input(layer, x), layer.zero_padding
        if padding[::2] != padding[1::2]:
            x, padding = F.pad(x, definitions.pad_order(padding)), [0] * len(padding)
        options: Kwargs = {"stride": layer.stride, "padding": padding[::2]}
        options |= {"dilation": layer.dilation, "groups": layer.groups}
        if layer.transposed:
            options["output_padding"] = layer.output_padding if extra is None else extra
        conv = getattr(F, f"conv{'_transpose' * layer.transposed}{len(layer.stride)}d")
        return self.multiply(layer, self.as_node(conv, **options), x)

    def layer(
        self,
        layer: WeightedLayer,
        x: Tensor,
        residual: Tensor | None = None,
        output_padding: object = None,
    ) -> Tensor:
        y = self._product(layer, x, output_padding)
        if residual is not None:
            y = self.before_residual(layer, y) + self.read(residual, layer.residual_grid)
        return self.write(y, buffers_of(layer).get("output_grid"), layer.activation, True)

    def replace(self, chain: Sequence[fx.Node], lower: Callable[..., Tensor], args: Args) -> None:
        """Puts what `lower` makes of these arguments in the place of a chain of nodes."""
        with self.graph.inserting_before(chain[-1]):
            result = node_of(lower(*fx.map_arg(args, cast(Function, self.proxy))))
        for old in reversed(chain):
            old.replace_all_uses_with(result)
            self.graph.erase_node(old)


def node_of(x: Tensor) -> fx.Node:
    return cast(fx.Proxy, x).node


def activated(y: Tensor, activation: str) -> Tensor:
    return y if activation == "none" else getattr(F, activation)(y)
