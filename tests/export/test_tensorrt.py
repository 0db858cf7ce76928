"""Files for TensorRT, held to the rules that its guide to explicit quantization gives."""

import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import fxq
from bench.support.runtimes import onnx_session
from helpers import batch, chain, conv, linear, module, norm, sqnr

pytestmark = pytest.mark.xdist_group("onnx")
Q, DQ = "QuantizeLinear", "DequantizeLinear"


def check_rules(path):
    """Returns how many layers read a rounded input and rounded weights."""
    onnx.checker.check_model(path, full_check=True)
    graph, layers = onnx.load(path).graph, 0
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        sources = [makers[name].op_type if name in makers else None for name in node.input]
        assert Q not in sources or node.op_type == DQ  # no other op works on int8
        if node.op_type in (Q, DQ):
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert zero_point.dtype == "int8" and not zero_point.any() and (scale > 0).all()
            weight = constants.get(node.input[0])
            assert (
                scale.ndim == 0
                if weight is None
                else weight.dtype == "int8" and weight.min() > -128
            )
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            assert sources[:2] == [DQ, DQ] and DQ not in sources[2:]
            layers += 1
    return layers


def network():
    def block(self, x):
        y = self.b(self.depthwise(self.a(x).sigmoid()).relu()) + x
        return torch.cat([y.relu(), x], 1)

    inner = module(block, a=conv(), depthwise=conv(groups=4), b=conv())
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear(8)
    return chain(conv(3), norm(), nn.ReLU6(), nn.MaxPool2d(2), inner, *head)


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_from_prepare_to_a_file(trains, tmp_path):
    model, x = network(), batch((3, 8, 8), 64)
    if trains:
        prepared = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping("tensorrt"), (x,))
        prepared.train()(x).sum().backward()
    else:
        prepared = fxq.prepare_fx(model, fxq.get_default_qconfig_mapping("tensorrt"), (x,))
        fxq.calibrate(prepared, [x])
    shares = fxq.export_onnx(prepared, (x,), path := tmp_path / "model.onnx", target="tensorrt")
    assert check_rules(path) == 5 and shares == {"tensorrt": 1}
    assert sqnr(onnx_session(path)(x), fxq.convert_fx(prepared)(x)) > 35


def test_other_ranges_are_refused(tmp_path):
    x = batch((3, 8, 8))
    with pytest.raises(fxq.ConfigError, match='only symmetric 8-bit.*mapping."tensorrt"'):
        fxq.export_onnx(fxq.quantize(network(), [x]), (x,), tmp_path / "m.onnx", target="tensorrt")
