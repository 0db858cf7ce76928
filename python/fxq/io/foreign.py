"""Keeps other libraries from taking a converted model's state for a float one's, or the reverse."""

from functools import partial
from typing import NoReturn

import torch
from torch import nn

from fxq._torch import StateDict, add_load_pre_hook, state_hooks_of
from fxq.errors import FileError, InputError
from fxq.nn.quantized.base import Int8Module
from fxq.nn.quantized.tensor_subclass import DequantizedWeight
from fxq.paths import join


def refuse_save_pretrained(*args: object, **kwargs: object) -> NoReturn:
    raise FileError(
        "from_pretrained could not read int8 weights back, and would leave random ones in their "
        "place. Only a transformers model that was quantized as a whole has save_pretrained. Use "
        "fxq.save(model, path) and fxq.load(path, float_model)."
    )


def _freed(module: nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if isinstance(value, DequantizedWeight)]


def _add_markers(module: nn.Module, state: StateDict, prefix: str, _: object) -> None:
    """Loaders fill a missing weight with noise, but raise for one of the wrong shape."""
    state.update({prefix + name: torch.empty(0, device="cpu") for name in _freed(module)})


def _drop_markers(state: StateDict, prefix: str, *_: object) -> None:
    own = (key for key in state if key.startswith(prefix) and "." not in key[len(prefix) :])
    for key in [key for key in own if getattr(state[key], "shape", None) == (0,)]:
        del state[key]


def _refuse_floats(model: nn.Module, state: StateDict, prefix: str, *_: object) -> None:
    for path, module in model.named_modules(prefix=prefix[:-1]):
        for key in (join(path, name) for name in _freed(module)):
            if key in state and state[key].numel():
                raise InputError(
                    f"This state has a float {key!r}, which a converted model cannot take. Load it "
                    "into the float model, and quantize that."
                )


def keep_apart_from_float(model: nn.Module) -> None:
    for module in model.modules():
        if _freed(module) and _add_markers not in state_hooks_of(module).values():
            module.register_state_dict_post_hook(_add_markers)
            add_load_pre_hook(module, _drop_markers)
        if hasattr(module, "save_pretrained") and (
            module is model or any(isinstance(inner, Int8Module) for inner in module.modules())
        ):
            vars(module)["save_pretrained"] = refuse_save_pretrained
    add_load_pre_hook(model, partial(_refuse_floats, model))
