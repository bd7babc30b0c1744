"""`hidden_waits.py DEVICE`: relies on a call to finish an earlier copy, by waiting for the GPU where no line says so.

Prints whether the copy had arrived after the last call. The stand-in has no copies, so there it is whether gitm waited.
"""

import sys

import torch
from no_region import no_region
from torch.utils.checkpoint import checkpoint

DEVICE = sys.argv[1]
counts = sys.modules["gitm_counts"]
if DEVICE == "cpu":
    sys.modules["_gitm.torchutil.process_state"].wait = lambda: setattr(counts, "waits", counts.waits + 1)


def work(x):
    return x.sin().cos().tanh().exp().sqrt()


def makes_a_constant(x, _):
    return work(x) * torch.tensor([2.0], device=DEVICE)


def indexes_by_a_list(x, _):
    return work(x)[:, [-1]]


def copies_under_a_mask(x, mask):
    y = work(x)
    y[mask] = x[mask]
    return y


def never_waits(x, _):
    return work(x) * 2


def has_a_checkpoint(x, mask):
    return checkpoint(makes_a_constant, x, mask, use_reentrant=False).sum()


@no_region
def keeps_activations(x, mask):
    return checkpoint(makes_a_constant, x, mask, use_reentrant=False).sum()


@no_region
def has_arrived(call, is_between_passes=False):
    x, host = torch.ones(4, 8, device=DEVICE), torch.zeros(1, pin_memory=DEVICE == "cuda")
    mask = torch.eye(4, 8, device=DEVICE) > 0
    for step in range(12):
        loss = call(x.clone().requires_grad_() * 2, mask) if is_between_passes else None
        waits = counts.waits
        if DEVICE == "cuda":
            torch.cuda.synchronize()
            torch.cuda._sleep(200_000_000 if step == 11 else 0)
        host.copy_(x[0, :1] * step, non_blocking=True)
        loss.backward() if is_between_passes else call(x, mask)
    return host.item() == step if DEVICE == "cuda" else counts.waits > waits


with torch.no_grad():
    for each in (makes_a_constant, indexes_by_a_list, copies_under_a_mask, never_waits):
        print(each.__name__, has_arrived(each))
for each in (has_a_checkpoint, keeps_activations):
    print(each.__name__, has_arrived(each, is_between_passes=True))
