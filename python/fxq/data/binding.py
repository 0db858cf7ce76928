"""Makes a batch the arguments of a call, and leaves its labels out."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxq.errors import CalibrationError
from fxq.tracking.calls import Call

_FOR_LABELS = ("label", "labels", "target", "targets")


def _binds(signature: inspect.Signature, call: Call) -> bool:
    try:
        call.on(signature.bind)
    except TypeError:
        return False
    return True


def _may_be_labels(x: Any, y: object, is_pair: bool) -> bool:
    """A number or a one-hot row for each item, or in a pair class indexes of any shape."""
    if not (hasattr(x, "shape") and len(x.shape)):
        return False
    if isinstance(y, np.ndarray | np.generic) and y.dtype.kind in "biuf":
        y = torch.tensor(y)
    if type(y) is int or (isinstance(y, Tensor) and not (y.dim() or y.is_floating_point())):
        return len(x.shape) in (1, 3)  # a dataset's row, of features or of an image
    if not (isinstance(y, Tensor) and y.dim() and len(x) == len(y)):
        return False
    if y.numel() == len(y):
        return y.numel() < math.prod(x.shape)
    if y.dim() == 2 and y.shape != x.shape[:2] and ((y == 1).sum(1) == 1).all():
        return bool((y.count_nonzero(1) == 1).all())
    is_integer = not (y.is_floating_point() or y.is_complex())
    return is_pair and is_integer and bool(((y < 0) | (y > 1)).any())


def _is_labelled(signature: inspect.Signature, parts: tuple[object, ...]) -> bool:
    """Whether the last part is labels, which `forward` has no place for."""
    if len(parts) < 2 or not _binds(signature, Call(parts[:-1])):
        return False
    y, is_pair = parts[-1], len(parts) == 2
    if not _binds(signature, Call(parts)):
        return is_pair or _may_be_labels(parts[0], y, is_pair)
    named = [p for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if len(named) < len(parts) or (last := named[len(parts) - 1]).default is last.empty:
        return False
    if isinstance(last.default, bool | int | float | str):
        return isinstance(y, Tensor) and (is_pair or _may_be_labels(parts[0], y, is_pair))
    if last.name in _FOR_LABELS:  # tokens there may be a decoder's input
        return _may_be_labels(parts[0], y, is_pair=False)
    if not _may_be_labels(parts[0], y, is_pair):
        return False
    if "mask" in last.name and getattr(y, "dtype", None) != torch.bool:
        return True
    raise CalibrationError(
        f"The last part of a batch could be labels, or forward's optional {last.name!r}. If it is "
        "labels, pass forward=lambda model, batch: model(*batch[:-1]). If not, make each batch a "
        f"dict, with the keys {', '.join(repr(p.name) for p in named[: len(parts)])}."
    )


def batch_call(signature: inspect.Signature, batch: object) -> Call:
    if isinstance(batch, Mapping):
        keywords, whole = Call((), dict(batch)), Call((batch,))
        names_none = not batch.keys() & signature.parameters.keys()
        takes_dict = names_none and _binds(signature, whole) and not _binds(signature, keywords)
        return whole if takes_dict else keywords
    if not isinstance(batch, tuple | list):
        return Call((batch,))
    items = tuple(batch)
    return Call(items[:-1] if _is_labelled(signature, items) else items)
