"""The entry point of the first FX quantization scripts, which took no example."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fxq._torch import Kwargs
from fxq.api.convert import convert_fx
from fxq.api.prepare import prepare_fx
from fxq.capture.copying import check_model, deep_copy
from fxq.config.custom import STANDALONE_KEYS
from fxq.config.mapping import as_mapping
from fxq.config.qconfig import QConfig, default_dynamic_qconfig
from fxq.runtime.deferred import Deferred


def _dynamic(value: object) -> object:
    if isinstance(value, QConfig):
        return QConfig(default_dynamic_qconfig.activation, value.weight)
    return type(value)(map(_dynamic, value)) if isinstance(value, list | tuple) else value


class _Pending(Deferred):
    """Prepares on its first call, and converts too if it has been asked to."""

    float_model: nn.Module
    qconfigs: dict[str, Any]
    is_dynamic: bool
    convert_with_debug: bool | None = None

    def build(self, args: tuple[object, ...], kwargs: Kwargs) -> nn.Module:
        prepared = prepare_fx(self.float_model, self.qconfigs, args, example_kwargs=kwargs)
        debug = self.convert_with_debug
        return prepared if debug is None else convert_fx(prepared, debug=debug)


def _pending(
    model: nn.Module, qconfigs: Any, change: Callable[[object], object] | None
) -> nn.Module:
    check_model(model)
    keys = qconfigs.keys() & set(STANDALONE_KEYS) if isinstance(qconfigs, Mapping) else set()
    rest = {key: value for key, value in qconfigs.items() if key not in keys} if keys else qconfigs
    rules = {
        key: change(value) if change else value for key, value in as_mapping(rest).to_dict().items()
    }
    rules |= {key: qconfigs[key] for key in keys}
    return _Pending(float_model=deep_copy(model), qconfigs=rules, is_dynamic=change is not None)


class Quantizer:
    """The oldest FX quantization API. New code should call `prepare_fx` and `convert_fx`."""

    def prepare(self, model: nn.Module, qconfig_dict: object) -> nn.Module:
        """Returns a model whose first call is both the example and a calibration batch."""
        return _pending(model, qconfig_dict, None)

    def prepare_dynamic(self, model: nn.Module, qconfig_dict: object) -> nn.Module:
        """Does what `prepare` does, with every qconfig made dynamic. It needs no data."""
        return _pending(model, qconfig_dict, _dynamic)

    def convert(self, prepared: nn.Module, debug: bool = False) -> nn.Module:
        if not (isinstance(prepared, _Pending) and prepared.is_dynamic):
            return convert_fx(prepared, debug=debug)
        settings = {"float_model": prepared.float_model, "qconfigs": prepared.qconfigs}
        return _Pending(**settings, is_dynamic=True, convert_with_debug=debug)
