"""Installs fxq beside a torch, in new environments outside the checkout, and uses it there.

    python scripts/try_install.py [CASE ...]

A case is ROUTE:INSTALLER:TORCH, such as wheel:pip:2.11, and TORCH may be the path of its wheel.
With no case, it runs and prints the matrix of docs/install.md. The routes `wheel`, `sdist` and
`unknown` take what `make wheel` left in dist/, and `checkout` and `git` the last commit. `unknown`
is the wheel less this torch's binding.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "python"))

from fxq_binding.torches import KNOWN, minors_in  # noqa: E402

ROUTES, INSTALLERS = ("wheel", "sdist", "checkout", "git", "unknown"), ("pip", "uv")


class Case(NamedTuple):
    route: str
    installer: str
    torch: str


MATRIX = [
    *(Case("wheel", installer, torch) for torch in KNOWN for installer in INSTALLERS),
    Case("wheel", "uv", "2.14.0"),  # older than the patch that its binding was built against
    *(Case(route, "pip", KNOWN[1]) for route in ("sdist", "checkout", "git")),
    *(Case(route, "uv", KNOWN[-1]) for route in ("sdist", "checkout", "git")),
    Case("unknown", "pip", "2.10"),
]


def parsed(text: str) -> Case:
    route, installer, torch = text.split(":")
    if route not in ROUTES or installer not in INSTALLERS:
        raise argparse.ArgumentTypeError(f"{text!r} must start with {ROUTES}, then {INSTALLERS}")
    return Case(route, installer, minors_in(torch)[0] if torch.isalpha() else torch)


class Environment:
    def __init__(self, folder: Path, python: str) -> None:
        self.folder, self.python = folder, folder / ".venv/bin/python"
        self.variables = {**os.environ, "FXQ_CACHE": str(folder / "cache"), "PWD": str(folder)}
        for name in ("FXQ_TORCH", "PYTHONPATH", "VIRTUAL_ENV"):
            self.variables.pop(name, None)
        self.run("uv", "venv", "--quiet", "--seed", "--python", python)
        path = os.pathsep.join([str(self.python.parent), *os.get_exec_path()])
        self.variables |= {"VIRTUAL_ENV": str(folder / ".venv"), "PATH": path}  # activated

    def run(self, *command: str | Path, **variables: str) -> str:
        settings = self.variables | variables
        return subprocess.check_output(command, cwd=self.folder, env=settings, text=True).strip()

    def install(self, installer: str, *what: str | Path) -> None:
        pip = (self.python, "-m", "pip") if installer == "pip" else ("uv", "pip")
        self.run(*pip, "install", "--quiet", *what)

    def evaluate(self, expression: str) -> str:
        imports = "import importlib.metadata, sys, sysconfig, torch"
        return self.run(self.python, "-W", "ignore", "-c", f"{imports}; print({expression})")

    def torch(self) -> str:
        return self.evaluate("torch.__version__")


def built(pattern: str) -> Path:
    if len(found := list((ROOT / "dist").glob(pattern))) != 1:
        sys.exit(f"dist/ must hold one {pattern}, and holds {len(found)}. Run `make wheel`.")
    return found[0]


def source_of(route: str, environment: Environment) -> str | Path:
    if route == "git":
        return f"git+{ROOT.as_uri()}"
    if route == "checkout":
        environment.run("git", "clone", "--quiet", ROOT, "checkout")
        return environment.folder / "checkout"
    if route == "sdist":
        return built("*.tar.gz")
    tag = environment.evaluate("'cp' + sysconfig.get_config_var('py_version_nodot')")
    return built(f"*-{tag}-*_{os.uname().machine}.whl")


def follow_the_error(environment: Environment) -> None:
    """Takes this torch's binding away, and runs the command that the import then asks for."""
    minor = ".".join(environment.torch().split(".")[:2])
    for binding in environment.folder.glob(f".venv/lib/*/site-packages/fxq_binding/torch{minor}"):
        shutil.rmtree(binding)
    catch = "try: import fxq\nexcept ImportError as error: print(error)"
    if not (error := environment.run(environment.python, "-c", catch)):
        sys.exit("fxq imports without a binding.")
    environment.run(*shlex.split(error.splitlines()[-1]))


def tried(case: Case, python: str) -> str:
    """Raises if a step fails, or else returns the case's row."""
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder), python)
        is_file = case.torch.endswith(".whl")
        environment.install("uv", case.torch if is_file else f"torch=={case.torch}.*")
        before = environment.torch()
        environment.install(case.installer, source_of(case.route, environment))
        if case.route == "unknown":
            follow_the_error(environment)
        # With no PATH, there is no compiler to fall back on.
        environment.run(environment.python, "-I", ROOT / "tests/installed.py", PATH="")
        if (after := environment.torch()) != before:
            sys.exit(f"{case.installer} replaced torch {before} with {after}.")
        version = environment.evaluate("sysconfig.get_python_version()")
    return f"| {case.route} | {case.installer} | {version} | {before} | {after} | passes |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=parsed, default=MATRIX, metavar="CASE")
    parser.add_argument("--python", default=sys.executable, help="of the environments")
    given = parser.parse_args()
    print("| Route | Installer | Python | torch before | torch after | The job |")
    print("|---" * 6 + "|")
    for case in given.cases:
        print(tried(case, given.python), flush=True)


if __name__ == "__main__":
    main()
