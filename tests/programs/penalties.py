"""What `late_penalty.py` imports."""

import torch


def slope_penalty(output, x):
    [slope] = torch.autograd.grad(output.sum(), x, create_graph=True)
    return slope.square().sum()


def scaled_backward(loss, create_graph=False, updates=True):
    (loss * 2).backward(create_graph=create_graph)
