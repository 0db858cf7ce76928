"""Traces a model that already is a graph, keeping the scopes that its nodes record."""

import builtins

from torch import fx

from fxq.capture.scopes import recorded_scopes
from fxq.capture.tracing.base import BaseTracer
from fxq.capture.tracing.interception import traced_len
from fxq.ir.input_guards import GUARDS
from fxq.ir.metadata import Scope
from fxq.paths import join
from fxq.tracking.calls import Call, placeholder_values


class Retracer(fx.Interpreter):
    def __init__(self, tracer: BaseTracer, gm: fx.GraphModule) -> None:
        super().__init__(gm, garbage_collect_values=False)
        self.extra_traceback = False
        self.tracer, self.base = tracer, tracer.current_scope

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.run(initial_env=placeholder_values(self.module, Call(args, kwargs)))

    def run_node(self, n: fx.Node) -> object:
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


def _plain(value: object) -> object:
    """Turns fx's immutable lists and dicts into the plain ones that generated code makes."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value
