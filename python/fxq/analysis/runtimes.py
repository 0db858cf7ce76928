"""The share of a model's work that each runtime fuses to integer kernels, from an exported file."""

from collections.abc import Callable

from torch import Tensor, nn

from fxq._torch import buffers_of
from fxq.analysis.inspection import layer_map
from fxq.analysis.summary import summary
from fxq.export.onnx_dialect import folded_scales
from fxq.nn.quantized.layers import Int8Conv
from fxq.ops.definitions import is_curve


def _is_plain(qparams: Tensor | None, activation: str = "none") -> bool:
    """Whether one QuantizeLinear or DequantizeLinear is all that stands for these."""
    if qparams is None or is_curve(activation):
        return False
    return qparams.dim() == 1 or folded_scales(qparams) is not None


def _reads_bytes(layer: nn.Module) -> bool:
    return _is_plain(buffers_of(layer).get("input_grid"))


def _in_onnx_runtime(layer: nn.Module) -> bool:
    """It fuses a conv only with the rounding of its result, and has no int8 transposed one."""
    if not isinstance(layer, Int8Conv):
        return True
    writes_bytes = _is_plain(layer.output_grid, layer.activation)
    return _reads_bytes(layer) and writes_bytes and not layer.transposed


def _in_openvino(layer: nn.Module) -> bool:
    """It takes per-channel qparams too. With AVX2 it has no int8 transposed conv."""
    is_transposed = isinstance(layer, Int8Conv) and layer.transposed
    return buffers_of(layer).get("input_grid") is not None and not is_transposed


RULES: dict[str, Callable[[nn.Module], bool]] = {
    "onnxruntime": _in_onnx_runtime,
    "openvino": _in_openvino,
    "tensorrt": _reads_bytes,
}


def int8_share(model: nn.Module, runtime: str) -> float:
    modules, layers = layer_map(model), summary(model)._layers
    found = ((layer, modules.get(layer.name or layer.path)) for layer in layers if not layer.reason)
    fused = sum(
        layer.macs for layer, module in found if module is not None and RULES[runtime](module)
    )
    return fused / max(sum(layer.macs for layer in layers), 1)
