"""A module that is built from its first call."""

from typing import Any, NoReturn

from torch import fx, nn

from fxq._torch import Kwargs
from fxq.errors import CalibrationError
from fxq.locks import Lock
from fxq.runtime.graph_module import installed_graph
from fxq.runtime.state import state_of

_BUILDING = Lock()


def _too_early() -> NoReturn:
    raise CalibrationError("This model saw no data, so it has no graph yet. Call it once first.")


class Deferred(nn.Module):
    """A module that becomes what it builds, so that no wrapper is left around the model."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        vars(self).update(settings)

    def build(self, args: tuple[object, ...], kwargs: Kwargs) -> nn.Module:
        raise NotImplementedError

    def forward(self, *args: object, **kwargs: Any) -> Any:
        with _BUILDING.held():
            if isinstance(self, Deferred):  # another thread may have been first
                built: Any = self.build(args, kwargs)
                self.__dict__, self.__class__ = built.__dict__, type(built)
                if (view := installed_graph(built)) is not None:
                    state_of(view).guards[0].module = self
                    view.recompile()
                elif isinstance(built, fx.GraphModule):
                    built.graph.owning_module = self  # type: ignore[assignment]
        return self(*args, **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, nn.Module):
            _too_early()
        object.__setattr__(self, name, value)

    def _save_to_state_dict(self, *args: object) -> NoReturn:
        _too_early()

    def _load_from_state_dict(self, *args: Any) -> NoReturn:
        _too_early()


def check_built(model: nn.Module) -> None:
    if isinstance(model, Deferred):
        _too_early()
