"""The command line: `python -m fxq info`, and `python -m fxq inspect FILE`."""

import argparse
import os
import platform
import sys
from importlib import metadata

import torch

import fxq
from fxq.api.files import summary_in
from fxq.io.container import FORMAT
from fxq.ops import native


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _info() -> str:
    rows = {
        "fxq": fxq.__version__,
        "file format": FORMAT,
        "torch": f"{torch.__version__} (fxq was built for {native.torch_version_at_build()})",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{package: _installed(package) for package in ("safetensors", "onnxscript")},
        "engines": ", ".join(fxq.engines()),
        "instruction sets": ", ".join(native.instruction_sets()),
        "in use": f"{fxq.engines()[0]}, {native.active_instruction_set()}",
        "threads": torch.get_num_threads(),
    }
    return "\n".join(f"{name + ':':18}{value}" for name, value in rows.items())


def _inspect(path: str) -> str:
    table = str(summary_in(path))
    # A file's names must not be able to steer the terminal.
    table = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in table)
    return f"{path}: {os.path.getsize(path):,} bytes, and its checksum matches.\n{table}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fxq")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, engines and instruction sets")
    commands.add_parser("inspect", help="check a saved model, and print its summary").add_argument(
        "file"
    )
    options = parser.parse_args()
    try:
        print(_info() if options.command == "info" else _inspect(options.file), flush=True)
    except fxq.FxqError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
