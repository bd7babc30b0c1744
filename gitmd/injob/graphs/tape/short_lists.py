"""`tolist` shows no operator. Programs use it for a few sizes or axes, which a tape can assume like any other read."""

from __future__ import annotations

from typing import Any

import torch

MAX_ITEMS = 16
_TYPES = (torch.int32, torch.int64, torch.bool)


def is_short(tensor: Any) -> bool:
    """Other lists are mostly results, which differ at each call."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not tensor.is_nested and tensor.dtype in _TYPES and 0 < tensor.numel() <= MAX_ITEMS


def read(tensor: Any) -> Any:
    """As `tolist`, with one operator for each item."""
    return list(map(read, tensor.unbind())) if tensor.dim() else tensor.item()
