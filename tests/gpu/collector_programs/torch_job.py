"""The steps of a PyTorch job; each checks its own result."""

import torch
from torch.utils.data import DataLoader

weights = torch.ones(256, 256, device="cuda", requires_grad=True)
counter = torch.zeros(1, device="cuda")
graph = torch.cuda.CUDAGraph()


def train() -> None:
    weights.grad = None
    (weights @ weights).sum().backward()
    assert weights.grad[0, 0].item() == 512


def load() -> None:
    loader = DataLoader(range(64), batch_size=16, num_workers=2, pin_memory=True, multiprocessing_context="fork")
    assert sum(batch.cuda().sum().item() for batch in loader) == sum(range(64))


def capture() -> None:
    with torch.cuda.graph(graph):
        for _ in range(10):
            counter.add_(1)


def replay() -> None:
    before = counter.item()
    graph.replay()
    torch.cuda._sleep(100_000_000)  # some 50 ms, so that whatever the collector does next finds the job inside a call
    assert counter.item() == before + 10


def profile(launches: int) -> int:
    """How many of the launches PyTorch's own profiler saw."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(launches):
            counter.add_(0)
        torch.cuda.synchronize()
    return sum("elementwise" in event.name for event in profiler.events())


train()
counter.add_(0)
