"""Every conv and linear shape of some real models, alone, against its float op."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import fxq  # noqa: F401  (it registers the ops)
from bench.support.timing import in_turns

HEADER = ("Kind of layer", "Shapes", "Median", "Worst", "The worst shape", "Over 1.10x")
_TIMM = """
    resnet18 resnet50 resnext50_32x4d regnety_008 densenet121 vgg11 inception_v3
    mobilenetv2_100 mobilenetv3_small_100 efficientnet_b0 ghostnet_100 mixnet_s convnext_tiny
    vit_tiny_patch16_224 vit_base_patch16_224 mobilevit_s
"""
_TORCHVISION = {
    "alexnet": (3, 224, 224),
    "squeezenet1_1": (3, 224, 224),
    "shufflenet_v2_x1_0": (3, 224, 224),
    "deeplabv3_mobilenet_v3_large": (3, 520, 520),
    "r2plus1d_18": (3, 8, 112, 112),
}
_TEXT = {"bert": 128, "gpt2": 1, "t5": 16}
_QPARAMS = torch.tensor([0.05, 128, 0, 255])
_aten, _ops = torch.ops.aten, torch.ops.fxq

Call = Callable[[], object]
Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    x: Sizes
    weight: Sizes
    geometry: tuple[Any, ...] = ()  # of a conv, as `torch.convolution` takes it
    is_dynamic: bool = False

    def kind(self) -> str:
        if not self.geometry:
            return "Linear, dynamic" if self.is_dynamic else "Linear"
        *_, transposed, _, groups = self.geometry
        if transposed or len(self.x) != 4:
            return "Transposed" if transposed else "1-d and 3-d"
        if groups > 1:
            return "Depthwise" if self.weight[1] == 1 else "Grouped"
        kernel = "x".join(map(str, self.weight[2:]))
        return kernel if kernel in ("1x1", "3x3") else "Other kernels"

    def __str__(self) -> str:
        return " on ".join("x".join(map(str, sizes)) for sizes in (self.weight, self.x))


class _Layers(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[Layer, None] = {}

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.convolution.default:
            rank = args[0].dim() - 2
            geometry = (tuple(v) * (rank // len(v)) if type(v) is list else v for v in args[3:])
            self.seen[Layer(args[0].shape, args[1].shape, tuple(geometry))] = None
        elif func in (_aten.addmm.default, _aten.mm.default):
            for is_dynamic in (False, True):
                self.seen[Layer(args[-2].shape, args[-1].t().shape, (), is_dynamic)] = None
        return func(*args, **(kwargs or {}))


def _decoder() -> nn.Module:
    """The generator of DCGAN, and the steps up of a U-Net."""
    widths = (512, 256, 128, 64)
    return nn.Sequential(
        nn.ConvTranspose2d(100, 512, 4),
        *(nn.ConvTranspose2d(width, width // 2, 4, 2, 1) for width in widths[:-1]),
        nn.ConvTranspose2d(64, 3, 4, 2, 1),
        nn.Conv2d(3, 1024, 2, 2),
        *(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths),
    )


def _models() -> Iterator[tuple[nn.Module, Tensor]]:
    for name in _TIMM.split():
        model = timm.create_model(name)
        yield model, torch.empty(1, *model.pretrained_cfg["input_size"])
    for name, size in _TORCHVISION.items():
        options = {"weights_backbone": None} if name.startswith("deeplab") else {}
        yield torchvision.models.get_model(name, **options), torch.empty(1, *size)
    for name, length in _TEXT.items():
        config = transformers.AutoConfig.for_model(name)
        model = transformers.AutoModel.from_config(config)
        yield getattr(model, "encoder" * (name == "t5"), model), torch.ones(1, length).long()
    yield transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()), torch.empty(1, 16000)
    yield _decoder(), torch.empty(1, 100, 1, 1)


def layers() -> list[Layer]:
    found = _Layers()
    for model, x in _models():
        with found:
            model.eval()(x.zero_())
    return list(found.seen)


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def rivals_for(layer: Layer) -> dict[str, Call]:
    """Float runs in both layouts, and the faster counts."""
    x, weight = torch.randn(layer.x), torch.randn(layer.weight)
    qdata = _channels_last(torch.randint(256, layer.x, dtype=torch.uint8))
    transposed = bool(layer.geometry) and layer.geometry[3]
    integers = (weight * 20).clamp(-64, 64).to(torch.int8)
    integers = integers.transpose(0, 1).contiguous() if transposed else integers
    bias = torch.randn(len(integers))
    weights = (integers, torch.full_like(bias, 1e-3), bias)
    common = (qdata, _QPARAMS, *weights, None, None, _QPARAMS, "none", "")
    if not layer.geometry:
        dynamic = partial(_ops.dynamic_linear.default, x, *weights, "none", "", 255)
        return {
            "fxq": dynamic if layer.is_dynamic else partial(_ops.linear.default, *common),
            "float": partial(_aten.linear.default, x, weight, bias),
        }
    stride, padding, dilation, _, extra, groups = layer.geometry
    sides = [side for p, e in zip(padding, extra, strict=True) for side in (p, p - e)]
    op = _ops.conv_transpose if transposed else _ops.conv
    last = (_channels_last(x), _channels_last(weight))
    return {
        "fxq": partial(op.default, *common, stride, sides, dilation, groups, True),
        "float": partial(_aten.convolution.default, x, weight, bias, *layer.geometry),
        "channels last": partial(_aten.convolution.default, *last, bias, *layer.geometry),
    }


def ratio_to_float(layer: Layer) -> float:
    rivals = rivals_for(layer)
    rivals["fxq"]()
    start = time.perf_counter()
    rivals["fxq"]()
    times = in_turns(rivals, 7, repeats=1 + int(1e-3 / (time.perf_counter() - start)))
    return max(times.ratio("fxq", to=name) for name in rivals if name != "fxq")


def rows() -> Iterator[tuple[str, ...]]:
    kinds = defaultdict[str, dict[Layer, float]](dict)
    for layer in layers():
        kinds[layer.kind()][layer] = ratio_to_float(layer)
    for kind, ratios in sorted(kinds.items()):
        worst = max(ratios, key=ratios.__getitem__)
        cells = (f"{ratio:.2f}x" for ratio in (statistics.median(ratios.values()), ratios[worst]))
        yield kind, str(len(ratios)), *cells, str(worst), str(sum(r > 1.1 for r in ratios.values()))
