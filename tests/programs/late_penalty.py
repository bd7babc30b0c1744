"""`late_penalty.py DEVICE [NAME]`: an imported function takes second derivatives late in the run, if it is named."""

import sys

import penalties
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(first := nn.Linear(32, 32), nn.Tanh(), first, nn.Tanh()).to(sys.argv[1])
SOURCE = f"def late_loss(output, x): return {f'penalties.{sys.argv[2]}(output, x)' if sys.argv[2:] else 0}"
exec(SOURCE)  # so that this script spells the name only when it is given
for step in range(14):
    x = torch.randn(16, 32, device=sys.argv[1], requires_grad=True)
    output = model(x)
    loss = output.sin().sum() + output.square().sum()
    model.zero_grad()
    penalties.scaled_backward(loss + late_loss(output, x) if step >= 11 else loss)  # noqa: F821
    print(hash(tuple(value for each in model.parameters() for value in each.grad.flatten().tolist())))
