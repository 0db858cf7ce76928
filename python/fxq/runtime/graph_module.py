"""fxq's GraphModule, and the two ways in which one sits in a model.

If the root traces, the model *is* a GraphModule, and owns a tree of the modules that it calls.
Otherwise the user's modules stay as they are, and a GraphModule is installed as the `forward` of
each one that traces. Python code may still index, iterate or call anything in such a tree, so there
a graph never replaces or removes a module: what it adds goes into a child named `_fxq`.
"""

import copy
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import torch
from torch import fx, nn

from fxq._torch import (
    GENERATED,
    MEMBERS,
    BatchNorm,
    assume_constant,
    buffers_of,
    children_of,
    parameters_of,
    transient_of,
)
from fxq.errors import ConfigError, InputError, warn
from fxq.ir.metadata import Scope
from fxq.paths import PRIVATE, fetch, join
from fxq.runtime.executor import Executor
from fxq.runtime.serialize import from_records, to_records
from fxq.runtime.state import State, attach_state, scope_of, state_of

_REVERSAL = re.compile(r"\[slice\((?:None|([-\w]+)), (?:None|([-\w]+)), (-\d+)\)\]")
ScopeAt = Callable[[str], Scope | None]


_TO_KEEP_IT = "To keep the model's class and modules, use fxq.quantize(..., inplace=True)."


class _Traced(nn.Module):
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

    def __getitem__(self, key: int | str) -> nn.Module:
        """Keeps `model.layer1[0]` working where a container has been traced."""
        items = {name: child for name, child in self.named_children() if name != PRIVATE}
        if isinstance(key, int) and key < 0:
            return list(items.values())[key]
        if str(key) not in items:
            raise IndexError(f"There is no module {key!r} here. It may be fused into another.")
        return items[str(key)]


class Namespace(_Traced):
    """Holds the children of a module whose `forward` has become part of a graph."""

    def __init__(self, scope: Scope | None = None) -> None:
        super().__init__()
        attach_state(self).scope = scope
        self.training = False

    def __call__(self, *args: object, **kwargs: object) -> object:
        scope = state_of(self).scope
        where = repr(scope.module_path) if scope else "This module"
        raise InputError(f"{where} is part of its model's graph, and has no forward. {_TO_KEEP_IT}")


class GraphModule(fx.GraphModule, _Traced):
    if TYPE_CHECKING:  # TorchScript would try to compile the class
        _fxq_state: State

    def __init__(self, scope: Scope) -> None:
        super().__init__(nn.Module(), fx.Graph(), scope.module_type.__name__)
        self.training = False
        self._fxq_state.scope = scope

    def __getattr__(self, name: str) -> Any:
        # As a module's `forward`, it is asked for its parameters by torch.export and others.
        if name in ("__signature__", "__code__") and state_of(self).is_installed:
            return self.forward.__code__ if name == "__code__" else inspect.signature(self.forward)
        return super().__getattr__(name)

    def failure(self) -> str | None:
        """What has changed in the user's modules since the trace, if anything."""
        for guard in self._fxq_state.guards:
            if change := guard.failure():
                path = join(scope_of(self).module_path, guard.path)
                return f"{repr(path) if path else 'The model'} {change}"
        return None

    def __call__(self, *args: object, **kwargs: object) -> Any:
        state, is_eager = self._fxq_state, not torch.compiler.is_compiling()
        if is_eager and state.executor and (fast := state.executor.forward_of(self, state.guards)):
            return fast(self, *args, **kwargs)
        if state.guards and (failure := _failure_of(self)):
            host = state.guards[0].module
            warn(
                f"{failure}, so the graph around it is passed over for Python, which is slower and "
                "may compute in float. Make that change before quantizing."
            )
            return type(host).forward(host, *args, **kwargs)
        return super().__call__(*args, **kwargs)

    @classmethod
    def with_attributes_of(cls, module: nn.Module, scope: Scope) -> Self:
        self = cls(scope)
        vars(self).update({k: v for k, v in vars(module).items() if not hasattr(self, k)})
        self._fxq_state.architecture = state_of(module).architecture
        return self

    @classmethod
    def replacing(cls, module: nn.Module, graph: fx.Graph, scope_at: ScopeAt) -> Self:
        """A model of its own, with what `graph` uses of `module`, and its plain attributes."""
        self = cls.with_attributes_of(module, scope_at("") or Scope("", type(module)))
        for path in sorted(used_paths(graph), key=lambda path: path.count(".")):
            self._adopt(module, path, scope_at)
        self.graph = graph
        return self

    @classmethod
    def view_of(cls, module: nn.Module, graph: fx.Graph, scope: Scope) -> Self:
        """A graph that runs on `module`'s own children and parameters."""
        self = cls(scope)
        self._fxq_state.is_installed = True
        vars(self).update(state_used_by(graph, module))
        self._fxq_state.home = private_home(module)
        self.graph = graph
        return self

    def _adopt(self, source: nn.Module, path: str, scope_at: ScopeAt) -> None:
        *parents, name = path.split(".")
        owner: nn.Module = self
        for depth, part in enumerate(parents):
            source = source.get_submodule(part)
            if part not in children_of(owner):
                owner.add_module(part, Namespace(scope_at(".".join(parents[: depth + 1]))))
            owner = owner.get_submodule(part)
            if owner is source:
                return
        if name in buffers_of(source):
            persistent = name not in transient_of(source)
            owner.register_buffer(name, buffers_of(source)[name], persistent)
        else:
            setattr(owner, name, getattr(source, name))

    def preserve(self, source: nn.Module, name: str) -> None:
        """Keeps an attribute that the graph may not use. A method then runs on this model."""
        value = getattr(source, name)
        if inspect.ismethod(value) and value.__self__ is source:
            value = functools.partial(value.__func__, self)
        self._fxq_state.preserved.append(name)
        setattr(self, name, nn.Buffer(value) if name in buffers_of(source) else value)

    def _qparams(self, side: str, index: int) -> tuple[float, int]:
        qparams = buffers_of(self).get(f"{side}_grid_{index}")
        if qparams is None:
            raise ConfigError(
                f"This module's {side} {index} is not int8. Mark it with "
                f"PrepareCustomConfig.set_{side}_quantized_indexes, and convert the model."
            )
        return float(qparams[0]), int(qparams[1])

    def input_qparams(self, index: int = 0) -> tuple[float, int]:
        """The scale and zero point of an input that is marked as int8."""
        return self._qparams("input", index)

    def output_qparams(self, index: int = 0) -> tuple[float, int]:
        """The scale and zero point of an output that is marked as int8."""
        return self._qparams("output", index)

    def _owns(self, path: str) -> bool:
        """Whether only this graph can reach `path`."""
        if self._fxq_state.is_installed:
            return False
        owner: nn.Module | None = self
        for part in path.split(".")[:-1]:
            owner = children_of(owner).get(part) if owner else None
            if not isinstance(owner, Namespace):
                return False
        return True

    def add_private(self, name: str, module: nn.Module) -> str:
        """Adds a module for the graph to call, and returns its path."""
        return add_private(self, self._fxq_state.home, name, module.train(self.training))

    def tidy(self, homes: dict[fx.Node, str]) -> None:
        """Drops what the graph no longer uses. It does not recompile, which takes far longer.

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
        needed.update(self._fxq_state.preserved)
        for node, path in homes.items():
            if path not in needed and self._owns(path):
                needed.remove(str(node.target))
                needed.update(itertools.accumulate(path.split("."), join))
                self.set_submodule(path, self._pop(str(node.target)))
                node.target = path
        if not self._fxq_state.is_installed:
            _prune(self, "", needed, {*used_paths(self.graph), *self._fxq_state.preserved})

    def recompile(self) -> Any:
        self.graph.on_generate_code(lambda _: _with_literal_reversals)
        attach_state(self).executor = Executor()
        return super().recompile()

    def _pop(self, path: str) -> nn.Module:
        parent, _, name = path.rpartition(".")
        return children_of(fetch(self, parent)).pop(name)

    def remove_call(self, node: fx.Node) -> None:
        """Erases a node, and its module if `add_private` added that for it."""
        if node.op == "call_module" and str(node.target).startswith(self._fxq_state.home + "."):
            self._pop(str(node.target))
        self.graph.erase_node(node)

    def __reduce__(self) -> tuple[object, ...]:
        state = {name: value for name, value in vars(self).items() if name not in GENERATED}
        return GraphModule, (scope_of(self),), (state, to_records(self.graph))

    def __setstate__(self, state: Any) -> None:
        attributes, records = state
        super().__setstate__(attributes)
        self.graph = from_records(records)

    def __deepcopy__(self, memo: dict[int, object]) -> "GraphModule":
        result = memo[id(self)] = GraphModule(scope_of(self))
        result.__setstate__(copy.deepcopy(self.__reduce__()[2], memo))
        return result


def _failure_of(graph: GraphModule) -> str | None:
    return graph.failure()


assume_constant(_failure_of)


def _with_literal_reversals(lines: list[str]) -> list[str]:
    """Rewrites fx's `parts[slice(None, None, -1)]`, for which TorchScript gives wrong items."""
    return [_REVERSAL.sub(r"[\1:\2:\3]", line) for line in lines]


def _prune(owner: nn.Module, prefix: str, needed: set[str], whole: set[str]) -> None:
    """Drops the members that are not `needed`: the paths in `whole`, and all that lead to them."""
    for members in (children_of(owner), parameters_of(owner), buffers_of(owner)):
        for name, member in list(members.items()):
            path = join(prefix, name)
            if path not in needed:
                del members[name]
            elif isinstance(member, Namespace):
                _prune(member, path, needed, whole)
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


def _has_room(module: nn.Module) -> bool:
    is_container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    is_closed = isinstance(module, fx.GraphModule | torch.jit.ScriptModule)
    return not (is_container or is_closed or children_of(module).keys() - {PRIVATE})


def private_home(module: nn.Module) -> str:
    """Finds a childless module to add ours to, since Python may loop over another's children."""
    return join(next((path for path, m in module.named_modules() if _has_room(m)), ""), PRIVATE)


def add_private(owner: nn.Module, home_path: str, name: str, module: nn.Module) -> str:
    """Adds `module` under a free name, and returns its path from `owner`."""
    parent = fetch(owner, home_path.rpartition(".")[0])
    if PRIVATE not in children_of(parent):
        parent.add_module(PRIVATE, Namespace())
    home = children_of(parent)[PRIVATE]
    names = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(1)))
    free = next(candidate for candidate in names if not hasattr(home, candidate))
    home.add_module(free, module)
    return join(home_path, free)


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    for parent in list(model.modules()):
        children_of(parent).update(
            {name: new for name, child in children_of(parent).items() if child is old}
        )


def used_paths(graph: fx.Graph) -> list[str]:
    return [str(node.target) for node in graph.nodes if node.op in ("call_module", "get_attr")]


def state_used_by(graph: fx.Graph, module: nn.Module) -> dict[str, object]:
    names = [*MEMBERS, *used_paths(graph)]
    return {name: vars(module)[name] for name in names if name in vars(module)}


def installed_graph(module: nn.Module) -> GraphModule | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, GraphModule) else None


def graphs_in(model: nn.Module) -> Iterator[tuple[str, GraphModule]]:
    """Every graph of a model, with the path of the module that it is the `forward` of."""
    for path, module in model.named_modules():
        graph = installed_graph(module) or module
        if isinstance(graph, GraphModule):
            yield path, graph


def check_unchanged(model: nn.Module, verb: str) -> None:
    """Raises if a guard fails, for callers that would ignore the user's modules."""
    for _, graph in graphs_in(model):
        if failure := graph.failure():
            raise ConfigError(f"{failure} since it was quantized, so the model cannot be {verb}.")


def recompiled(model: nn.Module) -> nn.Module:
    """The last step of any series of passes."""
    for _, graph in graphs_in(model):
        graph.recompile()
        called = {node.target for node in graph.graph.find_nodes(op="call_module")}
        for guard in state_of(graph).guards:
            guard.settle(guard.path in called)
    return model
