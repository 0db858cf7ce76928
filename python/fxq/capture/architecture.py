"""A record of the float model, by which a file can tell whether it fits another one.

It is kept on the model as JSON, since a traced root forgets most of its modules.
"""

import json
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxq._torch import (
    Dropout,
    hooks_of,
    parameters_of,
    pre_hooks_of,
)
from fxq.paths import PRIVATE, where
from fxq.runtime.graph_module import has_own_forward
from fxq.runtime.guards import settings_of
from fxq.runtime.state import attach_state, state_of

# These do not change what a model computes in eval mode.
_IRRELEVANT = ("inplace", "name_or_path", "sparse", "scale_grad_by_freq")
# transformers adds these when hidden states are first asked for, and then sets this flag.
_LAZY_HOOKS, HAS_LAZY_HOOKS = (
    "transformers.utils.output_capturing",
    "_output_capturing_hooks_installed",
)

Record = dict[str, Any]


def count_hooks(module: nn.Module) -> int:
    hooks = (*hooks_of(module).values(), *pre_hooks_of(module).values())
    counted = [hook for hook in hooks if getattr(hook, "__module__", "") != _LAZY_HOOKS]
    return len(counted) + has_own_forward(module)


def _matters(module: nn.Module, name: str) -> bool:
    is_dropout = isinstance(module, Dropout) or "drop" in name
    return not (is_dropout or name.startswith("_") or name in _IRRELEVANT)


def _describe(module: nn.Module) -> Record:
    settings = {k: repr(v) for k, v in settings_of(module).items() if _matters(module, k)}
    shapes = {name: list(p.shape) for name, p in parameters_of(module).items() if p is not None}
    hooks = count_hooks(module)
    return {"class": type(module).__name__, "shapes": shapes, "settings": settings, "hooks": hooks}


def architecture_of(model: nn.Module) -> Record:
    """What was recorded, or else what `model` is now."""
    if recorded := state_of(model).architecture:
        return json.loads(recorded)
    modules = model.named_modules(remove_duplicate=False)
    return {"modules": {p: _describe(m) for p, m in modules if PRIVATE not in p.split(".")}}


def record(model: nn.Module, architecture: Record, trainable: bool, adapted: list[str]) -> None:
    """Stores the architecture on the model. An earlier verb's record of it takes precedence."""
    whole = {"trainable": trainable, **architecture, "adapted": adapted}
    attach_state(model).architecture = json.dumps(whole)


def forget_settings(model: nn.Module, paths: list[str]) -> None:
    """Drops the recorded attributes of stateful modules, which a new model will not share."""
    architecture = architecture_of(model)
    for path in paths & architecture["modules"].keys():
        architecture["modules"][path]["settings"] = {}
    attach_state(model).architecture = json.dumps(architecture)


def conflicts(saved: Record, given: Record, model: nn.Module) -> Iterator[tuple[bool, str]]:
    """Each difference, and whether it makes `model`, which `given` describes, another model."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for path in {**saved["modules"], **given["modules"]}:
        was, now = saved["modules"].get(path), given["modules"].get(path)
        if was is None or now is None or was["class"] != now["class"]:
            a, b = (f"a {entry['class']}" if entry else "absent" for entry in (was, now))
            yield True, f"{where(path)} is {b} here, and {a} in the file"
            continue
        for name in {**was["shapes"], **now["shapes"]}:
            a, b = (entry["shapes"].get(name, "absent") for entry in (was, now))
            if a != b:
                yield True, f"the {name} of {where(path)} is {b} here, and {a} in the file"
        defining = getattr(modules.get(path), "__constants__", ())
        for name, b in now["settings"].items():
            # It follows a config's pad token, which people set after they have built the model.
            is_free = name == "padding_idx" and not isinstance(modules.get(path), nn.EmbeddingBag)
            if (a := was["settings"].get(name, b)) != b and not is_free:
                # A file restores no text there, since that could name code.
                is_lost = "'" in a + b and not type(modules.get(path)).__module__.startswith(
                    "torch.nn."
                )
                yield (
                    name in defining or is_lost,
                    f"{where(path)} has {name}={b} here, and {a} in the file",
                )
        if was["hooks"] != now["hooks"]:
            yield False, f"{where(path)} has {now['hooks']} hooks here, and had {was['hooks']}"
