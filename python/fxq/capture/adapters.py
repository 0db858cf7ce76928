"""Replaces layers whose weights fxq cannot reach by float ones that do the same with stock ops."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fxq._torch import HOOK_ATTRIBUTES, tree_leaves
from fxq.capture.copying import deep_copy
from fxq.capture.frozen_norms import FrozenBatchNorm, is_frozen_norm
from fxq.errors import CaptureError, ConfigError, check_type
from fxq.ir.metadata import Scope
from fxq.nn.attention import split_attention
from fxq.runtime.graph_module import replace_module
from fxq.runtime.state import attach_state
from fxq.tracking.calls import Call, Example
from fxq.tracking.snapshot import undone
from fxq.tracking.watching import call_stack

Layer = TypeVar("Layer", bound=nn.Module)
_adapters: dict[type, Callable[[Any], nn.Module] | None] = {nn.MultiheadAttention: split_attention}
_BEHAVIOUR = ("__call__", "__getattr__", "__getattribute__", "__setattr__")


def register_adapter(cls: type[Layer], adapter: Callable[[Layer], nn.Module] | None) -> None:
    """Has each `cls` in a model quantized as the float module that `adapter(layer)` returns.

    That module must take the same arguments and give the same results, which is checked on the
    example. The adapter gets fxq's copy of the layer, and may reuse its parameters. With `None`,
    the class has no adapter, not even one of fxq's.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ConfigError(f"register_adapter takes a subclass of nn.Module, not {cls!r:.60}.")
    if adapter is not None:
        check_type("An adapter", adapter, Callable, "a function from a layer to a module")  # type: ignore[arg-type]
    _adapters[cls] = adapter


def _adapter_for(module: nn.Module) -> Callable[[Any], nn.Module] | None:
    """Finds a module's adapter. A subclass has its parent's, unless it may compute otherwise."""
    if "forward" in vars(module):
        return None
    for cls in type(module).__mro__:
        if cls in _adapters:
            return _adapters[cls]
        if any(not name.startswith("__") or name in _BEHAVIOUR for name in vars(cls)):
            break
    return FrozenBatchNorm if is_frozen_norm(module) else None


def _first_calls(
    model: nn.Module, modules: Collection[nn.Module], example: Example
) -> dict[nn.Module, Call]:
    calls: dict[nn.Module, Call] = {}

    def note(module: nn.Module, call: Call) -> None:
        if module in modules and module not in calls:
            calls[module] = call.fresh()

    try:
        with undone(model.modules()), call_stack(note):
            example.fresh().on(model)
    except Exception:  # capture runs it again, and says what is wrong with it
        return {}
    return calls


def _is_close(a: object, b: object) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b)
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not a.is_floating_point():
        return a.dtype == b.dtype and torch.equal(a, b)
    size = float(a.nan_to_num(0, 0, 0).abs().max()) if a.numel() else 0.0
    return torch.allclose(a, b, 0, size * max(1e-3, 8 * torch.finfo(a.dtype).eps), equal_nan=True)


def _check(path: str, original: nn.Module, adapted: nn.Module, call: Call) -> None:
    subject = f"The adapter of {path or 'the model'!r}, a {type(original).__name__},"
    with undone(original.modules()):
        wanted = tree_leaves(call.fresh().on(original.forward))
    try:
        with undone(adapted.modules()):
            got = tree_leaves(call.fresh().on(adapted.forward))
    except Exception as error:
        raise CaptureError(f"{subject} gave a module that cannot take its call: {error}") from error
    if len(got) != len(wanted) or not all(map(_is_close, wanted, got)):
        raise CaptureError(f"{subject} gave a module with other results on the example.")


def sharing_parameters(model: nn.Module) -> set[nn.Module]:
    """The adaptable modules that are tied to another. Training must not pull the two apart."""
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    adaptable = filter(_adapter_for, model.modules())
    return {module for module in adaptable if any(holders[p] > 1 for p in module.parameters())}


def adaptable_in(model: nn.Module) -> list[str]:
    return [path for path, module in model.named_modules() if _adapter_for(module)]


def _put_in(model: nn.Module, path: str, module: nn.Module, adapted: nn.Module) -> nn.Module:
    vars(adapted).update(
        {name: vars(module)[name] for name in HOOK_ATTRIBUTES if vars(module)[name]}
    )
    # Rules and reports go on knowing it by the user's class.
    attach_state(adapted).scope = Scope(path, type(module))
    replace_module(model, module, adapted.eval())
    return adapted if module is model else model


def adapt(
    model: nn.Module, example: Example, left_alone: Collection[nn.Module]
) -> tuple[nn.Module, list[str]]:
    """Adapts a working copy in place. Returns it or what has become its root, and the paths."""
    found, covered = {}, {inner for module in left_alone for inner in module.modules()}
    for path, module in model.named_modules():
        if module not in covered and (adapter := _adapter_for(module)):
            found[module] = path, adapter
            covered.update(module.modules())
    ours = (split_attention, FrozenBatchNorm)
    unproven = [module for module, (_, adapter) in found.items() if adapter not in ours]
    calls = _first_calls(model, unproven, example) if unproven else {}
    for module, (path, adapter) in found.items():
        untouched = deep_copy(module) if module in calls else None
        adapted = adapter(module)
        check_type(f"What the adapter of {path!r} returns", adapted, nn.Module, "an nn.Module")
        if untouched is not None:
            _check(path, untouched, adapted.eval(), calls[module])
        model = _put_in(model, path, module, adapted)
    return model, [path for path, _ in found.values()]


def adapt_again(model: nn.Module, paths: list[str]) -> nn.Module:
    """Does to a new float model what `adapt` did to the one that was saved."""
    for path in paths:
        module = model.get_submodule(path)
        adapter = _adapter_for(module)
        if adapter is None:
            raise ConfigError(
                f"{path or 'The model'!r} was quantized through an adapter. Register the same one "
                f"for {type(module).__name__} with fxq.register_adapter before loading."
            )
        model = _put_in(model, path, module, adapter(module))
    return model
