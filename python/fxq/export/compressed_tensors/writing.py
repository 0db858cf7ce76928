"""Writes a converted model as compressed-tensors, a shard at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from compressed_tensors.compressors import ModelCompressor, pack_to_int32
from compressed_tensors.quantization import QuantizationConfig
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from fxq.errors import ConfigError
from fxq.export.compressed_tensors.folding import Folds
from fxq.export.compressed_tensors.names import layers_in_checkpoint
from fxq.export.compressed_tensors.schemes import Scheme
from fxq.io.drafts import replacing
from fxq.io.shards import within, write_index
from fxq.nn.quantized.experts import Experts
from fxq.nn.quantized.tensor_subclass import WeightSubclass
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.ops.int4 import by_output
from fxq.ops.paging import release
from fxq.paths import PRIVATE, join


def _check_widths(weights: Mapping[str, Tensor], group_size: int) -> None:
    widths = {path: weight.size(-1) for path, weight in weights.items()}
    for path in (path for path, width in widths.items() if width % group_size):
        fitting = [size for size in (128, 64, 32) if not any(n % size for n in widths.values())]
        advice = f"Use a group size of {fitting[0]}" if fitting else "Use 8 bits, or fxq's format"
        raise ConfigError(
            f"{path!r} has {widths[path]} inputs, which compressed-tensors cannot split into "
            f"groups of {group_size}. {advice}."
        )


def floats_of(model: nn.Module) -> dict[str, Tensor]:
    """The float model's tensors, or a converted one's subclasses for them. Tied ones come once."""
    stored = model.state_dict(keep_vars=True)
    named = [(k, t) for k, t in (*model.named_parameters(), *model.named_buffers()) if k in stored]
    for path, module in model.named_modules():
        named += (
            (join(path, k), v) for k, v in vars(module).items() if isinstance(v, WeightSubclass)
        )
    firsts = {id(tensor): (path, tensor) for path, tensor in reversed(named) if PRIVATE not in path}
    return {
        path: t if isinstance(t, WeightSubclass) else t.detach()
        for path, t in named
        if firsts.get(id(t), [""])[0] == path
    }


class Writer:
    """It raises as it is made, for what the format cannot hold. `floats` has tied tensors once."""

    def __init__(
        self,
        model: Any,
        floats: Mapping[str, Tensor],
        weights: Mapping[str, Tensor],
        scheme: Scheme,
    ) -> None:
        self.scheme, self.folds = scheme, Folds()
        self._rows = layers_in_checkpoint(model, {path: (*w.shape,) for path, w in weights.items()})
        _check_widths(weights, scheme.group_size or 1)
        self._floats = dict(floats)
        self._linears = [path for path, m in model.named_modules() if isinstance(m, nn.Linear)]
        self._tables = {
            f"{path}.weight" for path, m in model.named_modules() if isinstance(m, nn.Embedding)
        }

    def _fold(self, layers: Mapping[str, WeightedLayer]) -> dict[str, Tensor]:
        """Scales the floats that smoothing goes into. Returns the quantized layers' factors."""
        gains = {}
        for fold in self.folds.by_readers.values():
            if (factors := getattr(layers.get(fold.readers[0]), "smoothing", None)) is None:
                continue
            weight, bias = f"{fold.writer}.weight", f"{fold.writer}.bias"
            if weight in layers:
                gains[weight] = factors
            elif fold.weight.dim() == 1:
                self._floats[weight] = fold.scaled(factors)
            else:
                self._floats[weight] = (fold.weight * factors.unsqueeze(1)).to(fold.weight.dtype)
            if bias in self._floats:
                self._floats[bias] = (self._floats[bias] * factors).to(self._floats[bias].dtype)
        return gains

    def _tensors(
        self, name: str, layer: WeightedLayer, gain: Tensor | None, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        numbers = self._rows[name].numbers
        if isinstance(layer, Experts):
            expert, outputs = int(numbers[0]) // layer.stored_shape()[1], layer.stored_shape()[1]
            layer, numbers = layer.layers[expert], numbers - expert * outputs
        qdata, scale = layer.unpacked()
        qdata, scale = (
            qdata.flatten(1)[numbers],
            (scale if gain is None else scale * gain.unsqueeze(1))[numbers],
        )
        release(layer.buffers())
        if not self.scheme.is_packed:
            return {f"{name}.weight": qdata, f"{name}.weight_scale": scale}
        scale = scale.bfloat16() if self.scheme.has_4_bit_groups else scale  # as fxq reads it back
        tensors = {}
        if not self.scheme.is_symmetric:  # the format's values and zero points are from -8 to 7
            zero = by_output(layer.weight_zero_point, layer.stored_shape()[0])[numbers].char() - 8
            qdata = (qdata.unflatten(1, (zero.size(1), -1)) + zero.unsqueeze(2)).flatten(1)
            tensors[f"{name}.weight_zero_point"] = pack_to_int32(zero, 4, packed_dim=0).contiguous()
        return tensors | {
            f"{name}.weight_packed": pack_to_int32(qdata, self.scheme.bits),
            f"{name}.weight_scale": scale.to(dtype),
            f"{name}.weight_shape": torch.tensor(qdata.shape),
        }

    def _write_config(
        self, folder: Path, quantized: set[str], floats: Mapping[str, Tensor]
    ) -> None:
        # Runtimes go by the checkpoint's names, and may have a linear layer where a router is.
        tables = {self._floats[path].shape for path in self._tables & self._floats.keys()}
        matrices = (k for k, v in floats.items() if v.dim() == 2 and v.shape not in tables)
        ignored = {key.removesuffix(".weight") for key in matrices if key.endswith(".weight")}
        ignored |= {path for path in self._linears if f"{path}.weight" not in quantized}
        config = QuantizationConfig.model_validate(
            {
                "config_groups": {"group_0": self.scheme.for_library()},
                "format": self.scheme.format,
                "quantization_status": "compressed",
                "ignore": sorted(ignored),
            }
        )
        ModelCompressor(quantization_config=config).update_config(str(folder))

    def write(self, model: Any, folder: Path, shard_size: int) -> None:
        """`folder` has the float model's config by now."""
        layers = {m.source: m for m in model.modules() if isinstance(m, WeightedLayer) and m.source}
        layers = {
            rows.path: layers[rows.path] for rows in self._rows.values() if rows.path in layers
        }
        gains = self._fold(layers)
        floats = revert_weight_conversion(
            model,
            {
                k: v.dequantize() if isinstance(v, WeightSubclass) else v
                for k, v in self._floats.items()
                if k not in layers
            },
        )
        sizes = {key: value.nbytes for key, value in floats.items()}
        for name, rows in self._rows.items():
            if rows.path in layers:
                sizes[name] = (
                    len(rows.numbers) * self._floats[rows.path].size(-1) * self.scheme.bits // 8
                )
        groups, files, total = list(within(shard_size, sizes.items())), dict[str, str](), 0
        for number, names in enumerate(groups, 1):
            tensors = {name: floats[name].contiguous() for name in names if name in floats}
            for name in (name for name in names if name not in floats):
                path = self._rows[name].path
                tensors |= self._tensors(
                    name, layers[path], gains.get(path), self._floats[path].dtype
                )
            file = f"model-{number:05}-of-{len(groups):05}.safetensors"
            with replacing(folder / file) as draft:
                safetensors.torch.save_file(tensors, draft, {"format": "pt"})
            release(tensors.values())
            files |= dict.fromkeys(tensors, file)
            total += sum(tensor.nbytes for tensor in tensors.values())
        write_index(folder / "model.safetensors.index.json", files, total)
        self._write_config(folder, set(layers), floats)
