"""Chooses the torches that a wheel gets a binding for, and builds those. CMake runs this.

FXQ_TORCH is `all`, or minor versions such as `2.11,2.16`, which are downloaded. Without it the
build is an install from source, for the torch of the environment that it is installed into.
FXQ_BUILD_CACHE names a folder in which several builds share downloads and objects.
"""

import argparse
import fcntl
import os
import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "python"))

from fxq_binding import loader  # noqa: E402
from fxq_binding.compiler import Build, BuildError  # noqa: E402
from fxq_binding.torches import Torch, minors_in  # noqa: E402


def asked_for() -> list[str]:
    try:
        return minors_in(os.environ.get("FXQ_TORCH", ""))
    except ValueError as error:
        sys.exit(f"error: in FXQ_TORCH, {error}")


def downloaded(minor: str, work: Path) -> Torch:
    folder = work / f"torch{minor}"
    if not folder.exists():
        draft = work / "download"
        shutil.rmtree(draft, ignore_errors=True)
        install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
        subprocess.run([*install, "--target", draft, f"torch=={minor}.*"], check=True)
        (draft / "torch").rename(folder)
    return Torch.at(folder)


def _output(*command: str, **options: Any) -> str:
    return subprocess.run(command, capture_output=True, text=True, **options).stdout.strip()


def users_python() -> str:
    """The Python that is being installed into, as far as a build can tell."""
    if "UV" not in os.environ:
        return sys.executable  # pip runs a build with the user's Python, and hides its packages
    # uv builds in an environment of its own. Outside that, it can say which one it would choose.
    folders = [path for path in os.get_exec_path() if Path(path).parent != Path(sys.prefix)]
    active = (str(Path(path).parent) for path in folders if Path(path, "../pyvenv.cfg").exists())
    outside = {**os.environ, "VIRTUAL_ENV": next(active, ""), "PATH": os.pathsep.join(folders)}
    find = os.environ["UV"], "python", "find", "--no-project"
    return _output(*find, env=outside, cwd=os.environ.get("PWD")) or sys.executable


def users_torch() -> Torch | None:
    if spec := find_spec("torch"):
        origin = spec.origin
    else:
        where = "import importlib.util as u; print(u.find_spec('torch').origin or '')"
        origin = _output(users_python(), "-E", "-P", "-c", where)
    return Torch.at(Path(origin).parent) if origin else None


class Requirements:
    """What the build needs besides. scikit-build-core asks, as pyproject.toml tells it to."""

    def get_requires_for_dynamic_metadata(self, settings: Any) -> list[str]:
        if asked_for():
            return ["uv"]
        # Where there is no torch yet, pip will choose the same one for the build as for the
        # install. uv may have a lock file, or an environment that the build cannot see.
        return [] if "UV" in os.environ or users_torch() else ["torch"]

    def dynamic_metadata(self, settings: Any, project: Any) -> dict[str, Any]:
        return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("kernels", "work", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--warnings-as-errors", action="store_true")
    given = parser.parse_args()
    work = Path(os.environ.get("FXQ_BUILD_CACHE") or given.work).absolute() / platform.machine()
    shutil.rmtree(given.output, ignore_errors=True)
    for folder in (work, given.output):
        folder.mkdir(parents=True, exist_ok=True)

    with (work / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if minors := asked_for():
            torches = [downloaded(minor, work) for minor in minors]
        else:
            torches = [torch for torch in [users_torch()] if torch and not torch.is_too_old]
            (given.output / loader.FROM_SOURCE).touch()
        for torch in torches:
            print(f"Building the binding for torch {torch.version}", flush=True)
            objects = work / f"objects{torch.abi}"
            build = Build(torch, ROOT / "csrc", objects, given.warnings_as_errors)
            try:
                build.link(given.kernels, given.output / loader.shipped_name(torch))
            except BuildError as error:
                print(
                    f"{error}\nfxq could not be built for torch {torch.version}.", file=sys.stderr
                )
                # Under uv that torch is a guess, and the first import will meet the real one.
                if minors or "UV" not in os.environ:
                    sys.exit(1)


if __name__ == "__main__":
    main()
