"""Upgrades the modules and graphs of the first release, from pickles and from format 1."""

from typing import Any

from torch import fx, nn

from fxq._torch import buffers_of
from fxq.errors import InputError
from fxq.io.migrations.state_dicts import upgrade_buffers

_ENTRY = {"subject": "An input", "falls_back": True}
# By class name, with the values that keep an old module as it was.
ADDED_OPTIONS: dict[str, dict[str, object]] = {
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


def upgrade_module(module: nn.Module) -> None:
    kind = type(module).__name__
    for name, value in ADDED_OPTIONS.get(kind, {}).items():
        vars(module).setdefault(name, value)
    if kind in _ADDED_BUFFERS:
        upgrade_buffers(buffers_of(module))
        buffers_of(module).setdefault(_ADDED_BUFFERS[kind], None)


def default_format(layer: nn.Module) -> str:
    """The format of a weight-only layer that names none."""
    return "int4" if layer.is_packed else "int8"


def upgrade_graph(graph: fx.Graph) -> fx.Graph:
    """Removes the `x_grid` argument, by which a FittedQuantize passed qparams to its layers."""
    layers = [node for node in graph.find_nodes(op="call_module") if "x_grid" in node.kwargs]
    all_qparams: Any = (node.kwargs["x_grid"] for node in layers)
    for pair in {qparams.args[0] for qparams in all_qparams}:
        for item in list(pair.users):
            item.replace_all_uses_with(pair)
            graph.erase_node(item)
    for node in layers:
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "x_grid"}
    return graph


def warn_of_bypass(where: str, *_: object) -> None:
    """A pre-hook in the first release's training models, whose layers cannot run by themselves."""
    raise InputError(
        f"Python called {where} past the graph that simulates it. This model was pickled by fxq "
        "0.1: prepare the float model again, and load this one's state_dict into that."
    )
