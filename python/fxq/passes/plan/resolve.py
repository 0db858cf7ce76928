"""Applies a QConfigMapping to the nodes of a model's graphs."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx, nn

from fxq.capture.scopes import ModuleIndex
from fxq.config.mapping import QConfigMapping
from fxq.config.qconfig import QConfig
from fxq.errors import ConfigError, suggestion
from fxq.ir.metadata import meta_of
from fxq.ops.vocabulary import Spelling
from fxq.runtime.graph_module import graphs_in

# A rule on `+` is meant for `+=` too.
_OUT_OF_PLACE: dict[object, object] = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
}

# torch.ao quantizes these, so a rule that asks for one must not be passed over in silence.
_NOT_QUANTIZED = (nn.RNN, nn.RNNCellBase)


def check_module_name(name: str, index: ModuleIndex) -> None:
    if name not in index.scopes:
        hint = suggestion(name, filter(None, index.scopes))
        raise ConfigError(f"The model has no module named {name!r}. {hint}")


def check_names(mapping: QConfigMapping, index: ModuleIndex) -> None:
    ordered = [name for name, _, _ in mapping.module_name_object_type_order_qconfigs]
    for name in [*mapping.module_name_qconfigs, *ordered]:
        check_module_name(name, index)
    for cls in {scope.module_type for scope in index.scopes.values()}:
        if mapping.object_type_qconfigs.get(cls) and issubclass(cls, _NOT_QUANTIZED):
            raise ConfigError(
                f"fxq cannot quantize {cls.__name__}. Remove its rule to keep it in float."
            )
    for regex in mapping.module_name_regex_qconfigs:
        if not any(re.match(regex, path) for path in index.scopes):
            raise ConfigError(
                f"The regex {regex!r} matches no module of the model. It is matched from the start "
                "of the names in model.named_modules()."
            )


def _rules_by_place(
    path: str, spellings: list[object], mapping: QConfigMapping, index: ModuleIndex
) -> Iterator[QConfig | None]:
    enclosing = index.enclosing(path)
    names, regexes = mapping.module_name_qconfigs, mapping.module_name_regex_qconfigs
    yield from (names[p] for p in enclosing if p in names)
    yield from (q for p in enclosing for regex, q in regexes.items() if re.match(regex, p))
    types = [cls for p in enclosing for cls in index.scopes[p].module_type.__mro__]
    by_type = mapping.object_type_qconfigs
    yield from (by_type[t] for t in spellings + types if t in by_type)


def qconfig_of_module(
    path: str, mapping: QConfigMapping, index: ModuleIndex, calling: Sequence[Spelling] = ()
) -> QConfig | None:
    return next(_rules_by_place(path, list(calling), mapping, index), mapping.global_qconfig)


def has_rule(path: str, mapping: QConfigMapping, index: ModuleIndex) -> bool:
    """Whether a rule besides the global one reaches this module."""
    return bool(list(_rules_by_place(path, [], mapping, index)))


class _Resolver:
    def __init__(self, mapping: QConfigMapping, index: ModuleIndex) -> None:
        self.mapping, self.index = mapping, index
        self.calls: Counter[tuple[str, Spelling]] = Counter()

    def rules_for(self, node: fx.Node) -> Iterator[QConfig | None]:
        """The qconfigs of the rules that reach a node, strongest first, less the global one."""
        mapping, meta = self.mapping, meta_of(node)
        spellings: list[Any] = [node.target, _OUT_OF_PLACE.get(node.target, node.target)]
        if meta.called:
            spellings = [meta.called.module_type]
        caller = (meta.scope.module_path, spellings[-1])
        order = (*caller, self.calls[caller])
        self.calls[caller] += 1
        if order in mapping.module_name_object_type_order_qconfigs:
            yield mapping.module_name_object_type_order_qconfigs[order]

        yield from _rules_by_place(meta.owner.module_path, spellings, mapping, self.index)

    def check_orders_were_used(self) -> None:
        for name, spelling, number in self.mapping.module_name_object_type_order_qconfigs:
            count = self.calls[name, spelling]
            if not 0 <= number < count:
                raise ConfigError(
                    f"A rule names call {number} of {getattr(spelling, '__name__', spelling)} in "
                    f"{name!r}, whose traced forward makes {count}. Calls count from 0; in a "
                    "module that is not traced, use set_module_name."
                )


def resolve_qconfigs(
    model: nn.Module, index: ModuleIndex, mapping_for: Callable[[str], QConfigMapping]
) -> None:
    """Gives each node its qconfig. `mapping_for` takes the path of a graph."""
    resolvers: dict[QConfigMapping, _Resolver] = {}
    for path, gm in graphs_in(model):
        mapping = mapping_for(path)
        resolver = resolvers.setdefault(mapping, _Resolver(mapping, index))
        for node in gm.graph.nodes:
            if node.op.startswith("call_"):
                rules = list(resolver.rules_for(node))
                meta = meta_of(node)
                meta.qconfig = rules[0] if rules else mapping.global_qconfig
                meta.excluded = bool(rules) and rules[0] is None
    for resolver in resolvers.values():
        resolver.check_orders_were_used()
