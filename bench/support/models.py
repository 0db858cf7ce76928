"""The models and the photos that the benchmarks share."""

from functools import cache
from pathlib import Path

import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional

_PRETRAINED = {"ResNet-18": "resnet18.a1_in1k", "ResNet-50": "resnet50.a1_in1k"}
_UNTRAINED = {
    "MobileNetV2": "mobilenet_v2",
    "MobileNetV3": "mobilenet_v3_large",
    "EfficientNet-B0": "efficientnet_b0",
    "ResNeXt-50": "resnext50_32x4d",
    "RegNetY-800MF": "regnet_y_800mf",
    "DenseNet-121": "densenet121",
    "ShuffleNetV2": "shufflenet_v2_x1_0",
}
IMAGE_MODELS = (*_PRETRAINED, *_UNTRAINED)


@cache
def image_model(name: str) -> nn.Module:
    if name in _PRETRAINED:
        return timm.create_model(_PRETRAINED[name], pretrained=True).eval()
    model = torchvision.models.get_model(_UNTRAINED[name])
    # Norms that have seen no data let the activations die out, as no trained model's do.
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 224, 224)], model)
    return model.eval()


def distilbert() -> nn.Module:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()


def tokens(length: int, count: int = 1) -> dict[str, Tensor]:
    ids = torch.randint(1000, 20000, (count, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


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
