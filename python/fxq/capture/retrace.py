"""Traces a model that already is a graph, keeping the scopes that its nodes record."""

import builtins
from typing import TYPE_CHECKING, Any

from torch import fx

from fxq.capture.calls import Call, placeholder_values
from fxq.capture.interception import traced_len
from fxq.ir.metadata import Scope
from fxq.nn.guards import GUARDS
from fxq.nn.module_index import recorded_scopes
from fxq.paths import join

if TYPE_CHECKING:
    from fxq.capture.tracer import Tracer


class Retracer(fx.Interpreter):
    def __init__(self, tracer: "Tracer", graph_module: fx.GraphModule) -> None:
        super().__init__(graph_module, garbage_collect_values=False)
        self.extra_traceback = False
        self.tracer, self.base = tracer, tracer.current_scope

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(initial_env=placeholder_values(self.module, Call(args, kwargs)))

    def run_node(self, n: fx.Node) -> Any:
        scope = self.base
        for inner in recorded_scopes(n)[-1:]:
            scope = Scope(join(self.base.module_path, inner.module_path), inner.module_type)
        with self.tracer.inside(scope):
            args, kwargs = self.fetch_args_kwargs_from_env(n)
            is_traced = any(isinstance(leaf, fx.Proxy) for leaf in Call(args, kwargs).leaves())
            if is_traced and (n.target in GUARDS or n.meta.get("is_wrapped")):
                return self.tracer.create_proxy(n.op, n.target, args, kwargs)
            if n.target is builtins.len:
                return traced_len(*args)
            return _plain(super().run_node(n)) if n.op == "output" else super().run_node(n)


def _plain(value: Any) -> Any:
    """fx's lists and dicts are immutable subclasses, where the generated code makes plain ones."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value
