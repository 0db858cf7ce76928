"""Takes the `state_dict` of a model that the first release had traced whole.

That had each int8 layer in place of the float one, the rest of fxq's modules in one `_fxq` at the
root, and nothing that its graph did not use.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import StateDict
from fxq.ir.outline import Outline
from fxq.paths import LAYER_MARK, PRIVATE, fetch, join
from fxq.runtime.graph_module import has_weight, installed_graph, used_paths
from fxq.runtime.state import state_of


def _under(state: StateDict, path: str) -> StateDict:
    return {
        key[len(path) + 1 :]: value for key, value in state.items() if key.startswith(f"{path}.")
    }


def _name_in(model: nn.Module, path: str) -> str:
    return path.rpartition(".")[2].removesuffix(LAYER_MARK * has_weight(fetch(model, path)))


def _old_place(
    state: StateDict, own: StateDict, path: str, outline: Outline, names: dict[str, str]
) -> str | None:
    name = names[path]
    # A shared layer's second call kept its name, after that of the folded layer before it.
    for old in (name, *{f"{name}_1"} - {*names.values()}):
        if _under(state, place := join(PRIVATE, old)):
            return place
    place = outline.replaced.get(path, PRIVATE)
    if path in outline.norms and join(outline.norms[path], "running_mean") not in state:
        return place
    keys = _under(state, place).keys() & _under(own, path).keys()
    return place if keys - {"weight", "bias"} else None


def _weight(folded: StateDict) -> Tensor:
    if "weight" in folded:
        return folded["weight"].flatten(1)
    scale = folded["weight_scale"] / folded.get("output_gain", 1)
    return folded["weight_int8"].flatten(1) * scale.unsqueeze(1)


def _gain_over_first(state: StateDict, folded: StateDict, path: str, outline: Outline) -> Tensor:
    """A layer that is called before several norms has the weight of the first fold."""
    first = next(
        at for at in outline.norms if outline.replaced.get(at) == outline.replaced.get(path)
    )
    if first == path or "gain" in folded:
        return torch.ones_like(folded.get("shift", folded.get("bias", torch.ones(()))))
    own, base = _weight(folded), _weight(_under(state, first))
    return ((own * base).sum(1) / base.square().sum(1)).nan_to_num(0)


def _unfold(state: StateDict, own: StateDict, model: Any, path: str, outline: Outline) -> None:
    """Makes up a norm and a layer that do together what the folded one does, for Python to run."""
    folded, norm, layer = _under(state, path), outline.norms[path], outline.replaced.get(path)
    if (shift := folded.get("shift", folded.get("bias"))) is None:
        return
    shift, ones = shift / folded.get("output_gain", 1), torch.ones_like(shift)
    gain, eps = (
        folded.get("gain", _gain_over_first(state, folded, path, outline)),
        getattr(model.get_submodule(norm), "eps", 1e-5),
    )
    made = {"running_mean": 0 * ones, "running_var": ones - eps, "weight": gain, "bias": shift}
    if join(norm, "weight") not in own:
        made |= {"running_mean": -shift / gain, "running_var": gain**-2 - eps}
    found = {join(norm, name): value for name, value in made.items()}
    if layer is not None:
        found |= {join(layer, "bias"): 0 * ones, join(path, "fold_gain"): ones}
        found |= {join(layer, "weight"): folded["weight"]} if "weight" in folded else {}
    state.update({key: value for key, value in found.items() if key in own and key not in state})


def unflatten(model: nn.Module, given: StateDict, prefix: str) -> None:
    view = installed_graph(model)
    if view is None or state_of(view).rooms is None or (outline := state_of(view).outline) is None:
        return
    state = {key[len(prefix) :]: value for key, value in given.items() if key.startswith(prefix)}
    own, used = model.state_dict(), used_paths(view.graph)
    if state.keys() >= own.keys():
        return
    found = (re.match(rf"(.*\.)?{PRIVATE}\.[^.]+", path) for path in used)
    ours = list(dict.fromkeys(match[0] for match in found if match))
    names, moved = {path: _name_in(model, path) for path in ours}, []
    for path in (path for path in ours if not _under(state, path)):
        if place := _old_place(state, own, path, outline, names):
            mine = (key for key in _under(state, place) if not key.startswith(f"{PRIVATE}."))
            state.update({f"{path}.{key}": state.pop(f"{place}.{key}") for key in mine})
            moved.append(path)
    if not moved:
        return
    for path in (path for path in moved if path in outline.norms):
        _unfold(state, own, model, path, outline)
    starts = (f"{PRIVATE}_", *(f"{path}." for path in used))
    state |= {
        k: v
        for k, v in own.items()
        if k not in state and not f"{k}.".startswith(starts) and k.rpartition(".")[2][:4] != PRIVATE
    }
    for key in [key for key in given if key.startswith(prefix)]:
        del given[key]
    given.update({prefix + key: value for key, value in state.items()})
