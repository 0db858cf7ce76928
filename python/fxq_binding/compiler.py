"""Compiles the binding against one torch, with nothing but a C++ compiler.

The wheel's build and `python -m fxq_binding` both come here. Torch's own CMake package would
demand a CUDA toolkit beside a CUDA wheel, and fxq links only the CPU libraries.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fxq_binding.torches import Torch

FILE_NAME = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
_IS_MAC = sys.platform == "darwin"
_MOST_JOBS = 8  # a compiler takes up to 1.5 GB, and a container may see cores that it cannot use

# Parsing these again for each op would be most of the build.
_PRECOMPILED = "".join(
    f"#include <{name}>\n" for name in ("ATen/core/Tensor.h", "ATen/Parallel.h", "torch/library.h")
)
# An engine is built only if this torch has its header and exports its functions.
_PROBES = {
    "fbgemm": """#include <fbgemm/Fbgemm.h>
        int main() { return fbgemm::PackAMatrix<uint8_t>::packedBufferSize(); }""",
    "qnnpack": """#include <qnnpack_func.h>
        auto* volatile linear = qnnpack::qnnpackLinearDynamic;
        int main() { return pytorch_qnnp_initialize(); }""",
}


class BuildError(Exception):
    pass


def digest(parts: Iterable[Path | str]) -> str:
    """A short hash of some texts, and of what some files hold."""
    contents = [part.read_bytes() if isinstance(part, Path) else part.encode() for part in parts]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]


def _words(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable) or default)


def _jobs() -> int:
    asked = os.environ.get("MAX_JOBS") or str(min(os.cpu_count() or 1, _MOST_JOBS))
    if not asked.isdecimal() or not int(asked):
        raise BuildError(f"MAX_JOBS must be a number of compilers, not {asked!r}.")
    return int(asked)


@dataclass(frozen=True)
class Build:
    """One binding's build. Objects stay in `work`, and are reused while their inputs hold."""

    torch: Torch
    sources: Path  # csrc
    work: Path
    warnings_as_errors: bool = False

    def link(self, kernels: Path, output: Path) -> None:
        """Writes the binding to `output`, whole or not at all."""
        self._check_tools()
        self.work.mkdir(parents=True, exist_ok=True)
        objects = self._objects()
        draft = output.with_suffix(".draft")
        draft.parent.mkdir(parents=True, exist_ok=True)
        kind = ["-bundle", "-Wl,-undefined,dynamic_lookup"] if _IS_MAC else ["-shared"]
        libraries = self._libraries("torch_python")
        self._run(*kind, *_words("CXXFLAGS"), *objects, kernels, *libraries, "-o", draft)
        draft.replace(output)

    def _check_tools(self) -> None:
        if not shutil.which(compiler := _words("CXX", "c++")[0]):
            raise BuildError(
                f"There is no C++ compiler named {compiler!r}. Install GCC 12 or newer, or "
                "Xcode's command line tools on macOS, or set CXX to one."
            )
        if not Path(folder := sysconfig.get_path("include"), "Python.h").exists():
            raise BuildError(
                f"Python.h is not in {folder}. Install this Python's headers: on Debian or "
                f"Ubuntu, the package python{sysconfig.get_python_version()}-dev."
            )
        if not (self.torch.folder / "include/torch/library.h").exists():
            raise BuildError(
                f"The torch in {self.torch.folder} came without its C++ headers. Install them, "
                "or install torch from its wheel."
            )

    @cached_property
    def _flags(self) -> list[str]:
        return [
            *("-std=gnu++20", "-O3", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"),
            *("-Wall", "-Wextra"),
            "-ffp-contract=off",  # a fused multiply-add rounds once where definitions round twice
            *["-Xpreprocessor"] * _IS_MAC,
            "-fopenmp",  # without it, at::parallel_for is silently serial
            *_words("CXXFLAGS"),
        ]

    @cached_property
    def _folders(self) -> list[str]:
        # pybind11 is the copy among torch's headers, which libtorch_python was built with.
        ours, theirs = self.sources, self.torch.folder / "include"
        return [
            *(f"-I{ours}", f"-I{ours / 'engines/missing_headers'}", f"-isystem{theirs}"),
            *(f"-ffile-prefix-map={ours}=csrc", f"-ffile-prefix-map={theirs}=torch/include"),
        ]

    def _libraries(self, *others: str) -> list[str]:
        """Libraries that `import torch` has loaded, so the binding needs no path to them.

        The process must keep one OpenMP. On Linux its symbols resolve through libtorch_cpu. On
        macOS they would resolve to whichever copy was loaded first, so torch's is named. Its
        install name is a path that does not exist, which the loader matches with the loaded copy.
        """
        folder = self.torch.folder / "lib"
        openmp = ["omp"] * (folder / "libomp.dylib").exists()
        names = ("c10", "torch_cpu", *others, *openmp)
        return [f"-L{folder}", *(f"-l{name}" for name in names), *_words("LDFLAGS")]

    def _run(self, *arguments: object, text: str | None = None) -> str:
        command = [*_words("CXX", "c++"), *map(str, arguments)]
        ended = subprocess.run(command, input=text, capture_output=True, errors="replace")
        if ended.returncode:
            raise BuildError(f"{shlex.join(command)}\n{ended.stderr[:4000]}")
        return ended.stdout

    def _has_engine(self, name: str) -> bool:
        if name == "fbgemm" and platform.machine() != "x86_64":
            return False
        source = ["-std=gnu++20", *_words("CXXFLAGS"), *self._folders, "-x", "c++", "-"]
        lenient = [] if _IS_MAC else ["-Wl,--allow-shlib-undefined"]
        try:
            program = self.work / "probe"
            self._run(*source, *self._libraries(), *lenient, "-o", program, text=_PROBES[name])
        except BuildError:
            print(f"Found no {name} in this torch. fxq's own kernels will serve.", file=sys.stderr)
            return False
        return True

    def _objects(self) -> list[Path]:
        engines = {name: self._has_engine(name) for name in _PROBES}
        flags = [*self._flags, *(f"-DFXQ_HAS_{e.upper()}={int(on)}" for e, on in engines.items())]
        unbuilt = {f"{name}_gemm.cpp" for name, on in engines.items() if not on}
        shared = digest([self._run("--version"), *flags, self.torch.commit])
        objects = {
            source: self._object_of(source, shared)
            for folder in ("python", "ops", "engines")  # the slowest first
            for source in sorted(self.sources.glob(f"{folder}/*.cpp"))
            if source.name not in unbuilt
        }
        if missing := {source: path for source, path in objects.items() if not path.exists()}:
            self._compile(missing, [*flags, *self._folders, *["-Werror"] * self.warnings_as_errors])
        return list(objects.values())

    def _object_of(self, source: Path, shared: str) -> Path:
        # Only one folder sees Python, so the wheels for several Pythons share most objects.
        is_pythons = source.parent.name == "python"
        folder = sysconfig.get_config_var("SOABI") if is_pythons else source.parent.name
        key = digest([shared, *sorted(self._with_headers(source))])
        return self.work / folder / f"{source.stem}.{key}.o"

    def _with_headers(self, file: Path) -> set[Path]:
        """fxq's own headers are those in quotes, and are named from the top of csrc."""
        names = re.findall(r'^#include "(.+)"', file.read_text("utf-8"), re.MULTILINE)
        return {file}.union(*(self._with_headers(self.sources / name) for name in names))

    def _compile(self, objects: dict[Path, Path], flags: list[str]) -> None:
        header, precompiled = self.work / "common.h", self.work / "common.h.gch"

        def compile_one(source: Path, path: Path) -> None:
            path.parent.mkdir(exist_ok=True)
            for outdated in path.parent.glob(f"{source.stem}.*"):
                outdated.unlink()
            python, draft = f"-isystem{sysconfig.get_path('include')}", path.with_suffix(".draft")
            self._run(*flags, python, "-include", header, "-c", source, "-o", draft)
            draft.replace(path)

        pool = ThreadPoolExecutor(_jobs())
        try:
            header.write_text(_PRECOMPILED)
            self._run(*flags, "-x", "c++-header", header, "-o", precompiled)
            list(pool.map(compile_one, objects, objects.values()))
        finally:
            pool.shutdown(cancel_futures=True)
            precompiled.unlink(missing_ok=True)  # it takes hundreds of MB
