"""The schemes of compressed-tensors that have a counterpart in fxq."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from compressed_tensors.quantization import QuantizationScheme

from fxq._torch import Args, Function, Kwargs
from fxq.config.mapping import QConfigMapping
from fxq.config.qconfig import QConfig, default_dynamic_qconfig, get_weight_only_qconfig
from fxq.errors import FileError
from fxq.ops.in_float import activate
from fxq.ops.weights import SMALLEST_SCALE
from fxq.tracking.function_mode import FunctionMode


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None  # or else a scale for each output
    is_dynamic: bool
    is_symmetric: bool = True

    @property
    def is_packed(self) -> bool:
        return not self.is_dynamic

    @property
    def format(self) -> str:
        return "pack-quantized" if self.is_packed else "int-quantized"

    @property
    def has_4_bit_groups(self) -> bool:
        return self.bits <= 4 and self.group_size is not None

    def qconfig(self) -> QConfig:
        if self.has_4_bit_groups:
            return get_weight_only_qconfig(4, self.group_size or 0, symmetric=self.is_symmetric)
        return default_dynamic_qconfig if self.is_dynamic else get_weight_only_qconfig(8)

    def for_library(self) -> QuantizationScheme:
        strategy = "group" if self.group_size else "channel"
        weights = {"num_bits": self.bits, "strategy": strategy, "group_size": self.group_size}
        weights["symmetric"] = self.is_symmetric
        inputs = {"num_bits": 8, "strategy": "token", "dynamic": True} if self.is_dynamic else None
        return QuantizationScheme.model_validate(
            {
                "targets": ["Linear"],
                "weights": weights,
                "input_activations": inputs,
                "format": self.format,
            }
        )


def scheme_of(given: QuantizationScheme, subject: str) -> Scheme:
    weights, inputs = given.weights, given.input_activations
    if weights is None or any(args and args.type != "int" for args in (weights, inputs)):
        raise FileError(f"{subject} is quantized to floats, such as FP8. fxq runs integers.")
    if weights.strategy not in ("tensor", "channel", "group"):
        raise FileError(f"{subject} has scales by {weights.strategy}, which fxq has no kernel for.")
    group_size = weights.group_size if weights.strategy == "group" else None
    return Scheme(weights.num_bits, group_size, inputs is not None, weights.symmetric)


def mapping_for(schemes: Mapping[str, Scheme]) -> QConfigMapping:
    """Quantizes these weights, by their paths, and no others."""
    mapping = QConfigMapping().set_global(None)
    for path, scheme in schemes.items():
        mapping.set_module_name(path.rpartition(".")[0], scheme.qconfig())
    return mapping


class AsServed(FunctionMode):
    """Has dynamic layers round their inputs as this format's runtimes do, with no zero point."""

    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        if func is not torch.ops.fxq.dynamic_linear:
            return func(*args, **kwargs)
        x, weight, scale, bias, activation, *_, smoothing = args
        x = x.float() if smoothing is None else x * smoothing
        step = (x.abs().amax(-1, keepdim=True) / 127.5).clamp(min=SMALLEST_SCALE)
        x = (x / step).round().clamp(-128, 127) * step
        return activate(torch.ops.fxq.weight_only_8(x, weight, scale, bias, "none"), activation)
