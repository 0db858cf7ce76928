"""The arguments of one call of a model, and how a batch becomes one."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fxq.errors import CaptureError


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def fresh(self) -> "Call":
        """A copy that a forward may change in place."""
        return Call(*tree_map_only(Tensor, _copy, (self.args, self.kwargs)))

    def on(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)

    def leaves(self) -> list[Any]:
        return tree_leaves((self.args, self.kwargs))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def example_call(example_inputs: Any, example_kwargs: Mapping[str, Any] | None) -> Call:
    if isinstance(example_inputs, Tensor):
        example_inputs = (example_inputs,)
    if not isinstance(example_inputs, tuple | list) or not (example_inputs or example_kwargs):
        raise CaptureError(
            f"example_inputs must be a tuple of forward's arguments, such as (batch,), not "
            f"{example_inputs!r:.60}. For a keyword call, pass () and example_kwargs={{...}}."
        )
    if not isinstance(example_kwargs, Mapping | None):
        raise CaptureError(f"example_kwargs must be a dict, not {type(example_kwargs).__name__}.")
    return Call(tuple(example_inputs), dict(example_kwargs or {}))


def signature_of(module: nn.Module) -> inspect.Signature:
    forward = module.forward
    return inspect.signature(forward.forward if isinstance(forward, nn.Module) else forward)


def placeholder_values(graph_module: Any, call: Call) -> dict[fx.Node, Any]:
    bound = call.on(signature_of(graph_module).bind)
    bound.apply_defaults()
    placeholders = graph_module.graph.find_nodes(op="placeholder")
    return {node: bound.arguments[node.target.lstrip("*")] for node in placeholders}


def _binds(signature: inspect.Signature, call: Call) -> bool:
    try:
        call.on(signature.bind)
    except TypeError:
        return False
    return True


def _is_labelled(signature: inspect.Signature, pair: tuple[Any, ...]) -> bool:
    """Whether the second of two items is labels, which `forward` has no place for."""
    if not _binds(signature, Call(pair[:1])):
        return False
    if not _binds(signature, Call(pair)):
        return True
    second = [*signature.parameters.values()][1:2]
    is_flag = bool(second) and isinstance(second[0].default, bool | int | float | str)
    return is_flag and isinstance(pair[1], Tensor)


def batch_call(signature: inspect.Signature, batch: Any) -> Call:
    if isinstance(batch, Mapping):
        keywords, whole = Call((), dict(batch)), Call((batch,))
        takes_dict = (
            len(signature.parameters) == 1 and not batch.keys() & signature.parameters.keys()
        )
        return whole if takes_dict and not _binds(signature, keywords) else keywords
    if not isinstance(batch, tuple | list):
        return Call((batch,))
    items = tuple(batch)
    return Call(items[:1] if len(items) == 2 and _is_labelled(signature, items) else items)
