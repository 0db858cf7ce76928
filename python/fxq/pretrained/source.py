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

from fxq.errors import FileError, check_type, required, warn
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
_HEADS = (
    *("FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_SPEECH_SEQ_2_SEQ_", "FOR_MASKED_LM_"),
    *("FOR_IMAGE_CLASSIFICATION_", "FOR_SEQUENCE_CLASSIFICATION_", ""),
)


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if names[1:] else "")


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
        if not self._is_local and (
            self.name.startswith((".", "/", "~")) or self.name.count("/") > 1
        ):
            raise FileError(f"There is no folder {self.name!r}.")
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

    def model_classes(self) -> list[Any]:
        """The one that the config names, or else those that its weights may be for."""
        if not self.config.architectures:
            tables = (getattr(self.transformers, f"MODEL_{kind}MAPPING") for kind in _HEADS)
            found = [table[type(self.config)] for table in tables if type(self.config) in table]
            if not found:
                raise self._unknown('its config.json names no "architectures".')
            return [each[0] if isinstance(each, tuple) else each for each in found]
        name, codes = self.config.architectures[0], self.fields.get("auto_map", {}).values()
        remote = [code for code in map(str, codes) if code.endswith(f".{name}")]
        if remote and self.is_trusted:
            loader = importlib.import_module("transformers.dynamic_module_utils")
            return [loader.get_class_from_dynamic_module(remote[0], self.folder)]
        cls = getattr(self.transformers, name, None)
        if not (isinstance(cls, type) and issubclass(cls, self.transformers.PreTrainedModel)):
            raise self._unknown(f"it has no class {name!r:.60}.")
        return [cls]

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

    def digest(self, tensors: Mapping[str, StoredTensor]) -> str:
        digest, shards = hashlib.sha256(), sorted({stored.path for stored in tensors.values()})
        for path in (
            *shards,
            *(self.folder / name for name in (Path("config.json"), *self.companions())),
        ):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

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

    def dtype(self, tensors: Mapping[str, Any]) -> torch.dtype:
        """The config's, or else that of most of the weights."""
        sizes = Counter[torch.dtype]()
        for stored in (stored for stored in tensors.values() if stored.dtype.is_floating_point):
            sizes[stored.dtype] += torch.Size(stored.shape).numel()
        return self.config.dtype or max(sizes, key=sizes.__getitem__, default=torch.float32)

    def model(self, tensors: Mapping[str, Any], scratch: Folder) -> Any:
        config, dtype = copy.deepcopy(self.config), self.dtype(tensors)
        for own in (config, config.get_text_config(decoder=True)):
            vars(own).pop("quantization_config", None)
        options = {"config": config, "dtype": dtype, "output_loading_info": True}
        # The hub's kernels are remote code too.
        options |= {"use_kernels": False, "ignore_mismatched_sizes": True}
        fits = []
        for cls in self.model_classes():
            with _spilling(scratch):
                model, found = cls.from_pretrained(None, state_dict=dict(tensors), **options)
            wrong = sorted([*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])])
            fits.append((wrong, sorted(found["unexpected_keys"]), model))
            if not any(fits[-1][:2]):
                break
        wrong, unused, model = min(fits, key=lambda fit: (len(fit[0]), len(fit[1])))
        if wrong:
            raise FileError(
                f"{self.name!r} has no weights of the right shape for {_some(wrong)}. Its "
                "config.json and its shards must be those of one model."
            )
        if unused:
            warn(f"{type(model).__name__} has no use for {_some(unused)}, which is left out.")
        if model.can_generate() and (self.folder / "generation_config.json").exists():
            model.generation_config = self.transformers.GenerationConfig.from_pretrained(
                self.folder
            )
        return model
