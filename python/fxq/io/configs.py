"""The `config` and `generation_config` of a model's modules, which its Python code reads."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

from torch import nn

from fxq.io.values import Entry, decode, encode, require
from fxq.paths import where
from fxq.runtime.guards import is_plain

_OBJECT = "__class__"  # marks the fields of an object, which a file can compare and cannot make
_CHECKED, _RESTORED = "config", "generation_config"
# These say where a config came from, or matter only in training.
_IGNORED = (
    *("architectures", "dtype", "torch_dtype", "transformers_version", "name_or_path"),
    *("quantization_config", "transformers_weights"),
)
_IGNORED_WORDS = ("drop", "initializer")
# Constructors take nothing from these but a `padding_idx`, which a file restores too. So a new
# value is all that a model needs.
FREE = (
    *("pad_token_id", "bos_token_id", "eos_token_id"),
    "id2label",
    "label2id",
    "use_cache",
    "problem_type",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
)


def _plain(value: Any, depth: int = 8) -> Any:
    if type(value) in (list, tuple) and depth:
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, dict) and depth:
        return {k: _plain(v, depth - 1) for k, v in value.items() if is_plain(k)}
    if is_plain(value):
        return value
    fields = vars(value) if is_dataclass(value) and depth and hasattr(value, "__dict__") else {}
    return {_OBJECT: type(value).__name__, **_plain(fields, max(depth - 1, 1))}


def _has_object(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return (isinstance(value, dict) and _OBJECT in value) or any(map(_has_object, items))


def _fields(config: object) -> dict[str, Any]:
    convert = getattr(config, "to_dict", None)
    found = convert() if callable(convert) else getattr(config, "__dict__", config)
    if not isinstance(found, dict):
        return {}
    return {k: _plain(v) for k, v in found.items() if isinstance(k, str) and k[:1] != "_"}


def _configs(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    seen = set()
    for path, module in model.named_modules():
        for name in (_CHECKED, _RESTORED):
            if (config := vars(module).get(name)) is not None and id(config) not in seen:
                seen.add(id(config))
                yield path, name, config


def describe_configs(model: nn.Module) -> Entry:
    return {f"{path}:{name}": encode(_fields(config)) for path, name, config in _configs(model)}


def _differences(saved: Entry, given: Entry, prefix: str) -> Iterator[str]:
    """A field that only one has is from another version of the library, and has its default."""
    for key in (key for key in saved if key in given and key not in (*_IGNORED, *FREE)):
        was, now = saved[key], given[key]
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _differences(was, now, f"{prefix}{key}.")
        elif (
            repr(was) != repr(now)
            and was != now
            and str(key)[:1] != "_"
            and not any(word in str(key) for word in _IGNORED_WORDS)
        ):
            yield f"{prefix}{key}={now!r:.40} here, and {was!r:.40} in the file"


def _restore(config: Any, saved: Entry, keys: list[str]) -> None:
    given = _fields(config)
    for key in (key for key in keys if key in given and given[key] != saved[key]):
        require(not callable(getattr(config, key, None)), f"the field {key!r:.60} cannot be set")
        value = saved[key]
        config.update({key: value}) if isinstance(config, dict) else setattr(config, key, value)


def restore_configs(model: nn.Module, described: Entry) -> Iterator[str]:
    """Restores what can be, and yields each other difference. A module may be built on a field."""
    for path, name, config in _configs(model):
        saved = decode(described.get(f"{path}:{name}")) or {}
        free = [key for key in saved if key not in _IGNORED and (name == _RESTORED or key in FREE)]
        _restore(config, saved, [key for key in free if not _has_object(saved[key])])
        yield from _differences(saved, _fields(config), f"{where(path)} has {name}.")
