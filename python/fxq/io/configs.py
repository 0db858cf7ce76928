"""The `config` and `generation_config` of a model's modules, which its Python code reads."""

import json
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxq.io.values import Entry, require
from fxq.paths import where

_CHECKED, _RESTORED = "config", "generation_config"
# These say where a config came from, or matter only in training.
_IGNORED = ("architectures", "dtype", "torch_dtype", "transformers_version", "name_or_path")
_IGNORED_WORDS = ("drop", "initializer")
# Constructors take nothing from these, so a new value is all that a model needs.
_FREE = (
    "id2label",
    "label2id",
    "use_cache",
    "problem_type",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
)


def _fields(config: object) -> dict[str, Any]:
    """Those that JSON can hold. Keys become text."""
    convert = getattr(config, "to_dict", None)
    found = convert() if callable(convert) else getattr(config, "__dict__", config)
    if not isinstance(found, dict):
        return {}
    public = {k: v for k, v in found.items() if isinstance(k, str) and not k.startswith("_")}
    text = json.dumps(public, skipkeys=True, default=lambda _: None)
    return json.loads(text, parse_constant=str)


def _configs(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    seen = set()
    for path, module in model.named_modules():
        for name in (_CHECKED, _RESTORED):
            if (config := vars(module).get(name)) is not None and id(config) not in seen:
                seen.add(id(config))
                yield path, name, config


def describe_configs(model: nn.Module) -> Entry:
    return {f"{path}:{name}": _fields(config) for path, name, config in _configs(model)}


def _differences(saved: Entry, given: Entry, prefix: str) -> Iterator[str]:
    """A field that only one has is from another version of the library, and has its default."""
    for key in (key for key in saved if key in given and key not in (*_IGNORED, *_FREE)):
        was, now = saved[key], given[key]
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _differences(was, now, f"{prefix}{key}.")
        elif was != now and key[:1] != "_" and not any(word in key for word in _IGNORED_WORDS):
            yield f"{prefix}{key}={now!r:.40} here, and {was!r:.40} in the file"


def _restore(config: Any, saved: Entry, keys: list[str]) -> None:
    given = _fields(config)
    for key in (key for key in keys if key in given and given[key] != saved[key]):
        require(not callable(getattr(config, key, None)), f"the field {key!r:.60} cannot be set")
        value = saved[key]
        if key == "id2label" and value:
            value = {int(number): label for number, label in value.items()}
        config.update({key: value}) if isinstance(config, dict) else setattr(config, key, value)


def restore_configs(model: nn.Module, described: Entry) -> Iterator[str]:
    """Restores what can be, and yields each other difference. A module may be built on a field."""
    for path, name, config in _configs(model):
        saved = described.get(f"{path}:{name}", {})
        free = [key for key in saved if key not in _IGNORED and (name == _RESTORED or key in _FREE)]
        _restore(config, saved, free)
        if name == _CHECKED:
            yield from _differences(saved, _fields(config), f"{where(path)} has {name}.")
