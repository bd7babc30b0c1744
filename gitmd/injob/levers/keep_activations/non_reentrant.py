"""Saved-tensor hooks in front of those of a non-reentrant checkpoint, which are told of each tensor only if needed."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from ...torchutil import random_state, releases
from .call import Call
from .store import Slot, Store

_C = torch._C
_GONE = Slot(torch.empty(0, device="cpu"))


class _Hooks:
    def __init__(self, store: Store, reseeded: set[Any]) -> None:
        self._store, self._reseeded = store, reseeded
        theirs: Any = releases.saved_tensor_hooks()
        self._their_pack, self._their_unpack = theirs
        self._task: int | None = None  # the backward pass that the store serves
        self._is_first, self._told = True, 0

    def unpack(self, slot: Slot) -> Any:
        store, task = self._store, _C._current_graph_task_id()
        if self._is_first:
            self._is_first = False
            if task >= 0 and releases.backward_group() is None and store.open():
                self._task = task
                random_state.reseed(self._reseeded)
        if task == self._task and slot.tensor is not None and not store.is_check:
            tensor, slot.tensor = slot.tensor, None
            return tensor
        if task != self._task and store.keeps:
            store.drop()
        self._tell()
        tensor = self._their_unpack(slot.holder)
        store.compare(slot, tensor)
        return tensor

    def _tell(self) -> None:
        """In the order of saving. PyTorch keeps no recomputed tensor for a holder that is gone."""
        for reference in self._store.slots[self._told :]:
            if (slot := reference()) is None:
                self._their_pack(_GONE)
            else:
                slot.holder = self._their_pack(slot)
            self._told += 1


class Forward:
    """One forward pass, inside PyTorch's checkpoint."""

    def __init__(self, call: Call, store: Store, preserves_draws: bool) -> None:
        self._call, self._store = call, store
        self._reseeded = random_state.reseeded_by_checkpoint(call.args, preserves_draws)

    def run(self, around: AbstractContextManager[None]) -> Any:
        call, store = self._call, self._store
        store.slots.clear()
        with torch.autograd.graph.saved_tensors_hooks(store.pack, _Hooks(store, self._reseeded).unpack), around:
            return call.function(*call.args, **call.kwargs)
