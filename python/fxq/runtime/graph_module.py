"""fxq's GraphModule, and how one sits in a model.

The user's modules stay as they are, and a graph is installed as the `forward` of each outermost one
that traces. Python code may still index, iterate or call anything in the tree, so a graph never
replaces or removes a module: what it adds goes into children named `_fxq`.

Where a plain graph is asked for, it owns a tree of just what it uses, and refuses edits. That is so
for `fuse_fx`, standalone modules, TorchScript, and a model that already was a graph.
"""

import copy
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import fx, nn

from fxq._torch import (
    GENERATED,
    MEMBERS,
    buffers_of,
    children_of,
    parameters_of,
    transient_of,
)
from fxq.errors import ConfigError
from fxq.ir.metadata import Scope
from fxq.paths import LAYER_MARK, PRIVATE, fetch, has_children, join
from fxq.runtime.edits import edits_of
from fxq.runtime.executor import Executor
from fxq.runtime.exporting import graph_to_export
from fxq.runtime.guards import ModuleGuard
from fxq.runtime.namespace import Namespace, Traced, prune_members
from fxq.runtime.parts import Part, describe_edits, run_part
from fxq.runtime.serialize import from_records, to_records
from fxq.runtime.state import ATTRIBUTE, State, attach_state, scope_of, state_of
from fxq.runtime.whole import users_class

_REVERSAL = re.compile(r"\[slice\((?:None|([-\w]+)), (?:None|([-\w]+)), (-\d+)\)\]")
ScopeAt = Callable[[str], Scope | None]


class GraphModule(fx.GraphModule, Traced):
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
        state = vars(self).get(ATTRIBUTE)
        if (
            state is None
            or not state.guards
            or name.startswith(("__", PRIVATE))
            or name in children_of(self)
        ):
            return super().__getattr__(name)
        return getattr(state.guards[0].module, name)  # which may compute it, as pruning does

    @fx.GraphModule.graph.getter  # type: ignore[attr-defined, untyped-decorator]
    def graph(self) -> fx.Graph:
        return graph_to_export(self, self) or super().graph

    def failure(self) -> str | None:
        """What has changed in the user's modules since the trace, if anything."""
        return describe_edits(self, edits_of(self._fxq_state.guards))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if self._fxq_state.guards:
            return run_part(self, "", args, kwargs)
        return self.run(*args, **kwargs)

    def run(self, /, *args: object, **kwargs: object) -> Any:
        """Runs the graph, whatever has become of the modules that it stands for."""
        executor = self._fxq_state.executor
        if not torch.compiler.is_compiling() and executor and (fast := executor.forward_of(self)):
            return fast(self, *args, **kwargs)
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
    def view_of(cls, guards: list[ModuleGuard], graph: fx.Graph, scope: Scope) -> Self:
        """A graph that runs on the children and parameters of the first guard's module."""
        self, module = cls(scope), guards[0].module
        self._fxq_state.is_installed = True
        vars(self).update({name: vars(module)[name] for name in MEMBERS})
        self._fxq_state.guards = guards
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

    def add_private(self, name: str, module: nn.Module, near: str = "") -> str:
        """Adds a module for the graph to call, and returns its path.

        A whole model's graph keeps it in the block at `near`, whose mode and state it so shares.
        """
        state, taken = self._fxq_state, set[str]()
        home = state.home
        if state.rooms:
            blocks = reversed(["", *(f"{p}." for p in itertools.accumulate(near.split("."), join))])
            rooms = (
                room for block in blocks for room in state.rooms if f"{room}.".startswith(block)
            )
            home = join(next(rooms), PRIVATE)
            calls = self.graph.find_nodes(op="call_module", sort=False)
            taken = {str(node.target).partition(f"{PRIVATE}.")[2] for node in calls}
        return add_private(self, home, name, module.train(self.training), taken)

    def take_name(self, node: fx.Node, name: str) -> None:
        """Gives a new node the name of the one that it has replaced, and so too its module."""
        node.name, home = name, str(node.target).rpartition(".")[0]
        if self._fxq_state.rooms is not None and _is_free(name, fetch(self, home)):
            name = _marked(name, fetch(self, str(node.target)))
            fetch(self, home).add_module(name, self._pop(str(node.target)))
            node.target = join(home, name)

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
        if outline := self._fxq_state.outline:
            outline.replaced |= {
                str(n.target): outline.replaced.get(path, path) for n, path in homes.items()
            }
        for node, path in homes.items():
            if path not in needed and self._owns(path):
                needed.remove(str(node.target))
                needed.update(itertools.accumulate(path.split("."), join))
                parent, _, name = path.rpartition(".")
                children_of(fetch(self, parent))[name] = self._pop(str(node.target))
                node.target = path
        if not self._fxq_state.is_installed:
            prune_members(self, "", needed, {*used_paths(self.graph), *self._fxq_state.preserved})

    def recompile(self) -> Any:
        self.graph.on_generate_code(lambda _: _with_literal_reversals)
        attach_state(self).executor = Executor()
        self._fxq_state.slicer, self._fxq_state.runners = None, {}
        return super().recompile()

    def _pop(self, path: str) -> nn.Module:
        parent, _, name = path.rpartition(".")
        return children_of(fetch(self, parent)).pop(name)

    def _has_added(self, path: str) -> bool:
        return path.split(".")[-2:-1] == [PRIVATE]

    def remove_call(self, node: fx.Node) -> None:
        """Erases a node, and its module if `add_private` added that for it."""
        if node.op == "call_module" and self._has_added(str(node.target)):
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


def _with_literal_reversals(lines: list[str]) -> list[str]:
    """Rewrites fx's `parts[slice(None, None, -1)]`, for which TorchScript gives wrong items."""
    return [_REVERSAL.sub(r"[\1:\2:\3]", line) for line in lines]


def _has_room(module: nn.Module) -> bool:
    is_container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    is_closed = isinstance(module, fx.GraphModule | torch.jit.ScriptModule)
    return not (is_container or is_closed or has_children(module))


def private_home(module: nn.Module) -> str:
    """Finds a childless module to add ours to, since Python may loop over another's children."""
    return join(next((path for path, m in module.named_modules() if _has_room(m)), ""), PRIVATE)


def rooms_among(guards: list[ModuleGuard]) -> list[str]:
    """The layers with weights that a graph has taken over, which users replace least often."""
    inlined = (guard for guard in guards if guard.is_bypassed and _has_room(guard.module))
    return [g.path for g in inlined if any(p.dim() > 1 for p in g.module.parameters(False))]


def has_weight(module: nn.Module) -> bool:
    return hasattr(type(module), "weight") or "weight" in parameters_of(module)


def _marked(name: str, module: nn.Module) -> str:
    """peft finds a user's layer by the end of its path, so none of ours may end alike."""
    return name + LAYER_MARK * has_weight(module)


def _is_free(name: str, home: nn.Module, taken: Collection[str] = ()) -> bool:
    return not any(hasattr(home, form) or form in taken for form in (name, name + LAYER_MARK))


def add_private(
    owner: nn.Module, home_path: str, name: str, module: nn.Module, taken: Collection[str] = ()
) -> str:
    """Adds `module` under a free name, and returns its path from `owner`."""
    parent = fetch(owner, home_path.rpartition(".")[0])
    if PRIVATE not in children_of(parent):
        parent.add_module(PRIVATE, Namespace())
    home = children_of(parent)[PRIVATE]
    names = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(1)))
    free = _marked(
        next(candidate for candidate in names if _is_free(candidate, home, taken)), module
    )
    home.add_module(free, module)
    return join(home_path, free)


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    for parent in list(model.modules()):
        children_of(parent).update(
            {name: new for name, child in children_of(parent).items() if child is old}
        )


def used_paths(graph: fx.Graph) -> list[str]:
    return [str(node.target) for node in graph.nodes if node.op in ("call_module", "get_attr")]


def install(view: GraphModule) -> None:
    host = state_of(view).guards[0].module
    vars(host)["forward"], attach_state(host).view = Part(view, ""), view


def uninstall(module: nn.Module) -> None:
    """Gives a module its own forward back."""
    if isinstance(vars(module).get("forward"), GraphModule | Part):
        del vars(module)["forward"]
    state_of(module).view = None
    vars(module).pop("__reduce_ex__", None)
    object.__setattr__(module, "__class__", users_class(module))


def installed_graph(module: nn.Module) -> GraphModule | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, GraphModule) else state_of(module).view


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


def has_own_forward(module: nn.Module) -> bool:
    """Whether the user has replaced the `forward` of this one instance."""
    return "forward" in vars(module) and not isinstance(vars(module)["forward"], GraphModule | Part)
