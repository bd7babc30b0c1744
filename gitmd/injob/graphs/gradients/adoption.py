"""A leaf adopts its gradient's memory as `.grad`, unless something else still holds that very tensor. Two leaves that
adopt views of one gradient share their `.grad`, and clipping then scales it twice.

PyTorch decides for each leaf in turn, while a stage delivers all at once. So the stage decides in its place.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch

from ...torchutil import tensor_compare
from ...torchutil.tensor_compare import Tensor

Strides = tuple[int, ...]


def leaf_strides(node: Any) -> Strides | None:
    """Those that its `.grad` gets, if the node belongs to a dense leaf."""
    leaf = getattr(node, "variable", None)
    is_dense = leaf is not None and leaf.layout is torch.strided and tensor_compare.is_dense(leaf)
    return leaf.stride() if is_dense else None  # type: ignore[union-attr]


def held_by(gradients: Iterable[Tensor]) -> set[int]:
    """The tensors that these keep alive, by `_cdata`."""
    return {held._cdata for each in gradients if each is not None for held in (each, each._base) if held is not None}


def for_leaf(gradient: Tensor, strides: Strides, *held: Collection[int]) -> Tensor:
    """What PyTorch would make the leaf's `.grad`, as a tensor that holds no other."""
    if gradient.layout is not torch.strided:
        return gradient
    if any(gradient._cdata in each for each in held):
        return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)
    return gradient.detach() if gradient._is_view() else gradient
