"""Run by torchrun, on a GPU for each rank. It saves what test_cuda.py then checks."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fxq
from helpers import batch
from trainable import prepared_net, ranges_of, residual_net, state_of, train

if __name__ == "__main__":
    torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    steps = [rank, 2 + rank]
    ddp = train(DistributedDataParallel(prepared_net(device="cuda")), steps)
    sharded = prepared_net(device="cuda")
    for block in (sharded.stem, sharded.fc, sharded):
        fully_shard(block)
    found = {"ddp": ranges_of(ddp.module)}
    found["fsdp"] = {
        k: v.cpu() for k, v in train(sharded, steps).named_buffers() if k in found["ddp"]
    }
    torch.manual_seed(0)
    quantized = fxq.quantize(residual_net().eval().cuda(), [batch(size=32).cuda() * (1 + rank)])
    torch.save(found | {"quantize": state_of(quantized)}, f"{sys.argv[1]}/{rank}.pt")
    dist.destroy_process_group()
