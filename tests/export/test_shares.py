"""The rules behind the share in int8, against the kernels that the runtimes really choose."""

import pytest
import timm
import torch
from torch import nn

import fxq
from bench.support.runtimes import integer_layers
from fxq.analysis.runtimes import RULES
from fxq.nn.quantized.weighted import WeightedLayer
from helpers import chain, module

pytestmark = pytest.mark.xdist_group("onnx")
IMAGES, TOKENS, ROWS = (4, 16, 16, 16), (4, 7, 64), (8, 64)


def conv(size=1, **options):
    return nn.Conv2d(16, 16, size, **options)


def around(layer, activation=nn.ReLU):
    return chain(conv(), activation(), layer, activation(), conv())


def residual():
    return module(lambda self, x: self.b(y := self.a(x).relu()) + y, a=conv(), b=conv())


def mlp():
    return chain(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))


CASES = {
    "depthwise": (lambda: around(conv(3, groups=16)), IMAGES, {}),
    "depthwise in silu": (lambda: around(conv(3, groups=16), nn.SiLU), IMAGES, {}),
    "depthwise alone": (lambda: around(conv(3, groups=16), nn.Identity), IMAGES, {}),
    "transposed": (lambda: around(nn.ConvTranspose2d(16, 16, 2, 2)), IMAGES, {}),
    "reflected": (lambda: around(conv(3, padding=1, padding_mode="reflect")), IMAGES, {}),
    "residual": (lambda: around(residual()), IMAGES, {}),
    "residual to float": (residual, IMAGES, {}),
    "1d": (lambda: chain(nn.Conv1d(7, 16, 3), nn.ReLU6(), nn.Conv1d(16, 16, 3)), TOKENS, {}),
    **{
        f"{mode} {bits} on {len(shape)}d": (mlp, shape, {"mode": mode, "weight_bits": bits})
        for mode, bits in (("static", 8), ("dynamic", 8), ("weight_only", 8), ("weight_only", 4))
        for shape in (TOKENS, ROWS)
    },
    "mobilenet": (lambda: timm.create_model("mobilenetv3_small_050"), (4, 3, 64, 64), {}),
}
QUICK = ("depthwise in silu", "dynamic 8 on 2d")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_the_rules_count_the_layers_that_get_integer_kernels(name, tmp_path):
    build, shape, options = CASES[name]
    x, path = torch.randn(shape), tmp_path / "model.onnx"
    quantized = fxq.quantize(build().eval(), [x], **{"mode": "static", **options})
    fxq.export_onnx(quantized, (x,), path)
    layers = [layer for layer in quantized.modules() if isinstance(layer, WeightedLayer)]
    for runtime, count in integer_layers(path).items():
        # OpenVINO has an integer transposed conv on some CPUs, which the share does not promise.
        spare = (name, runtime) == ("transposed", "openvino")
        assert 0 <= count - sum(map(RULES[runtime], layers)) <= spare, runtime
