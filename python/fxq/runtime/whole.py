"""Makes a model that has traced whole a `torch.fx.GraphModule`, as well as one of its own class."""

import copy
import inspect
import weakref
from typing import Any

from torch import fx, nn

from fxq._torch import LINE_NUMBERS, REPLICATE, buffers_of, children_of, set_members
from fxq.paths import fetch
from fxq.runtime.classes import ByName, pickle_by_name
from fxq.runtime.exporting import graph_to_export
from fxq.runtime.guards import PYTHON_FORWARD
from fxq.runtime.parts import run_part
from fxq.runtime.state import state_of

_OF_THE_GRAPH = (
    "graph",
    "code",
    "meta",
    "recompile",
    "print_readable",
    "input_qparams",
    "output_qparams",
)
_USERS_CLASS = "_fxq_users_class"
_CLASSES = weakref.WeakValueDictionary[type, type]()


def _delegated(name: str) -> property:
    return property(
        lambda model: getattr(state_of(model).view, name),
        lambda model, value: setattr(state_of(model).view, name, value),
    )


def users_class(module: nn.Module) -> Any:
    return vars(type(module)).get(_USERS_CLASS, type(module))


def restore_whole(name: ByName) -> nn.Module:
    """Makes an empty model for pickle to fill. Pickles name this function, so it cannot move."""
    return object.__new__(_whole_class(name.cls))


def _copy(model: nn.Module) -> nn.Module:
    """A graph has one host, so a shallow copy shares only the tensors."""
    return copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})


def _graph_of(model: nn.Module) -> fx.Graph:
    view: Any = state_of(model).view
    return graph_to_export(model, view) or view.graph


def _whole_class(cls: Any) -> Any:
    return _CLASSES.get(cls) or _CLASSES.setdefault(cls, _new_class(cls))


def _new_class(cls: Any) -> Any:
    def forward(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        view: Any = state_of(self).view
        if state_of(view).guards[0].module is not self and not view.failure():
            return type(view).forward(self, *args, **kwargs)  # on a replica of DataParallel's
        return run_part(view, "", args, kwargs)

    forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]
    members = {
        "forward": forward,
        PYTHON_FORWARD: staticmethod(cls.forward),
        _USERS_CLASS: cls,
        # Code that builds another of its kind, as slicing a Sequential does, gets the user's class.
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "__reduce_ex__": lambda self, _: (restore_whole, (ByName(cls),), self.__getstate__()),
        "__getstate__": cls.__getstate__,
        "__copy__": _copy,
        "__deepcopy__": None,
        "__str__": cls.__str__,
        REPLICATE: _replica,
        **{name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")},
        **{name: _delegated(name) for name in _OF_THE_GRAPH},
        "graph": _delegated("graph").getter(_graph_of),
        **dict.fromkeys(LINE_NUMBERS),
    }
    return type(cls)(cls.__name__, (cls, fx.GraphModule), members)


def _replica(model: nn.Module) -> nn.Module:
    replica = object.__new__(type(model))
    vars(replica).update({k: v.copy() if type(v) is dict else v for k, v in vars(model).items()})
    set_members(replica, dict(children_of(model)), {}, dict(buffers_of(model)))
    return replica


def become_whole(model: nn.Module, view: fx.GraphModule) -> None:
    """A model that has its own use for a name such as `graph` stays as it is."""
    if isinstance(model, fx.GraphModule) or any(hasattr(model, name) for name in _OF_THE_GRAPH):
        return
    del vars(model)["forward"]
    called = (fetch(model, str(node.target)) for node in view.graph.find_nodes(op="call_module"))
    needed = {model, *(inner for module in called for inner in module.modules())}
    for module in (module for module in model.modules() if module not in needed):
        pickle_by_name(module)
    vars(model).update({k: v for k, v in vars(view).items() if k.startswith("_fxq_constant")})
    object.__setattr__(model, "__class__", _whole_class(users_class(model)))
