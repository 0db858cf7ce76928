"""Takes in what the user has done to a prepared model, before it is converted."""

from torch import nn

from fxq._torch import children_of
from fxq.capture.computed_weights import bake_parametrizations, bake_weight_hooks
from fxq.errors import ConfigError
from fxq.nn.attention import Attention, split_projections
from fxq.paths import fetch, join, where
from fxq.runtime.graph_module import graphs_in, has_own_forward, installed_graph, used_paths
from fxq.runtime.guards import ModuleGuard
from fxq.runtime.state import state_of


def _check(base: str, guard: ModuleGuard) -> None:
    """Hooks and new attributes carry over. New layers and folded weights were never observed."""
    children, path = children_of(guard.module), join(base, guard.path)
    for name, _ in list(guard.replaced()):
        if not guard.is_checkpointed(name):
            raise ConfigError(
                f"{join(path, name)!r} was replaced after prepare, so its ranges are unknown. Put "
                "it back, or make that change to the float model and prepare again."
            )
        children[name] = guard.children[name]  # there is no backward to save memory for
    for name, _ in guard.changes():
        if getattr(guard.module, name, guard) is None and isinstance(
            guard.settings.get(name), list
        ):
            raise ConfigError(
                f"The {name} of {where(path)} was removed after prepare. Make that change to the "
                "float model, and prepare again."
            )
    if guard.has_new_values():
        raise ConfigError(
            f"Since prepare folded it, {where(path)} has new values. Make that change to the float "
            "model, and prepare again."
        )


def take_in_edits(model: nn.Module) -> None:
    for path, graph in list(graphs_in(model)):
        for guard in state_of(graph).guards:
            _check(path, guard)
    paths = ((graph, path) for _, graph in graphs_in(model) for path in used_paths(graph.graph))
    traced = {
        fetch(g, p.partition("parametrizations.")[0] + "parametrizations")
        for g, p in paths
        if "parametrizations." in p
    }
    for path, module in list(model.named_modules()):
        if has_own_forward(module) and installed_graph(module) is not None:
            raise ConfigError(
                f"The forward of {where(path)} has been wrapped, and a copy would go on calling "
                "the prepared model. Unwrap it first: under accelerate, with "
                "unwrap_model(model, keep_fp32_wrapper=False)."
            )
        if isinstance(module, Attention):
            split_projections(module)
        bake_weight_hooks(module)
        if children_of(module).get("parametrizations") not in traced:
            bake_parametrizations(module)
