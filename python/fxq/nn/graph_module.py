"""fxq's GraphModule, and the two ways in which one sits in a model.

If the root traces, the model *is* a GraphModule, and owns a tree of the modules that it calls.
Otherwise the user's modules stay as they are, and a GraphModule is installed as the `forward` of
each one that traces. Python code may still index, iterate or call anything in such a tree, so there
a graph never replaces or removes a module: what it adds goes into a child named `_fxq`.
"""

import copy
import itertools
from collections.abc import Iterator
from functools import reduce
from typing import Any, Self

from torch import fx, nn

from fxq.nn.facts import Scope
from fxq.nn.serialize import from_records, to_records

PRIVATE = "_fxq"
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_GENERATED = ("_graph", "_code", "_lineno_map", "_prologue_start", "_compiled_call_impl")


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def fetch(root: nn.Module, path: str) -> Any:
    return reduce(getattr, path.split("."), root) if path else root


class Namespace(nn.Module):
    """Holds the children of a module whose `forward` has become part of a graph."""

    def __init__(self, scope: Scope | None = None) -> None:
        super().__init__()
        self._fxq_scope = scope
        self.training = False

    def __getitem__(self, key: int | str) -> nn.Module:
        if isinstance(key, int) and key < 0:
            return list(self.children())[key]
        if str(key) not in self._modules:
            raise IndexError(
                f"There is no module {key!r} here. It may have been fused into another."
            )
        return self.get_submodule(str(key))


class GraphModule(fx.GraphModule):
    def __init__(self, scope: Scope) -> None:
        super().__init__(nn.Module(), fx.Graph(), scope.module_type.__name__)
        self.training = False
        self._fxq_scope = scope
        self._fxq_home = PRIVATE
        self._fxq_installed = False
        self._fxq_plan: Any = None

    @classmethod
    def replacing(cls, module: nn.Module, graph: fx.Graph, scopes: dict[str, Scope]) -> Self:
        """A model of its own, with what `graph` uses of `module`, and its plain attributes."""
        self = cls(scopes[""])
        vars(self).update({k: v for k, v in vars(module).items() if not hasattr(self, k)})
        for path in sorted(used_paths(graph), key=lambda path: path.count(".")):
            self._adopt(module, path, scopes)
        self.graph = graph
        return self

    @classmethod
    def view_of(cls, module: nn.Module, graph: fx.Graph, scope: Scope) -> Self:
        """A graph that runs on `module`'s own children and parameters."""
        self = cls(scope)
        self._fxq_installed = True
        shared = ["_modules", "_parameters", "_buffers", *used_paths(graph)]
        vars(self).update({name: vars(module)[name] for name in shared if name in vars(module)})
        # A container's children are its items, so the private ones go further down.
        places = (path for path, m in module.named_modules() if not isinstance(m, _CONTAINERS))
        self._fxq_home = join(next(places, ""), PRIVATE)
        self.graph = graph
        return self

    def _adopt(self, source: nn.Module, path: str, scopes: dict[str, Scope]) -> None:
        *parents, name = path.split(".")
        owner: nn.Module = self
        for depth, part in enumerate(parents):
            source = source.get_submodule(part)
            if part not in owner._modules:
                owner.add_module(part, Namespace(scopes.get(".".join(parents[: depth + 1]))))
            owner = owner.get_submodule(part)
            if owner is source:
                return
        if name in source._buffers:
            persistent = name not in source._non_persistent_buffers_set
            owner.register_buffer(name, source._buffers[name], persistent)
        else:
            setattr(owner, name, getattr(source, name))

    def _owns(self, path: str) -> bool:
        """Whether only this graph can reach `path`."""
        parents = itertools.accumulate(path.split(".")[:-1], join)
        if self._fxq_installed:
            return path.startswith(self._fxq_home + ".")
        return all(isinstance(fetch(self, parent), Namespace) for parent in parents)

    def add_private(self, name: str, module: nn.Module) -> str:
        """Adds a module for the graph to call, and returns its path."""
        parent = fetch(self, self._fxq_home.rpartition(".")[0])
        if PRIVATE not in parent._modules:
            parent.add_module(PRIVATE, Namespace())
        home = parent._modules[PRIVATE]
        names = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(1)))
        free = next(candidate for candidate in names if not hasattr(home, candidate))
        home.add_module(free, module.train(self.training))
        return join(self._fxq_home, free)

    def tidy(self, homes: dict[fx.Node, str]) -> None:
        """Drops what the graph no longer uses, and recompiles.

        Each node of `homes` calls a private module, which moves to the given path if that is free.
        """
        for node in self.graph.find_nodes(op="get_attr"):
            if not node.users:
                self.graph.erase_node(node)
        needed = {
            p
            for path in used_paths(self.graph)
            for p in itertools.accumulate(path.split("."), join)
        }
        for node, path in homes.items():
            if path not in needed and self._owns(path):
                needed.remove(str(node.target))
                needed.update(itertools.accumulate(path.split("."), join))
                self.set_submodule(path, self._pop(str(node.target)))
                node.target = path
        if not self._fxq_installed:
            _prune(self, "", needed)
        self.recompile()

    def _pop(self, path: str) -> nn.Module:
        parent, _, name = path.rpartition(".")
        return fetch(self, parent)._modules.pop(name)

    def remove_private(self, node: fx.Node) -> None:
        """Erases a call of a module that `add_private` added for it alone."""
        self._pop(str(node.target))
        self.graph.erase_node(node)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name not in _GENERATED}
        return GraphModule, (self._fxq_scope,), (state, to_records(self.graph))

    def __setstate__(self, state: Any) -> None:
        attributes, records = state
        super().__setstate__(attributes)
        self.graph = from_records(records)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphModule":
        result = memo[id(self)] = GraphModule(self._fxq_scope)
        result.__setstate__(copy.deepcopy(self.__reduce__()[2], memo))
        return result


def _prune(owner: nn.Module, prefix: str, needed: set[str]) -> None:
    for members in (owner._modules, owner._parameters, owner._buffers):
        for name, member in list(members.items()):
            if isinstance(member, Namespace):
                _prune(member, join(prefix, name), needed)
            if join(prefix, name) not in needed:
                del members[name]


def used_paths(graph: fx.Graph) -> list[str]:
    return [str(node.target) for node in graph.nodes if node.op in ("call_module", "get_attr")]


def installed_graph(module: nn.Module) -> GraphModule | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, GraphModule) else None


def graphs_in(model: nn.Module) -> Iterator[tuple[str, GraphModule]]:
    """Every graph of a model, with the path of the module that it is the `forward` of."""
    for path, module in model.named_modules():
        graph = installed_graph(module) or module
        if isinstance(graph, GraphModule):
            yield path, graph
