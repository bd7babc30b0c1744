"""Keys for the layouts of lists of tensors, found quickly when the lists come in the same order as before."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence

import torch

from . import tensor_compare
from .tensor_compare import Tensor

MAX_KNOWN = 4096
_address, _is_leaf = torch.Tensor.data_ptr, operator.attrgetter("is_leaf")


class _Known:
    def __init__(self, tensors: Sequence[Tensor], layouts: Hashable) -> None:
        self.key = frozenset([layouts])  # which is hashed only once
        self.successor = self
        self._count = len(tensors)
        self._check = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        self._masks = list(map(tensor_compare.alignment_mask, tensors))
        self._rest = self._unchecked(tensors)

    def _unchecked(self, tensors: Sequence[Tensor]) -> list[object]:
        """The parts of `call_key` that PyTorch's guards leave out."""
        addresses = list(map(_address, tensors))
        return [*map(operator.and_, addresses, self._masks), *map(bool, addresses), *map(_is_leaf, tensors)]

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        return len(tensors) == self._count and self._check(*tensors) and self._unchecked(tensors) == self._rest


class LayoutKeys:
    def __init__(self) -> None:
        self._known: dict[Hashable, _Known] = {}
        self._last = _Known((), ())

    def of(self, tensors: Sequence[Tensor]) -> Hashable:
        """Equal for two lists exactly if their tensors have equal `call_key`s."""
        known: _Known | None = self._last.successor
        if not (known and known.fits(tensors)):
            if (known := self._known.get(layouts := tuple(map(tensor_compare.call_key, tensors)))) is None:
                if len(self._known) >= MAX_KNOWN:
                    self._known.clear()
                known = self._known[layouts] = _Known(tensors, layouts)
            self._last.successor = known
        self._last = known
        return known.key
