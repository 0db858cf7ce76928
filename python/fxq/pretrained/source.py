"""A checkpoint of transformers', opened as a model whose weights stay in their files."""

import contextlib
import copy
import hashlib
import importlib
import json
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fxq.errors import ConfigError, FileError, check_type
from fxq.io.folders import INDEX
from fxq.io.shards import StoredTensor, files_in, stored_in
from fxq.ops.paging import Folder, is_mapped, spilled

_WEIGHTS = "model.safetensors"
# What goes with a model. A folder may hold much else, which its owner would not want passed on.
_COMPANIONS = (
    *(
        "tokenizer*.json",
        "vocab*.json",
        "vocab*.txt",
        "merges.txt",
        "*.model",
        "*.spm",
        "*.tiktoken",
    ),
    *(
        "special_tokens_map.json",
        "added_tokens.json",
        "normalizer.json",
        "bpe.codes",
        "tekken.json",
    ),
    *("chat_template.*", "additional_chat_templates/*.jinja", "*processor_config.json"),
    *("generation_config.json", "LICENSE*", "NOTICE*"),
    *("modules.json", "*sentence_*config.json", "config_sentence_transformers.json", "[0-9]_*/*"),
)
_SAMPLED = 1 << 12  # bytes of each tensor, by which a checkpoint is told from another


def required(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        name = (error.name or package).replace("_", "-")
        raise ConfigError(f"This needs a package that is missing: pip install {name}") from error


def _downloaded(name: str, patterns: list[str]) -> Path:
    try:
        return Path(required("huggingface_hub").snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # those of the hub, the network and the disk have no common base
        raise FileError(
            f"{name!r} is no folder, and the hub did not give a model of that name: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error


@contextlib.contextmanager
def _spilling(folder: Folder) -> Iterator[None]:
    """A weight that transformers has to compute, as by stacking experts, goes straight to disk."""
    thread, switch = threading.get_ident(), "HF_DEACTIVATE_ASYNC_LOAD"

    def spill(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        if threading.get_ident() != thread or not weight.is_cpu or is_mapped(weight):
            return None
        if not is_mapped(copy := nn.Parameter(spilled(weight, folder), weight.requires_grad)):
            return None
        vars(copy).update(vars(weight))
        return copy

    with contextlib.ExitStack() as stack:
        stack.enter_context(register_module_parameter_registration_hook(spill))
        if switch not in os.environ:  # its threads would read ahead without bound
            os.environ[switch] = "1"
            stack.callback(os.environ.pop, switch)
        yield


class Source:
    """Opening one reads its config, and no weights."""

    def __init__(self, source: str | os.PathLike[str], trust_remote_code: bool) -> None:
        check_type("source", source, (str, os.PathLike), "a folder or a name on the hub")
        self.transformers, self.name = required("transformers"), os.fspath(source)
        self.is_trusted, self._is_local = trust_remote_code, os.path.exists(source)
        self._companions = [*_COMPANIONS, *["*.py"] * trust_remote_code]
        patterns = ["config.json", *self._companions]
        self.folder = Path(source) if self._is_local else _downloaded(self.name, patterns)
        try:
            self.fields = json.loads((self.folder / "config.json").read_bytes())
            self.quantization: Any = self.fields.get("quantization_config") or (
                self.fields.get("text_config") or {}
            ).get("quantization_config")
        except (OSError, ValueError, AttributeError) as error:
            raise FileError(
                f"{self.name!r} must be a folder with a config.json, as save_pretrained writes it: "
                f"{getattr(error, 'strerror', None) or error}."
            ) from error
        try:
            self.config = self.transformers.AutoConfig.from_pretrained(
                self.folder, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # of any kind, since each architecture checks its own fields
            raise self._unknown(str(error).splitlines()[0]) from error

    def _unknown(self, reason: str) -> FileError:
        if self.fields.get("auto_map") and not self.is_trusted:
            return FileError(
                f"{self.name!r} has code of its own, which fxq does not run unasked. If you trust "
                "it, pass --trust-remote-code, or trust_remote_code=True."
            )
        return FileError(f"transformers cannot build the model in {self.name!r}: {reason}")

    def model_class(self) -> Any:
        name = next(iter(self.config.architectures or ()), "AutoModel")
        remote = [
            str(r) for r in self.fields.get("auto_map", {}).values() if str(r).endswith(f".{name}")
        ]
        if remote and self.is_trusted:
            code = importlib.import_module("transformers.dynamic_module_utils")
            return code.get_class_from_dynamic_module(remote[0], self.folder)
        if name == "AutoModel":
            found = self.transformers.MODEL_MAPPING.get(type(self.config), None)
        else:
            found = getattr(self.transformers, name, None)
        if not (isinstance(found, type) and issubclass(found, self.transformers.PreTrainedModel)):
            raise self._unknown(f"it has no class {name!r:.60}.")
        return found

    def fetch_weights(self) -> None:
        if not self._is_local:
            _downloaded(
                self.name,
                [
                    INDEX,
                    "fxq-*.safetensors",
                    _WEIGHTS,
                    f"{_WEIGHTS}.index.json",
                    "model-*.safetensors",
                ],
            )

    def tensors(self) -> dict[str, StoredTensor]:
        """It has checked that every shard is whole."""
        self.fetch_weights()
        single, index = self.folder / _WEIGHTS, self.folder / f"{_WEIGHTS}.index.json"
        if not (single.exists() or index.exists()):
            raise FileError(
                f"{self.name!r} has no {_WEIGHTS}, and no index of its shards. If its weights are "
                "in another format, load the model and write it again with save_pretrained."
            )
        files = [single] if single.exists() else files_in(index)
        return {name: stored for file in files for name, stored in stored_in(file).items()}

    def companions(self) -> list[Path]:
        found = {path for pattern in self._companions for path in self.folder.glob(pattern)}
        return sorted(path.relative_to(self.folder) for path in found if path.is_file())

    def tokenizer(self) -> Any:
        try:
            tokenizer = self.transformers.AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.is_trusted
            )
        except Exception as error:
            raise FileError(
                f"Cannot load a tokenizer from {self.name!r}: {str(error).splitlines()[0]}"
            ) from error
        # Without its files, transformers makes one that knows no word.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise FileError(f"{self.name!r} has no tokenizer. Save the model's own beside it.")
        return tokenizer

    def model(self, tensors: Mapping[str, Any], scratch: Folder) -> Any:
        config, sizes = copy.deepcopy(self.config), Counter[torch.dtype]()
        for own in (config, config.get_text_config(decoder=True)):
            vars(own).pop("quantization_config", None)
        for stored in (stored for stored in tensors.values() if stored.dtype.is_floating_point):
            sizes[stored.dtype] += torch.Size(stored.shape).numel()
        dtype = config.dtype or max(sizes, key=sizes.__getitem__, default=torch.float32)
        options = {"config": config, "dtype": dtype, "output_loading_info": True}
        options["use_kernels"] = False  # which are code from the hub
        with _spilling(scratch):
            model, found = self.model_class().from_pretrained(
                None, state_dict=dict(tensors), ignore_mismatched_sizes=True, **options
            )
        if wrong := sorted(
            [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
        ):
            more = f", or for {len(wrong) - 1} more" if wrong[1:] else ""
            raise FileError(
                f"{self.name!r} has no weights of the right shape for {wrong[0]!r}{more}. Its "
                "config.json and its shards must be those of one model."
            )
        if model.can_generate() and (self.folder / "generation_config.json").exists():
            model.generation_config = self.transformers.GenerationConfig.from_pretrained(
                self.folder
            )
        return model


def digest_of(tensors: Mapping[str, StoredTensor]) -> str:
    digest = hashlib.sha256()
    for name, stored in sorted(tensors.items()):
        with stored.path.open("rb") as file:
            file.seek(stored.offset + stored.nbytes // 2)
            digest.update(
                f"{name} {stored.shape}".encode() + file.read(min(_SAMPLED, stored.nbytes // 2))
            )
    return digest.hexdigest()
