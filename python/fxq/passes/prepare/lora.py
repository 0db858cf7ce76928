"""Trains peft's LoRA adapters through the rounding of the merged weight.

The base model is prepared with its adapters taken out, so it is whole again once they are merged.
Until then each adapter's layer only calls its base, whose quantizer adds the adapter's product.
"""

import sys
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxq._torch import StateDict, add_load_pre_hook, children_of, hooks_of, pre_hooks_of
from fxq.config.mapping import as_mapping
from fxq.errors import ConfigError, warn
from fxq.passes.prepare.bank import weight_quantizers
from fxq.paths import PRIVATE, fetch, join
from fxq.runtime.guards import is_the_users
from fxq.runtime.state import ATTRIBUTE, whole_plan

_BASE = "base_model.model"
_FILED = f"{PRIVATE}_ranges"


def _class(module: str, name: str) -> Any:
    """peft is optional, and a model can only have its layers once it has been imported."""
    return getattr(sys.modules.get(module), name, ())


def _is_adapter(module: nn.Module) -> bool:
    return isinstance(module, _class("peft.tuners.tuners_utils", "BaseTunerLayer"))


def _is_saved_whole(module: nn.Module) -> bool:
    return isinstance(module, _class("peft.utils.other", "ModulesToSaveWrapper"))


def _only_adds(layer: Any) -> bool:
    kinds = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")
    is_lora = type(layer) in (_class("peft.tuners.lora.layer", kind) for kind in kinds)
    return is_lora and not (layer.lora_variant or any(layer.lora_bias.values()))


def has_plain_lora(model: nn.Module) -> bool:
    """Whether it is a peft model whose adapters do nothing but add a product to a weight."""
    layers = filter(_is_adapter, model.modules())
    tuner = children_of(model).get("base_model")
    return type(tuner) is _class("peft", "LoraModel") and all(map(_only_adds, layers))


def warn_of_other_adapters(model: nn.Module) -> None:
    others = (path for path, m in model.named_modules() if _is_adapter(m) and not _only_adds(m))
    if (path := next(others, None)) is not None:
        warn(
            f"The adapter at {path!r} is not plain LoRA on a layer, so no adapter is merged in "
            "training. They are quantized as layers of their own, convert_fx keeps them apart, and "
            "one that reads its layer's weight, as DoRA does, will then read the rounded one."
        )


class Wrapped(NamedTuple):
    parent: nn.Module
    name: str
    wrapper: Any


def take_out_adapters(model: nn.Module) -> tuple[nn.Module, list[Wrapped]]:
    base = fetch(model, _BASE)
    found = [
        Wrapped(parent, name, child)
        for parent in base.modules()
        for name, child in children_of(parent).items()
        if _is_adapter(child) or _is_saved_whole(child)
    ]
    for parent, name, wrapper in found:
        if _is_adapter(wrapper):
            children_of(parent)[name] = wrapper.get_base_layer()
        else:
            own = (
                copy for k, copy in wrapper.modules_to_save.items() if k in wrapper.active_adapters
            )
            children_of(parent)[name] = next(own, wrapper.original_module)
    return base, found


def for_the_base(mapping: object) -> dict[str, Any]:
    """A mapping that names modules from the peft model or from its base, made to fit the base."""
    rules = as_mapping(mapping).to_dict()
    rules["module_name"] = [
        (name.removeprefix(f"{_BASE}.").removesuffix(".base_layer"), qconfig)
        for name, qconfig in rules["module_name"]
        if ".lora_" not in name
    ]
    return rules


def _merged(adapters: list[Wrapped], weight: Tensor) -> Tensor:
    for parent, name, layer in adapters:
        is_unloaded = children_of(parent).get(name) is layer.get_base_layer()
        if not (is_unloaded or layer.merged or layer.disable_adapters):
            for adapter in (name for name in layer.active_adapters if name in layer.scaling):
                weight = (weight + layer.get_delta_weight(adapter)).to(weight.dtype)
    return weight


def _call_base(layer: Any, /, *args: object, **kwargs: object) -> object:
    if kwargs.pop("adapter_names", None) is not None:
        raise ConfigError("One rounded weight cannot serve an adapter for each item of a batch.")
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    return layer.base_layer(*args, **kwargs)


def merge_in_training(base: nn.Module, found: list[Wrapped]) -> None:
    adapters = [each for each in found if _is_adapter(each.wrapper)]
    by_weight: dict[int, list[Wrapped]] = {}
    for each in adapters:
        by_weight.setdefault(id(each.wrapper.get_base_layer().weight), []).append(each)
    for path, _, quantizer in weight_quantizers(base):
        if own := by_weight.get(id(fetch(base, path))):
            quantizer.adapter = partial(_merged, own)
            for *_, layer in own:
                vars(layer)["forward"] = partial(_call_base, layer)
    layers = (layer for *_, layer in adapters if "forward" in vars(layer))
    if any(getattr(d, "p", 0) for layer in layers for d in layer.lora_dropout.values()):
        warn("lora_dropout has no effect, since each adapter is merged into its rounded weight.")


def put_back_adapters(model: nn.Module, base: nn.Module, found: list[Wrapped]) -> nn.Module:
    fetch(model, "base_model").model = base
    for parent, name, wrapper in found:
        children_of(parent)[name] = wrapper
    # peft calls the base's `forward`, and so none of its hooks.
    for hook in (hook for hook in pre_hooks_of(base).values() if not is_the_users(hook)):
        model.register_forward_pre_hook(hook)
    for hook in (hook for hook in hooks_of(base).values() if not is_the_users(hook)):
        model.register_forward_hook(hook, always_call=isinstance(hook, partial))
    return model


def with_adapters_merged(model: Any) -> nn.Module:
    """Returns the prepared model inside a peft one, which this changes."""
    if ATTRIBUTE in vars(model) or not isinstance(model, _class("peft", "PeftModel")):
        return model
    base = model.get_base_model()
    rounded = {
        path.rpartition(".")[0] for path, w in whole_plan(base).weights.by_path.items() if w.uses
    }
    late = (
        _is_adapter(layer) and "forward" not in vars(layer) and path in rounded
        for path, layer in base.named_modules()
    )
    if any(late):
        raise ConfigError(
            "Some adapters were added after prepare, so they have trained beside the rounded "
            "weights, and not through them. Call get_peft_model before prepare_qat_fx. To round "
            "the merged weights anyway, convert the result of merge_and_unload()."
        )
    return model.merge_and_unload()


# ---- Checkpoints. peft saves what lies within its own layers, so ranges are filed in the first.


class _Ranges(nn.Module):
    """Leads back to the model, for tools that follow each key of a `state_dict`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self).update(children_of(model))


def _file_with_adapters(model: nn.Module, state: StateDict, prefix: str, _: object) -> None:
    modules = list(model.named_modules()) if "peft" in sys.modules else []
    path, layer = next((pair for pair in modules if _is_adapter(pair[1])), ("", None))
    if layer is None:
        return
    children_of(layer)[_FILED] = _Ranges(model)
    whole = tuple(f"{prefix}{at}." for at, module in modules if _is_saved_whole(module))
    for key in [key for key in state if key.startswith(prefix) and f"{PRIVATE}." in key]:
        if not key.startswith(whole):
            state[prefix + join(path, _FILED, key.removeprefix(prefix))] = state.pop(key)


def _take_from_adapters(model: nn.Module, state: StateDict, prefix: str, *_: object) -> None:
    own = {path for path, _ in model.named_buffers(prefix[:-1])}
    for key in [key for key in state if key.startswith(prefix) and PRIVATE in key]:
        if f".{_FILED}." in key:
            state[prefix + key.partition(f".{_FILED}.")[2]] = state.pop(key)
        elif (
            ".lora_" in key and key not in own and not key.endswith("log_ratio")
        ):  # the first release rounded the adapters too
            del state[key]


HOOKS = (_file_with_adapters, _take_from_adapters)


def keep_ranges_in_adapter_files(model: nn.Module) -> None:
    model.register_state_dict_post_hook(_file_with_adapters)
    add_load_pre_hook(model, partial(_take_from_adapters, model))
