"""Lets `from_pretrained` read what `save_pretrained` has written."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fxq._torch import buffers_of, transient_of
from fxq.api.files import load_into
from fxq.api.saving import METHOD
from fxq.errors import ConfigError, FileError
from fxq.io.configs import FREE
from fxq.io.folders import INDEX

_IGNORED = "_keys_to_ignore_on_load_unexpected"


@register_quantization_config(METHOD)
class FxqConfig(QuantizationConfigMixin):
    def __init__(self, **_: object) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]


@register_quantizer(METHOD)
class FxqQuantizer(HfQuantizer):
    """transformers builds the model on the meta device, and is shown no weights to fill."""

    requires_calibration = True

    def update_attn_implementation(self, config: Any) -> Any:
        """This is the one hook that sees the config before the files are looked for."""
        config.transformers_weights = INDEX
        self._wanted = {name: getattr(config, name) for name in FREE if hasattr(config, name)}
        return config

    def update_device_map(self, device_map: Any) -> None:
        places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
        if isinstance(device_map, str):  # "auto" and the like
            places = {torch.accelerator.current_accelerator(check_available=True)}
        if len(places) > 1 or "disk" in places:
            raise ConfigError("A model of fxq's loads onto one device. Give that as device_map.")
        self._device = places.pop()

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        self._folder = Path(given["checkpoint_files"][0]).parent
        self._hiding = model.register_state_dict_post_hook(lambda _, state, *__: state.clear())
        self._ignored = getattr(model, _IGNORED)
        setattr(model, _IGNORED, {"."})
        model.set_use_kernels = lambda *_, **__: None  # they would replace the traced forwards

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> Any:
        self._hiding.remove()
        del self._hiding, model.set_use_kernels, model.config.transformers_weights
        setattr(model, _IGNORED, self._ignored)
        dtype, generation = (
            model.config.dtype,
            copy.deepcopy(getattr(model, "generation_config", None)),
        )
        self._load(model)
        model.config.update(
            {k: v for k, v in self._wanted.items() if getattr(model.config, k) != v}
        )
        if generation is not None:  # which the user may have edited in its file, or passed
            model.generation_config = generation
        if dtype != model.dtype:
            _cast(model, dtype)
        return model if self._device is None else model.to(self._device)

    def _load(self, model: Any) -> None:
        try:
            loaded = load_into(model, self._folder)
        except FileError as error:
            problem, advice, _ = str(error).partition(" Build the float model")
            if not advice:
                raise
            saved = "".join(model.config.architectures or ["the class that was saved"])
            raise FileError(
                f"{problem} Load it as {saved}, with the config that it has."
            ) from error
        if loaded is not model:
            raise FileError(f"{str(self._folder)!r} holds a plain graph. Read it with fxq.load.")

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Leaves the buffers that a model computes, such as rotary frequencies, as they are."""
    kept = [(m, {name: buffers_of(m)[name] for name in transient_of(m)}) for m in model.modules()]
    model.to(dtype)
    for module, buffers in kept:
        buffers_of(module).update(buffers)
