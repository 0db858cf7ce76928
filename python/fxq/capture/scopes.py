"""The modules of a model by path, including those that an earlier trace has dissolved."""

from collections import defaultdict

from torch import fx, nn

from fxq.ir.metadata import Scope, meta_of
from fxq.paths import join
from fxq.runtime.state import scope_of


def recorded_scopes(node: fx.Node) -> list[Scope]:
    """The modules around a node of an already traced graph, outermost first, as far as known."""
    if "fxq" in node.meta:
        return [meta_of(node).scope]
    stack = [Scope(*entry) for entry in node.meta.get("nn_module_stack", {}).values()]
    stack = [scope for scope in stack if isinstance(scope.module_type, type)]
    return stack[:-1] if node.op == "call_module" else stack


class ModuleIndex:
    def __init__(self, model: nn.Module) -> None:
        self.scopes: dict[str, Scope] = {}
        self._paths: dict[nn.Module, list[str]] = defaultdict(list)
        self._by_path = dict(model.named_modules(remove_duplicate=False))
        for path, module in self._by_path.items():
            self.scopes[path] = Scope(path, scope_of(module).module_type)
            self._paths[module].append(path)
        for path, module in self._by_path.items():
            if isinstance(module, fx.GraphModule):
                for scope in (s for node in module.graph.nodes for s in recorded_scopes(node)):
                    inner = join(path, scope.module_path)
                    self.scopes[inner] = Scope(inner, scope.module_type)

    def scope_of(self, module: nn.Module) -> Scope:
        return self.scopes[self._paths[module][0]]

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._paths

    def enclosing(self, path: str) -> list[str]:
        """Lists `path` and the modules around it, innermost first, under all their names."""
        found: list[str] = []
        level = [path]
        while level:
            aliases = [self._paths[self._by_path[p]] if p in self._by_path else [p] for p in level]
            level = [
                p for p in dict.fromkeys(p for names in aliases for p in names) if p not in found
            ]
            found += level
            level = [p.rpartition(".")[0] for p in level if "." in p]
        return [p for p in dict.fromkeys([*found, ""]) if p in self.scopes]
