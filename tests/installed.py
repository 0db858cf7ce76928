"""The main job, for an installed fxq that has only its own requirements. Not for pytest."""

import ctypes
import platform
import re
import subprocess
import sys
import tempfile
import warnings
from importlib import metadata
from pathlib import Path

import torch
from torch import nn

import fxq


def float_model():
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 8, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8 * 12 * 12, 10)).eval()


def check_the_package():
    assert Path(fxq.__file__).is_relative_to(sys.prefix), fxq.__file__
    files = [file.name for file in metadata.files("fxq")]
    assert not [name for name in files if re.match("lib(torch|c10|g?omp)", name)], files
    assert fxq.engines()[0] == ("fbgemm" if platform.machine() == "x86_64" else "qnnpack")
    subprocess.run([sys.executable, "-I", "-m", "fxq", "info"], check=True)


def check_the_job(path):
    model, x = float_model(), torch.randn(16, 3, 16, 16)
    for mode in ("static", "dynamic", "weight_only"):
        warnings.filterwarnings("ignore", "Only ")  # the last two modes leave convs in float
        quantized = fxq.quantize(model, [x], mode)
        assert 0 < (quantized(x) - model(x)).norm() < 0.05 * model(x).norm()
        fxq.save(quantized, path)
        for options in (*({"engine": engine} for engine in fxq.engines()), {"debug": True}):
            assert torch.equal(fxq.load(path, float_model(), **options)(x), quantized(x))


def check_training(path):
    model, x = float_model(), torch.randn(16, 3, 16, 16)
    labels = torch.randint(10, (16,))
    prepared = fxq.prepare_qat_fx(model.train(), fxq.get_default_qat_qconfig_mapping(), (x,))
    optimizer, losses = torch.optim.SGD(prepared.parameters(), 0.01), []
    for _ in range(30):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(prepared(x), labels)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2, losses
    quantized = fxq.convert_fx(prepared.eval())
    with torch.no_grad():
        assert (quantized(x) - prepared(x)).norm() < 0.05 * prepared(x).norm()
        fxq.save(quantized, path)
        assert torch.equal(fxq.load(path, float_model())(x), quantized(x))


@torch.no_grad()
def check_the_executor():
    """It reads Python's and torch's own structures, so it is the likeliest to be out of step."""
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    x = torch.randn(8, 16, 64)
    quantized = fxq.quantize(model, [x], "dynamic")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(4):
            assert 0 < (quantized(x) - model(x)).norm() < 0.05 * model(x).norm()
    assert "fxq_private::executor" in {event.name for event in profile.events()}


class Keyed(nn.Linear):
    def forward(self, x, shift):
        return nn.functional.linear(x, self.weight) - shift


def check_an_export():
    """fxq finds the names of keywords among the exporter's own variables."""
    call = {"shift": torch.randn(64, 16), "x": torch.randn(64, 16)}
    quantized = fxq.quantize(Keyed(16, 16).eval(), [call], "static")
    assert isinstance(quantized, torch.fx.GraphModule)
    assert torch.equal(torch.export.export(quantized, (), call).module()(**call), quantized(**call))


def loaded_libraries():
    if sys.platform != "darwin":
        return Path("/proc/self/maps").read_text()
    system = ctypes.CDLL(None)
    system._dyld_get_image_name.restype = ctypes.c_char_p
    return b"\n".join(map(system._dyld_get_image_name, range(system._dyld_image_count()))).decode()


def check_one_openmp():
    runtimes = set(re.findall(r"/\S*/lib[gi]?omp[^/\s]*", loaded_libraries()))
    assert len(runtimes) == 1, runtimes


if __name__ == "__main__":
    torch.manual_seed(0)
    check_the_package()
    with tempfile.TemporaryDirectory() as folder:
        check_the_job(Path(folder, "model.safetensors"))
        check_training(Path(folder, "trained.safetensors"))
    check_the_executor()
    check_an_export()
    check_one_openmp()
    print("The installed fxq quantizes, trains, saves and loads.")
