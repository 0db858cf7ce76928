"""Photos to calibrate and check an ImageNet model on."""

from pathlib import Path

import skimage.data
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

# These come in scikit-image's wheel, where its other samples are downloaded on first use.
_BUNDLED = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "clock", "grass")
_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}
_MOST = 256


def bundled() -> list[Image.Image]:
    return [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in _BUNDLED]


def from_folder(folder: Path) -> list[Image.Image]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    if not paths:
        raise SystemExit(f"--images: found no JPEG, PNG, BMP or WebP files under {folder}.")
    photos = []
    for path in paths[:: -(-len(paths) // _MOST)]:
        try:
            photos.append(Image.open(path).convert("RGB"))
        except OSError as error:
            raise SystemExit(f"--images: cannot read {path}: {error}") from None
    return photos


def crops(photos: list[Image.Image], count: int) -> Tensor:
    """Random 224x224 crops, from each photo in turn, normalised as ImageNet models expect."""
    crop = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, scale=(0.5, 1.0)),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    return torch.stack([crop(photos[i % len(photos)]) for i in range(count)])
