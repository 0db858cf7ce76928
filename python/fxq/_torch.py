"""Every private name of torch that fxq uses, so that a new release can break only this file."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import _symbolic_trace, graph_module
from torch.nn.modules import module as all_modules
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.utils import _python_dispatch, _pytree, checkpoint

# A call of a function that fxq knows nothing about.
Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
StateDict = dict[str, Tensor]

BatchNorm = nn.modules.batchnorm._BatchNorm
Conv = nn.modules.conv._ConvNd
Dropout = nn.modules.dropout._DropoutNd
Operator = torch._ops.OpOverload | torch._ops.OpOverloadPacket

tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
without_autocast = torch._C._DisableAutocast
without_subclasses = torch._C.DisableTorchFunctionSubclass
without_torch_function = torch._C.DisableTorchFunction
wrapper_subclass = Tensor._make_wrapper_subclass
copy_each, zero_each = torch._foreach_copy_, torch._foreach_zero_
grouped_mm, traceable_assert = torch._grouped_mm, torch._assert
forward_from_source = graph_module._forward_from_src
wrapped_functions = _symbolic_trace._wrapped_fns_to_patch  # those marked with `fx.wrap`
next_autograd_number = torch.autograd._get_sequence_nr
backward_number = torch._C._current_graph_task_id  # -1 outside a backward

CALL = "_call_impl"  # the method of `nn.Module` that every call goes through
FAST_CALL = "_compiled_call_impl"  # what a module calls in its place, if it has one
LINE_NUMBERS = ("_lineno_map", "_prologue_start")  # which the compiler asks any GraphModule for
RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
REPLICATE = "_replicate_for_data_parallel"
CHECKPOINTED = "_checkpoint_wrapped_module"  # the child of `checkpoint_wrapper`'s result
GRAD_SWITCH = "_set_grad_enabled"
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
HOOK_ATTRIBUTES = [name for name in vars(nn.Module()) if name.startswith(("_forward", "_backward"))]
GLOBAL_HOOKS = [getattr(all_modules, f"_global{name}") for name in HOOKS]
MEMBERS = ("_modules", "_parameters", "_buffers")
GENERATED = ("_graph", "_code", "_lineno_map", "_prologue_start", "_compiled_call_impl")  # by fx
CHECKPOINT_STEPS = [name for name in vars(checkpoint) if name.startswith("_checkpoint_without_")]
_MODULE_CALL = nn.Module._wrapped_call_impl

# ---- A module's own tables, which may be changed


def children_of(module: nn.Module) -> dict[str, Any]:
    """A scripted module has a stand-in with few of a dict's methods, and gets a copy."""
    table: Any = module._modules
    return table if isinstance(table, dict) else dict(table.items())


parameters_of: Callable[[nn.Module], dict[str, Any]] = lambda module: module._parameters
buffers_of: Callable[[nn.Module], dict[str, Any]] = lambda module: module._buffers
pre_hooks_of: Callable[[nn.Module], dict[int, Function]] = lambda module: module._forward_pre_hooks
hooks_of: Callable[[nn.Module], dict[int, Function]] = lambda module: module._forward_hooks
load_hooks_of: Callable[[nn.Module], dict[int, Function]] = lambda m: m._load_state_dict_post_hooks
load_pre_hooks_of: Callable[[nn.Module], dict[int, Function]] = lambda m: (
    m._load_state_dict_pre_hooks
)
state_hooks_of: Callable[[nn.Module], dict[int, Function]] = lambda module: module._state_dict_hooks
state_pre_hooks_of: Callable[[nn.Module], dict[int, Function]] = lambda m: m._state_dict_pre_hooks
transient_of: Callable[[nn.Module], set[str]] = lambda module: module._non_persistent_buffers_set


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOKS)


def set_members(module: nn.Module, children: object, parameters: object, buffers: object) -> None:
    vars(module).update(_modules=children, _parameters=parameters, _buffers=buffers)


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's wrapper."""
    return getattr(model, "_orig_mod", model)


def add_load_pre_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Adds it once. The public way holds the module weakly, which fails if its dict is moved."""
    known = (
        getattr(wrapped, "hook", None) for wrapped in module._load_state_dict_pre_hooks.values()
    )
    if getattr(hook, "func", hook) not in (getattr(other, "func", other) for other in known):
        module._register_load_state_dict_pre_hook(hook)


def rnn_weight_names(rnn: nn.Module) -> list[str]:
    return vars(rnn)["_flat_weights_names"]


def forget_rnn_weights(rnn: nn.RNNBase) -> None:
    del rnn._flat_weights, rnn._flat_weight_refs


def pruned_name(hook: prune.BasePruningMethod) -> str:
    return hook._tensor_name


# ---- Tensors, nodes and operators

base_of: Callable[[Tensor], Tensor | None] = lambda tensor: tensor._base
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
address_of: Callable[[Tensor], int] = lambda tensor: tensor._cdata
is_erased: Callable[[fx.Node], bool] = lambda node: node._erased
symbol_of: Callable[[Any], Any] = lambda size: size._expr  # before any replacement
schema_of: Callable[[Any], torch.FunctionSchema] = lambda op: op._schema
qualified_name: Callable[[object], str] = lambda op: getattr(op, "_qualified_op_name", "")

OP_HOLDERS = (
    torch._ops._Ops,
    torch._ops._OpNamespace,
    torch._ops.OpOverloadPacket,
    torch._ops.OpOverload,
)
_OP_HOMES = ("VariableFunctions", "nn", "special", "linalg", "fft")
parse_to = torch._C._nn._parse_to
is_operator: Callable[[object], bool] = lambda value: isinstance(value, Operator)


def is_dispatched(op: Any) -> bool:
    """Whether an overload is the dispatcher's, and not one that only TorchScript has."""
    return torch._C._dispatch_has_kernel(op.name())


def aten_name_of(function: Any) -> str | None:
    """The name of the op that a builtin such as `torch.cat` is generated from."""
    name, homes = function.__name__, [getattr(torch._C, f"_{home}") for home in _OP_HOMES]
    is_torchs = any(getattr(home, name, None) is function for home in (torch, *homes))
    return name if is_torchs and name[:2] != "__" and hasattr(torch.ops.aten, name) else None


def has_cpu_products(dtype: torch.dtype) -> bool:
    """Whether matrices of this dtype are multiplied by tuned kernels on this CPU."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if name is None:
        return True
    is_there = torch.backends.mkldnn.is_available()
    return is_there and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def above_functionalization(function: Function, *arguments: object) -> object:
    """Calls a function that uses views, from a kernel that a lazy device's layer has called."""

    def unwrapped(tensor: Tensor) -> Tensor:
        torch._sync(tensor)
        return torch._from_functional_tensor(tensor)

    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
        result = function(*tree_map_only(Tensor, torch._to_functional_tensor, arguments))
        return tree_map_only(Tensor, unwrapped, result)


# ---- Modes, autograd and the compiler

set_grad_enabled = torch._C._set_grad_enabled
HAS_TORCH_FUNCTION = (
    torch._C._has_torch_function,
    torch._C._has_torch_function_unary,
    torch._C._has_torch_function_variadic,
)
STATE_QUERIES = (
    *(torch._C._get_tracing_state, torch._C._is_tracing, torch._C._are_functorch_transforms_active),
    *(torch.is_autocast_enabled, torch.get_autocast_dtype, torch.is_inference_mode_enabled),
    *(torch.get_default_dtype, torch._C._get_cudnn_enabled, torch._C._get_deterministic_algorithms),
)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds


def assume_constant(function: Function) -> None:
    """Does what `torch.compiler.assume_constant_result` does, without importing dynamo."""
    vars(function)["_dynamo_marked_constant"] = True


def _redispatched(function: Any, types: object, args: Args, kwargs: Kwargs) -> object:
    """Runs the body of a function of `torch.nn.functional`, past its own check for overrides."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, None, function.__defaults__)(*args, **kwargs)


redispatch = getattr(torch.overrides, "redispatch_function", _redispatched)  # new in torch 2.13


def is_watched() -> bool:
    """Whether a tracer or a mode is on, which must see each module and op."""
    stacks = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    is_traced = torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active()
    return bool(stacks or is_traced or nn.Module.__call__ is not _MODULE_CALL)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Hides a computation from every tracer."""
    tracing = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with _python_dispatch._disable_current_modes(), without_torch_function():
            yield
    finally:
        torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


def is_in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_in_backward() -> bool:
    """A forward there is a checkpoint's second, in which an op with a switch does not observe."""
    return backward_number() != -1


def running_autograd_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def enter_as_no_grad(context: torch.inference_mode) -> None:
    context._inference_mode_context = torch.no_grad()  # type: ignore[assignment]
    context._inference_mode_context.__enter__()  # its __exit__ leaves this


def keywords_of_export(model: nn.Module) -> list[str] | None:
    """Those of the call, if torch.export is just now making an interpreter for this model."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not fx.Interpreter.__init__.__code__:
        frame = frame.f_back
    caller = frame and frame.f_back
    if not caller or caller.f_globals.get("__name__") != "torch.export._trace":
        return None
    return list(caller.f_locals["kwargs"]) if caller.f_locals.get("mod") is model else None


# ---- DistributedDataParallel and FSDP

active_ddp = DistributedDataParallel._get_active_ddp_module
is_joining: Callable[[DistributedDataParallel], bool] = lambda ddp: ddp._join_config.enable
refresh_buffers = DistributedDataParallel._assign_modules_buffers


def is_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` has been called on it."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def mesh_of(sharded: Any) -> Any:
    """The ranks that a sharded module's data is split among, or None if it has no parameters."""
    state = sharded._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return groups[0] and groups[0].mesh_info.mesh


def fsdp_class(earlier: type, own: type) -> type:
    """The class that `fully_shard` would make of `own`, as it made `earlier`."""
    wrapper, users = earlier.__bases__
    members = {"__deepcopy__": vars(earlier)["__deepcopy__"]}
    return earlier if own is users else type(earlier.__name__, (wrapper, own), members)
