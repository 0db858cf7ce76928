"""Dotted paths to a model's modules and tensors, as `named_modules()` gives them."""

from functools import reduce
from typing import Any

from torch import nn

LAYER_MARK = "_"  # ends the name of each layer that fxq adds
PRIVATE = "_fxq"  # the child that holds the modules which fxq adds


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def fetch(root: nn.Module, path: str) -> Any:
    return reduce(getattr, path.split("."), root) if path else root


def has_children(module: nn.Module) -> bool:
    """Of the user's, and not of fxq's."""
    return any(name != PRIVATE for name, _ in module.named_children())


def where(path: str) -> str:
    return repr(path) if path else "the model"


def layer_name(weight_path: str) -> str:
    owner, _, name = weight_path.rpartition(".")
    return owner if name == "weight" else weight_path
