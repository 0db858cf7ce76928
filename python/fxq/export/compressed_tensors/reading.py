"""Reads the integers of a compressed-tensors checkpoint into a prepared model's weight table."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from compressed_tensors.compressors import unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils import is_match
from torch import Tensor, nn

from fxq.config.mapping import QConfigMapping
from fxq.errors import ConfigError, FileError, warn
from fxq.export.compressed_tensors.names import Rows, layers_in_checkpoint
from fxq.export.compressed_tensors.schemes import Scheme, mapping_for, scheme_of
from fxq.formats.base import WeightFormat
from fxq.formats.tuning import Tuning, WeightQParams
from fxq.io.shards import StoredTensor
from fxq.ops.paging import Region, mapped
from fxq.runtime.state import whole_plan

_PARTS = (
    "weight",
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_zero_point",
    "input_scale",
    "input_zero_point",
)


@dataclass(frozen=True)
class _Zeros:
    """Stands for a float weight while the model is traced. It is a hole in a file."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, _: object) -> Tensor:
        with tempfile.TemporaryFile() as file:
            file.truncate((region := Region(0, self.dtype, self.shape)).nbytes)
            return mapped(file, [region])[0]


class Reader:
    def __init__(
        self, name: str, fields: dict[str, Any], tensors: Mapping[str, StoredTensor]
    ) -> None:
        self._subject, self._tensors = repr(name), tensors
        extras = [key for key in ("transform_config", "kv_cache_scheme") if fields.get(key)]
        extras += ["sparsity_config"] * (
            (fields.get("sparsity_config") or {}).get("format", "dense") != "dense"
        )
        extras += ["weight_g_idx"] * any(key.endswith(".weight_g_idx") for key in tensors)
        if extras:
            raise FileError(f"{self._subject} has a {extras[0]}, which fxq has no counterpart of.")
        try:
            known = {k: v for k, v in fields.items() if k in QuantizationConfig.model_fields}
            self._groups: list[Any] = list(
                QuantizationConfig.model_validate(known).config_groups.values()
            )
        except ValueError as error:
            raise FileError(
                f"{self._subject} has a malformed quantization_config: {error}"
            ) from error
        names = (
            key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")
        )
        self._schemes = {name: self._scheme(name) for name in names}
        self._rows: dict[str, dict[str, Rows]] = defaultdict(dict)

    def _scheme(self, name: str) -> Scheme:
        # A name counts for more than a class.
        for module in (nn.Identity(), nn.Linear(1, 1, device="meta")):
            for group in (group for group in self._groups if is_match(name, module, group.targets)):
                return scheme_of(group, self._subject)
        raise FileError(f"{self._subject} has scales for {name!r}, which its config does not name.")

    def _part(self, name: str, part: str) -> Tensor:
        if f"{name}.{part}" not in self._tensors:
            raise FileError(f"{self._subject} has no {part} for {name!r}. Copy it again.")
        return self._tensors[f"{name}.{part}"].mapped()

    def _shape(self, name: str) -> tuple[int, ...]:
        is_packed = f"{name}.weight_packed" in self._tensors
        return tuple(
            self._part(name, "weight_shape").tolist()
            if is_packed
            else self._part(name, "weight").shape
        )

    def float_tensors(self) -> dict[str, Any]:
        parts = {f"{name}.{part}" for name in self._schemes for part in _PARTS}
        floats: dict[str, Any] = {k: v for k, v in self._tensors.items() if k not in parts}
        dtype = next((v.dtype for v in floats.values() if v.dtype.is_floating_point), torch.float32)
        return floats | {
            f"{name}.weight": _Zeros(self._shape(name), dtype) for name in self._schemes
        }

    def mapping_for(self, model: nn.Module) -> QConfigMapping:
        for path, weight in model.named_parameters():
            with contextlib.suppress(ConfigError):  # then it is in float, or else is missed below
                found = (
                    layers_in_checkpoint(model, {path: (*weight.shape,)})
                    if weight.dim() > 1
                    else {}
                )
                if found and found.keys() <= self._schemes.keys():
                    self._rows[path] = found
        placed = {name for found in self._rows.values() for name in found}
        for name in sorted(self._schemes.keys() - placed):
            raise FileError(
                f"{self._subject} has a layer {name!r} that fxq cannot place in the model."
            )
        return mapping_for(
            {path: self._schemes[next(iter(found))] for path, found in self._rows.items()}
        )

    def _integers(self, name: str) -> list[Tensor]:
        """Its values less their zero points, and a scale and a zero point for each group."""
        bits, shape = self._schemes[name].bits, torch.Size(self._shape(name))
        scale = self._part(name, "weight_scale").float()
        scale = (
            scale.reshape(-1, 1).expand(shape[0], 1)
            if scale.numel() == 1
            else scale.reshape(shape[0], -1)
        )
        is_packed = f"{name}.weight_packed" in self._tensors
        qdata = (
            unpack_from_int32(self._part(name, "weight_packed"), bits, shape)
            if is_packed
            else self._part(name, "weight")
        )
        if qdata.is_floating_point():
            raise FileError(
                f"{self._subject} was saved uncompressed. Save it with save_compressed=True."
            )
        zero_point = torch.zeros_like(scale)
        if not self._schemes[name].is_symmetric:
            stored = self._part(name, "weight_zero_point")
            is_packed = stored.dtype == torch.int32
            zero_point += (
                unpack_from_int32(stored, bits, scale.shape, 0)
                if is_packed
                else stored.reshape(-1, scale.size(1))
            )
        steps = (
            qdata.float()
            - zero_point.repeat_interleave(self._schemes[name].group_size or shape[1], 1)[
                :, : shape[1]
            ]
        )
        return [steps, scale, zero_point]

    def _tuning(self, names: dict[str, Tensor], format: WeightFormat) -> tuple[Tuning, bool]:
        """For one matrix, given the rows that each layer fills. It says whether it rounded anew."""
        order = torch.cat(list(names.values())).argsort()
        steps, scale, zero_point = (
            torch.cat(p)[order] for p in zip(*map(self._integers, names), strict=True)
        )
        if format.bits < 8:
            qparams = WeightQParams(scale.bfloat16(), (zero_point + 8).byte())
        elif scale.size(1) == 1 and (scale > 0).all() and -128 <= steps.min() <= steps.max() < 128:
            qparams = WeightQParams(scale[:, 0], None, 128)
        else:
            size = self._schemes[next(iter(names))].group_size or steps.size(1)
            weight = steps * scale.repeat_interleave(size, 1)[:, : steps.size(1)]
            packed = format.quantize(weight, Tuning(), self._subject, None)
            return Tuning(qparams=WeightQParams(packed.scale), qdata=packed.qdata), True
        return Tuning(qparams=qparams, qdata=format.pack(steps, qparams)), False

    def fill(self, prepared: nn.Module) -> None:
        table, is_rounded_anew = whole_plan(prepared).weights, False
        for path, found in self._rows.items():
            weight, shape = table.by_path[path], prepared.get_parameter(path).shape
            if not weight.uses or any(use.inputs_first for use in weight.uses):
                raise FileError(
                    f"The model computes with {path!r} in a way that fxq has no kernel for."
                )
            matrices = defaultdict[int, dict[str, Tensor]](dict)
            for name, rows in found.items():
                matrices[int(rows.numbers[0]) // shape[-2]][name] = rows.numbers
            made = {i: self._tuning(names, weight.uses[0].format) for i, names in matrices.items()}
            tunings = {i: tuning for i, (tuning, _) in made.items()}
            is_rounded_anew |= any(anew for _, anew in made.values())
            for use in weight.uses:
                use.tuning, use.experts = (None, tunings) if len(shape) == 3 else (tunings[0], None)
        if is_rounded_anew:
            warn(
                f"{self._subject} has 8-bit weights with groups or zero points. fxq's have one "
                "scale for each output, so these are rounded again, which adds a little error."
            )
