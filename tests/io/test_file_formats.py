"""Every release must open these files. Never replace one that has been released.

To add one for a new case: PYTHONPATH=tests/support python tests/io/test_file_formats.py
"""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.utils._pytree import tree_leaves

import fxq
from fxq.io.container import FORMAT
from shippable import CASES

FOLDER = Path(__file__).parents[1] / f"saved/format{FORMAT}"
SAMPLES = sorted(FOLDER.parent.glob("format*/*.expected.safetensors"))


def test_each_case_has_a_sample_in_this_format():
    assert all((FOLDER / f"{name}.safetensors").exists() for name in CASES)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.stem[:-9]}")
def test_a_sample_opens_and_gives_its_outputs(path):
    name, known = path.name.partition(".")[0], safetensors.torch.load_file(path)
    loaded = fxq.load(path.with_name(f"{name}.safetensors"), CASES[name].build())
    got, want = tree_leaves(loaded(known["input"]))[0], known["output"]
    # The float ops of these models may round differently on another CPU, and so move a code.
    has_float_ops = name in ("partly_float", "dynamic", "partly_traced") or "_bits" in name
    tolerance = 0.005 * float(want.abs().max()) if has_float_ops else 0
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, case in CASES.items():
        if not (path := FOLDER / f"{name}.safetensors").exists():
            torch.manual_seed(0)
            quantized, x = case.quantized(), case.data(size=2)
            fxq.save(quantized, path)
            known = {"input": x, "output": tree_leaves(quantized(x))[0].contiguous()}
            safetensors.torch.save_file(known, FOLDER / f"{name}.expected.safetensors")
