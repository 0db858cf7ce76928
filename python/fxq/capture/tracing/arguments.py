"""The placeholders of a graph, which keep the signature of the `forward` that it replaces."""

import inspect
import operator
from typing import Any, Protocol

from torch import Tensor, fx

from fxq._torch import Args, Function
from fxq.capture.tracing.proxy import Unknown, ValueProxy
from fxq.ir import input_guards
from fxq.tracking.calls import Call

_STARS: dict[object, str] = {
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
}
_EMPTY = inspect.Parameter.empty


class _Tracer(Protocol):
    def placeholder(
        self, target: str, default: Args, annotation: object, example: object
    ) -> ValueProxy: ...
    def guard(self, node: fx.Node, guard: Function, *args: object) -> None: ...
    def admit(self, proxy: ValueProxy, label: str, fixed: bool = False) -> object: ...
    def record(self, kind: str, target: Function, args: Args) -> ValueProxy: ...


def takes_only_required(signature: inspect.Signature) -> bool:
    return all(p.default is _EMPTY and p.kind not in _STARS for p in signature.parameters.values())


def _annotation(parameter: inspect.Parameter, example: Any) -> object:
    """Returns an argument's annotation. TorchScript takes one without any for a tensor."""
    cls = type(example) if isinstance(example, bool | int | float | str) else Tensor
    if parameter.default is None or example is None:
        return cls | None
    return None if cls is Tensor else cls


def _example(parameter: inspect.Parameter, given: dict[str, object] | None) -> Any:
    if given is not None and parameter.name in given:
        return given[parameter.name]
    if parameter.kind in _STARS:
        return () if _STARS[parameter.kind] == "*" else {}
    return Unknown.TENSOR if parameter.default is _EMPTY else parameter.default


def traced_arguments(tracer: _Tracer, signature: inspect.Signature, call: Call | None) -> Call:
    """What to call `forward` with: proxies, and the values that the graph takes as fixed."""
    given = None if call is None else call.on(signature.bind).arguments
    inputs = {}
    for name, parameter in signature.parameters.items():
        example = _example(parameter, given)
        default = () if parameter.default is _EMPTY else (parameter.default,)
        target = _STARS.get(parameter.kind, "") + name
        annotation = None if parameter.kind in _STARS else _annotation(parameter, example)
        inputs[name] = tracer.placeholder(target, default, annotation, example)

    bound = signature.bind_partial()
    for name, proxy in inputs.items():
        parameter, label, example = signature.parameters[name], f"Argument '{name}'", proxy._example
        if parameter.kind is parameter.VAR_POSITIONAL:
            proxy._label = label
            value: Any = tuple(proxy)
        elif parameter.kind is parameter.VAR_KEYWORD:
            tracer.guard(proxy.node, input_guards.expect_keywords, list(example))
            items = {
                k: tracer.record("call_function", operator.getitem, (proxy, k)) for k in example
            }
            value = {k: tracer.admit(item, f"Argument '{k}'") for k, item in items.items()}
        else:
            left_out = name not in (given or ()) and parameter.default is not _EMPTY
            if parameter.default is None and isinstance(example, Tensor):
                # The graph goes on with the guard's result, which TorchScript knows is not None.
                proxy = tracer.record("call_function", input_guards.expect_tensor, (proxy, label))
            value = tracer.admit(proxy, label, fixed=left_out)
        bound.arguments[name] = value
    return Call(bound.args, bound.kwargs)
