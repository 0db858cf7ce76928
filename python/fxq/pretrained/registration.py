"""Registers fxq's quantizer when transformers imports its own, which takes seconds."""

import contextlib
import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers.auto"


def _register() -> None:
    with contextlib.suppress(ImportError):  # a transformers that takes none has to go on working
        importlib.import_module("fxq.pretrained.quantizer")


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, *args, **kwargs) for f in others)), None)
        if spec is not None:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register()


def register_with_transformers() -> None:
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())
