"""Quantization-aware training wins back the accuracy that few bits cost, on the digits data."""

import torch
from torch import nn

import fxq
from examples import digits


def after_training(model: nn.Module, data: digits.Split, bits: int) -> nn.Module:
    last = 2**bits - 1
    qconfig = fxq.QConfig(
        activation=fxq.HistogramObserver.with_args(quant_max=last),
        weight=fxq.PerChannelMinMaxObserver.with_args(quant_max=last),
    )
    prepared = fxq.prepare_fx(model, {"": qconfig}, (data.images[:1],))
    fxq.calibrate(prepared, data.images.split(128))
    return fxq.convert_fx(prepared)


def with_training(
    model: nn.Module, data: digits.Split, bits: int, quantizer: type[fxq.FakeQuantize]
) -> nn.Module:
    qconfig = fxq.QConfig(
        activation=quantizer.with_args(bits=bits),
        weight=quantizer.with_args(bits=bits, qscheme="per_channel_symmetric"),
    )
    prepared = fxq.prepare_qat_fx(model, {"": qconfig}, (data.images[:1],))
    fxq.calibrate(prepared, data.images.split(128))
    digits.train(prepared, data, epochs=10, rate=3e-3)
    prepared.apply(fxq.freeze_bn_stats).apply(fxq.disable_observer)
    digits.train(prepared, data, epochs=2, rate=3e-4)
    return fxq.convert_fx(prepared)


def main(widths: tuple[int, ...] = (4, 3, 2)) -> None:
    torch.manual_seed(0)
    training, test = digits.load()
    model = digits.train(digits.network(width=8), training, epochs=20, rate=3e-3)
    print(f"A narrow CNN on the digits, {digits.accuracy(model, test):.1%} accurate in float")
    print("  bits  post-training     QAT  QAT, learned scales")
    for bits in widths:
        converted = [
            after_training(model, training, bits),
            with_training(model, training, bits, fxq.FakeQuantize),
            with_training(model, training, bits, fxq.LearnableFakeQuantize),
        ]
        calibrated, trained, learned = (digits.accuracy(m, test) for m in converted)
        print(f"  {bits:4}  {calibrated:13.1%}  {trained:6.1%}  {learned:19.1%}")


if __name__ == "__main__":
    main()
