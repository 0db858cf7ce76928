"""The arguments of one call of a model."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from fxq._torch import Function, tree_leaves
from fxq.errors import CaptureError
from fxq.ir.input_guards import bind_placeholders
from fxq.tracking.batch_copy import copy_of


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def fresh(self) -> "Call":
        """A copy that a forward may change in place, and whose caches it may fill."""
        return Call(*copy_of((self.args, self.kwargs)))

    def on(self, function: Function) -> Any:
        return function(*self.args, **self.kwargs)

    def leaves(self) -> list[Any]:
        return tree_leaves((self.args, self.kwargs))


@dataclass(frozen=True)
class Run:
    """An example that is more than one call of the model, such as its `generate`."""

    forward: Callable[[Any, Any], Any]
    batch: Any

    def fresh(self) -> "Run":
        return Run(self.forward, copy_of(self.batch))

    def on(self, model: nn.Module) -> Any:
        return self.forward(model, self.batch)


Example = Call | Run


def example_call(example_inputs: object, example_kwargs: Mapping[str, object] | None) -> Call:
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


def placeholder_values(gm: Any, call: Call) -> dict[fx.Node, Any]:
    return bind_placeholders(gm.graph, call.on(signature_of(gm).bind))
