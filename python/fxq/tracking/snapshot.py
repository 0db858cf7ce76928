"""Notices and undoes what a forward does besides returning a value."""

import contextlib
from collections import deque
from collections.abc import Container, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import version_of
from fxq.tracking.randomness import private_draws

_CONTAINERS = (dict, list, set, deque)
_DEPTH = 4  # how far into nested containers and plain objects to look


def _items(container: Any) -> list[object]:
    return (
        [x for pair in container.items() for x in pair]
        if isinstance(container, dict)
        else [*container]
    )


def _is_plain_object(value: object) -> bool:
    is_code = callable(value) or isinstance(value, ModuleType | torch.fx.Graph)
    return not is_code and type(getattr(value, "__dict__", None)) is dict


class _ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self.containers: list[tuple[Any, list[Any]]] = []
        self.tensors: list[tuple[Tensor, int, Tensor | None]] = []
        self._visit(vars(module), _DEPTH)

    def _visit(self, value: object, depth: int) -> None:
        if isinstance(value, Tensor):
            if not value.is_inference():
                # Parameters are too large to keep twice, and inference does not train them.
                saved = None if isinstance(value, nn.Parameter) else value.detach().clone()
                self.tensors.append((value, version_of(value), saved))
        elif depth and isinstance(value, (*_CONTAINERS, tuple)):
            if not isinstance(value, tuple):
                self.containers.append((value, _items(value)))
            for item in value.values() if isinstance(value, dict) else value:
                self._visit(item, depth - 1)
        elif depth and _is_plain_object(value):
            self._visit(vars(value), depth - 1)

    def _changed_containers(self) -> Iterator[tuple[Any, list[object]]]:
        for container, items in self.containers:
            if list(map(id, _items(container))) != list(map(id, items)):
                yield container, items

    def changed(self, watch_tensors: bool) -> bool:
        moved = watch_tensors and any(version_of(t) != version for t, version, _ in self.tensors)
        return moved or any(True for _ in self._changed_containers())

    def restore(self) -> None:
        for container, items in self._changed_containers():
            container.clear()
            if isinstance(container, dict):
                container.update(zip(items[::2], items[1::2], strict=True))
            else:
                (container.update if isinstance(container, set) else container.extend)(items)
        # Whatever the version says: batch norm kernels and `.data` write without moving it.
        for tensor, _, saved in self.tensors:
            if saved is not None and not _holds(tensor, saved):
                tensor.data = saved.clone()


def _holds(tensor: Tensor, saved: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and torch.equal(tensor, saved)


class Snapshot:
    """The attributes of some modules, each apart from its children's."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._states = {module: _ModuleState(module) for module in modules}

    def changed(self, restored: Container[nn.Module] = ()) -> list[nn.Module]:
        """The tensors of `restored` do not count, since restoring cannot turn a version back."""
        return [m for m, state in self._states.items() if state.changed(m not in restored)]

    def restore(self) -> None:
        for state in self._states.values():
            state.restore()


@contextlib.contextmanager
def undone(modules: Iterable[nn.Module]) -> Iterator[Snapshot]:
    """Afterwards the modules are as they were, and so are the random generators."""
    snapshot = Snapshot(modules := list(modules))
    try:
        with private_draws(modules):
            yield snapshot
    finally:
        snapshot.restore()
