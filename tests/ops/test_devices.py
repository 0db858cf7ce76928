"""Observers away from the CPU kernels, and what compilers need to know about the ops."""

import contextlib
import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

import fxq
from fxq.ops import devices, neutral
from fxq.ops.neutral.weights import WeightRule
from helpers import FLOAT_TYPES, assert_same, float_tensors
from op_calls import valid_calls

OBSERVERS = [
    fxq.MinMaxObserver,
    fxq.MovingAverageMinMaxObserver.with_args(averaging_constant=0.3),
    fxq.HistogramObserver,
    fxq.HistogramObserver.with_args(bins=4),
]


def observed(factory, batches, device=None):
    observer = factory()
    for x in batches:
        if device:
            observer(x.to(device))
        else:
            with torch._C._DisableTorchDispatch():  # which leaves the CPU kernels
                observer(x)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, dict(observer.state_dict()))


@settings(max_examples=40)
@given(st.sampled_from(OBSERVERS), st.lists(float_tensors(), min_size=1, max_size=3))
def test_observers_equal_the_cpu_kernels(other_device, factory, batches):
    assert_same(observed(factory, batches, other_device), observed(factory, batches))


@settings(max_examples=20)
@given(float_tensors(min_dims=1), st.integers(-3, 2))
def test_per_channel_observers_equal_the_cpu_kernels(other_device, x, axis):
    axis = axis % x.dim() - (x.dim() if axis < 0 else 0)
    factory = fxq.MovingAveragePerChannelMinMaxObserver.with_args(ch_axis=axis)
    assert_same(observed(factory, [x, -x], other_device), observed(factory, [x, -x]))


def use_every_op(device="cpu", dtype=torch.float32):
    """Through the modules, in each of the ways that they call one."""
    x = (
        torch.randn(2, 4, 3, 5)
        .to(device, dtype, memory_format=torch.channels_last)
        .requires_grad_()
    )
    by_channel = {"qscheme": "per_channel_symmetric", "ch_axis": 1}
    for observer in (*OBSERVERS, fxq.PerChannelMinMaxObserver):
        observer()(x)
    for cls in (fxq.FakeQuantize, fxq.LearnableFakeQuantize):
        for quantizer in (cls(), cls(**by_channel)):
            quantizer(x, "relu").sum().backward()
            quantizer.eval()(x).sum().backward()
    on, gain = torch.ones(1, device=device), torch.ones(2, device=device)
    ratio = on.clone().requires_grad_()
    for given_tensors, flag in (((None, None, None), True), ((gain, gain, ratio), False)):
        qparams, _ = torch.ops.fxq.weight_qparams(x, *given_tensors, on, 127, flag, flag, 1e-30)
        y, _ = torch.ops.fxq.fake_quantize(x, qparams, given_tensors[2], 0, "none", False)
        y.sum().backward()
    matrix, factors = x.flatten(1), torch.ones(60, device=device)
    rules = [*WeightRule(pair_limit=True), *WeightRule(group_size=24)]
    both = torch.ops.fxq.round_weights([x, matrix], [on, on], [gain, *[None] * 4, factors], rules)
    both += [torch.ops.fxq.round_per_token(matrix, each, on, 255) for each in (None, factors)]
    both += [fxq.FakeQuantize()((x, x.contiguous())), fxq.FakeQuantize()(x.repeat(40, 1, 1, 1))]
    both += [fxq.FakeQuantize(**by_channel)(x.repeat(200, 1, 1, 1))]
    sum(y.sum() for y in both).backward()
    tile = torch.ones(2, 3, 3, device=device)
    torch.ops.fxq.round_in_turn(*[tile] * 6)


class NeutralWithoutData(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fxq":
            func = getattr(neutral, func.overloadpacket.__name__, func)
        return func(*args, **(kwargs or {}))


def test_no_step_reads_a_value_on_the_host():
    with NeutralWithoutData():
        use_every_op("meta")  # where that would raise


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fxq":
            key = (func, *(a is None for a in args))
            self.calls[key] = [
                a.clone().requires_grad_(a.requires_grad) if isinstance(a, torch.Tensor) else a
                for a in args
            ]
        return func(*args, **(kwargs or {}))


def test_the_ops_pass_opcheck():
    with Recorder() as recorder:
        use_every_op()
        fxq.FakeQuantize(fxq.HistogramObserver)(torch.randn(9, requires_grad=True))
    names = {op.overloadpacket.__name__ for op, *_ in recorder.calls}
    assert names == {*neutral.__all__, "best_fraction"}
    for (op, *_), arguments in recorder.calls.items():
        torch.library.opcheck(op, arguments)


def compile_for_a_gpu():
    """Triton's compiler needs no GPU, and rejects much that its interpreter runs."""
    import triton
    from conftest import KernelsOf
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from fxq.ops.triton import launch

    seen = set()

    def compile_only(kernel, programs, *arguments):
        values = dict(zip(kernel.arg_names, arguments, strict=True))
        fixed = {p.name for p in kernel.params if p.is_constexpr}
        types = {n: "constexpr" if n in fixed else mangle_type(v, True) for n, v in values.items()}
        constants = {name: values[name] for name in values if types[name] == "constexpr"}
        if (key := str((kernel, types, constants))) not in seen:
            seen.add(key)
            source = triton.compiler.ASTSource(kernel, types, constants)
            target, options = GPUTarget("cuda", 90, 32), {"enable_fp_fusion": False}
            assert triton.compile(source, target, options).asm["cubin"]

    launch.launch = compile_only
    with KernelsOf("triton"):
        for dtype in FLOAT_TYPES[::2]:
            use_every_op("meta", dtype)
    return len(seen)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="this torch has no Triton")
@pytest.mark.slow
def test_the_triton_kernels_compile_for_a_gpu(request, tmp_path):
    tests = request.path.parents[1]
    paths = [str(folder) for folder in (request.path.parent, tests, tests / "support")]
    code = f"import sys; sys.path += {paths}; import fxq.ops.triton, test_devices as t"
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", f"{code}; print(t.compile_for_a_gpu())"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr[-3000:]
    assert int(result.stdout) > 20


def tile(blocks, inputs, outputs):
    weight, step = torch.randn(blocks, inputs, outputs), torch.rand(blocks, inputs, outputs) + 0.1
    ends = (torch.full_like(weight, end) for end in (-3, 4))
    return weight + 0.1, weight, step, *ends, 0.2 * torch.randn(blocks, inputs, inputs)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 37), (1, 128, 70)])
def test_every_gptq_kernel_equals_the_definition(device, shape):
    given = tile(*shape)
    got = torch.ops.fxq.round_in_turn(*(tensor.to(device) for tensor in given))
    assert_same(tuple(tensor.cpu() for tensor in got), neutral.round_in_turn(*given))


def test_no_cuda_kernel_gets_a_tensor_from_another_device():
    for name in neutral.__all__:
        leaves, layout = tree_flatten(valid_calls()[name])
        for at in [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)][1:]:
            mixed = [leaf.to("meta") if i == at else leaf for i, leaf in enumerate(leaves)]
            with pytest.raises(ValueError, match="is on meta, but .* is on cpu"):
                devices._on_cuda(name, *layout.unflatten(mixed))


@pytest.mark.parametrize("options", [{}, {"qscheme": "per_channel_affine", "ch_axis": 1}])
def test_a_range_that_takes_many_programs_equals_the_cpus(other_device, options):
    x, found = torch.randn(7, 3, 31, 33), []
    x[6, 2, 30, 32], x[0, 0, 0, :2] = 9, torch.nan
    for device in (other_device, None):
        quantizer = fxq.FakeQuantize(**options)
        with contextlib.nullcontext() if device else torch._C._DisableTorchDispatch():
            ys = [quantizer((x * size).to(device)).cpu() for size in (1, 2)]
        found.append((ys, {name: value.cpu() for name, value in quantizer.state_dict().items()}))
    assert_same(*found)


def test_a_triton_that_cannot_launch_gives_way_with_one_warning(monkeypatch, recwarn):
    def fail(*args, **kwargs):
        raise RuntimeError("Failed to find C compiler.")

    pytest.importorskip("triton")
    monkeypatch.setattr("fxq.ops.triton.launch.launch", fail)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    found = [devices.cuda_kernels.__wrapped__(torch.device("cpu")) for _ in range(2)]
    assert found == [neutral, neutral]
    assert ["find C compiler" in str(each.message) for each in recwarn] == [True]
