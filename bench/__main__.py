"""Prints the tables of docs/performance.md."""

import argparse
import platform
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

import fxq
from bench import accuracy, calibration, latency, observers

TIMED = {"observers": observers, "calibration": calibration, "latency": latency}


def print_table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*TIMED, "accuracy"])
    parser.add_argument(
        "--imagenet", type=Path, help="a folder with calibration/ and eval/, each with a labels.tsv"
    )
    options = parser.parse_args()
    if options.only and "accuracy" in options.only and not options.imagenet:
        parser.error("accuracy needs --imagenet DIR")
    warnings.filterwarnings("ignore", module=r"torch\.|bench\.peers")
    print(f"fxq {fxq.__version__}, torch {torch.__version__}, {platform.machine()}, ", end="")
    print(f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    torch.manual_seed(0)
    with torch.no_grad():
        for name, benchmark in TIMED.items():
            if name in (options.only or TIMED):
                print_table(benchmark.HEADER, benchmark.rows())
        if options.imagenet and "accuracy" in (options.only or ["accuracy"]):
            print_table(accuracy.HEADER, accuracy.rows(options.imagenet))


main()
