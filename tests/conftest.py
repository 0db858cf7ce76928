import gc
import importlib
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils._python_dispatch import TorchDispatchMode

from fxq.ops import native, paging

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as each kernel is defined

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _torchscript(monkeypatch):
    """torch 2.16 has none, so there a test ends where it would script."""
    for name in {"script", "trace", "save", "load"} - vars(torch.jit).keys():
        monkeypatch.setattr(torch.jit, name, lambda *_: pytest.skip("no TorchScript"), False)


@pytest.fixture(params=native.instruction_sets())
def instruction_set(request):
    with native.instruction_set(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


class KernelsOf(TorchDispatchMode):
    """Sends fxq's ops to the functions of a module, whatever device their tensors are on."""

    def __init__(self, name):
        super().__init__()
        self.module, self.calls = importlib.import_module(f"fxq.ops.{name}"), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if func.namespace == "fxq" and name in self.module.__all__:
            func, self.calls = getattr(self.module, name), self.calls + 1
        return func(*args, **(kwargs or {}))


OTHER_PATHS = [("neutral", "cpu")]
if GPU:
    OTHER_PATHS += [("neutral", "cuda"), ("default", "cuda")]
elif importlib.util.find_spec("triton"):
    OTHER_PATHS += [("triton", "cpu")]


def _on_path(kernels, device):
    if kernels == "default":
        yield device
    elif kernels in native.instruction_sets():
        with native.instruction_set(kernels):
            yield device
    else:
        with KernelsOf(kernels) as mode:
            yield device
        assert mode.calls


@pytest.fixture(params=OTHER_PATHS, ids="-".join)
def other_device(request):
    """Each way but the CPU kernels to observe and fake-quantize. It gives the device to use."""
    yield from _on_path(*request.param)


@pytest.fixture(
    params=[*((n, "cpu") for n in native.instruction_sets()), *OTHER_PATHS], ids="-".join
)
def device(request):
    """The same, and each instruction set."""
    yield from _on_path(*request.param)


def pytest_collection_finish():
    """`quantize` collects garbage, which takes a second if it has to walk all that was imported."""
    gc.freeze()


@pytest.fixture
def small_tensors_are_paged(monkeypatch):
    monkeypatch.setattr(paging, "_LEAST_BYTES", 1024)
