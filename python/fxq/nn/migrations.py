"""Brings the modules, graphs and `state_dict`s that the first release stored up to date."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx, nn

from fxq.nn.bounds import bounds_for
from fxq.ops.weights import quantize_weight

_ENTRY = {"subject": "An input", "falls_back": True}
# By class name, with the values that keep an old module as it was.
ADDED_OPTIONS: dict[str, dict[str, Any]] = {
    "Quantize": _ENTRY,
    "NormQuantize": _ENTRY,
    "Int8Conv": {"falls_back": True},
    "Int8Linear": {"falls_back": True},
    "Int8Lookup": {"formula": ""},
    "Int8Clamp": {"activation": ""},
}
_ADDED_BUFFERS = {
    "Quantize": "bounds",
    "NormQuantize": "bounds",
    "Int8Conv": "residual_bounds",
    "Int8Linear": "residual_bounds",
}
RENAMED_KINDS = dict.fromkeys(("FittedQuantize", "CheckedQuantize"), "Quantize")


def upgrade_buffers(buffers: dict[str, Any], prefix: str = "") -> None:
    """The guarded quantize steps held calibration's extremes as `seen`."""
    if f"{prefix}output_grid" in buffers and f"{prefix}seen" in buffers:
        low, high = buffers.pop(f"{prefix}seen").tolist()
        buffers[f"{prefix}bounds"] = bounds_for(low, high, buffers[f"{prefix}output_grid"])


def upgrade_module(module: nn.Module) -> None:
    kind = type(module).__name__
    for name, value in ADDED_OPTIONS.get(kind, {}).items():
        vars(module).setdefault(name, value)
    if kind in _ADDED_BUFFERS:
        upgrade_buffers(module._buffers)
        module._buffers.setdefault(_ADDED_BUFFERS[kind], None)


def upgrade_graph(graph: fx.Graph) -> fx.Graph:
    """A FittedQuantize gave its layers a grid beside the codes, as their `x_grid`."""
    layers = [node for node in graph.find_nodes(op="call_module") if "x_grid" in node.kwargs]
    grids: Any = (node.kwargs["x_grid"] for node in layers)
    for pair in {grid.args[0] for grid in grids}:
        for item in list(pair.users):
            item.replace_all_uses_with(pair)
            graph.erase_node(item)
    for node in layers:
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "x_grid"}
    return graph


def _writers(model: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
    """Each conv that writes a per-channel value, and the modules that read that."""
    for host in model.modules():
        graph = getattr(vars(host).get("forward", host), "_graph", None)
        for node in graph.find_nodes(op="call_module") if isinstance(graph, fx.Graph) else ():
            writer = host.get_submodule(str(node.target))
            if getattr(writer._buffers.get("output_grid"), "ndim", 0) > 1:
                readers = (user for user in node.users if user.op == "call_module")
                yield writer, [host.get_submodule(str(reader.target)) for reader in readers]


def widen_to_channels(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook. Inputs of depthwise convs had one range for all channels."""
    own = model.state_dict(prefix=prefix)
    for key in [key for key in state if key.endswith("_observer.factors") and key not in own]:
        at, factors = key.removesuffix("factors"), state[key].flatten()
        if getattr(own.get(f"{at}min_val"), "shape", None) == factors.shape:  # it was equalized
            for name in ("min_val", "max_val", "skipped"):
                saved = state.pop(f"{at}activation_post_process.{name}")
                state[at + name] = saved if name == "skipped" else saved / factors
            del state[key]

    def is_narrow(key: str) -> bool:
        saved, is_grid = state.get(key), key.endswith("_grid")
        if not isinstance(saved, Tensor) or saved.shape == own[key].shape:
            return False
        return saved.shape == (4,) if is_grid else "_observer." in key and saved.numel() == 1

    if not (narrow := list(filter(is_narrow, own))):
        return
    paths = {module: path for path, module in model.named_modules(prefix=prefix[:-1])}
    for writer, readers in _writers(model):
        # A table may have stood between them, so the readers know the grid and the writer does not.
        names = ("input_grid" if "input_grid" in r._buffers else "output_grid" for r in readers)
        keys = [f"{paths[reader]}.{name}" for reader, name in zip(readers, names, strict=True)]
        if source := next((key for key in keys if key in narrow), None):
            keys.append(f"{paths[writer]}.output_grid")
            state.update(dict.fromkeys(keys, state[source]))
            narrow += [key for key in keys if key not in narrow]
    for key in narrow:
        shape = own[key].shape
        state[key] = state[key].reshape(-1, *[1] * (len(shape) - 1)).expand(shape)
    # Gates, and the values before such a conv's activation, are no longer rounded.
    for key in state.keys() - own.keys():
        if key.startswith(prefix) and ("_observer." in key or key.endswith((".table", "_grid"))):
            del state[key]


def round_idle_weights(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook. Layers that the example did not call stayed in float."""
    for path, layer in model.named_modules(prefix=prefix[:-1]):
        source = prefix + vars(layer).get("source", "")
        is_plain = "weight_int8" in layer._buffers and f"{path}.weight_int8" not in state
        if (
            is_plain
            and source in state
            and state[source].shape == layer._buffers["weight_int8"].shape
        ):
            weight = state.pop(source).float()
            rounded = quantize_weight(weight, weight.flatten(1).abs().amax(1) / 127, 127, True)
            state[f"{path}.weight_int8"], state[f"{path}.weight_scale"] = rounded
