"""`load_pretrained`: a quantized checkpoint, in either format, on fxq's kernels."""

import os
from typing import Any

import torch
from torch import nn

from fxq.api.common import ordinary_tensors
from fxq.api.convert import finished
from fxq.api.saving import METHOD
from fxq.backends.native import backend_without_pair_limit
from fxq.data.calling import example_of
from fxq.errors import ConfigError, FileError, required
from fxq.ops.paging import read_into_memory
from fxq.passes import pipeline
from fxq.pretrained.source import Source
from fxq.ptq.blocks.pager import Pager
from fxq.ptq.blocks.workplace import Workplace
from fxq.ptq.job import converted


def _tokens_for(model: Any) -> dict[str, torch.Tensor]:
    if model.main_input_name != "input_ids":
        raise ConfigError(f"This model takes {model.main_input_name}, so pass a batch as example=.")
    names = [
        "input_ids",
        *["decoder_input_ids"] * bool(getattr(model.config, "is_encoder_decoder", False)),
    ]
    return {name: torch.arange(8).unsqueeze(0) for name in names}


def _from_compressed_tensors(source: Source, example: object) -> nn.Module:
    required("compressed_tensors")
    from fxq.export.compressed_tensors.reading import Reader

    reader, place = (
        Reader(source.name, source.quantization, source.tensors()),
        Workplace(pager=Pager(is_on=True)),
    )
    model = source.model(reader.float_tensors(), None)
    mapping, configs = reader.mapping_for(model), (None, backend_without_pair_limit())
    with place.pager.paging():
        call = example_of(model, _tokens_for(model) if example is None else example, None)
        prepared = pipeline.prepare(model, call, mapping, configs, inplace=True)
    reader.fill(prepared)
    model = finished(converted(prepared, True, Workplace()))
    read_into_memory([*model.parameters(), *model.buffers()])
    return model


@ordinary_tensors()
def load_pretrained(
    source: str | os.PathLike[str], *, example: object = None, trust_remote_code: bool = False
) -> nn.Module:
    """Loads a folder or a hub model that is in fxq's format or in compressed-tensors.

    The second has to be traced, on `example` if the model takes anything but token ids.
    """
    opened = Source(source, trust_remote_code)
    method = (opened.quantization or {}).get("quant_method")
    if method == "compressed-tensors":
        return _from_compressed_tensors(opened, example)
    if method != METHOD:
        found = f"quantized by {method!r:.40}" if method else "not quantized"
        raise FileError(
            f"{opened.name!r} is {found}. fxq reads its own format and compressed-tensors."
        )
    opened.fetch_weights()
    return opened.model_classes()[0].from_pretrained(opened.folder, config=opened.config)
