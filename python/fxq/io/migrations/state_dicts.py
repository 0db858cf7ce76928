"""`load_state_dict` pre-hooks that take the first release's keys and shapes."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import add_load_pre_hook, buffers_of, parameters_of
from fxq.io.migrations.flat import unflatten
from fxq.nn.attention import Attention
from fxq.nn.qat import FakeQuantizeWeight
from fxq.nn.quantized.bounds import bounds_for
from fxq.nn.quantized.edges import EntryPoint
from fxq.ops.weights import quantize_weight
from fxq.paths import LAYER_MARK, PRIVATE, join
from fxq.runtime.graph_module import graphs_in, has_weight


def upgrade_buffers(buffers: dict[str, Any], prefix: str = "", *_: object) -> None:
    """A guarded quantize step held calibration's extremes as `seen`."""
    for at in [key.removesuffix("seen") for key in buffers if key.rpartition(".")[2] == "seen"]:
        if at.startswith(prefix) and f"{at}output_grid" in buffers:
            low, high = buffers.pop(f"{at}seen").tolist()
            buffers[f"{at}bounds"] = bounds_for(low, high, buffers[f"{at}output_grid"])


def _writers(model: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
    """Each conv that writes a per-channel value, and the modules that read that."""
    for _, host in graphs_in(model):
        for node in host.graph.find_nodes(op="call_module"):
            writer = host.get_submodule(str(node.target))
            if getattr(buffers_of(writer).get("output_grid"), "ndim", 0) > 1:
                readers = (user for user in node.users if user.op == "call_module")
                yield writer, [host.get_submodule(str(reader.target)) for reader in readers]


def _widen_to_channels(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Widens the per-tensor ranges and qparams that inputs of depthwise convs had."""
    own = model.state_dict(prefix=prefix)
    for key in [key for key in state if key.endswith("_observer.factors") and key not in own]:
        at, factors = key.removesuffix("factors"), state[key].flatten()
        if getattr(own.get(f"{at}min_val"), "shape", None) == factors.shape:  # it was equalized
            for name in ("min_val", "max_val", "skipped"):
                saved = state.pop(f"{at}activation_post_process.{name}")
                state[at + name] = saved if name == "skipped" else saved / factors
            del state[key]

    def is_narrow(key: str) -> bool:
        saved, is_qparams = state.get(key), key.endswith("_grid")
        if not isinstance(saved, Tensor) or saved.shape == own[key].shape:
            return False
        return saved.shape == (4,) if is_qparams else "_observer." in key and saved.numel() == 1

    if not (narrow := list(filter(is_narrow, own))):
        return
    paths = {module: path for path, module in model.named_modules(prefix=prefix[:-1])}
    for writer, readers in _writers(model):
        # A table may have stood between them, so the readers know the qparams, and not the writer.
        names = ("input_grid" if "input_grid" in buffers_of(r) else "output_grid" for r in readers)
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


def _round_idle_weights(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Quantizes the float weights of layers that the example did not call."""
    if not any(key.endswith(("weight_int8", "weight_int4")) for key in state):
        return  # it is a float model's
    for path, layer in model.named_modules(prefix=prefix[:-1]):
        source = prefix + vars(layer).get("source", "")
        is_plain = "weight_int8" in buffers_of(layer) and f"{path}.weight_int8" not in state
        if (
            is_plain
            and source in state
            and state[source].shape == buffers_of(layer)["weight_int8"].shape
        ):
            weight = state.pop(source).float()
            rounded = quantize_weight(weight, weight.flatten(1).abs().amax(1) / 127, 127, True)
            state[f"{path}.weight_int8"], state[f"{path}.weight_scale"] = rounded


def _join_projections(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """In training, attention had a layer of its own for each of query, key and value."""
    for path, module in model.named_modules(prefix=prefix[:-1]):
        for kind in ("weight", "bias") if isinstance(module, Attention) else ():
            keys = {part: join(path, f"{part}_proj.{kind}") for part in "qkv"}
            if f"in_proj_{kind}" not in parameters_of(module) or keys["q"] not in state:
                continue
            parts = {
                join(path, f"{part}_proj_{kind}"): state.pop(key) for part, key in keys.items()
            }
            is_packed = parameters_of(module)[f"in_proj_{kind}"] is not None
            state |= (
                {join(path, f"in_proj_{kind}"): torch.cat([*parts.values()])}
                if is_packed
                else parts
            )


def _add_switches(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Training did not round embeddings, recurrent layers or functional weights."""
    name = "fake_quant_enabled"
    others = (
        value for key, value in state.items() if key.startswith(prefix) and key.endswith(name)
    )
    if (switch := next(others, None)) is not None:
        for path, module in model.named_modules(prefix=prefix[:-1]):
            if isinstance(module, FakeQuantizeWeight) and module.log_ratio is None:
                state.setdefault(join(path, name), switch)


def _mark_layers(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """A layer that fxq added had the very name of the user's."""
    marked = {
        path.removesuffix(LAYER_MARK)
        for path, module in model.named_modules(prefix=prefix[:-1])
        if path.endswith(LAYER_MARK) and has_weight(module)
    }
    for key in [key for key in state if f"{PRIVATE}." in key]:
        if (found := re.match(rf"(.*{PRIVATE}\.[^.]+)(\..*)", key)) and found[1] in marked:
            state[found[1] + LAYER_MARK + found[2]] = state.pop(key)


def upgrade_state_dict(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    _join_projections(model, state, prefix)
    _mark_layers(model, state, prefix)
    unflatten(model, state, prefix)
    _widen_to_channels(model, state, prefix)
    _round_idle_weights(model, state, prefix)
    _add_switches(model, state, prefix)


def accept_old_state_dicts(model: nn.Module) -> nn.Module:
    """Adds the hooks, unless they are there."""
    homes = (m for m in model.modules() if any(isinstance(c, EntryPoint) for c in m.children()))
    add_load_pre_hook(model, partial(upgrade_state_dict, model))
    for home in homes:
        add_load_pre_hook(home, upgrade_buffers)
    return model
