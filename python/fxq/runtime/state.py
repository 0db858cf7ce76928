"""All that fxq notes on a module, in one object under one attribute."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxq._torch import uncompiled
from fxq.ir.metadata import Scope
from fxq.ir.outline import Outline
from fxq.ir.plan import ModelPlan, Plan
from fxq.paths import PRIVATE
from fxq.runtime.executor import Executor
from fxq.runtime.guards import ModuleGuard
from fxq.stored import Stored

ATTRIBUTE = "_fxq_state"
_WORKED_OUT = (
    "executor",
    "slicer",
    "runners",
    "is_running_a_slice",
    "is_observed",
    "loaded_checksums",
)
# A user's class is unpickled with no call to fxq, so an older release's attributes are found late.
upgrades: list[Callable[[nn.Module], None]] = []


@dataclass(eq=False)
class State(Stored):
    scope: Scope | None = None  # the user's module that this one stands for

    # On the root
    architecture: str = ""  # the float model's, as JSON
    model_plan: ModelPlan | None = None

    # On a graph
    plan: Plan | None = None
    is_installed: bool = False  # as the `forward` of a user's module
    home: str = PRIVATE  # the path under which it adds modules
    preserved: list[str] = field(default_factory=list)
    guards: list[ModuleGuard] = field(default_factory=list)  # if installed; the first is its host's
    is_guarded: bool = True
    outline: Outline | None = None
    rooms: list[str] | None = None  # if it is the whole model's: the layers that it adds modules to
    fixed: frozenset[str] = (
        frozenset()
    )  # if it has no host: the attributes that it took as constant
    executor: Executor | None = None
    slicer: Any = None
    is_running_a_slice: bool = False
    is_observed: bool = False  # the Python code that is running needs no observers
    runners: dict[str, Any] = field(default_factory=dict)

    view: Any = None  # on the host of a graph, whose `forward` others may wrap
    loaded_checksums: list[list[int]] | None = None  # there too, while a state_dict loads

    quant_type: str = ""  # on an observed custom module
    saw_data: bool = False  # on a user's own observer
    thawed_mode: bool | None = None  # on a frozen batch norm: its `training`, were it not frozen

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in _WORKED_OUT}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, runners={})


def state_of(module: nn.Module) -> State:
    """Returns a module's state to read. One that has none gets a blank one, for the moment."""
    if ATTRIBUTE not in vars(module):
        for upgrade in upgrades:
            upgrade(module)
    return vars(module).get(ATTRIBUTE) or State()


def attach_state(module: nn.Module) -> State:
    """Returns a module's state to write, which it adds if need be."""
    return vars(module).setdefault(ATTRIBUTE, state_of(module))


def plan_of(graph: nn.Module) -> Plan:
    plan = state_of(graph).plan
    assert plan is not None
    return plan


def find_model_plan(model: object) -> ModelPlan | None:
    """Returns the plan of a prepared or converted model, or of a wrapper that passes it on."""
    if isinstance(model, nn.Module):
        state_of(uncompiled(model))
    return getattr(model, ATTRIBUTE, State()).model_plan


def whole_plan(model: nn.Module) -> ModelPlan:
    plan = find_model_plan(model)
    assert plan is not None
    return plan


def scope_of(module: nn.Module) -> Scope:
    """The user's module that a graph, a namespace or an adapted module stands for."""
    return state_of(module).scope or Scope("", type(module))
