"""Compiles a function that has been replayed, slowly enough for the lever to end meanwhile."""

import time

import torch


def work(x):
    return x.sin().cos().tanh().exp().sqrt()


def slow_backend(graph, _):
    time.sleep(1)
    print("same code", work.__code__ is traced)
    return graph


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
with torch.no_grad():
    for _ in range(12):
        work(torch.ones(4, 8, device=device))
    traced = work.__code__
    print(torch.compile(lambda x: work(x).sum(), backend=slow_backend)(torch.ones(4, 8, device=device)).item())
