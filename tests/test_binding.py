"""Choosing and building a binding. `scripts/try_install.py` does the same with a real compiler."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from fxq.ops.native import BINDING_FILE
from fxq_binding import loader
from fxq_binding.compiler import Build, BuildError
from fxq_binding.torches import Torch, minors_in

COMMAND = f"{sys.executable} -m fxq_binding"
# It notes each call, and links by copying the binding that the tests run on.
COMPILER = """#!/bin/sh
echo "$*" >> "$0.log"
for last; do :; done
case "$*" in
  --version) ;;
  *-ltorch_python*) cp "{binding}" "$last" ;;
  *) : > "$last" ;;
esac
"""


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    (path := tmp_path / "c++").write_text(COMPILER.format(binding=BINDING_FILE))
    path.chmod(0o755)
    (log := tmp_path / "c++.log").touch()
    monkeypatch.setenv("CXX", str(path))
    return log


@pytest.fixture
def package(tmp_path, monkeypatch):
    """An installed wheel that has a binding for another torch alone."""
    folder = tmp_path / "package"
    other = folder / loader.shipped_name(Torch(folder, "2.1.0", ""))
    for file in (folder / "csrc/ops/op.cpp", folder / loader.KERNELS, other):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    monkeypatch.setenv("FXQ_CACHE", str(tmp_path / "a cache"))
    return folder


def start(package, code):
    setup = f"import fxq_binding, runpy; fxq_binding.__path__.insert(0, {str(package)!r})"
    command = [sys.executable, "-c", f"{setup}\n{code}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def printed(package, code="import fxq; print(fxq.engines())"):
    return start(package, code).communicate()[0]


def links(log):
    return log.read_text().count("-ltorch_python")


def test_no_installer_has_a_reason_to_change_torch():
    assert [need for need in metadata.requires("fxq") if need.startswith("torch")][:1] == ["torch"]


def test_releases_share_a_binding_and_other_builds_do_not():
    def abi(version, commit="a"):
        return Torch(Path(), version, commit).abi

    assert abi("2.14.0") == abi("2.14.1+cu130", "b") == abi("2.14.1+cpu") != abi("2.1.4")
    for version in ("2.14.0a0+git1234", "2.14.0.dev20260601+cpu"):
        assert len({abi(version), abi(version, "b"), abi("2.14.0")}) == 3


@pytest.mark.parametrize(("version", "is_old"), [("2.9.1", True), ("2.99.0", False)])
def test_only_an_old_torch_is_told_to_upgrade(version, is_old, package, monkeypatch):
    monkeypatch.setattr("fxq_binding.__path__", [str(package)])
    with pytest.raises(ImportError, match="-m fxq_binding") as raised:
        loader.existing(Torch(package, version, ""))
    assert ("upgrade torch" in str(raised.value)) == is_old


def test_lists_of_versions():
    assert minors_in("2.12.1, 2.9 oldest") == ["2.12", "2.9", "2.11"]
    with pytest.raises(ValueError, match="'latest' is not a version"):
        minors_in("latest")


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
def test_the_error_names_a_command_after_which_it_imports(is_broken, package, compiler):
    if is_broken:
        (shipped := package / loader.shipped_name(Torch.running())).parent.mkdir()
        shipped.write_text("no library")
    error = printed(package)
    cause = "does not load beside torch {} (" if is_broken else "for torch {}, only for 2.1."
    assert cause.format(torch.__version__) in error and error.split("\n")[-3].strip() == COMMAND
    assert not compiler.read_text()
    for _ in range(2):
        assert "is ready" in printed(package, "runpy.run_module('fxq_binding', None, '__main__')")
    assert "native" in printed(package) and links(compiler) == 1
    # Another release of fxq must not load it.
    (package / "csrc/ops/op.cpp").write_text("// changed")
    assert COMMAND in printed(package)


@pytest.mark.slow
def test_an_install_from_source_builds_once_for_all_ranks(package, compiler):
    (package / loader.FROM_SOURCE).touch()
    ranks = [start(package, "import fxq; print(fxq.engines())") for _ in range(3)]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert all("native" in output for output in outputs) and links(compiler) == 1
    assert sum("Building fxq for torch" in output for output in outputs) == 1


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("CXX", "absent++", "no C.. compiler named 'absent..'. Install GCC"),
        ("FXQ_CACHE", os.devnull, "Set FXQ_CACHE to a folder"),
        ("MAX_JOBS", "many", "MAX_JOBS must be a number"),
    ],
)
def test_a_build_that_cannot_run_says_why(variable, value, advice, package, compiler, monkeypatch):
    monkeypatch.setattr("fxq_binding.__path__", [str(package)])
    monkeypatch.setenv(variable, value)
    with pytest.raises(BuildError, match=advice):
        loader.build(Torch.running())


def test_only_what_a_change_reaches_is_compiled_again(package, compiler, tmp_path):
    sources = package / "csrc"
    (sources / "ops/other.cpp").write_text('#include "ops/outer.h"')
    (sources / "ops/outer.h").write_text('#include <vector>\n#include "ops/op.h"')
    (sources / "ops/op.h").touch()

    def compiled():
        compiler.write_text("")
        build = Build(Torch.running(), sources, tmp_path / "work")
        build.link(package / loader.KERNELS, tmp_path / "binding.so")
        return {Path(word).name for word in compiler.read_text().split() if word.endswith(".cpp")}

    assert compiled() == {"op.cpp", "other.cpp"} and not compiled()
    (sources / "ops/op.cpp").write_text("// changed")
    assert compiled() == {"op.cpp"}
    (sources / "ops/op.h").write_text("// changed")
    assert compiled() == {"other.cpp"}
    assert len(list(tmp_path.glob("work/*/*.o"))) == 2
