"""Lets `torch.jit.script` take a model whose graphs are installed in the user's own modules."""

import copy
from functools import partial
from typing import NoReturn

from torch import nn

from fxq._torch import hooks_of, pre_hooks_of
from fxq.errors import ConfigError
from fxq.nn.quantized.tensor_subclass import WeightSubclass
from fxq.runtime.graph_module import (
    GraphModule,
    check_unchanged,
    graphs_in,
    installed_graph,
    replace_module,
    uninstall,
)
from fxq.runtime.state import plan_of

_HOOK = "__prepare_scriptable__"


def _subclasses(module: nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if isinstance(value, WeightSubclass)]


def _as_graph_module(path: str, host: nn.Module, view: GraphModule) -> GraphModule:
    if hooks_of(host) or pre_hooks_of(host):
        raise ConfigError(f"{path or 'The model'!r} has hooks and a graph, so cannot be scripted.")
    attributes = vars(host)
    attributes.update({k: v for k, v in vars(view).items() if k.startswith("_fxq_constant")})
    for name in _subclasses(host):
        del attributes[name]
    return GraphModule.replacing(host, view.graph, lambda _: None)


def _scriptable_copy(model: nn.Module) -> nn.Module:
    """Copies a model with each graph as a module, since TorchScript compiles a class's forward."""
    check_unchanged(model, "scripted")
    model = copy.deepcopy(model)
    del vars(model)[_HOOK]
    hosts = [
        (path, host, view)
        for path, host in model.named_modules()
        if (view := installed_graph(host))
    ]
    for module in model.modules():
        uninstall(module)
    replacements = {host: _as_graph_module(path, host, view) for path, host, view in hosts}
    model = replacements.get(model, model)
    for host, replacement in replacements.items():
        replace_module(model, host, replacement)
    # TorchScript cannot hold a tensor subclass, so code in no graph gets the rounded floats.
    for module in model.modules():
        vars(module).update({name: vars(module)[name].dequantize() for name in _subclasses(module)})
    return model


def allow_scripting(model: nn.Module) -> nn.Module:
    vars(model).pop(_HOOK, None)
    if any(installed_graph(module) or _subclasses(module) for module in model.modules()):
        vars(model)[_HOOK] = partial(_scriptable_copy, model)
    return model


def _refuse_scripting() -> NoReturn:
    raise ConfigError(
        "A prepared model cannot be scripted, since its observers run Python. Script the result of "
        "convert_fx, or speed up training with torch.compile."
    )


def refuse_scripting(model: nn.Module) -> nn.Module:
    if not any(plan_of(graph).edges for _, graph in graphs_in(model)):
        return allow_scripting(model)
    vars(model)[_HOOK] = _refuse_scripting
    return model
