"""Chooses the binding for the running torch: the wheel's own, or one built into the cache."""

import fcntl
import importlib.util
import os
import platform
import shlex
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import fxq_binding
from fxq_binding.compiler import FILE_NAME, Build, BuildError, digest
from fxq_binding.torches import KNOWN, Torch

KERNELS = "libfxq_kernels.a"
# A file in a package that was installed from source. Installers often hide the environment's
# torch from the build, or reuse a build beside another torch, so the first import may finish it.
FROM_SOURCE = "from_source"


def shipped_name(torch: Torch) -> Path:
    return Path(f"torch{torch.abi}", FILE_NAME)


def _package() -> Path:
    """The folder that holds what was built, which in an editable install is not this file's."""
    for folder in map(Path, fxq_binding.__path__):
        if (folder / KERNELS).exists():
            return folder
    raise ImportError("fxq's kernels have not been built. In its checkout, run: pip install .")


def _shipped(torch: Torch) -> Path:
    return _package() / shipped_name(torch)


def _cached(torch: Torch) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    cache = Path(os.environ.get("FXQ_CACHE") or caches / "fxq").expanduser().absolute()
    sources = sorted(path for path in (_package() / "csrc").rglob("*") if path.is_file())
    # Machines with different systems may share a home folder.
    key = digest([torch.commit, *platform.libc_ver(), _package() / KERNELS, *sources])
    return cache / f"torch{torch.version}-{key}" / FILE_NAME


def build(torch: Torch, again: bool = False) -> Path:
    """Builds a binding into the cache, unless it is there."""
    path = _cached(torch)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = (path.parent / "lock").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)  # the ranks of a job all come here at once
    except OSError as error:
        raise BuildError(f"{error}. Set FXQ_CACHE to a folder that you can write to.") from None
    with lock, tempfile.TemporaryDirectory() as work:
        if again or not path.exists():
            notice = f"Building fxq for torch {torch.version}, once. It takes a few minutes."
            print(notice, file=sys.stderr, flush=True)
            Build(torch, _package() / "csrc", Path(work)).link(_package() / KERNELS, path)
    return path


def _opened(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("fxq._C", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def existing(torch: Torch) -> ModuleType:
    """Loads a binding that is built already, or raises `ImportError` with the way to get one."""
    held = [path.parent.name.removeprefix("torch") for path in _package().glob(f"*/{FILE_NAME}")]
    others = f", only for {', '.join(sorted(held))}" if held else ""
    problem = f"This fxq has no binding for torch {torch.version}{others}"
    for locate in (_shipped, _cached):
        if os.path.exists(path := locate(torch)):  # which is false in a forbidden folder too
            try:
                return _opened(path)
            except ImportError as error:  # another maker's torch may lack a symbol of the wheels'
                problem = f"fxq's binding does not load beside torch {torch.version} ({error})"
    if torch.is_too_old:
        problem += f". It is tested with torch {KNOWN[0]} and newer, so upgrade torch if you can"
    command = shlex.join([sys.executable, "-m", "fxq_binding"])
    raise ImportError(f"{problem}. To build one, with a C++ compiler, run:\n\n    {command}\n")


def load() -> ModuleType:
    """Loads the running torch's binding. An install from source builds it if it has to."""
    torch = Torch.running()
    try:
        return existing(torch)
    except ImportError as lack:
        if torch.is_too_old or not (_package() / FROM_SOURCE).exists():
            raise
        try:
            build(torch)
        except BuildError as error:
            raise ImportError(f"{error}\n\n{lack}") from None
    return existing(torch)
