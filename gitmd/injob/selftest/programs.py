"""For each lever that can act on a CPU, a small program that makes it act. Each returns its results."""

from __future__ import annotations

import functools
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..shared import resource_limits
from ..torchutil.tensor_compare import Tensor

STEPS, WIDTH = 6, 8
MAX_WAIT_S = 60.0
_OPTIMIZERS = "Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop"
_OPTIONS: dict[str, dict[str, Any]] = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True, "weight_decay": 0.1}}

Program = Callable[[Callable[[], bool]], list[Tensor]]
"""A program is given a function that says whether the lever has acted."""


def model() -> Any:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(), nn.GELU(), nn.Linear(WIDTH, WIDTH))


def _trains(names: tuple[str, ...], _: Callable[[], bool]) -> list[Tensor]:
    results = list[Tensor]()
    for name in names:
        net, scaler = model(), torch.amp.GradScaler("cpu")
        optimizer = getattr(torch.optim, name)(net.parameters(), lr=0.01, foreach=True, **_OPTIONS.get(name, {}))
        for step in range(STEPS):
            net.train(step != STEPS - 1)
            (net if step % 3 else optimizer).zero_grad(set_to_none=step % 2 == 0)
            scaler.scale(net(torch.randn(4, WIDTH)).square().sum()).backward()
            scaler.unscale_(optimizer)
            results.append(nn.utils.clip_grad_norm_(net.parameters(), 1.0, foreach=True))
            scaler.step(optimizer)
            scaler.update()
        results += [each.detach() for each in net.parameters()]
    return results


def _checkpoints(_: Callable[[], bool]) -> list[Tensor]:
    results = list[Tensor]()
    for is_reentrant in (False, True):
        net = model()
        for step in range(2 * STEPS):
            x = torch.randn(4, WIDTH, requires_grad=True)
            loss = checkpoint(net, x, use_reentrant=is_reentrant).square().sum()
            if step == 2 * STEPS - 2:
                net[0].weight.data.mul_(2)  # the recomputation must see this change
            loss.backward()
            results += [x.grad, net[0].weight.grad.clone()]
    return [*results, torch.rand(1)]


def _sorts(_: Callable[[], bool]) -> list[Tensor]:
    values, results = torch.randint(200, (1 << 18,), dtype=torch.uint8), list[Tensor]()
    for step in range(STEPS):
        values[0] = step == STEPS - 1
        results += values.sort()
    return results


def _scans(_: Callable[[], bool]) -> list[Tensor]:
    return [each for _ in range(2) for each in torch.randint(1000, (1 << 16,)).float().cummax(0)]


class _Attends(nn.Sequential):  # type: ignore[misc]
    def forward(self, images: Tensor) -> Tensor:
        x = super().forward(images)
        half = nn.functional.scaled_dot_product_attention(x, x, x).bfloat16()
        return nn.functional.scaled_dot_product_attention(half, half, half)


def _multiplies(_: Callable[[], bool]) -> list[Tensor]:
    """Runs a convolution, a product and attention, forward and backward."""
    from ..levers.precision import lever  # imported here, so that a failure affects no other lever

    lever.MIN_MULTIPLICATIONS = 1
    model, results = _Attends(nn.Conv2d(2, 2, 1), nn.Linear(32, 32)), list[Tensor]()
    for _step in range(6):
        y = model(images := torch.randn(1, 2, 32, 32, requires_grad=True))
        results += [y.detach(), *torch.autograd.grad(y.sum(), [images, *model.parameters()])]
    return results


class _Augmented(torch.utils.data.Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> Any:
        return {"x": torch.full((WIDTH,), index) + torch.rand(WIDTH), "y": random.random()}


def _loads(has_acted: Callable[[], bool]) -> list[Tensor]:
    """Workers take a while to start, so the same epoch is repeated until they have."""
    # The result is saved for other jobs, so it must not depend on this job's CPUs and memory.
    resource_limits.workers = lambda *_, **__: (1, 1)
    loader = torch.utils.data.DataLoader(_Augmented(), 2, shuffle=True)
    deadline, is_last, results = time.monotonic() + MAX_WAIT_S, False, list[Tensor]()
    while not is_last:
        is_last, results = has_acted() or time.monotonic() > deadline, []
        torch.manual_seed(0)
        random.seed(0)
        for batch in loader:
            results += batch.values()
            time.sleep(0.002)
    return [*results, torch.rand(1)]


PROGRAMS: dict[str, Program] = {
    "levers.lean_step.lever": functools.partial(_trains, _OPTIMIZERS),
    "levers.fused_optimizer": functools.partial(_trains, _OPTIMIZERS[:2]),
    "levers.keep_activations.lever": _checkpoints,
    "levers.precision.lever": _multiplies,
    "levers.reuse": _sorts,
    "levers.scans": _scans,
    "loader.lever": _loads,
}
