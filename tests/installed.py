"""The main job, for an installed fxq that has only its own requirements. Not for pytest."""

import platform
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
    minor = ".".join(torch.__version__.split(".")[:2])
    assert f"torch=={minor}.*" in metadata.requires("fxq")
    libraries = [
        file.name for file in metadata.files("fxq") if {".so", ".dylib"} & {*file.suffixes}
    ]
    assert len(libraries) == 1, libraries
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


if __name__ == "__main__":
    torch.manual_seed(0)
    check_the_package()
    with tempfile.TemporaryDirectory() as folder:
        check_the_job(Path(folder, "model.safetensors"))
    print("The installed fxq quantizes, saves and loads.")
