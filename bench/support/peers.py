"""torch.ao, with its defaults for this machine."""

import copy
import platform
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx

ENGINE = "x86" if platform.machine() == "x86_64" else "qnnpack"


def ao_prepare(model: nn.Module, example: Tensor) -> nn.Module:
    torch.backends.quantized.engine = ENGINE
    mapping = ao.get_default_qconfig_mapping(ENGINE)
    return quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (example,))


def ao_quantize(model: nn.Module, batches: list[Tensor]) -> nn.Module:
    prepared = ao_prepare(model, batches[0])
    for batch in batches:
        prepared(batch)
    return quantize_fx.convert_fx(prepared)  # type: ignore[arg-type]


def ao_dynamic(model: nn.Module) -> nn.Module:
    torch.backends.quantized.engine = ENGINE
    return ao.quantize_dynamic(model)


def ao_gemm(rows: int, depth: int, columns: int) -> Callable[[], object]:
    """One int8 product with packed weights, which is FBGEMM's on x86."""
    torch.backends.quantized.engine = "fbgemm" if ENGINE == "x86" else ENGINE
    x = torch.quantize_per_tensor(torch.rand(rows, depth), 0.01, 0, torch.quint8)
    weight = torch.quantize_per_tensor(torch.randn(columns, depth), 0.1, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(weight, None)
    return lambda: torch.ops.quantized.linear(x, packed, 1.0, 128)


def ao_prepare_qat(model: nn.Module, example: Tensor) -> nn.Module:
    torch.backends.quantized.engine = ENGINE
    mapping = ao.get_default_qat_qconfig_mapping(ENGINE)
    return quantize_fx.prepare_qat_fx(copy.deepcopy(model), mapping, (example,)).to(example.device)
