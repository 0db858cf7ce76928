"""Writes a converted model: as one file, or as a folder for transformers."""

import copy
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fxq.analysis.summary import summary
from fxq.api.common import ordinary_tensors
from fxq.errors import ConfigError, FileError, check_choice, required
from fxq.io import folders, writing
from fxq.io.shards import write_json
from fxq.io.values import Entry
from fxq.runtime.graph_module import check_unchanged

METHOD = "fxq"  # its name among transformers' quantizers
# transformers skips a method that it does not know, and would go on with random weights. It stops
# at a name for the weights that is no file's, and quotes it. fxq's quantizer puts the real one in.
_WITHOUT_FXQ = "none that loads without fxq. Install fxq, and `import fxq` before from_pretrained"


def described(model: nn.Module) -> tuple[Entry, dict[str, Tensor]]:
    check_unchanged(model, "saved")
    table = summary(model)
    entry = writing.describe_summary(table._layers, table._notes, table.output_error)
    return writing.describe_model(model, entry)


def config_of(model: Any) -> dict[str, object]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    return json.loads(config.to_json_string())


def write_for_transformers(model: Any, folder: Path, shard_size: int) -> None:
    folders.write(folder, *described(model), shard_size)
    ours = {"quantization_config": {"quant_method": METHOD}, "transformers_weights": _WITHOUT_FXQ}
    write_json(folder / "config.json", config_of(model) | ours)


def _compressed_tensors_of(model: Any) -> Callable[[Any, Path, int], None]:
    """Raises now, before anything is written, for what that format cannot hold."""
    required("compressed_tensors")
    from fxq.export.compressed_tensors.converted import writer_for

    check_unchanged(model, "saved")
    writer = writer_for(model)

    def write(model: Any, folder: Path, shard_size: int) -> None:
        # transformers would load the earlier weights in place of the new ones.
        for earlier in (
            path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin")
        ):
            if earlier.name.startswith(("model", "pytorch_model", "fxq")):
                raise FileError(
                    f"{str(folder)!r} already has {earlier.name!r}. Name another folder."
                )
        config = config_of(model)
        config.pop("transformers_weights", None)
        config.pop("quantization_config", None)
        write_json(folder / "config.json", config)
        writer.write(model, folder, shard_size)

    return write


@ordinary_tensors()
def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    format: str = "fxq",
    max_shard_size: int | str | None = None,
    push_to_hub: bool = False,
    variant: str | None = None,
    **_: object,
) -> None:
    """Takes the place of transformers' own. Its other options are about float weights."""
    from transformers.dynamic_module_utils import custom_object_save
    from transformers.utils.hub import convert_file_size_to_int

    if push_to_hub or variant:
        raise ConfigError(
            "A converted model's save_pretrained takes no variant or push_to_hub. Use another "
            "folder, or call model.push_to_hub."
        )
    check_choice("format", format, ("fxq", "compressed-tensors"))
    if not is_main_process:
        return
    write = write_for_transformers if format == "fxq" else _compressed_tensors_of(model)
    try:
        (folder := Path(save_directory)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"Cannot make the folder {str(folder)!r}: {error.strerror}.") from error
    if model.is_remote_code():
        custom_object_save(model, folder, config=model.config)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    write(model, folder, convert_file_size_to_int(max_shard_size or "500MB"))


def offer_save_pretrained(model: nn.Module) -> None:
    if any(cls.__module__ == "transformers.modeling_utils" for cls in type(model).__mro__):
        vars(model)["save_pretrained"] = partial(save_pretrained, model)
