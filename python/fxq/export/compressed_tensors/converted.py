"""Writes a model that is already converted, as one is after training, if the format can hold it."""

from collections import Counter
from typing import Any

from torch import nn

from fxq.errors import ConfigError
from fxq.export.compressed_tensors.layers import NARROWEST
from fxq.export.compressed_tensors.schemes import Scheme
from fxq.export.compressed_tensors.writing import Writer, floats_of
from fxq.formats.base import FORMATS
from fxq.nn.quantized.experts import Experts
from fxq.nn.quantized.layers import Int8Linear
from fxq.nn.quantized.tensor_subclass import DequantizedWeight, WeightSubclass
from fxq.nn.quantized.weight_only import WeightOnly
from fxq.paths import fetch, layer_name


def _scheme_of(path: str, layer: Any) -> Scheme:
    parts = list(layer.layers) if isinstance(layer, Experts) else [layer]
    first = parts[0]
    if not (isinstance(first, WeightOnly) or (isinstance(first, Int8Linear) and first.is_dynamic)):
        raise ConfigError(
            f"{layer_name(path)!r} is static, and fxq writes compressed-tensors of dynamic and "
            "weight-only layers. Prepare the model with one of those qconfigs."
        )
    if any(part.smoothing is not None for part in parts):
        raise ConfigError(
            f"{layer_name(path)!r} is smoothed, which compressed-tensors cannot hold. Calibrate "
            "with smooth=False, or use fxq's own format."
        )
    format, size = FORMATS[first.format], getattr(first, "group_size", 0)
    return Scheme(format.bits, size or None, isinstance(first, Int8Linear), format.is_symmetric)


def writer_for(model: Any) -> Writer:
    """Layers that are not in the main scheme go out as the floats that they are rounded to."""
    floats, head = floats_of(model), model.get_output_embeddings()
    schemes = {}
    for path, weight in floats.items():
        if isinstance(weight, DequantizedWeight):
            owner = fetch(model, path.rpartition(".")[0])
            is_linear = isinstance(owner, nn.Linear) and min(weight.shape) >= NARROWEST
            if isinstance(weight.layer, Experts) or (is_linear and owner is not head):
                schemes[path] = _scheme_of(path, weight.layer)
        elif isinstance(weight, WeightSubclass):
            floats[path] = weight.dequantize()
    sizes = Counter[Scheme]()
    for path, scheme in schemes.items():
        sizes[scheme] += floats[path].numel()
    if not sizes:
        raise ConfigError(
            "compressed-tensors holds nn.Linear layers, and this model has no quantized one. "
            "fxq's own format takes it."
        )
    ((main, _),) = sizes.most_common(1)
    return Writer(model, floats, {p: floats[p] for p in schemes if schemes[p] == main}, main)
