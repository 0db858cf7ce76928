"""ResNet-18 as ONNX, from fxq and from ONNX Runtime's own quantizer."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx
import torch

import fxq
from bench.models import photos, resnet18
from bench.runtimes import onnx_session, ort_quantize

HEADER = ("ResNet-18 in ONNX Runtime", "File", "Fused to", "Top-1", "Agreement with float")


def _fused(path: Path) -> str:
    onnx_session(path, optimized := path.with_suffix(".fused.onnx"))
    ops = Counter(node.op_type for node in onnx.load(optimized).graph.node)
    layers = ("QLinearConv", "QLinearAdd", "QGemm", "Conv", "Add", "Gemm")
    return ", ".join(f"{ops[name]} {name}" for name in layers if ops[name])


def rows(imagenet: Path) -> Iterator[tuple[str, ...]]:
    model, (calibration, _) = resnet18(), photos(imagenet / "calibration")
    batches, labels = photos(imagenet / "eval")
    wanted = torch.cat([model(batch) for batch in batches]).argmax(1)
    with tempfile.TemporaryDirectory() as folder:
        theirs, ours = Path(folder, "theirs.onnx"), Path(folder, "ours.onnx")
        ort_quantize(model, calibration, theirs)
        fxq.export_onnx(fxq.quantize(model, calibration), (calibration[0],), ours)
        for name, path in (("Its own quantizer", theirs), ("fxq.export_onnx", ours)):
            run = onnx_session(path)
            got = torch.cat([run(batch) for batch in batches]).argmax(1)
            shares = (f"{(got == classes).double().mean():.1%}" for classes in (labels, wanted))
            yield name, f"{path.stat().st_size / 1e6:.1f} MB", _fused(path), *shares
