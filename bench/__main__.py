"""Prints the tables of docs/performance.md and docs/accuracy.md."""

import argparse
import importlib
import platform
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import torch

import fxq

ON_ANY_DEVICE = (
    "observers",
    "fake-quantize",
    "training",
    "low-bit-training",
    "gpu-training",
    "checkpoint",
)
TIMED = (
    *ON_ANY_DEVICE,
    "host-bound",
    "calibration",
    "latency",
    "transformer",
    "operations",
    "shapes",
    "engines",
    "checksums",
    "recurrent",
    "weight-only",
    "large-model",
    "depth",
    "scaling",
)
ON_DATA = (
    "accuracy",
    "perplexity",
    "ablation",
    "quantize-time",
    "onnx-export",
    "compressor",
    "sample-size",
    "recovery",
)
MODELS = (
    "ResNet-18",
    "ResNet-50",
    "MobileNetV3-S",
    "EfficientNet-B0",
    "ViT-B",
    "DINOv2-S",
    "DistilBERT",
    "Flan-T5",
    "GPT-2",
    "SmolLM2",
)


def benchmark_named(name: str) -> ModuleType:
    """On demand, since some need packages that a GPU machine may lack."""
    group = "accuracy" if name in ON_DATA else "speed"
    return importlib.import_module(f"bench.{group}.{name.replace('-', '_')}")


def print_table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*TIMED, *ON_DATA])
    parser.add_argument("--data", type=Path, help="a folder with imagenet/, sst2/ and wikitext2/")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="for --data")
    parser.add_argument("--device", default="cpu", help=f"for {', '.join(ON_ANY_DEVICE)}")
    options = parser.parse_args()
    chosen = options.only or (
        [n for n in TIMED if n not in ("checkpoint", "gpu-training", "transformer")]
        if options.device == "cpu"
        else ON_ANY_DEVICE
    )
    if set(ON_DATA) & set(options.only or ()) and not options.data:
        parser.error(f"{', '.join(ON_DATA)} need --data DIR")
    warnings.filterwarnings("ignore", module=r"torch\.|bench\.support\.peers")
    print(f"fxq {fxq.__version__}, torch {torch.__version__}, {platform.machine()}, ", end="")
    print(f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    if options.device.startswith("cuda"):
        print(torch.cuda.get_device_name(options.device))
    torch.manual_seed(0)
    with torch.no_grad():
        for name in TIMED:
            if name in chosen:
                benchmark = benchmark_named(name)
                device = [options.device] if name in ON_ANY_DEVICE else []
                print_table(benchmark.HEADER, benchmark.rows(*device))
        for name in ON_DATA:
            if options.data and name in (options.only or ON_DATA):
                benchmark = benchmark_named(name)
                print_table(benchmark.HEADER, benchmark.rows(options.data, options.models))


if __name__ == "__main__":
    main()
