"""The tree that a plain graph owns, which has lost the user's classes and so refuses edits."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeGuard

from torch import nn
from torch.utils.hooks import RemovableHandle

from fxq._torch import MEMBERS, BatchNorm, buffers_of, children_of, parameters_of
from fxq.errors import InputError
from fxq.ir.metadata import Scope
from fxq.nn.quantized.base import Int8Module
from fxq.paths import PRIVATE, join
from fxq.runtime.guards import is_plain
from fxq.runtime.state import ATTRIBUTE, attach_state, state_of

_TO_KEEP_IT = "Do that to the float model, or quantize it again from its own class."


class Traced(nn.Module):
    """Stands where a module of the user's was."""

    def __getattr__(self, name: str) -> Any:
        if name in (children := self.__dict__.get(MEMBERS[0], ())):
            return children[name]
        scope, is_public = state_of(self).scope, not name.startswith("_")
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            if not (is_public and scope and hasattr(scope.module_type, name)):
                raise
            raise AttributeError(
                f"This {scope.module_type.__name__} has become a graph of its forward, and has no "
                f"{name!r}. {_TO_KEEP_IT}"
            ) from error

    def __setattr__(self, name: str, value: Any) -> None:
        state, child = vars(self).get(ATTRIBUTE), vars(self).get(MEMBERS[0], {}).get(name)
        is_setting = (
            isinstance(self, Namespace)
            and bool(state and state.scope)
            and is_plain(value)
            and name != "training"
            and name[0] != "_"
        )
        if state and (
            is_setting
            or name in state.fixed
            or (
                name[0] != "_"
                and child is not None
                and (isinstance(self, Namespace) or isinstance(child, Namespace | Int8Module))
            )
        ):
            raise InputError(f"{name!r} is part of a graph, and cannot change. {_TO_KEEP_IT}")
        super().__setattr__(name, value)

    def __getitem__(self, key: int | str) -> nn.Module:
        """Keeps `model.layer1[0]` working where a container has been traced."""
        items = {name: child for name, child in self.named_children() if name != PRIVATE}
        if isinstance(key, int) and key < 0:
            return list(items.values())[key]
        if str(key) not in items:
            raise IndexError(f"There is no module {key!r} here. It may be fused into another.")
        return items[str(key)]


class Namespace(Traced):
    """Holds the children of a module whose `forward` has become part of a graph."""

    def __init__(self, scope: Scope | None = None) -> None:
        super().__init__()
        attach_state(self).scope = scope
        self.training = False

    def __call__(self, *args: object, **kwargs: object) -> object:
        scope = state_of(self).scope
        where = repr(scope.module_path) if scope else "This module"
        raise InputError(f"{where} is part of its model's graph, and has no forward. {_TO_KEEP_IT}")

    def _refuse_hook(self, *args: object, **kwargs: object) -> Any:
        if state_of(self).scope:
            self()
        return RemovableHandle(OrderedDict())  # ours stands for no module, so nothing is missed

    register_forward_hook = register_forward_pre_hook = _refuse_hook
    register_full_backward_hook = register_full_backward_pre_hook = _refuse_hook


def prune_members(owner: nn.Module, prefix: str, needed: set[str], whole: set[str]) -> None:
    """Drops the members that are not `needed`: the paths in `whole`, and all that lead to them."""
    for members in (children_of(owner), parameters_of(owner), buffers_of(owner)):
        for name, member in list(members.items()):
            path = join(prefix, name)
            if path not in needed:
                del members[name]
            elif isinstance(member, Namespace):
                prune_members(member, path, needed, whole)
            elif path not in whole and _may_be_emptied(member):
                children_of(owner)[name] = _with_only(
                    member, lambda inner, at=path: join(at, inner) in needed
                )


def _may_be_emptied(member: object) -> TypeGuard[nn.Module]:
    is_norm = isinstance(member, BatchNorm)  # which may hold its activation
    return is_norm or (isinstance(member, nn.Module) and not children_of(member))


def _with_only(module: nn.Module, is_needed: Callable[..., bool]) -> nn.Module:
    """Keeps, of a layer that is no longer called, the tensors and children that are still used."""
    parameters = dict(module.named_parameters(recurse=False))
    if all(map(is_needed, parameters)) and not children_of(module):
        return module
    rest = Namespace()
    children_of(rest).update(
        {name: m for name, m in children_of(module).items() if is_needed(name)}
    )
    for name, value in {**parameters, **dict(module.named_buffers(recurse=False))}.items():
        if is_needed(name):
            setattr(rest, name, value if name in parameters else nn.Buffer(value))
    return rest
