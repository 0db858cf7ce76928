"""The private copy of the user's model that fxq works on."""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import (
    Dropout,
    buffers_of,
    hooks_of,
    parameters_of,
    pre_hooks_of,
    tree_leaves,
    uncompiled,
)
from fxq.capture.computed_weights import bake_parametrizations, bake_weight_hooks
from fxq.errors import CaptureError
from fxq.nn.encoder import stop_nesting
from fxq.runtime.graph_module import graphs_in, installed_graph
from fxq.runtime.state import find_model_plan, state_of
from fxq.tracking.snapshot import Snapshot


def check_is_eager(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise CaptureError(f"The model must be an eager nn.Module, not {type(model).__name__}.")
    for path, module in model.named_modules():
        where = repr(path) if path else "The model"
        if uncompiled(module) is not module:
            raise CaptureError(f"{where} is compiled. Quantize first, and compile the result.")
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise CaptureError(f"{where} has lazy parameters. Run the model once first.")


def check_model(model: nn.Module) -> None:
    check_is_eager(model)
    if find_model_plan(model) or any(state_of(g).plan for _, g in graphs_in(model)):
        raise CaptureError("This model is already prepared or converted. Pass the float model.")


def _tensors_of(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        holders = [module, *filter(None, [installed_graph(module)])]
        values = [{**parameters_of(m), **buffers_of(m), **vars(m)} for m in holders]
        yield from (v for v in tree_leaves(values) if isinstance(v, Tensor))


def check_is_whole(tensor: Tensor) -> None:
    if tensor.is_meta or hasattr(tensor, "device_mesh"):
        raise CaptureError(
            "The model has meta or sharded tensors. Prepare a whole copy of the float model, load "
            "the full state_dict into it, and convert that."
        )


def move_to_cpu(model: nn.Module) -> nn.Module:
    """Moves a model to the CPU, with the tensors that are plain attributes too."""
    for tensor in _tensors_of(model):
        check_is_whole(tensor)
    for module in model.cpu().modules():
        for holder in (module, *filter(None, [installed_graph(module)])):
            vars(holder).update(
                {k: v.cpu() for k, v in vars(holder).items() if isinstance(v, Tensor)}
            )
    return model


def _on_cpu(tensor: Tensor) -> Tensor:
    check_is_whole(tensor)
    copied = tensor.detach().to("cpu", copy=True)
    return (
        nn.Parameter(copied, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copied
    )


def hollow_copy(model: nn.Module) -> nn.Module:
    """A copy whose parameters and buffers are on the meta device."""
    memo: dict[int, Any] = {id(b): b.detach().to("meta") for b in model.buffers()}
    for parameter in model.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.detach().to("meta"), False)
    return deep_copy(model, known=memo)


def sharing_copy(model: nn.Module) -> nn.Module:
    """A copy that has the model's own parameters."""
    return deep_copy(model, known={id(parameter): parameter for parameter in model.parameters()})


def cpu_copy(model: nn.Module) -> nn.Module:
    """A copy on the CPU, which has the model's own parameters if they are there."""
    shared = {id(parameter): parameter for parameter in model.parameters() if parameter.is_cpu}
    return deep_copy(model, to_cpu=True, known=shared)


def deep_copy(
    model: nn.Module, to_cpu: bool = False, known: dict[int, Any] | None = None
) -> nn.Module:
    """Deep-copies a model. With `to_cpu`, its tensors take no more room on their device.

    `known` has, by their ids, what to put in place of some tensors.
    """
    memo = dict(known or {})
    for tensor in {id(t): t for t in _tensors_of(model) if id(t) not in memo}.values():
        if to_cpu and (not tensor.is_cpu or hasattr(tensor, "device_mesh")):
            memo[id(tensor)] = _on_cpu(tensor)
        elif not tensor.is_leaf:
            # deepcopy rejects these, such as the weight that the old weight_norm leaves behind.
            memo[id(tensor)] = tensor.detach().clone()
    try:
        result = copy.deepcopy(model, memo)
    except Exception as error:
        raise CaptureError(
            f"fxq works on a copy of the model, but copy.deepcopy failed: {error}. Remove the "
            "attribute that cannot be copied, or give the model a __deepcopy__ method."
        ) from error
    for scripted in (m for m in model.modules() if isinstance(m, torch.jit.ScriptModule)):
        # Its copy has plain clones, whose gradients would be lost or go to the original.
        if (twin := memo.get(id(scripted))) is not None:
            for own, clone in zip(scripted.parameters(), twin.parameters(), strict=True):
                clone.detach_().requires_grad_(own.requires_grad)
    for module in result.modules():
        tables: list[Any] = [vars(module), hooks_of(module), pre_hooks_of(module)]
        for table in tables:
            closures = [
                (key, f)
                for key, f in table.items()
                if isinstance(f, FunctionType) and f.__closure__
            ]
            table.update({key: _rebound(function, memo) for key, function in closures})
    return result


def _rebound(function: FunctionType, copies: dict[int, object]) -> FunctionType:
    """Points a closure at the model's copy. `deepcopy` would leave it on the original."""
    cells = list(function.__closure__ or ())
    for i, cell in enumerate(cells):
        with contextlib.suppress(ValueError, KeyError):  # the cell is empty, or is not the model's
            cells[i] = CellType(copies[id(cell.cell_contents)])
    if all(map(operator.is_, cells, function.__closure__ or ())):
        return function
    parts = (function.__code__, function.__globals__, function.__name__, function.__defaults__)
    result = FunctionType(*parts, tuple(cells))
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(vars(function))
    return result


def kept_on(model: nn.Module) -> list[nn.Module]:
    """The dropout that is in train mode in a module that is not, as for Monte Carlo sampling."""
    children = (c for parent in model.modules() if not parent.training for c in parent.children())
    return [child for child in children if isinstance(child, Dropout) and child.training]


def set_eval(model: nn.Module) -> None:
    dropouts = kept_on(model)
    model.eval()
    for dropout in dropouts:
        dropout.training = True


def _close_fast_paths(module: nn.Module) -> None:
    """Turns off torch's fused transformer paths, which read weights without calling layers."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
        stop_nesting(module)


def make_ready(model: nn.Module, trainable: bool = False) -> nn.Module:
    """Changes `model` into one that computes the same in eval mode, in ways that fxq can see."""
    vars(model).pop("__prepare_scriptable__", None)  # that of an earlier fuse_fx
    set_eval(model)
    for module in list(model.modules()):
        if not trainable:
            bake_parametrizations(module)
            bake_weight_hooks(module)
        _close_fast_paths(module)
    return model


def working_copy(model: nn.Module) -> nn.Module:
    check_model(model)
    return make_ready(deep_copy(model))


@contextlib.contextmanager
def restored_on_failure(model: nn.Module) -> Iterator[Callable[[], None]]:
    """Undoes changes to a model's structure, but not to its weights, if the block raises.

    It gives a function that restores the model at any time, and keeps its weights alive.
    """
    snapshot = Snapshot(model.modules())
    classes = {module: type(module) for module in model.modules()}

    def restore() -> None:
        snapshot.restore()
        for module, cls in classes.items():
            object.__setattr__(module, "__class__", cls)

    try:
        yield restore
    except BaseException:
        restore()
        raise
