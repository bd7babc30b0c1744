"""Which memory a tensor or a NumPy array lies in."""

from __future__ import annotations

from typing import Any

import torch

from .value_kinds import kind_of

Span = tuple[int, int]  # an address and a length


def is_on_the_host(value: Any) -> bool:
    """Whether it is an array, or a dense tensor in the host's memory."""
    kind = kind_of(type(value))
    return kind == "array" or (kind == "tensor" and value.is_cpu and value.layout is torch.strided)


def span(array: Any) -> Span:
    """All the memory that a tensor or a NumPy array may reach."""
    if isinstance(array, torch.Tensor):
        storage = array.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    steps = [stride * (size - 1) for stride, size in zip(array.strides, array.shape)]
    start = array.__array_interface__["data"][0] + sum(step for step in steps if step < 0)
    return start, sum(map(abs, steps)) + array.itemsize if array.size else 0


def overlap(ours: list[Span], theirs: list[Span]) -> bool:
    return any(a < b + m and b < a + n for a, n in ours for b, m in theirs if n and m)
