"""Runs a model whose graph takes 4 GiB, and then takes all but 1 GiB of the card for itself."""

import torch
from torch import nn


class Wasteful(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + x.new_ones(1 << 29).mul(2)[5]


def main():
    torch.manual_seed(0)
    small, large = (cls(*(nn.Linear(8, 8) for _ in range(9))).cuda() for cls in (nn.Sequential, Wasteful))
    x = torch.randn(4, 8, device="cuda")
    small(x)
    free = torch.cuda.mem_get_info()[0]
    with torch.no_grad():
        print([large(x + step).sum().item() for step in range(14)])
        ballast = torch.empty(free - (1 << 30), dtype=torch.uint8, device="cuda")
        print([small(x + step).sum().item() for step in range(14)])
        del ballast
        torch.cuda.empty_cache()
        print([large(x + step).sum().item() for step in range(14)])


if __name__ == "__main__":
    main()
