"""A small CNN on the 8x8 handwritten digits that ship with scikit-learn."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn


@dataclass(frozen=True)
class Split:
    images: Tensor
    labels: Tensor


def load() -> tuple[Split, Split]:
    """The training and test splits."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    return Split(images[:1297], labels[:1297]), Split(images[1297:], labels[1297:])


def network(width: int = 32) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]

    features = [*block(1, width), *block(width, 2 * width), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(2 * width * 16, 10))


def train(model: nn.Module, data: Split, epochs: int, rate: float = 1e-3) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), rate)
    model.train()
    for _ in range(epochs):
        for batch in torch.randperm(len(data.labels)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, data: Split) -> float:
    return (model(data.images).argmax(1) == data.labels).double().mean().item()
