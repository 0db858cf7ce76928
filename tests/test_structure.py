"""Rules about the package's source that no linter knows."""

import ast
from pathlib import Path

import fxq

SOURCES = {path: ast.parse(path.read_text()) for path in Path(fxq.__file__).parent.rglob("*.py")}
# Python's own, fxq's extension, and the hooks that torch documents for subclasses to override.
ALLOWED = {"_getframe", "_slotnames", "_replace", "_C", "_apply"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names():
    for path, tree in SOURCES.items():
        for node in ast.walk(tree) if path.name != "_torch.py" else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield node.name
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                yield getattr(node, "id", None) or getattr(node, "attr", None)


def test_only_one_module_touches_torchs_private_names():
    known, found = {*own_names(), *ALLOWED}, []
    for path, tree in SOURCES.items():
        for node in ast.walk(tree) if path.name != "_torch.py" else ():
            names = [node.attr] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            found += [f"{path.name}: {n}" for n in names if is_private(n) and n not in known]
    assert not found
    assert not known & {"_modules", "_buffers", "_parameters", "_forward_hooks"}
