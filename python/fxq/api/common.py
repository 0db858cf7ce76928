"""What the verbs share. None changes the model that it is given, unless asked with `inplace`."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from fxq._torch import without_autocast
from fxq.errors import ConfigError
from fxq.runtime.state import find_model_plan

Config = Mapping[str, object]  # any config's dict form


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Leaves inference mode and autocast, so that results hold tensors that can be loaded into."""
    with torch.inference_mode(False), torch.no_grad(), without_autocast():
        yield


def check_prepared(verb: str, model: nn.Module) -> None:
    whole = find_model_plan(model)
    if whole is None:
        is_wrapper = find_model_plan(getattr(model, "module", None))
        raise ConfigError(
            f"{verb} takes the result of prepare_fx, not a {type(model).__name__}."
            + (" Pass its .module." if is_wrapper else "")
        )
    if whole.is_converted:
        raise ConfigError(
            f"{verb} takes the result of prepare_fx, but this one is already converted."
        )
