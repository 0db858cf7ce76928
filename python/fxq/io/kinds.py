"""Writes and rebuilds the modules that a file names: those that are `@saved`, and stock ones."""

import torch
from torch import nn

from fxq.errors import FileError
from fxq.formats.base import FORMATS
from fxq.io.migrations.modules import ADDED_OPTIONS, RENAMED_KINDS, default_format
from fxq.io.values import Entry, decode, encode, require
from fxq.nn.quantized.base import Int8Module
from fxq.nn.quantized.layers import Int8Layer
from fxq.nn.quantized.recurrent import Direction
from fxq.nn.quantized.weight_only import WeightOnly
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.nn.saved import SAVED

# fxq adds modules of these classes, such as a conv with a norm folded in that stayed in float.
STOCK: dict[str, type[nn.Module]] = {
    cls.__name__: cls
    for cls in (
        *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ModuleList),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    )
}


def is_own(module: nn.Module) -> bool:
    return type(module) in SAVED


def options_of(module: nn.Module) -> Entry:
    options = {name: encode(getattr(module, name)) for name in SAVED[type(module)]}
    if isinstance(module, WeightOnly) and module.format != default_format(module):
        options["format"] = module.format
    return options


def empty(cls: type[nn.Module]) -> nn.Module:
    """An instance that has none of what its constructor would give it."""
    module = cls.__new__(cls)
    nn.Module.__init__(module)
    return module


def build(kind: str, options: Entry, engine: str, debug: bool) -> nn.Module:
    """The module, as yet without its buffers and children."""
    kind = RENAMED_KINDS.get(kind, kind)
    options = {**ADDED_OPTIONS.get(kind, {}), **options}
    format = options.pop("format", None)
    classes = {cls.__name__: cls for cls in SAVED}
    require(kind in classes, f"{kind!r:.60} is not a kind of module")
    module, names = empty(classes[kind]), SAVED[classes[kind]]
    require(options.keys() == set(names), f"a {kind} has the wrong options")
    vars(module).update({name: decode(options[name]) for name in names})
    if isinstance(module, Int8Module | Direction):
        vars(module)["debug"] = debug
    if isinstance(module, Int8Layer | Direction):
        vars(module)["engine"] = engine
    if isinstance(module, WeightOnly):
        if (format := format or default_format(module)) not in FORMATS:
            raise FileError(f"The file has weights in the format {format!r:.40}. Upgrade fxq.")
        module.set_format(format)
    if isinstance(module, Direction):
        module.hr = None
    if isinstance(module, WeightedLayer):
        module.like_float = nn.Parameter(torch.empty(0, dtype=module.weight_dtype), False)
    return module
