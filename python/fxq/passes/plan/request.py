"""All that one prepare call asks for, with every name made a path from the root."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxq._torch import hooks_of, pre_hooks_of
from fxq.backends.config import BackendConfig
from fxq.capture.scopes import ModuleIndex
from fxq.compat.backends import as_backend
from fxq.config.custom import STANDALONE_KEYS, PrepareCustomConfig, StandaloneEntry, dict_form
from fxq.config.mapping import QConfigMapping, as_mapping, rooted_at
from fxq.config.qconfig import QConfig
from fxq.errors import ConfigError, suggestion
from fxq.ops.vocabulary import Spelling
from fxq.passes.plan.resolve import check_module_name, check_names, has_rule, qconfig_of_module
from fxq.paths import fetch, join


@dataclass
class Settings:
    """The configs of the root, or of one standalone module."""

    mapping: QConfigMapping
    backend: BackendConfig
    custom: PrepareCustomConfig


def check_attributes(module: nn.Module, names: list[str]) -> None:
    for name in names:
        if not hasattr(module, name):
            hint = suggestion(name, dir(module))
            raise ConfigError(f"There is no attribute {name!r} to preserve. {hint}")


def _is_inside(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(outer + ".")


@dataclass
class Request:
    model: nn.Module
    index: ModuleIndex
    settings: dict[str, Settings] = field(default_factory=dict)  # outer ones first
    sealed: dict[nn.Module, str] = field(default_factory=dict)  # with the reason
    # The observed class of each custom module, by quant type.
    custom_modules: dict[nn.Module, dict[str, type]] = field(default_factory=dict)

    def settings_for(self, path: str) -> Settings:
        return self.settings[max((p for p in self.settings if _is_inside(path, p)), key=len)]

    def qconfig_of(self, path: str, calling: Sequence[Spelling] = ()) -> QConfig | None:
        return qconfig_of_module(path, self.settings_for(path).mapping, self.index, calling)

    def has_rule(self, path: str) -> bool:
        return has_rule(path, self.settings_for(path).mapping, self.index)

    def by_module(self) -> dict[str, Any]:
        """The mapping's dict form, with modules named by path, since pickle may miss a class."""
        mapping, paths = self.settings[""].mapping, filter(None, self.index.scopes)
        calls = mapping.object_type_qconfigs.items()
        return {
            "": self.qconfig_of(""),
            "object_type": [
                (call, qconfig) for call, qconfig in calls if not isinstance(call, type)
            ],
            "module_name": [(path, self.qconfig_of(path)) for path in paths if self.has_rule(path)],
        }

    def standalone_modules(self) -> set[nn.Module]:
        return {fetch(self.model, path) for path in self.settings if path}

    def add(self, path: str, entry: StandaloneEntry) -> None:
        """Takes in the configs for the module at `path`, and then those nested in them."""
        qconfigs = entry.qconfig_mapping
        custom = dict(dict_form(entry.prepare_custom_config, PrepareCustomConfig))
        if isinstance(qconfigs, Mapping):
            for key in qconfigs.keys() & set(STANDALONE_KEYS):
                custom[key] = [
                    *custom.get(key, ()),
                    *PrepareCustomConfig.from_dict({key: qconfigs[key]}).to_dict().get(key, ()),
                ]
            qconfigs = {key: value for key, value in qconfigs.items() if key not in STANDALONE_KEYS}
        parent = self.settings_for(path) if path else None
        inherits_mapping, inherits_backend = qconfigs is None, entry.backend_config is None
        self.settings[path] = settings = Settings(
            parent.mapping
            if parent and inherits_mapping
            else rooted_at(path, as_mapping(qconfigs)),
            parent.backend if parent and inherits_backend else as_backend(entry.backend_config),
            PrepareCustomConfig.from_dict(custom),
        )
        check_names(settings.mapping, self.index)
        check_attributes(fetch(self.model, path), settings.custom.preserved_attributes)
        self._add_modules(path, settings.custom)

    def _add_modules(self, base: str, custom: PrepareCustomConfig) -> None:
        for name in [*custom.standalone_module_names, *custom.non_traceable_module_names]:
            check_module_name(join(base, name) if name else "(the root)", self.index)
        for name, module in list(fetch(self.model, base).named_modules(remove_duplicate=False))[1:]:
            cls = self.index.scope_of(module).module_type
            path = self.index.scope_of(module).module_path
            if name in custom.non_traceable_module_names or issubclass(
                cls, (*custom.non_traceable_module_classes,)
            ):
                self.sealed[module] = "is marked as non-traceable"
            observed = {
                t: classes[cls]
                for t, classes in custom.float_to_observed_mapping.items()
                if cls in classes
            }
            if observed:
                self.sealed[module], self.custom_modules[module] = "is a custom module", observed
            by_class = custom.standalone_module_classes.get(cls)
            entry = custom.standalone_module_names.get(name, by_class)
            if name in custom.standalone_module_names and path != join(base, name):
                raise ConfigError(
                    f"{name!r} is another name for {path!r}. Make that one standalone."
                )
            if entry and path not in self.settings:
                if hooks_of(module) or pre_hooks_of(module):
                    raise ConfigError(f"{path!r} has hooks, so it cannot be a standalone module.")
                self.add(path, entry)


def read_request(
    model: nn.Module, qconfig_mapping: object, custom_config: object, backend_config: object
) -> Request:
    request = Request(model, ModuleIndex(model))
    request.add("", StandaloneEntry(qconfig_mapping, None, custom_config, backend_config))
    return request
