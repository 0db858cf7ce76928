"""Hands one standalone unit of a quantized model to ONNX Runtime, with int8 on both sides."""

from collections import OrderedDict
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, fx, nn

import fxq


class OnnxUnit(nn.Module):
    """A chain of int8 convs, as ONNX QLinearConv nodes."""

    def __init__(self, unit: fx.GraphModule) -> None:
        super().__init__()
        self.constants: list[TensorProto] = []
        calls = unit.graph.find_nodes(op="call_module")
        names = ["x", *(call.name for call in calls)]
        layers = [unit.get_submodule(str(call.target)) for call in calls]
        nodes = list(map(self._conv, layers, names, names[1:]))
        ends = [
            [helper.make_tensor_value_info(n, TensorProto.UINT8, None)] for n in ("x", names[-1])
        ]
        graph = helper.make_graph(nodes, "unit", ends[0], ends[1], self.constants)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        self.session = onnxruntime.InferenceSession(model.SerializeToString())

    def _constant(self, value: Any, dtype: type[np.generic]) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value).astype(dtype), name))
        return name

    def _qparams(self, qparams: Tensor) -> list[str]:
        return [
            self._constant(qparams[0].item(), np.float32),
            self._constant(qparams[1].item(), np.uint8),
        ]

    def _conv(self, layer: Any, source: str, result: str) -> Any:
        # After a ReLU the zero point is 0, so the clamp to uint8 already is the activation.
        assert layer.activation == "none" or layer.output_grid[1] == 0
        bias = (layer.bias / (layer.input_grid[0] * layer.weight_scale)).round()
        inputs = [
            source,
            *self._qparams(layer.input_grid),
            self._constant(layer.weight_int8.numpy(), np.int8),
            self._constant(layer.weight_scale.numpy(), np.float32),
            self._constant(0, np.int8),
            *self._qparams(layer.output_grid),
            self._constant(bias.numpy(), np.int32),
        ]
        pads = layer.zero_padding[::2] + layer.zero_padding[1::2]
        geometry = {"strides": layer.stride, "dilations": layer.dilation, "group": layer.groups}
        return helper.make_node("QLinearConv", inputs, [result], pads=pads, **geometry)

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, {"x": x.contiguous().numpy()})[0])


def quantized_model() -> Any:
    unit = nn.Sequential(
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 16, 3, stride=2),
    )
    layers = OrderedDict(stem=nn.Conv2d(3, 16, 3), unit=unit, head=nn.Conv2d(16, 4, 1))
    int8_ports = (
        fxq.PrepareCustomConfig().set_input_quantized_indexes([0]).set_output_quantized_indexes([0])
    )
    custom = fxq.PrepareCustomConfig().set_standalone_module_name(
        "unit", prepare_custom_config=int8_ports
    )
    batch = torch.randn(16, 3, 24, 24)
    prepared = fxq.prepare_fx(
        nn.Sequential(layers), fxq.get_default_qconfig_mapping(), (batch,), custom
    )
    fxq.calibrate(prepared, [batch])
    return fxq.convert_fx(prepared)


def main() -> None:
    torch.manual_seed(0)
    model, x = quantized_model(), torch.randn(2, 3, 24, 24)
    print(f"The unit reads (scale, zero point) {model.unit.input_qparams(0)}")
    print(f"and writes {model.unit.output_qparams(0)}.")
    before = model(x)
    model.unit = OnnxUnit(model.unit)
    print(f"On ONNX Runtime, the output moves by at most {(model(x) - before).abs().max():.2g}.")


if __name__ == "__main__":
    main()
