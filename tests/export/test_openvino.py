"""Exported convs give fxq's own sums in OpenVINO and ONNX Runtime, however those pair weights."""

import pytest
import torch
from torch import nn

import fxq
from bench.support.runtimes import onnx_session, openvino_session
from helpers import PER_TENSOR, chain, module, sqnr

pytestmark = pytest.mark.xdist_group("onnx")
CONVS = {
    "stem": lambda: nn.Conv2d(3, 16, 3),
    **{f"{n} channels": lambda n=n: nn.Conv2d(n, 16, 3, padding=1) for n in (1, 2, 5, 6, 17, 33)},
    "wide stem": lambda: nn.Conv2d(3, 16, 7, 2, 3),
    "pointwise": lambda: nn.Conv2d(7, 16, 1),
    "grouped": lambda: nn.Conv2d(6, 16, 3, groups=2),
    "depthwise": lambda: nn.Conv2d(16, 16, 3, groups=16),
    "multiplied": lambda: nn.Conv2d(8, 16, 3, groups=8),
    "transposed": lambda: nn.ConvTranspose2d(5, 16, 3, 2),
}


@pytest.mark.parametrize(
    "name", [n if n == "stem" else pytest.param(n, marks=pytest.mark.slow) for n in CONVS]
)
def test_no_sum_saturates(name, tmp_path):
    model = chain(first := CONVS[name](), nn.ReLU(), nn.Conv2d(16, 4, 1))
    x = torch.rand(2, first.in_channels, 16, 16) * 2 - 1
    quantized = fxq.quantize(
        model, [x], qconfig_mapping=fxq.QConfigMapping().set_global(PER_TENSOR)
    )
    fxq.export_onnx(quantized, (x,), path := tmp_path / "model.onnx")
    for session in (onnx_session, openvino_session):
        assert sqnr(session(path)(x), quantized(x)) > 60, session


@pytest.mark.slow
@pytest.mark.parametrize("by_size, channels", [(True, 1), (False, 1), (True, 3)])
def test_a_u_net_is_right_at_other_sizes(by_size, channels, tmp_path):
    def forward(self, x):
        skip = self.first(x.movedim(channels, 1)).relu()
        low = self.low(nn.functional.max_pool2d(skip, 2)).relu()
        to = {"size": skip.shape[2:]} if by_size else {"scale_factor": 2}
        up = nn.functional.interpolate(low, mode="bilinear", **to)
        return self.last(self.merge(torch.cat([skip, up], 1)).relu())

    widths = {"first": (3, 16), "low": (16, 32), "merge": (48, 16), "last": (16, 2)}
    model = module(forward, **{k: nn.Conv2d(*n, 3, padding=1) for k, n in widths.items()})
    x, other = (torch.randn(n).movedim(1, channels) for n in [(2, 3, 32, 32), (1, 3, 20, 44)])
    quantized = fxq.quantize(model, [x := x.contiguous()], "static")
    fxq.export_onnx(quantized, (x,), path := tmp_path / "model.onnx")
    for session in (onnx_session, openvino_session):
        for given in (x, other.contiguous()):
            assert sqnr(session(path)(given), quantized(given)) > 45, session
