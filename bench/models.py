"""The pretrained model and the photos that the benchmarks share."""

from functools import cache
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional


@cache
def resnet18() -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def _pixels(path: Path) -> Tensor:
    return functional.to_tensor(functional.center_crop(Image.open(path).convert("RGB"), 224))


def photos(
    folder: Path,
    every: int = 1,
    mean: tuple[float, ...] = (0.485, 0.456, 0.406),
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225),
) -> tuple[list[Tensor], Tensor]:
    """Batches of 16, and the labels. `labels.tsv` lists file names and class indexes."""
    lines = (folder / "labels.tsv").read_text().splitlines()[::every]
    entries = [line.split("\t") for line in lines]
    pixels = torch.stack([_pixels(folder / name) for name, _ in entries])
    images = functional.normalize(pixels, mean, deviation, inplace=True)
    return list(images.split(16)), torch.tensor([int(label) for _, label in entries])
