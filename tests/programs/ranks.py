"""Trains under DistributedDataParallel, with gradient accumulation, and prints a digest of the weights."""

import contextlib
import hashlib
import sys

import torch
from torch import distributed, nn


def main():
    device = sys.argv[1]
    distributed.init_process_group("gloo")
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
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
