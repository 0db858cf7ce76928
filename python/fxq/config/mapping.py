"""Which ops get which qconfig."""

import re
from collections.abc import Mapping
from typing import Any, Self

from fxq.backends.config import DictForm
from fxq.compat.qconfigs import is_from_torch_ao
from fxq.config.qconfig import QConfig, as_qconfig, get_default_qat_qconfig, get_default_qconfig
from fxq.errors import ConfigError, check_choice, check_type
from fxq.ops.vocabulary import Spelling
from fxq.paths import join

# The keys of the dict form, and what one entry under each holds.
_RULES = {
    "object_type": ("object_type", "qconfig"),
    "module_name_regex": ("regex", "qconfig"),
    "module_name": ("module_name", "qconfig"),
    "module_name_object_type_order": ("module_name", "object_type", "index", "qconfig"),
}


def _checked_type(object_type: Spelling) -> Spelling:
    if not (callable(object_type) or isinstance(object_type, str)) or hasattr(
        type(object_type), "forward"
    ):
        raise ConfigError(
            "An object type must be a module class, a function or a method name, not "
            f"an instance of {type(object_type).__name__}."
        )
    if isinstance(object_type, str) and object_type[:1].isupper():
        raise ConfigError(f"A string names a tensor method. Pass the class {object_type} itself.")
    return object_type


class QConfigMapping:
    """Rules that give each op a qconfig, or None to leave it in float.

    From the weakest rule to the strongest: global, object type, module name regex, module name, and
    module name with type and call order. A rule on a module reaches everything inside it, and of
    two rules of one kind the innermost wins.
    """

    def __init__(self) -> None:
        self.global_qconfig: QConfig | None = None
        self.object_type_qconfigs: dict[Spelling, QConfig | None] = {}
        self.module_name_regex_qconfigs: dict[str, QConfig | None] = {}
        self.module_name_qconfigs: dict[str, QConfig | None] = {}
        self.module_name_object_type_order_qconfigs: dict[
            tuple[str, Spelling, int], QConfig | None
        ] = {}

    def set_global(self, global_qconfig: QConfig | None) -> Self:
        self.global_qconfig = as_qconfig(global_qconfig)
        return self

    def set_object_type(self, object_type: Spelling, qconfig: QConfig | None) -> Self:
        """Adds a rule for a module class and its subclasses, a function, or a method's name."""
        self.object_type_qconfigs[_checked_type(object_type)] = as_qconfig(qconfig)
        return self

    def set_module_name_regex(self, module_name_regex: str, qconfig: QConfig | None) -> Self:
        """Adds a rule for the paths that `re.match` accepts. The first that matches wins."""
        try:
            re.compile(module_name_regex)
        except (re.error, TypeError) as error:
            raise ConfigError(f"{module_name_regex!r} is not a valid regex: {error}.") from None
        self.module_name_regex_qconfigs[module_name_regex] = as_qconfig(qconfig)
        return self

    def set_module_name(self, module_name: str, qconfig: QConfig | None) -> Self:
        """Adds a rule for the module at this path, as in `named_modules()`."""
        check_type("A module name", module_name, str, "a string")
        self.module_name_qconfigs[module_name] = as_qconfig(qconfig)
        return self

    def set_module_name_object_type_order(
        self, module_name: str, object_type: Spelling, index: int, qconfig: QConfig | None
    ) -> Self:
        """Adds a rule for call `index`, from 0, of `object_type` in that module's `forward`."""
        check_type("A module name", module_name, str, "a string")
        check_type("A call index", index, int, "an integer")
        key = (module_name, _checked_type(object_type), index)
        self.module_name_object_type_order_qconfigs[key] = as_qconfig(qconfig)
        return self

    @classmethod
    def from_dict(cls, qconfig_dict: DictForm) -> Self:
        for key in qconfig_dict:
            check_choice("qconfig mapping key", key, ["", *_RULES])
        mapping = cls().set_global(qconfig_dict.get(""))
        for key, fields in _RULES.items():
            entries = qconfig_dict.get(key, ())
            if not isinstance(entries, list | tuple) or not all(
                isinstance(entry, list | tuple) and len(entry) == len(fields) for entry in entries
            ):
                raise ConfigError(f"{key!r} must be a list of ({', '.join(fields)}) tuples.")
            for entry in entries:
                getattr(mapping, f"set_{key}")(*entry)
        return mapping

    def to_dict(self) -> dict[str, Any]:
        result: dict[str, Any] = {"": self.global_qconfig}
        for key, fields in _RULES.items():
            rules = getattr(self, f"{key}_qconfigs").items()
            result[key] = [(*k, q) if len(fields) > 2 else (k, q) for k, q in rules]
        return result

    def __repr__(self) -> str:
        return f"QConfigMapping.from_dict({self.to_dict()})"


def get_default_qconfig_mapping(backend: str = "native", version: int = 0) -> QConfigMapping:
    """Static int8 for every conv and linear, and for the ops between them."""
    return QConfigMapping().set_global(get_default_qconfig(backend))


def get_default_qat_qconfig_mapping(backend: str = "native", version: int = 1) -> QConfigMapping:
    return QConfigMapping().set_global(get_default_qat_qconfig(backend))


def rooted_at(path: str, mapping: QConfigMapping) -> QConfigMapping:
    """A mapping for the module at `path`, with its names made to start from the root."""
    if not path:
        return mapping
    rules = mapping.to_dict()
    for key in ("module_name", "module_name_object_type_order"):
        rules[key] = [(join(path, name), *rest) for name, *rest in rules[key]]
    rules["module_name_regex"] = [
        (rf"{re.escape(path)}\.(?:{regex.removeprefix('^')})", qconfig)
        for regex, qconfig in rules["module_name_regex"]
    ]
    return QConfigMapping.from_dict(rules)


def as_mapping(value: Any) -> QConfigMapping:
    if is_from_torch_ao(type(value)) and hasattr(value, "to_dict"):
        value = value.to_dict()
    wanted = "a QConfigMapping or its dict form, such as fxq.get_default_qconfig_mapping()"
    check_type("qconfig_mapping", value, (QConfigMapping, Mapping), wanted)
    return value if isinstance(value, QConfigMapping) else QConfigMapping.from_dict(value)
