"""Run by torchrun, as one of two ranks. It saves what test_distributed.py then checks."""

import contextlib
import copy
import sys
import warnings
from collections import Counter

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpoints
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fxq
from checkpoints import TOKENS, built
from fxq.ptq.techniques import driver
from fxq.ptq.techniques.tasks import Task
from helpers import batch
from trainable import gradients, prepared_net, ranges_of, residual_net, state_of


def shard(step, rank, shape=(4, 8, 8)):
    """Rank 0 has the least values, and rank 1 the greatest."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randn(8, *shape, generator=generator) * (1 + step) + (6 * rank - 3)


def run(model, steps=range(3), shape=(4, 8, 8)):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in steps:
        optimizer.zero_grad()
        model(shard(step, dist.get_rank(), shape)).square().mean().backward()
        optimizer.step()
    return model


def collectives(action):
    """Not by the profiler, whose records gloo's threads may still write to once it has stopped."""
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    action()
    return count() - before


def perceptron():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))


def counted(model, shape):
    ddp = run(DistributedDataParallel(model), range(2), shape)

    def accumulate():
        with ddp.no_sync():
            ddp(shard(0, 0, shape)).sum().backward()
        run(ddp, [2], shape)

    return collectives(lambda: run(ddp, [2], shape)), collectives(accumulate)


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


@contextlib.contextmanager
def warned(into):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fxq.FxqWarning)
        yield
    into += [str(w.message) for w in caught if w.category is fxq.FxqWarning]


def with_ddp():
    rank, results = dist.get_rank(), {"warnings": []}
    for kind in ("default", "learned"):
        results[kind] = state_of(run(DistributedDataParallel(prepared_net(kind, seed=rank))).module)
    compiled = torch.compile(prepared_net(seed=rank), fullgraph=True, backend="aot_eager")
    results["compiled"] = state_of(run(DistributedDataParallel(compiled)).module._orig_mod)
    pair = prepared_net(), Checkpointed(prepared_net())
    results["checkpointed"] = [
        list(gradients(run(DistributedDataParallel(model), [0])).values()) for model in pair
    ]
    mapping, example = fxq.get_default_qat_qconfig_mapping(), (torch.ones(1, 16),)
    results["collectives"] = [
        (counted(residual_net().train(), (4, 8, 8)), counted(prepared_net(), (4, 8, 8))),
        [
            counted(m, (16,))
            for m in (perceptron(), fxq.prepare_qat_fx(perceptron(), mapping, example))
        ],
    ]
    uneven = DistributedDataParallel(prepared_net())
    with warned(results["warnings"]):
        with uneven.join():
            run(uneven, range(1 + rank))
        run(DistributedDataParallel(prepared_net("histogram")), [0])
    results["uneven"] = ranges_of(uneven.module)
    # With no wrapper nothing is shared, so one rank can run by itself.
    results["alone"] = collectives(lambda: run(prepared_net(), range(rank)))
    return results


def by_block(model):
    for block in (model.stem, model.conv, model.fc, model):
        fully_shard(block)
    return model


def sharded_net(whole, start):
    if start == "whole":
        return by_block(copy.deepcopy(whole))
    torch.manual_seed(0)
    model, rest = residual_net().train(), (fxq.get_default_qat_qconfig_mapping(), (batch(),))
    if start == "sharded":
        prepared = []
        assert not collectives(lambda: prepared.append(fxq.prepare_qat_fx(by_block(model), *rest)))
        return prepared[0]
    sharded = by_block(fxq.prepare_qat_fx(copy.deepcopy(model).to("meta"), *rest))
    options = checkpoints.StateDictOptions(full_state_dict=True)
    checkpoints.set_model_state_dict(
        sharded.to_empty(device="cpu"), model.state_dict(), options=options
    )
    return sharded


def weights_kept_for_the_backward():
    """The bytes of the blocks' rounded weights after a forward, and each way's gradient."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(48, 48) for _ in range(3)))
    x, mapping = torch.randn(2, 48), {"": fxq.get_weight_only_qconfig(4, 8)}
    whole, sharded = (fxq.prepare_qat_fx(model, mapping, (x,)) for _ in range(2))
    for block in (*sharded, sharded):
        fully_shard(block)
    saved, inputs = [], [x.clone().requires_grad_() for _ in range(2)]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = sharded(inputs[0])
    kept = [t.untyped_storage().nbytes() for t in saved if t.numel() == 48 * 48]
    (y.square().sum() + whole(inputs[1]).square().sum()).backward()
    return kept, [x.grad for x in inputs]


def with_fsdp(kind, start="whole"):
    whole = prepared_net(kind)
    sharded = run(sharded_net(whole, start))
    try:
        fxq.convert_fx(sharded)
    except fxq.FxqError as error:
        graph_break = str(error)
    options = checkpoints.StateDictOptions(full_state_dict=True)
    whole.load_state_dict(checkpoints.get_model_state_dict(sharded, options=options))
    return state_of(whole), graph_break


def calibration_batches():
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randn(3, 4, 8, 8, generator=generator) * size for size in (1, 40, 0.1, 3, 300)]
    batches[1][0, 0, 0, 0] = torch.nan
    return batches


def prepared_for_calibration(kind):
    if kind == "training":
        return prepared_net("learned")
    torch.manual_seed(0)
    qconfig = fxq.default_qconfig._replace(activation=getattr(fxq, kind))
    return fxq.prepare_fx(residual_net(), {"": qconfig}, (torch.ones(1, 4, 8, 8),))


def with_calibration():
    rank, data, results = dist.get_rank(), calibration_batches(), {}
    for kind in ("HistogramObserver", "MinMaxObserver", "training"):
        prepared = prepared_for_calibration(kind)
        fxq.calibrate(prepared, data[:1] if rank else data[1:4])
        fxq.calibrate(prepared, data[4:] if rank else [])
        results[kind] = state_of(prepared)
    torch.manual_seed(0)
    results["quantize"] = state_of(fxq.quantize(residual_net(), [data[2 + rank]]))
    torch.manual_seed(0)
    rows = torch.randn(2, 256, 16)
    rows[1, ::9] *= 3000  # which rank 0 never sees
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.LayerNorm(16)).eval()
    results["auto"] = state_of(fxq.quantize(model, rows[rank].split(32)))
    try:
        fxq.calibrate(prepared, [torch.ones(1, 4 - rank, 8, 8)])
    except (fxq.CalibrationError, RuntimeError) as error:
        results["failure"] = str(error)
    if rank:
        fxq.calibrate(prepared, data, merge_ranks=False)  # which would hang if it waited for rank 0
    return results


def with_blocks(folder):
    rank, seen, gather, solve = dist.get_rank(), Counter(), driver.gather, Task.solve
    driver.gather = lambda walk, *a: seen.update(batches=len(walk.named)) or gather(walk, *a)
    Task.solve = lambda *a: seen.update(solves=1) or solve(*a)
    shard = [transformers.BatchEncoding(batch) for batch in TOKENS[rank::2]]
    quantized = fxq.quantize(built("Mixtral"), shard, weight_bits=4)
    results = {"blocks": state_of(quantized), "work": dict(seen)}
    source, batches = f"{folder}/source", TOKENS
    results["report"] = str(fxq.quantize_pretrained(source, f"{folder}/out", batches, "cpu"))
    try:
        fxq.quantize_pretrained(source, source, batches, "cpu")
    except fxq.FxqError as error:
        results["refusal"] = str(error)
    return results


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = with_calibration() | with_ddp() | with_blocks(sys.argv[1])
    found |= {f"fsdp {kind}": with_fsdp(kind) for kind in ("default", "learned")}
    found["kept by fsdp"] = weights_kept_for_the_backward()
    found |= {f"fsdp from {start}": with_fsdp("default", start) for start in ("meta", "sharded")}
    torch.save(found, f"{sys.argv[1]}/{dist.get_rank()}.pt")
    dist.destroy_process_group()
