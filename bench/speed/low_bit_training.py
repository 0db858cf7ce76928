"""A step with AdamW on 256 tokens, for a Llama of width 1,024 with 4-bit weights in groups."""

import importlib.util
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import fxq
from bench.support.steps import Prepare, Training, in_float, llama, time_and_memory, with_fxq


def _with_torchao(model: nn.Module, example: Tensor) -> nn.Module:
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    weights = IntxFakeQuantizeConfig(vars(torch)["int4"], group_size=32, is_symmetric=False)
    quantize_(model, QATConfig(weight_config=weights, step="prepare"))
    return model


_RIVALS: dict[str, Prepare] = {
    "float": in_float,
    **({"torchao": _with_torchao} if importlib.util.find_spec("torchao") else {}),
    "fxq": partial(with_fxq, qconfig=fxq.get_weight_only_qconfig(4, 32)),
}
HEADER = ("4 bits in groups of 32", *_RIVALS)


def rows(device: str = "cpu") -> Iterator[tuple[str, ...]]:
    training = Training(
        partial(llama, 1024, 8, 8192), (1, 256), partial(torch.optim.AdamW, lr=1e-5)
    )
    yield from time_and_memory("Llama, 138M", training, _RIVALS, device)
