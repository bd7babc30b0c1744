"""A recorded backward pass keeps the nodes alive that add to the weights' gradients, where a program's own passes would
get new ones. Such a node remembers its weight's shape, so it must go when the program resizes the weight."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable

from ...torchutil import hidden_writes
from ...torchutil.tensor_compare import Tensor
from ...torchutil.weak_set import WeakSet


class Shapes(dict):  # type: ignore[type-arg]
    """Of one plan's weights, by `_cdata`. Unlike a plain dictionary, it can be held weakly."""


class Accumulators:
    def __init__(self) -> None:
        self.drop_plans: Callable[[], None] = lambda: None
        self._held: WeakSet[Shapes] = WeakSet()

    def hold(self, weights: Iterable[Tensor]) -> Shapes:
        """For as long as the result lives."""
        hidden_writes.watch_resizes(self)
        self._held.add(shapes := Shapes((each._cdata, each.shape) for each in weights if each.is_leaf))
        return shapes

    def after_resize(self, tensor: Tensor) -> None:
        """An empty one has only been put aside, and will come back."""
        if tensor.numel() and any(each.get(tensor._cdata, tensor.shape) != tensor.shape for each in self._held):
            self._held = WeakSet()
            self.drop_plans()
            gc.collect()
