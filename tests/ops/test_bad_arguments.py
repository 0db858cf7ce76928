"""No argument to a native op, however wrong, may crash the process."""

import math
import random
import subprocess
import sys

import pytest
import torch

from helpers import qdata, qparams
from op_calls import valid_calls

ops = torch.ops.fxq


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def spoil(value, pick):
    integers = [0, -1, 1, 2, 5, -7, 2**31 + 1, 2**62, -(2**63)]
    if isinstance(value, torch.Tensor):
        fills = [0, -1, 1e-45, 3e38, math.nan, math.inf] if value.is_floating_point() else [0, 127]
        shape = [pick([0, 1, 2, 3, 4, 6]) for _ in range(pick(range(7)))]
        dtype = pick([torch.bool, torch.int8, torch.uint8, torch.half, torch.float, torch.cfloat])
        return pick(
            [
                lambda: None,
                lambda: torch.full_like(value, pick(fills)),
                lambda: value.new_ones(shape),
                lambda: value.new_ones(()).expand(value.shape),
                lambda: value.to(dtype),
                lambda: value.to("meta"),
                lambda: value.to_sparse(),
                lambda: value.unsqueeze(pick([0, -1])),
                lambda: value.transpose(0, -1),
                lambda: freed(value),
            ]
        )()
    if isinstance(value, list):
        return pick(
            [[], value[1:], [*value, 1], [pick(integers) for _ in value], [math.nan] * len(value)]
        )
    if isinstance(value, str):
        return pick(["", "mse", "percentile", "native", "\0"])
    return pick([*integers, None, True, math.nan, 60.0, torch.ones(4), qdata(1)])


def fuzz(rounds):
    rng, accepted = random.Random(0), 0
    for name in valid_calls():
        for _ in range(rounds):
            arguments = list(valid_calls()[name])
            for at in rng.sample(
                range(len(arguments)), min(len(arguments), rng.choice([1, 1, 2, 3]))
            ):
                arguments[at] = spoil(arguments[at], rng.choice)
            try:
                getattr(ops, name)(*arguments)
                accepted += 1
            except (ValueError, RuntimeError, TypeError, IndexError, MemoryError):
                pass
    return accepted


def test_the_valid_calls_cover_every_op():
    registered = {s.name for s in torch._C._jit_get_all_schemas() if s.name.startswith("fxq::")}
    in_python = ("best_fraction", "expect_bounds", "recurrent_even", "share_ranges", "upsample_to")
    assert registered == {f"fxq::{name}" for name in (*valid_calls(), *in_python)}
    for name, arguments in valid_calls().items():
        getattr(ops, name)(*arguments)


@pytest.mark.slow
def test_wrong_arguments_raise_or_work(request):
    paths = [str(request.path.parent), str(request.path.parents[1] / "support")]
    code = f"import sys; sys.path += {paths}; import test_bad_arguments as t; print(t.fuzz(700))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    assert int(result.stdout) > 100  # some got past the checks, and so reached the kernels


@pytest.mark.parametrize(
    "name, at, value, message",
    [
        ("quantize", 1, qparams(0, 0), "fxq::quantize: grid needs a positive, finite scale, not 0"),
        ("quantize", 1, qparams(1, 300), "zero_point <= quant_max"),
        ("conv", 0, qdata(2, 5, 6, 6), r"x must have 4 channels.*\[2, 5, 6, 6\]"),
        ("conv", 9, "gpu", "no engine 'gpu'"),
        ("conv", 4, torch.full((4,), 1e30), r"bias\[0\]"),
        ("linear", 0, torch.ones(6), "x must be Byte, not Float"),
        ("linear", 3, torch.ones(5), "weight_scale must be contiguous with 4 elements"),
    ],
)
def test_errors_name_the_op_and_the_value(name, at, value, message):
    arguments = list(valid_calls()[name])
    arguments[at] = value
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(*arguments)


def test_weights_that_could_overflow_are_rejected():
    weight, x = torch.full((1, 70_000), 64, dtype=torch.int8), qdata(70_000)
    with pytest.raises(ValueError, match="overflow int32"):
        ops.linear(x, qparams(1, 0), weight, torch.ones(1), None, None, None, None, "none", "")
