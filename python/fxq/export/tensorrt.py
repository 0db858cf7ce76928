"""The QDQ lowering by the rules of TensorRT's explicit quantization.

It takes int8 with a zero point of 0, one scale for an activation, and biases in float. It has few
ops on int8 tensors, so values stay in float, and each reader rounds its own input.
"""

import torch
from torch import Tensor, nn

from fxq._torch import buffers_of
from fxq.errors import ConfigError
from fxq.export.onnx_dialect import UNIT, OnnxDialect
from fxq.export.onnx_nodes import dequantize_linear, quantize_linear
from fxq.nn.quantized.layers import Int8Conv
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.passes.convert.qdq import activated
from fxq.paths import PRIVATE, where

_SYMMETRIC = torch.tensor([128.0, 0, 255])  # the zero point and the range, as uint8


def check_for_tensorrt(model: nn.Module) -> None:
    for path, module in model.named_modules():
        buffers, owner = buffers_of(module), where(path.partition(PRIVATE)[0].rstrip("."))
        grids = (v for k, v in buffers.items() if k.endswith("_grid") and v is not None)
        if not all(grid.dim() == 1 and grid[1:].equal(_SYMMETRIC) for grid in grids):
            raise ConfigError(
                f"TensorRT takes only symmetric 8-bit activations, and {owner} has others. Prepare "
                'with get_default_qconfig_mapping("tensorrt"), or get_default_qat_qconfig_mapping.'
            )
        if buffers.get("weight_int4") is not None and buffers["weight_zero_point"] is not None:
            raise ConfigError(
                f"TensorRT takes only symmetric 4-bit weights, and {owner} has others. Use "
                "get_weight_only_qconfig(4, 128, symmetric=True)."
            )


class _Rounded(nn.Module):
    def __init__(self, qparams: Tensor) -> None:
        super().__init__()
        self.scale = nn.Buffer(qparams[0].clone())
        self.zero_point = nn.Buffer(torch.zeros((), dtype=torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        qdata = quantize_linear(x.float(), self.scale, self.zero_point)
        return dequantize_linear(qdata, self.scale, self.zero_point)


class TensorRtDialect(OnnxDialect):
    keeps_bytes = False

    def read(self, x: Tensor, qparams: Tensor | None, by_layer: bool = False) -> Tensor:
        is_free = qparams is None or qparams is UNIT
        return x.float() if is_free else self.call("rounded", _Rounded(qparams), x)  # type: ignore[arg-type]

    def write(
        self, y: Tensor, qparams: Tensor | None, activation: str = "none", by_layer: bool = False
    ) -> Tensor:
        return activated(y, activation)

    def before_residual(self, layer: WeightedLayer, y: Tensor) -> Tensor:
        """TensorRT fuses the add into the conv, as fxq does."""
        return y

    def parameters_of(self, layer: WeightedLayer) -> tuple[Tensor, Tensor | None, None]:
        return layer.weight_scale, layer.bias, None

    def spreads(self, layer: Int8Conv) -> bool:
        return False
