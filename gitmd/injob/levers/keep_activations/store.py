"""The tensors that one checkpointed call has saved for its backward pass."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch

from ...gate.live_gate import LiveGate
from ...torchutil import process_state, tensor_compare
from ...torchutil.shared_storages import key, storage_of
from .room import ArenaCopy, Room
from .watch import Watch, stamps


class Slot:
    """What autograd holds for one saved tensor. It has the attributes that PyTorch's own pack hook reads."""

    __slots__ = ("__weakref__", "device", "dtype", "holder", "place", "shape", "tensor", "version")

    def __init__(self, like: Any) -> None:
        self.shape, self.dtype, self.device = like.shape, like.dtype, like.device
        self.tensor: Any = None
        self.holder: Any = None  # what PyTorch's own pack hook has returned for it
        self.place: tuple[int, int, tuple[int, ...]] | None = (
            None  # which storage of the arena's copy, an offset and strides
        )
        self.version = 0


class Outcomes:
    """What the backward passes have shown. Autograd's threads gather it, and the main one gives it to the gate."""

    def __init__(self, gate: LiveGate) -> None:
        self.gate = gate
        self.has_skipped = False
        self.deviations: dict[int, float | None] = {}  # by path
        self._failure: str | None = None

    def absorb(self) -> None:
        error = process_state.own_error()
        if not isinstance(error, (torch.OutOfMemoryError, process_state.Unfit)):
            self._failure = process_state.describe(error)

    def report(self) -> None:
        while self.deviations:
            self.gate.checked(*self.deviations.popitem())
        if self._failure:
            self.gate.refuse("failed", self._failure)
        elif self.has_skipped:
            self.has_skipped = False
            self.gate.applied()


class Store:
    def __init__(self, outcomes: Outcomes, keeps: bool) -> None:
        self.outcomes, self.keeps = outcomes, keeps
        self.slots: list[weakref.ref[Slot]] = []
        self.in_place_bytes = 0
        self.is_check = False  # the recomputation runs all the same, and is compared
        self._watch: Watch | None = None
        self._arena_copy: ArenaCopy | None = None
        self._number = 0
        self._storages: list[int] = []
        self._stamps: list[int] = []

    def pack(self, tensor: Any) -> Slot:
        slot = Slot(tensor)
        if self.keeps:
            slot.tensor, slot.version = tensor.detach(), tensor._version
        self.slots.append(weakref.ref(slot))
        return slot

    def _live(self) -> list[Slot]:
        return [slot for reference in self.slots if (slot := reference()) is not None]

    def _held(self) -> list[Any]:
        return [slot.tensor for slot in self._live() if slot.tensor is not None]

    def saved_bytes(self) -> int:
        return sum(slot.shape.numel() * slot.dtype.itemsize for slot in self._live())

    def drop(self) -> None:
        self.keeps, self._watch, self._arena_copy, self.in_place_bytes = False, None, None, 0
        for slot in self._live():
            slot.tensor = None

    def seal(self, watch: Watch, room: Room) -> bool:
        """Puts the tensors away after the forward pass. Returns whether there was room."""
        slots, device = self._live(), room.memory.device
        if not self.keeps or any(slot.tensor._version != slot.version for slot in slots):
            return False
        own: dict[int, list[Slot]] = {}
        for slot in slots:
            if (storage := key(slot.tensor)) not in watch.outside:
                own.setdefault(storage, []).append(slot)
        groups = [group for group in own.values() if group[0].device == device]
        groups = [group for group in groups if storage_of(group[0].tensor).nbytes()]
        storages = [storage_of(group[0].tensor) for group in groups]
        if room.holds_in_place(self, sum(each.nbytes() for each in storages)):
            self._storages = list(own)
        elif arena_copy := room.copy(storages):
            self._arena_copy = arena_copy
            for index, group in enumerate(groups):
                for slot in group:
                    slot.place, slot.tensor = (index, slot.tensor.storage_offset(), slot.tensor.stride()), None
            self._storages = list(map(key, self._held()))
        else:
            return False
        self._watch, self._stamps, self._number = watch, stamps(self._held()), watch.path.number
        self.is_check = self.outcomes.gate.is_due(self._number)
        return True

    def open(self) -> bool:
        """Once, in the backward pass. Returns whether every slot has the tensor that a recomputation would save."""
        try:
            if self._open():
                if self.is_check:
                    self.outcomes.deviations.setdefault(self._number, None)
                self.outcomes.has_skipped |= not self.is_check
                return True
        except Exception:
            self.outcomes.absorb()
        self.drop()
        return False

    def _open(self) -> bool:
        watch, arena_copy, self._watch, self._arena_copy, self.in_place_bytes = (
            self._watch,
            self._arena_copy,
            None,
            None,
            0,
        )
        if not (watch and self.outcomes.gate.is_wanted and not process_state.State.has_left):
            return False
        if stamps(self._held()) != self._stamps or not watch.allows(self._storages):
            return False
        if watch.path.has_waited:
            process_state.wait()
        if arena_copy:
            if (storages := arena_copy.fetch()) is None:
                return False
            for slot in self._live():
                if slot.place:
                    index, offset, strides = slot.place
                    empty = torch.empty(0, dtype=slot.dtype, device=slot.device)
                    slot.tensor = torch._C.TensorBase.set_(empty, storages[index], offset, slot.shape, strides)
        return True

    def compare(self, slot: Slot, recomputed: Any) -> None:
        """Integers are not compared: kernels leave seeds and workspaces unwritten where they do not need them."""
        kept, slot.tensor, deviations = slot.tensor, None, self.outcomes.deviations
        if kept is None or not kept.is_floating_point():
            return
        try:
            with self.outcomes.gate.one_off(), contextlib.suppress(torch.OutOfMemoryError):
                if kept.data_ptr() != recomputed.data_ptr():
                    moved = tensor_compare.deviation([kept], [recomputed])
                    deviations[self._number] = tensor_compare.worst(deviations.get(self._number), moved)
        except Exception:
            self.outcomes.absorb()
