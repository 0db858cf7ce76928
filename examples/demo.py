"""Quantizes a small CNN, with and without training, and a pretrained ResNet-18."""

import argparse
import io
import statistics
import time
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

import fxq
from examples import digits, low_bit, photos

RESNET = "resnet18.a1_in1k"


def megabytes(model: nn.Module) -> float:
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return file.tell() / 1e6


def milliseconds(models: list[nn.Module], x: Tensor) -> list[float]:
    """Median latencies, measured in turns."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(21):
        for model, samples in zip(models, times, strict=True):
            start = time.perf_counter()
            model(x)
            samples.append((time.perf_counter() - start) * 1e3)
    return [statistics.median(samples) for samples in times]


@torch.no_grad()
def report(model: nn.Module, quantized: nn.Module, images: Tensor, batch: int) -> None:
    pair = [model, quantized]
    wanted, got = (torch.cat([m(part) for part in images.split(16)]) for m in pair)
    (big, small), (slow, fast) = map(megabytes, pair), milliseconds(pair, images[:batch])
    agreement = (got.argmax(1) == wanted.argmax(1)).double().mean()
    print(f"  size       {big:.2f} MB -> {small:.2f} MB ({big / small:.1f}x smaller)")
    print(
        f"  latency    {slow:.2f} ms -> {fast:.2f} ms at batch {batch} ({slow / fast:.1f}x faster)"
    )
    print(f"  agreement  {agreement:.1%} of {len(images)} images get the float model's class")
    print(f"  int8       {fxq.summary(quantized).int8_mac_fraction:.1%} of multiply-accumulates")


def digits_demo() -> None:
    print("A small CNN, trained now on scikit-learn's digits")
    training, test = digits.load()
    model = digits.train(digits.network(), training, epochs=8)
    quantized = fxq.quantize(model, training.images.split(128))
    report(model, quantized, test.images, batch=64)
    print(
        f"  accuracy   {digits.accuracy(model, test):.1%} -> {digits.accuracy(quantized, test):.1%}"
    )


def resnet_demo(folder: Path | None) -> None:
    pictures = photos.from_folder(folder) if folder else photos.bundled()
    print(f"\ntimm/{RESNET}, calibrated on crops of {len(pictures)} photos")
    try:
        model = timm.create_model(RESNET, pretrained=True).eval()
    except Exception as error:  # the hub's client raises many kinds
        print(f"  Skipped: the Hugging Face hub cannot be reached ({type(error).__name__}).")
        return
    quantized = fxq.quantize(model, photos.crops(pictures, max(64, len(pictures))).split(16))
    report(model, quantized, photos.crops(pictures, 128), batch=1)
    if folder is None:
        print("  Most of these photos show no ImageNet class, so many predictions are near ties.")
        print("  docs/performance.md has the agreement on ImageNet itself.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("--images", type=Path, metavar="DIR", help="calibrate on your own photos")
    options = parser.parse_args()
    if options.images and not options.images.is_dir():
        parser.error(f"--images: {options.images} is not a folder")
    torch.manual_seed(0)
    print(f"fxq {fxq.__version__} on {fxq.engines()[0]}, {torch.get_num_threads()} threads\n")
    digits_demo()
    print()
    low_bit.main()
    resnet_demo(options.images)


if __name__ == "__main__":
    main()
