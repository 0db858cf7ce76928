"""The last touches to a converted or loaded model."""

from typing import Any, NoReturn

from torch import nn

from fxq.errors import FileError
from fxq.io.migrations.state_dicts import accept_old_state_dicts
from fxq.nn.scripting import allow_scripting


def refuse_save_pretrained(*args: Any, **kwargs: Any) -> NoReturn:
    raise FileError(
        "from_pretrained could not read int8 weights back, and would leave random ones in their "
        "place. Use fxq.save(model, path) and fxq.load(path, float_model)."
    )


def finished(model: nn.Module) -> nn.Module:
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = refuse_save_pretrained
    return allow_scripting(accept_old_state_dicts(model).requires_grad_(False))
