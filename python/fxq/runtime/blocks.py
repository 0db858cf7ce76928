"""Lets the executor replay the blocks of a converted model that no graph stands for."""

from typing import Any

from torch import jit, nn
from torch.compiler import is_dynamo_compiling

from fxq._torch import FAST_CALL
from fxq.executor.intrinsics import stands_in_for
from fxq.executor.replay import Replay
from fxq.paths import PRIVATE, has_children
from fxq.runtime.executor import python_call
from fxq.runtime.graph_module import GraphModule, installed_graph

_INSTALLER, _UNSCRIPTED = f"{PRIVATE}_blocks", "__jit_ignored_attributes__"


class ReplayedCall:
    """Takes the place that torch keeps for a faster call, which leaves `forward` the user's."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.replay = module, Replay(python_call, type(module))

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        result = None if is_dynamo_compiling() else self.replay(self.module, args, kwargs)
        return result[0] if result else python_call(self.module, *args, **kwargs)


@stands_in_for(ReplayedCall.__call__)
def _recorded_within_another(self: ReplayedCall, /, *args: object, **kwargs: object) -> object:
    return python_call(self.module, *args, **kwargs)


def _is_stack(module: nn.Module) -> bool:
    kinds = [type(child) for child in module.children() if has_children(child)]
    return isinstance(module, nn.ModuleList | nn.Sequential) and len(set(kinds)) < len(kinds)


def _find_blocks(module: nn.Module, found: list[nn.Module]) -> bool:
    """Returns whether there is a stack in it. Layers share one recording, and a stack would not."""
    if installed_graph(module) or isinstance(module, GraphModule | jit.ScriptModule):
        return False
    children = [child for name, child in module.named_children() if name != PRIVATE]
    has_stack = sum(_find_blocks(child, found) for child in children) > 0 or _is_stack(module)
    is_one_op = not children and type(module).__module__.startswith("torch.")
    if not (has_stack or is_one_op or type(module).forward is nn.Module.forward):
        found.append(module)
    return has_stack


class _Installer:
    """Copies and pickles drop the calls, so it goes with them and puts new ones in."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __getstate__(self) -> dict[str, Any]:
        # They are found now, since the model is not whole yet when this is restored.
        _find_blocks(self.model, blocks := list[nn.Module]())
        return {"model": self.model, "blocks": blocks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model = state["model"]
        for block in state["blocks"]:
            if vars(block).get(FAST_CALL) is None:
                vars(block)[FAST_CALL] = ReplayedCall(block)


def replay_blocks(model: nn.Module) -> nn.Module:
    installer = _Installer(model)
    for block in (state := installer.__getstate__())["blocks"]:  # TorchScript could not type it
        vars(block)[_UNSCRIPTED] = sorted({*getattr(block, _UNSCRIPTED, ()), FAST_CALL})
    if state["blocks"]:
        installer.__setstate__(state)
        vars(model)[_INSTALLER] = installer
    return model
