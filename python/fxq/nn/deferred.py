"""A module that is built from its first call."""

import threading
from typing import Any

from torch import nn

from fxq.errors import CalibrationError

_BUILDING = threading.RLock()


class Deferred(nn.Module):
    """Afterwards it passes calls and attribute reads on to what it built."""

    def build(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
        raise NotImplementedError

    def is_built(self) -> bool:
        return "built" in self._modules

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _BUILDING:
            if not self.is_built():
                self.built = self.build(args, kwargs)
        return self.built(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        modules = vars(self).get("_modules", {})
        if name in modules or "built" not in modules or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(modules["built"], name)


def undeferred(model: nn.Module) -> nn.Module:
    if not isinstance(model, Deferred):
        return model
    if not model.is_built():
        raise CalibrationError(
            "This model has no graph until its first call. Run a batch through it."
        )
    return model.built
