"""Makes a batch the arguments of a call, and leaves its labels out."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxq.capture.calls import Call
from fxq.errors import CalibrationError

_FOR_LABELS = ("label", "labels", "target", "targets")


def _binds(signature: inspect.Signature, call: Call) -> bool:
    try:
        call.on(signature.bind)
    except TypeError:
        return False
    return True


def _may_be_labels(x: Any, y: Any) -> bool:
    """A number for each item, or class indexes of any shape."""
    if not (hasattr(x, "shape") and len(x.shape)):
        return False
    if isinstance(y, np.ndarray | np.generic) and y.dtype.kind in "biuf":
        y = torch.tensor(y)
    if type(y) is int or (isinstance(y, Tensor) and not (y.dim() or y.is_floating_point())):
        return len(x.shape) in (1, 3)  # a dataset's row, of features or of an image
    if not (isinstance(y, Tensor) and y.dim() and len(x) == len(y)):
        return False
    is_integer = not (y.is_floating_point() or y.is_complex())
    return y.numel() == len(y) < math.prod(x.shape) or (
        is_integer and bool(((y < 0) | (y > 1)).any())
    )


def _is_labelled(signature: inspect.Signature, pair: tuple[Any, ...]) -> bool:
    """Whether the second of two items is labels, which `forward` has no place for."""
    if not _binds(signature, Call(pair[:1])):
        return False
    if not _binds(signature, Call(pair)):
        return True
    named = [p for p in signature.parameters.values() if p.kind is not p.VAR_POSITIONAL]
    if len(named) < 2 or named[1].default is inspect.Parameter.empty:
        return False
    (first, second), y = named[:2], pair[1]
    if isinstance(second.default, bool | int | float | str):
        return isinstance(y, Tensor)
    if second.name in _FOR_LABELS or not _may_be_labels(*pair):
        return False
    if "mask" in second.name and getattr(y, "dtype", None) != torch.bool:
        return True
    raise CalibrationError(
        f"The second part of a batch could be labels, or forward's optional {second.name!r}. If it "
        "is labels, pass forward=lambda model, batch: model(batch[0]). If not, make each batch a "
        f"dict, with the keys {first.name!r} and {second.name!r}."
    )


def batch_call(signature: inspect.Signature, batch: Any) -> Call:
    if isinstance(batch, Mapping):
        keywords, whole = Call((), dict(batch)), Call((batch,))
        names_none = not batch.keys() & signature.parameters.keys()
        takes_dict = names_none and _binds(signature, whole) and not _binds(signature, keywords)
        return whole if takes_dict else keywords
    if not isinstance(batch, tuple | list):
        return Call((batch,))
    items = tuple(batch)
    return Call(items[:1] if len(items) == 2 and _is_labelled(signature, items) else items)
