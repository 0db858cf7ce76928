"""Custom configs: standalone, non-traceable and custom modules, and preserved attributes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from fxq.backends.config import DictForm
from fxq.errors import ConfigError, check_choice, check_type
from fxq.ops.dtypes import name_of

# Dict keys that hold one plain list, and the attribute that each sets.
_LISTS = {
    "non_traceable_module_name": "non_traceable_module_names",
    "non_traceable_module_class": "non_traceable_module_classes",
    "input_quantized_idxs": "input_quantized_indexes",
    "output_quantized_idxs": "output_quantized_indexes",
    "preserved_attributes": "preserved_attributes",
}
STANDALONE_KEYS = ("standalone_module_name", "standalone_module_class")
_TO_OBSERVED = "float_to_observed_custom_module_class"
_TO_QUANTIZED = "observed_to_quantized_custom_module_class"
_QUANT_TYPES = ("static", "dynamic", "qat")


def _listed(what: str, values: Iterable[Any], item_type: type) -> list[Any]:
    check_type(what, values, (list, tuple), "a list")
    for value in values:
        check_type(f"Each of {what}", value, item_type, f"of type {item_type.__name__}")
    return list(values)


def _quant_type(value: object) -> str:
    name = name_of(getattr(value, "name", value)).lower()
    check_choice("quant type", name, _QUANT_TYPES)
    return name


def _class_with(method: str, cls: object) -> type:
    if not (isinstance(cls, type) and hasattr(cls, method)):
        raise ConfigError(f"The custom module class {cls!r} needs a {method} classmethod.")
    return cls


def _by_quant_type(data: Mapping[Any, Any]) -> Iterable[tuple[type, type, str]]:
    check_type("A custom module mapping", data, Mapping, "a dict such as {'static': {Old: New}}")
    for quant_type, classes in data.items():
        check_type(f"The entry for {quant_type!r}", classes, Mapping, "a dict of class to class")
        yield from ((old, new, quant_type) for old, new in classes.items())


@dataclass
class StandaloneEntry:
    """A standalone module's configs. Whatever is None comes from its parent."""

    qconfig_mapping: Any = None
    example_inputs: object = None
    prepare_custom_config: Any = None
    backend_config: object = None


@dataclass
class PrepareCustomConfig:
    standalone_module_names: dict[str, StandaloneEntry] = field(default_factory=dict)
    standalone_module_classes: dict[type, StandaloneEntry] = field(default_factory=dict)
    float_to_observed_mapping: dict[str, dict[type, type]] = field(default_factory=dict)
    non_traceable_module_names: list[str] = field(default_factory=list)
    non_traceable_module_classes: list[type] = field(default_factory=list)
    input_quantized_indexes: list[int] = field(default_factory=list)
    output_quantized_indexes: list[int] = field(default_factory=list)
    preserved_attributes: list[str] = field(default_factory=list)

    def set_standalone_module_name(
        self,
        module_name: str,
        qconfig_mapping: object = None,
        example_inputs: object = None,
        prepare_custom_config: object = None,
        backend_config: object = None,
    ) -> Self:
        """Quantizes this module as a GraphModule of its own. Names in its configs start from it."""
        check_type("A standalone module's name", module_name, str, "a string")
        entry = StandaloneEntry(
            qconfig_mapping, example_inputs, prepare_custom_config, backend_config
        )
        self.standalone_module_names[module_name] = entry
        return self

    def set_standalone_module_class(
        self, module_class: type, *args: object, **kwargs: object
    ) -> Self:
        """Does what `set_standalone_module_name` does, for every module of a class."""
        check_type("A standalone module's class", module_class, type, "a class")
        self.standalone_module_classes[module_class] = StandaloneEntry(*args, **kwargs)
        return self

    def set_float_to_observed_mapping(
        self, float_class: type, observed_class: type, quant_type: object = "static"
    ) -> Self:
        """Has prepare replace each `float_class` by `observed_class.from_float(module)`."""
        classes = self.float_to_observed_mapping.setdefault(_quant_type(quant_type), {})
        classes[float_class] = _class_with("from_float", observed_class)
        return self

    def set_non_traceable_module_names(self, module_names: list[str]) -> Self:
        """Leaves these modules as they are, in float, with everything inside them."""
        self.non_traceable_module_names = _listed("module_names", module_names, str)
        return self

    def set_non_traceable_module_classes(self, module_classes: list[type]) -> Self:
        self.non_traceable_module_classes = _listed("module_classes", module_classes, type)
        return self

    def set_input_quantized_indexes(self, indexes: list[int]) -> Self:
        """Makes these arguments of the converted module uint8, with `input_qparams`."""
        self.input_quantized_indexes = _listed("the input indexes", indexes, int)
        return self

    def set_output_quantized_indexes(self, indexes: list[int]) -> Self:
        """Makes these results of the converted module uint8, with `output_qparams`."""
        self.output_quantized_indexes = _listed("the output indexes", indexes, int)
        return self

    def set_preserved_attributes(self, attributes: list[str]) -> Self:
        """Keeps these modules, tensors and methods on a traced root, used by its graph or not."""
        self.preserved_attributes = _listed("attributes", attributes, str)
        return self

    @classmethod
    def from_dict(cls, prepare_custom_config_dict: DictForm) -> Self:
        config = cls()
        for key, value in prepare_custom_config_dict.items():
            check_choice(
                "prepare custom config key", key, [*STANDALONE_KEYS, _TO_OBSERVED, *_LISTS]
            )
            if key in _LISTS:
                getattr(config, f"set_{_LISTS[key]}")(value)
            elif key == _TO_OBSERVED:
                for mapping in _by_quant_type(value):
                    config.set_float_to_observed_mapping(*mapping)
            else:
                for entry in _listed(key, value, object):
                    parts = entry if isinstance(entry, list | tuple) else (entry,)
                    getattr(config, f"set_{key}")(*parts)
        return config

    def to_dict(self) -> dict[str, Any]:
        result: dict[str, object] = {key: getattr(self, name) for key, name in _LISTS.items()}
        result[_TO_OBSERVED] = self.float_to_observed_mapping
        tables: list[dict[Any, Any]] = [
            self.standalone_module_names,
            self.standalone_module_classes,
        ]
        for key, table in zip(STANDALONE_KEYS, tables, strict=True):
            result[key] = [(module, *vars(entry).values()) for module, entry in table.items()]
        return {key: value for key, value in result.items() if value}


@dataclass
class ConvertCustomConfig:
    observed_to_quantized_mapping: dict[str, dict[type, type]] = field(default_factory=dict)
    preserved_attributes: list[str] = field(default_factory=list)

    def set_observed_to_quantized_mapping(
        self, observed_class: type, quantized_class: type, quant_type: object = "static"
    ) -> Self:
        """Has convert replace each `observed_class` by `quantized_class.from_observed(it)`."""
        classes = self.observed_to_quantized_mapping.setdefault(_quant_type(quant_type), {})
        classes[observed_class] = _class_with("from_observed", quantized_class)
        return self

    def set_preserved_attributes(self, attributes: list[str]) -> Self:
        """Keeps these attributes of the prepared model, even if its graph uses none."""
        self.preserved_attributes = _listed("attributes", attributes, str)
        return self

    @classmethod
    def from_dict(cls, convert_custom_config_dict: DictForm) -> Self:
        data, config = convert_custom_config_dict, cls()
        for key in data:
            check_choice("convert custom config key", key, [_TO_QUANTIZED, "preserved_attributes"])
        for mapping in _by_quant_type(data.get(_TO_QUANTIZED, {})):
            config.set_observed_to_quantized_mapping(*mapping)
        return config.set_preserved_attributes(data.get("preserved_attributes", []))

    def to_dict(self) -> dict[str, Any]:
        parts = self.observed_to_quantized_mapping, self.preserved_attributes
        return {
            k: v for k, v in zip([_TO_QUANTIZED, "preserved_attributes"], parts, strict=True) if v
        }


def dict_form(value: Any, cls: type) -> DictForm:
    """Returns the dict form of a `cls`, of torch.ao's class of that name, of a dict or of None."""
    if any(base.__name__ == cls.__name__ for base in type(value).__mro__):
        return value.to_dict()
    check_type(f"A {cls.__name__} argument", value, Mapping | None, "that object or its dict form")
    return value or {}
