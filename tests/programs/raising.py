"""`raising.py DEVICE`: raises at each stage of a lever's work, and prints whether the error kept a variable alive.

A program that recovers from running out of memory needs the failed call's tensors gone, with no garbage collection.
"""

import contextlib
import gc
import itertools
import sys
import weakref

import torch
import torch._dynamo  # or the first checkpoint would import it, which keeps the caller's frames
from no_region import no_region
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICE = sys.argv[1]
STEPS = 9


class Rows(torch.utils.data.Dataset):
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        return torch.ones(8).sin() * (1 / (index - self.bad))


def layers(self, x):
    return self[1](self[0](x).tanh().exp().sin()).cos().square()


def failing(self, x, flag):
    y = layers(self, x)
    return y[:, :1] @ x if flag.sum() > 0 else y


def plainly(self, x, flag):
    return failing(self, x, flag) + 1


def in_a_checkpoint(self, x, flag):
    return checkpoint(failing, self, x, flag, use_reentrant=False) + 1


def in_a_reentrant_checkpoint(self, x, flag):
    return checkpoint(failing, self, x, flag, use_reentrant=True) + 1


@no_region
def attempt(watched, action, *args):
    own = torch.zeros(1)
    watched.append(weakref.ref(own))
    action(*args)


@no_region
def step(model, is_bad):
    x = torch.ones(4, 8, device=DEVICE, requires_grad=True)
    model(x, torch.full((1,), float(is_bad), device=DEVICE)).sum().backward()


@no_region
def step_with_a_hook(model, optimizer, where):
    x = torch.ones(4, 8, device=DEVICE, requires_grad=True) * 2
    y = model(x, torch.zeros(1, device=DEVICE))
    for name, tensor in (("output", y), ("input", x)):
        tensor.register_hook(lambda gradient, name=name: gradient * (1 / (name != where)))
    loss = y.sum()
    if where == "weight":
        with torch.no_grad():
            model[1].weight.mul_(1)
    loss.backward()
    optimizer.param_groups[0]["lr"] = "none" if where == "optimizer" else 0.01
    optimizer.step()


@no_region
def model_of(forward):
    return type("Model", (nn.ModuleList,), {"forward": forward})([nn.Linear(8, 8), nn.Linear(8, 8)]).to(DEVICE)


@no_region
def outlives(action, *args):
    watched = []
    with contextlib.suppress(RuntimeError, TypeError, ZeroDivisionError):
        attempt(watched, action, *args)
        return False
    return watched[0]() is not None


def main():
    gc.disable()
    for forward in (plainly, in_a_checkpoint, in_a_reentrant_checkpoint):
        for bad in range(STEPS):
            model = model_of(forward)
            print(forward.__name__, bad, [outlives(step, model, each == bad) for each in range(STEPS)])
        for where, bad in itertools.product(("output", "input", "weight", "optimizer"), (3, 4, STEPS - 1)):
            optimizer = torch.optim.Adam((model := model_of(forward)).parameters(), foreach=True)
            places = [where if each == bad else None for each in range(STEPS)]
            print(forward.__name__, where, bad, [outlives(step_with_a_hook, model, optimizer, each) for each in places])
    for bad in range(STEPS):
        batches = iter(torch.utils.data.DataLoader(Rows(bad)))
        print("loader", bad, [outlives(next, batches) for _ in range(STEPS)])


main()
