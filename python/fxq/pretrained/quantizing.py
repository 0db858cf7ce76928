"""`quantize_pretrained`: from one checkpoint to another, with a block in memory at a time."""

import contextlib
import datetime
import hashlib
import math
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fxq._torch import CALL, Function
from fxq.analysis.summary import summary
from fxq.api.common import ordinary_tensors
from fxq.api.quantize import Options, chosen_device, run_job, working_at
from fxq.data.items import tensors_in
from fxq.data.sample import MOST_TOKENS, Data
from fxq.distributed.ranks import Ranks, has_other_ranks, talking_on
from fxq.errors import CalibrationError, FileError, check_choice, check_type
from fxq.io.shards import StoredTensor
from fxq.ir.plan import Outcome
from fxq.pretrained.output import Output, check_room, in_gigabytes
from fxq.pretrained.source import Source
from fxq.pretrained.targets import FORMATS, OwnFormat
from fxq.ptq.auto import judge
from fxq.ptq.blocks.pager import Pager
from fxq.ptq.blocks.workplace import Workplace
from fxq.ptq.job import Job
from fxq.ptq.modes import FAIR
from fxq.ptq.techniques.tasks import Techniques
from fxq.tracking.calls import signature_of
from fxq.tracking.watching import intercepted

LEAST_TOKENS = 64
_LEAST_SHARD = 1 << 25  # bytes
_PATIENCE = datetime.timedelta(days=1)  # the ranks wait while the first measures and writes


@dataclass(frozen=True)
class Report:
    """What `quantize_pretrained` has written. Print it."""

    float_bytes: int
    quantized_bytes: int
    output_error: float | None  # as a share of float's result
    is_held_out: bool
    scheme: str

    def __str__(self) -> str:
        sizes = (
            f"{in_gigabytes(self.float_bytes)} in float, {in_gigabytes(self.quantized_bytes)} now"
        )
        data = "held-out" if self.is_held_out else "calibration"
        error = (
            f"{self.output_error:.2%} against float, on {data} data"
            if self.output_error is not None
            else "unknown"
        )
        share = self.quantized_bytes / self.float_bytes
        return f"Layers:  {self.scheme}\nWeights: {sizes} ({share:.1%})\nError:   {error}"


def options_of(given: Mapping[str, Any]) -> Options:
    techniques = [field.name for field in fields(Techniques)]
    others = [field.name for field in fields(Options) if field.name != "techniques"]
    for name in given:
        check_choice("option", name, [*others, *techniques])
    own = {name: given[name] for name in others if name in given}
    return Options(**own, techniques=Techniques(*map(given.get, techniques)))


def device_for(device: object) -> torch.device:
    """By default an accelerator, of which each rank on a machine has its own."""
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    return chosen_device(device) or torch.device("cpu")


@contextlib.contextmanager
def _with_ranks(device: torch.device, merges: bool) -> Iterator[Ranks]:
    is_ours = merges and int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    with talking_on(device):
        if is_ours:
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=_PATIENCE)
        yield Ranks(merges and has_other_ranks())
        # Not after an error, when it could wait for ranks that are in a collective.
        if is_ours:
            dist.destroy_process_group()


def _without_a_cache(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """A cache of keys and values grows with the depth, and nothing here reads it."""
    default = {"use_cache": False} if "use_cache" in signature_of(model).parameters else {}

    def call(original: Function, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        return original(
            module, *args, **(default | kwargs if module is model and len(args) < 3 else kwargs)
        )

    return intercepted(nn.Module, CALL, call)


def _describe(data: Data) -> tuple[str, int]:
    """A digest of the batches, and how many values the first input of each has in all."""
    digest, count = hashlib.sha256(), 0
    for batch in (
        *(data.batches.formed(b) for _, b in data.batches.draw()),
        *(b for _, b in data.unseen),
    ):
        tensors = tensors_in(batch)
        count += tensors[0].numel() if tensors else LEAST_TOKENS
        for tensor in tensors:
            digest.update(repr(tensor.shape).encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest(), count


def _room_for(source: Source, tensors: Mapping[str, StoredTensor], options: Options) -> int:
    """The finished steps and the shards each hold the rounded weights, and auto tries several."""
    matrices = {name: stored for name, stored in tensors.items() if len(stored.shape) > 1}
    count = sum(stored.nbytes // stored.dtype.itemsize for stored in matrices.values())
    per_weight = 1 if options.weight_bits == 8 else 0.5 + 3 / options.group_size
    dtype, width = source.dtype(tensors), getattr(source.config.get_text_config(), "hidden_size", 0)
    # Loading stacks these or casts them, and keeps the results in float.
    made = (
        t for name, t in matrices.items() if t.dtype != dtype or re.search(r"experts\.\d", name)
    )
    floats = sum(math.prod(stored.shape) for stored in made) + (options.tokens or 0) * width
    return int(count * per_weight * (4 if options.is_auto else 2.4)) + floats * dtype.itemsize


def _scheme_of(model: nn.Module) -> str:
    layers = [layer for layer in summary(model)._layers if layer.weights]
    kinds = Counter("float" if x.reason else f"int{x.bits} {x.mode.value}" for x in layers)
    return ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())


class _Run:
    def __init__(
        self, source: Source, output: Output, target: OwnFormat, place: Workplace, ranks: Ranks
    ) -> None:
        self.source, self.output, self.target, self.place, self.ranks = (
            source,
            output,
            target,
            place,
            ranks,
        )
        self.tensors = ranks.each(source.tensors)

    def check_room(self) -> None:
        needed = _room_for(self.source, self.tensors, self.target.options)
        if self.ranks.own:
            check_room(
                Path(tempfile.gettempdir()), needed, "set TMPDIR to a folder on another disk"
            )
        else:
            self.output.check_room(needed)

    def _loaded(self) -> nn.Module:
        return self.ranks.each(lambda: self.source.model(self.tensors, self.place.pager.folder))

    def _name(self, data: Data) -> str:
        digests, counts = zip(*self.ranks.gathered(_describe(data)), strict=True)
        if sum(counts) < LEAST_TOKENS:
            raise CalibrationError(
                f"The data is too short: it has {sum(counts)} tokens. Calibration needs at least "
                f"{LEAST_TOKENS}, and does well with many thousands."
            )
        options = self.target.options
        chosen = (
            options.mode,
            options.weight_bits,
            options.group_size,
            options.tokens,
            options.techniques,
        )
        rules = re.sub(r" at 0x\w+", "", repr(options.mapping().to_dict()))
        code = getattr(options.forward, "__code__", None)
        forward = (code.co_code, code.co_names) if code else type(options.forward)
        source = self.ranks.of_first(lambda: self.source.digest(self.tensors))
        fxq = metadata.version("fxq"), type(self.target).__name__
        parts = (fxq, source, digests, forward, chosen, rules, options.check_ranges)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _write(self, model: nn.Module, outcome: Outcome) -> dict[str, Any]:
        (draft := self.output.draft).mkdir()
        # Memory has to hold the largest tensor anyway.
        shard_size = max(_LEAST_SHARD, *(stored.nbytes for stored in self.tensors.values()))
        self.target.write(model, draft, shard_size)
        written = sum(path.stat().st_size for path in draft.glob("*.safetensors"))
        for name in self.source.companions():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.source.folder / name, draft / name)
        sizes = sum(stored.nbytes for stored in self.tensors.values()), written
        error = outcome.error if math.isfinite(outcome.error) else None
        self.output.publish(
            report := asdict(Report(*sizes, error, outcome.is_unseen, _scheme_of(model)))
        )
        return report

    def report(self, batches: Iterable[Any], held_out: list[Any]) -> dict[str, Any]:
        data = None
        for options in self.target.attempts():
            model = self._loaded()
            with working_at(self.place, model, options.forward), _without_a_cache(model):
                if data is None:
                    data = options.data(batches, model, self.place)
                    data.tokens = (
                        data.tokens or MOST_TOKENS if options.weight_bits < 8 else data.tokens
                    )
                    data.unseen = (
                        list(options.data(held_out, model, self.place)) if held_out else []
                    )
                    name = self._name(data)
                    if done := self.ranks.of_first(partial(self.output.start, name)):
                        return done
                data.batches.model = model
                job = Job(model, data, options.techniques, True, self.place)
                model, outcome = run_job(job, self.target.restrict(job, options))
            if not outcome.error > FAIR:
                break
        judge(model, outcome)
        return self.ranks.of_first(lambda: self._write(model, outcome))


def float_source(source: str | os.PathLike[str], trust_remote_code: bool) -> Source:
    opened = Source(source, trust_remote_code)
    if opened.quantization:
        raise FileError(f"{opened.name!r} is already quantized. Start from the float model.")
    opened.model_classes()
    return opened


@ordinary_tensors()
def quantize_pretrained(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    batches: Iterable[Any],
    device: torch.device | str | int | None = None,
    format: str = "fxq",
    *,
    trust_remote_code: bool = False,
    held_out: Iterable[Any] = (),
    progress: bool = False,
    **options: Any,
) -> Report:
    """Quantizes the transformers model in a folder or on the hub, and writes it to `output`.

    `batches` and `options` are those of `quantize`. `format` is "fxq" or "compressed-tensors".
    The error is measured on the batches that are `held_out`, if there are any.
    The device is by default an accelerator if there is one. Called again after it was stopped, it
    goes on from the last block that it finished. `progress` shows that in a log too, and not only
    on a terminal.
    """
    check_type("output", output, (str, os.PathLike), "a folder")
    check_choice("format", format, FORMATS)
    target, device = FORMATS[format](options_of(options)), device_for(device)
    with _with_ranks(device, target.options.merge_ranks) as ranks, contextlib.ExitStack() as stack:
        opened, folder = (
            ranks.each(lambda: float_source(source, trust_remote_code)),
            Output(Path(output)),
        )
        ranks.of_first(lambda: stack.enter_context(folder.opened()))
        place = Workplace(device, Pager(is_on=True))
        if not ranks.own:
            place.pager.folder = folder.work
            place.journal, place.shows_progress = folder.journal, progress
        run = _Run(opened, folder, target, place, ranks)
        ranks.each(run.check_room)
        return Report(**run.report(batches, list(held_out)))
