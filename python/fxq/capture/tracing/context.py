"""What one capture knows about the model's modules."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import fx, nn

from fxq._torch import children_of, has_hooks
from fxq.capture.scopes import ModuleIndex
from fxq.runtime.graph_module import has_own_forward, installed_graph
from fxq.tracking.watching import AtenLog


def graph_forward(module: nn.Module) -> fx.GraphModule | None:
    return module if isinstance(module, fx.GraphModule) else installed_graph(module)


def is_stock_leaf(module: nn.Module) -> bool:
    """Whether a module is one op of torch's own, which a graph calls without looking inside."""
    is_stock = type(module).__module__.startswith("torch.nn.modules.")
    is_atomic = not children_of(module) or isinstance(module, nn.MultiheadAttention)
    return (
        is_stock
        and is_atomic
        and not isinstance(module, nn.Sequential)
        and not graph_forward(module)
    )


@dataclass
class Context:
    index: ModuleIndex
    live_modes: bool = False  # the graphs must follow train() and eval()
    standalone: set[nn.Module] = field(default_factory=set)  # each becomes a GraphModule
    sealed: dict[nn.Module, str] = field(default_factory=dict)  # left alone, with all inside them
    graph_breaks: dict[nn.Module, str] = field(default_factory=dict)  # with the reason
    stateful: set[nn.Module] = field(default_factory=set)  # changed by running the model
    macs: Counter[str] = field(default_factory=Counter)  # on the example, by innermost module
    keeps_root: bool = False  # it is captured like any other module, and becomes no GraphModule
    makes_plain_graph: bool = False  # a root that traces gives way to one of no other class

    def why_untraceable(self, module: nn.Module) -> str | None:
        """What keeps a module's own forward in Python."""
        if isinstance(module, torch.jit.ScriptModule):
            return "is a TorchScript module"
        if has_own_forward(module):
            return "has had its forward replaced"
        return self.sealed.get(module) or self.graph_breaks.get(module)

    def obstacle(self, module: nn.Module) -> str | None:
        """What keeps a module from becoming part of its caller's graph."""
        own = (
            "has hooks"
            if has_hooks(module)
            else "is standalone"
            if module in self.standalone
            else None
        )
        return self.why_untraceable(module) or own

    def log(self, outermost: nn.Module, stack: list[nn.Module]) -> AtenLog:
        """A log that places each op at the path of the innermost running module."""

        def place() -> str:
            running = next((m for m in reversed(stack) if m in self.index), outermost)
            return self.index.scope_of(running).module_path

        return AtenLog(place)

    def stateful_in(self, module: object) -> list[nn.Module]:
        inside = module.modules() if isinstance(module, nn.Module) else ()
        return [inner for inner in inside if inner in self.stateful]

    def mark_stateful(self, module: nn.Module) -> None:
        self.stateful.add(module)
        self.graph_breaks.setdefault(module, "changes, or is changed, while the model runs")
