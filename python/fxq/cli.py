"""The command line: `fxq quantize`, `fxq inspect` and `fxq info`."""

import argparse
import os
import platform
import sys
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

import fxq
from fxq.api.files import summary_in
from fxq.data.sample import FOR_ERRORS
from fxq.io.container import FORMAT
from fxq.ops import native
from fxq.pretrained.quantizing import LEAST_TOKENS, device_for, float_source, options_of
from fxq.pretrained.targets import FORMATS
from fxq.pretrained.texts import Texts

_TOKENS = {8: 1 << 13, 4: 1 << 16}  # by the bits of a weight


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _info() -> str:
    rows = {
        "fxq": fxq.__version__,
        "file format": FORMAT,
        "torch": torch.__version__,
        "binding": native.BINDING_FILE,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{package: _installed(package) for package in ("safetensors", "onnxscript")},
        "engines": ", ".join(fxq.engines()),
        "instruction sets": ", ".join(native.instruction_sets()),
        "in use": f"{native.kernels_of(fxq.engines()[0])}, {native.active_instruction_set()}",
        "threads": torch.get_num_threads(),
    }
    return "\n".join(f"{name + ':':18}{value}" for name, value in rows.items())


def _inspect(path: str) -> str:
    table = str(summary_in(path))
    files = Path(path).glob("*.safetensors") if os.path.isdir(path) else [Path(path)]
    size = sum(file.stat().st_size for file in files)
    return f"{path}: {size:,} bytes, and its checksum matches.\n{table}"


def _quantize(given: argparse.Namespace) -> str:
    if given.weight_bits == 8 and given.group_size != 32:
        raise fxq.ConfigError(
            "--group-size is for --weight-bits 4. At 8 bits each output has one scale."
        )
    tokens = given.tokens if given.tokens is not None else _TOKENS[given.weight_bits]
    options = {
        "mode": given.mode.replace("-", "_"),
        "weight_bits": given.weight_bits,
        "tokens": tokens,
    }
    options |= {"group_size": given.group_size, "trust_remote_code": given.trust_remote_code}
    FORMATS[given.format](
        options_of({k: v for k, v in options.items() if k != "trust_remote_code"})
    )
    device, texts = device_for(given.device), Texts(Path(given.data), tokens, FOR_ERRORS.tokens)
    source = float_source(given.source, given.trust_remote_code)
    if (name := source.model_classes()[0].main_input_name) != "input_ids":
        raise fxq.ConfigError(
            f"This model takes {name}, not text. Pass its batches to fxq.quantize_pretrained."
        )
    source.transformers.logging.disable_progress_bar()
    source.transformers.logging.set_verbosity_error()
    positions = getattr(source.config.get_text_config(), "max_position_embeddings", None)
    batches, options["held_out"] = texts.batches(
        source.tokenizer(), positions, 2048 if device.type == "cpu" else 8192
    )
    count, is_first = (
        sum(batch["input_ids"].numel() for batch in batches),
        not int(os.environ.get("RANK", 0)),
    )
    if is_first and count >= LEAST_TOKENS:
        lack = ", which is all that the file has" if count < tokens else ""
        print(f"Calibrating on {device}, with {count:,} tokens{lack}.", file=sys.stderr)
    report = fxq.quantize_pretrained(
        given.source, given.output, batches, device, given.format, progress=True, **options
    )
    return f"Wrote {given.output}\n{report}" if is_first else ""


def _add_quantize_arguments(add: Callable[..., object]) -> None:
    add("source", metavar="SOURCE", help="a transformers folder, or a name on the hub")
    add("output", metavar="OUTPUT", help="a new folder, or that of a run which was stopped")
    add(
        "--data",
        required=True,
        metavar="FILE",
        help='plain text, or JSON Lines with "text" or "messages"',
    )
    add(
        "--tokens",
        type=int,
        metavar="N",
        help=f"how many to use ({_TOKENS[8]}, or {_TOKENS[4]} at 4 bits)",
    )
    add(
        "--mode",
        default="auto",
        metavar="M",
        help="auto (the default), static, dynamic or weight_only",
    )
    add("--weight-bits", type=int, default=8, choices=(8, 4))
    add(
        "--group-size",
        type=int,
        default=32,
        metavar="G",
        help="inputs for each scale at 4 bits (32)",
    )
    add("--device", metavar="D", help="where to compute (a GPU if there is one)")
    add("--format", default="fxq", choices=FORMATS)
    add("--trust-remote-code", action="store_true", help="run the code that comes with SOURCE")


def _printable(text: object) -> str:
    """A file's names must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def main() -> None:
    parser = argparse.ArgumentParser(prog="fxq")
    add = parser.add_subparsers(dest="command", required=True).add_parser
    add("info", help="print versions, engines and instruction sets").set_defaults(
        run=lambda _: _info()
    )
    inspect = add("inspect", help="check a saved model, and print its summary")
    inspect.add_argument("file")
    inspect.set_defaults(run=lambda given: _inspect(given.file))
    quantize = add("quantize", help="quantize a transformers model of any size")
    _add_quantize_arguments(quantize.add_argument)
    quantize.set_defaults(run=_quantize)
    given = parser.parse_args()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {_printable(message)}", file=sys.stderr
            )
            if text := given.run(given):
                print(_printable(text), flush=True)
    except fxq.FxqError as error:
        sys.exit(f"error: {_printable(error)}")
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
