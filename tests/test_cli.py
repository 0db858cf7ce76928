import subprocess
import sys

import pytest
import torch

import fxq
from fxq.ops import native
from shippable import CASES


def run(*arguments):
    command = [sys.executable, "-m", "fxq", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_info():
    printed = run("info").stdout
    for fact in (fxq.__version__, torch.__version__, *fxq.engines(), *native.instruction_sets()):
        assert fact in printed


@pytest.mark.slow
def test_inspect_prints_the_summary_or_one_line_of_error(tmp_path):
    quantized, path = CASES["dynamic"].quantized(), tmp_path / "model"
    fxq.save(quantized, path)
    printed = run("inspect", path).stdout
    assert "checksum matches" in printed and "encode.linear1" in printed and "dynamic" in printed
    path.write_bytes(path.read_bytes()[:-1])
    failed = run("inspect", path)
    assert failed.returncode == 1 and failed.stderr.count("\n") == 1
    assert "is truncated" in failed.stderr
