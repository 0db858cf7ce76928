"""ResNet-18 as ONNX, from fxq and from ONNX Runtime's own quantizer."""

import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import onnx

import fxq
from bench.support.runtimes import onnx_session, ort_quantize
from bench.support.tasks import TASKS

HEADER = ("ResNet-18 in ONNX Runtime", "File", "Fused to", "Top-1", "Agreement with float")


def _fused(path: Path) -> str:
    onnx_session(path, optimized := path.with_suffix(".fused.onnx"))
    ops = Counter(node.op_type for node in onnx.load(optimized).graph.node)
    layers = ("QLinearConv", "QLinearAdd", "QGemm", "Conv", "Add", "Gemm")
    return ", ".join(f"{ops[name]} {name}" for name in layers if ops[name])


def rows(data: Path, models: Collection[str]) -> Iterator[tuple[str, ...]]:
    if "ResNet-18" not in models:
        return
    task = TASKS["ResNet-18"](data, 1)
    with tempfile.TemporaryDirectory() as folder:
        theirs, ours = Path(folder, "theirs.onnx"), Path(folder, "ours.onnx")
        ort_quantize(task.model, task.calibration, theirs)
        fxq.export_onnx(fxq.quantize(task.model, task.calibration), (task.calibration[0],), ours)
        for name, path in (("Its own quantizer", theirs), ("fxq.export_onnx", ours)):
            shares = (f"{share:.1%}" for share in task.classes(onnx_session(path))[:2])
            yield name, f"{path.stat().st_size / 1e6:.1f} MB", _fused(path), *shares
