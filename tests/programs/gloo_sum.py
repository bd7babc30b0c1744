"""Sums a tensor over all ranks, in pieces of CHUNK elements."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, chunk = dist.get_rank(), int(os.environ.get("CHUNK", 64))
values = torch.arange(1 << 15) * (rank + 1)
dist.barrier()
began = time.monotonic()
for piece in values.split(chunk):
    dist.all_reduce(piece)
seconds = time.monotonic() - began
with open(f"sum-{rank}.bin", "wb") as out:
    out.write(values.numpy().tobytes())
print(f"rank={rank} chunk={chunk} items={len(values)} seconds={seconds:.6f}\n", end="")
dist.destroy_process_group()
