"""Where each value that a call saves for its backward pass lies on the tape."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ...torchutil import released_memory, releases
from ...torchutil.process_state import Unfit
from ...torchutil.shared_storages import key
from ...torchutil.tensor_compare import Tensor
from ..tape.op_tape import Slot
from ..tape.recorder import Recorder
from .saver import Saved, Saver
from .weight_backups import WeightBackups

INTERNAL, GIVEN, HELD, CONSTANT = range(4)
"""A value lies in the graph's memory, in an input or output of the call, in a weight or buffer, or on the host."""
_C, _version = torch._C, operator.attrgetter("_version")


def key_or_id(tensor: Tensor) -> int:
    """A tensor that has none stands for itself."""
    return key(tensor) if _C._has_storage(tensor) else id(tensor)


class Layout:
    """Sorts the saved values of a recorded call by where they lie."""

    def __init__(
        self,
        recorder: Recorder,
        saver: Saver,
        visible: dict[Slot, Tensor],
        outputs: Sequence[Slot],
        returned: Sequence[Tensor],
    ) -> None:
        """`visible` are the roots that the program can reach after each call: inputs, casts, and then `outputs`.
        `returned` are the tensors that it gets, which lie in those."""
        self._returned = {each._cdata: place - len(returned) for place, each in enumerate(returned)}
        self.swappable: list[int] = []  # among the given: returned tensors that a node has saved as they are
        self.internal: list[Slot] = []
        self.sizes: list[int] = []  # of their storages
        self.given: list[tuple[int, bool]] = []  # a place among the visible, and whether it is that tensor itself
        self.held: list[Tensor] = []
        self.masks: dict[tuple[int, int], int] = {}  # the bits of the values that lie in each
        self.uses_host = False
        self.checkpoints, self.checkpoint_inputs = saver.checkpoints, saver.checkpoint_inputs
        self.outside_checkpoints: set[int] = set()  # internal places that are needed even if checkpoints recompute
        self.dropped_bits = self.reseeding_bits = 0
        self.backups: WeightBackups | None = None  # if the internal values stay in the graph's memory
        self.has_seen_changes = False  # to the weights that have no backup, between the two passes
        self._places: dict[object, int] = {}
        self._visible, self._outputs = {slot: place for place, slot in enumerate(visible)}, set(outputs)
        everything = saver.alive()
        self._note_versions(everything, [*visible.values(), *recorder.tape.externals.values()])
        found = [(weakref.ref(saved), *self._take(recorder, saved)) for saved in everything]
        del everything
        for number, (reference, slot, tensor) in enumerate(each for each in found if each[0]() is not None):
            self._place(recorder, reference(), slot, tensor, 1 << number)  # type: ignore[arg-type]
        self.offsets = released_memory.packed_offsets(self.sizes)
        self.all_bits = functools.reduce(operator.or_, self.masks.values(), 0)
        internal = (bits for (kind, _), bits in self.masks.items() if kind == INTERNAL)
        self.internal_bits = functools.reduce(operator.or_, internal, 0)
        self._note_weights(recorder, saver.reachable)

    def _note_weights(self, recorder: Recorder, reachable: Sequence[Tensor]) -> None:
        """`storages` are of all that the call may read and does not change, and `unsaved` is what it does not save."""
        written = {key_or_id(part) for part, _ in recorder.written.values()}
        read = {key_or_id(each) for each in reachable if not each.is_inference()} - written
        self.held_storages = set(map(key_or_id, self.held))
        unsaved = read - self.held_storages
        self.storages, self.unsaved = frozenset(read), [each for each in reachable if key_or_id(each) in unsaved]

    def _note_versions(self, everything: list[Saved], owners: list[Tensor]) -> None:
        """Finds the saved values whose version moves with their owner's. One taken through `.data` has its own."""
        owners = [each for each in owners if not each.is_inference()]
        versions = tuple(map(_version, owners))
        before = [saved.tensor._version for saved in everything]
        torch._C._increment_version(owners)
        for saved, was in zip(everything, before):
            saved.is_versioned = saved.tensor._version != was and saved.checked_by != []
        releases.set_versions(tuple(owners), versions)

    def _take(self, recorder: Recorder, saved: Saved) -> tuple[Slot, Tensor]:
        slot, tensor, saved.tensor = recorder.slot(saved.tensor), saved.detached(), None
        saved.recompute = None
        return slot, tensor

    def _place(self, recorder: Recorder, saved: Saved, slot: Slot, tensor: Tensor, bit: int) -> None:
        root, start = recorder.placements[slot].root, 0
        is_itself = root == slot and root not in self._outputs
        self.dropped_bits |= bit if saved.dropped else 0
        self.reseeding_bits |= bit if saved.reseeds else 0
        if saved.checked_by is not None:  # these come last, and are needed for as long as any dropped value is
            bit = self.dropped_bits
        if slot in recorder.tape.on_host:
            saved.kind, saved.tensor, saved.bit, self.uses_host = CONSTANT, tensor.clone(), bit, True
            saved.place = 0
        elif root in self._visible or root in recorder.tape.externals:
            if recorder.placements[root].dtype is not tensor.dtype:
                raise Unfit("saves a tensor as another type")
            start = recorder.placements[root].offset
            if root in self._outputs and saved.itself in self._returned:
                saved.kind, is_itself = GIVEN, True
                saved.place = self._number(
                    ("returned", saved.itself), self.given, (self._returned[saved.itself], False)
                )
                self.swappable.append(saved.place)
            elif root in self._visible:
                saved.kind = GIVEN
                saved.place = self._number((root, is_itself), self.given, (self._visible[root], is_itself))
            else:
                owner = recorder.tape.externals[root]
                saved.kind, saved.place = (
                    HELD,
                    self._number((root, is_itself), self.held, owner if is_itself else owner.detach()),
                )
        elif root in recorder.outside:
            raise Unfit("saves a tensor from a place that cannot be watched")
        else:
            saved.kind, saved.place, is_itself = INTERNAL, self._number(root, self.internal, root), False
            self.sizes += [tensor.untyped_storage().nbytes()] * (len(self.internal) - len(self.sizes))
            self.outside_checkpoints.update([] if saved.dropped else [saved.place])
            saved.was_on_host = tensor.is_cpu and recorder.device.type != "cpu"  # as the seeds of attention kernels
        saved.bit = bit
        saved.geometry = None if is_itself else (tensor.shape, tensor.stride(), tensor.storage_offset() - start)
        self.masks[saved.kind, saved.place] = self.masks.get((saved.kind, saved.place), 0) | bit

    def _number(self, key: object, kind: list[Any], value: Any) -> int:
        if key not in self._places:
            self._places[key] = len(kind)
            kind.append(value)
        return self._places[key]
