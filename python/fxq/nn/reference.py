"""The modules of a reference model, besides `Quantize` and `Dequantize`."""

import torch
from torch import Tensor, nn

from fxq.nn.qat import FakeQuantizeWeight
from fxq.nn.quantized.base import FloatFormat, FloatWriter, Int8Module
from fxq.ops import definitions


class DequantizeWeight(FloatWriter):
    """Holds an int8 weight in the float op's own layout, and gives what it stands for."""

    def __init__(self, qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        super().__init__(FloatFormat(dtype), False, weight_int8=qdata, weight_scale=scale)

    def forward(self) -> Tensor:
        return self.as_float_was(self.weight_int8 * self.weight_scale)


class Bias(FloatWriter):
    """Holds a bias that an accuracy technique has changed."""

    def __init__(self, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__(FloatFormat(dtype), False, bias=bias)

    def forward(self) -> Tensor:
        return self.as_float_was(self.bias)


class Smooth(Int8Module):
    def __init__(self, smoothing: Tensor) -> None:
        super().__init__(False, smoothing=smoothing)

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.smoothing).to(x.dtype)


class RoundPerToken(nn.Module):
    """Quantizes per token, and dequantizes."""

    def __init__(self, quant_max: int) -> None:
        super().__init__()
        self.quant_max = quant_max

    def forward(self, x: Tensor) -> Tensor:
        centred, scale = definitions.quantize_per_token(x, self.quant_max)
        return (centred * scale).to(x.dtype)


class RoundWeight(FakeQuantizeWeight):
    """Quantizes and dequantizes a weight that changes from call to call."""

    def forward(self, weight: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(weight)[0]
