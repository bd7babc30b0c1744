"""Attention as people spell it, and look-alikes. Prints how far each one's last result is from its first."""

import json
import sys

import torch
from torch import nn
from torch.nn import functional


def scaled_and_biased(q, k, v, bias):
    return (q @ k.transpose(-1, -2) / 4 + bias.mT).softmax(-1) @ v


def causal(q, k, v, bias):
    scores = (0.25 * (q @ k.mT)).masked_fill(torch.ones_like(bias).tril() == 0, float("-inf"))
    return functional.dropout(functional.softmax(scores, dim=-1), 0.1, training=False) @ v


def with_casts_and_returned_weights(q, k, v, bias):
    weights = torch.softmax(torch.matmul(q, k.mT) * 0.25 + bias + bias[0], 3, dtype=torch.float64).to(q.dtype)
    return torch.matmul(weights, v) + weights.sum(-2)[..., None]


def three_dimensions(q, k, v, bias):
    return torch.bmm(torch.bmm(q[0], k[0].mT).softmax(2), v[0]).view(-1, 16)


def trained(q, k, v, bias):
    return scaled_and_biased(q, k, v, bias)


def over_the_queries(q, k, v, bias):
    return (q @ k.mT).softmax(-2) @ v


def scaled_after_the_bias(q, k, v, bias):
    return ((q @ k.mT + bias) * 2).softmax(-1) @ v


def capped(q, k, v, bias):
    return (q @ k.mT).tanh().softmax(-1) @ v


def filled_with_zeros(q, k, v, bias):
    return (q @ k.mT).masked_fill(bias > 0, 0).softmax(-1) @ v


def changed_in_place(q, k, v, bias):
    scores = q @ k.mT
    scores[..., 0].add_(3)
    return scores.softmax(-1) @ v


def shares_its_keys(q, k, v, bias):
    return (q @ k[:, :1].mT).softmax(-1) @ v


def model_of(attend):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.bias = nn.Linear(8, 96), nn.Parameter(torch.randn(2, 24, 24))

        def forward(self, x):
            q, k, v = self.qkv(x.sin().cos().exp().sqrt().log()).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            return attend(q, k, v, self.bias).tanh().sin().exp()

    return Model().to(sys.argv[1])


def main():
    moved = {}
    for case in list(globals().values()):
        if getattr(case, "__code__", None) and case.__code__.co_varnames[:1] == ("q",):
            torch.manual_seed(0)
            model, x, results = model_of(case), torch.randn(3, 24, 8, device=sys.argv[1]), []
            with torch.set_grad_enabled(case is trained):
                for _ in range(8):
                    result = model(x)
                    results.append(torch.autograd.grad(result.sum(), model.bias)[0] if case is trained else result)
            moved[case.__name__] = float((results[0] - results[-1]).norm() / results[0].norm())
    print(json.dumps(moved))


main()
