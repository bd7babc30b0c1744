"""Trains under DistributedDataParallel, with gradient accumulation, and prints a digest of the weights."""

import contextlib
import gc
import hashlib
import sys
import weakref

import torch
import torch.distributed.nn  # imported later, as DDP would, its default arguments hold the group for good
from torch import distributed, nn


def train(device):
    torch.manual_seed(0)
    layers = [each for _ in range(4) for each in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(0.1))]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(distributed.get_rank())
    for step in range(24):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            model(torch.randn(8, 32, device=device)).square().mean().backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    weights = torch.cat([each.detach().flatten() for each in model.parameters()])
    sys.stdout.write(hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest() + "\n")


def main():
    distributed.init_process_group("gloo")
    group = weakref.ref(distributed.group.WORLD)
    train(sys.argv[1])
    # Gloo's threads need the GIL to free their last work. They abort an interpreter that is exiting, and they
    # deadlock with DDP's reducer if that is the group's last owner. So the model goes first, then the group.
    gc.collect()
    distributed.destroy_process_group()
    assert group() is None


if __name__ == "__main__":
    main()
