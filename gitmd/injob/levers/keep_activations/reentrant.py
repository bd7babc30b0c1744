"""For a reentrant checkpoint, the forward pass builds the graph that the recomputation would build.

PyTorch's own backward pass then runs its nested pass through that graph, so gradients are summed in the same order.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...torchutil import process_state
from . import rehearsal
from .call import Call
from .store import Slot, Store


class _Roots(torch.autograd.Function):  # type: ignore[misc]
    """Stand for the outputs in the nested pass, without holding their memory."""

    @staticmethod
    def forward(_: Any, *outputs: Any) -> tuple[Any, ...]:
        return tuple(each.new_empty_strided(each.shape, [0] * each.ndim) for each in outputs)

    @staticmethod
    def backward(_: Any, *gradients: Any) -> tuple[Any, ...]:
        return gradients


def _unpack(slot: Slot) -> Any:
    return slot.tensor


def _hand_over(theirs: Any, ours: Any) -> None:
    theirs.grad, ours.grad = ours.grad, None


def _is_autocast() -> bool:
    return bool(torch.is_autocast_enabled(process_state.DEVICE) or torch.is_autocast_enabled("cpu"))


def suits(call: Call) -> bool:
    """The recomputation gets a new leaf for each argument, which changes what `is` and autocast's cache make of it."""
    tensors = [each for each in call.args if isinstance(each, torch.Tensor)]
    wanted = [each for each in tensors if each.requires_grad]
    is_cached = _is_autocast() and any(each.is_leaf and each.dtype is torch.float32 for each in wanted)
    return bool(wanted) and not is_cached and not call.repeats.intersection(map(id, tensors))


class Forward:
    """One forward pass, inside PyTorch's checkpoint, and later the answer to its recomputation."""

    def __init__(self, call: Call, store: Store, cached_casts: Sequence[Any]) -> None:
        self._call, self._store, self._cached_casts = call, store, cached_casts
        self._leaves: list[Any] = []
        self._roots: tuple[Any, ...] = ()

    def run(self, around: AbstractContextManager[None]) -> Any:
        """A call that is followed, by `around`, is never kept."""
        call, store = self._call, self._store
        if not store.keeps:
            with around:
                return call.function(*call.args)
        # A later use outside the checkpoint shares such a cast, and so its place in the backward pass.
        for weight in self._cached_casts:
            torch.matmul(weight, weight.new_empty((weight.shape[-1], 0)))
        self._leaves = rehearsal.leaves(call.args)
        with rehearsal.as_recomputed(), torch.autograd.graph.saved_tensors_hooks(store.pack, _unpack):
            result = call.function(*self._leaves)
            outputs = result if type(result) is tuple else (result,)
            wanted = [each is not None and each.requires_grad for each in outputs]
            roots = iter(_Roots.apply(*(each for each, is_wanted in zip(outputs, wanted) if is_wanted)))
        self._roots = tuple(next(roots) if is_wanted else None for is_wanted in wanted)
        detached = {id(each): each.detach() for each in outputs if each is not None}
        return tuple(detached.get(id(each)) for each in outputs) if type(result) is tuple else detached[id(result)]

    def recompute(self, *inputs: Any) -> Any:
        """PyTorch has entered the forward pass's autocast, and reads the gradients of `inputs` afterwards."""
        store, function = self._store, self._call.function
        if not (self._roots and store.open()):
            return function(*inputs)
        if store.is_check:
            slots = iter(store.slots)

            def pack(tensor: Any) -> Any:
                if (reference := next(slots, None)) and (slot := reference()):
                    store.compare(slot, tensor)
                return tensor.detach()

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                return function(*inputs)
        for ours, theirs in zip(self._leaves, inputs):
            if isinstance(ours, torch.Tensor) and ours.requires_grad:
                ours.register_post_accumulate_grad_hook(functools.partial(_hand_over, theirs))
        return self._roots
