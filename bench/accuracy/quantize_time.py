"""From a float ResNet-18 and 128 photos to an int8 model, with each library's defaults."""

from collections.abc import Collection, Iterator
from pathlib import Path

import fxq
from bench.support.models import image_model, photos
from bench.support.peers import ao_quantize
from bench.support.timing import in_turns

HEADER = ("Time to quantize", "One float pass", "torch.ao", "fxq")


def rows(data: Path, models: Collection[str]) -> Iterator[tuple[str, ...]]:
    if "ResNet-18" in models:
        model, (batches, _) = image_model("ResNet-18"), photos(data / "imagenet/calibration")
        rivals = {
            "float": lambda: list(map(model, batches)),
            "ao": lambda: ao_quantize(model, batches),
            "fxq": lambda: fxq.quantize(model, batches),
        }
        times = in_turns(rivals, 3, warm_up=False)
        ours = f"{times.ms('fxq')} ({times.ratio('fxq', to='ao'):.2f}x)"
        yield "ResNet-18, 128 photos", times.ms("float"), times.ms("ao"), ours
