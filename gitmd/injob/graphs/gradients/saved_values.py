"""The values that one replay has saved for its backward pass, and how they are kept from later replays and writes."""

from __future__ import annotations

import _thread
import contextlib
import functools
import operator
import weakref
from collections.abc import Collection, Iterator, Sequence

import torch

from ...purity import call_tracer
from ...torchutil import hidden_writes, process_state
from ...torchutil.tensor_compare import Tensor
from ..capture.graphed_tape import GraphedTape
from ..tape import op_tape
from ..tape.recorder import Recorder
from .recomputation import Recomputation
from .saved_layout import CONSTANT, GIVEN, HELD, INTERNAL, Layout, key_or_id
from .saver import Saved, raise_changed, raise_freed

_C, _version = torch._C, operator.attrgetter("_version")
VALUES_ARE_GONE = (
    "gitm: PyTorch has taken back the memory of a forward pass's saved values, and they cannot be computed again "
    "because a large weight has since been changed in place; run this job with --gitm=off"
)


def _is_in_order() -> bool:
    """Whether work that is queued now runs after a replay's, and before the next one's."""
    return _thread.get_ident() == process_state.MAIN and not process_state.stream()


_main_threads_pauses = functools.cache(call_tracer.pauses)


@contextlib.contextmanager
def _outside_the_programs_call() -> Iterator[None]:
    """On the main thread, where a call may be being followed and recorded. An obstacle in gitm's own work would take
    the recorder off the stack of modes while that is set aside, and leave PyTorch unable to run any operator."""
    suspend, resume = _main_threads_pauses()
    suspend()
    try:
        with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
            yield
    finally:
        resume()


def _is_the_programs_pass() -> bool:
    """Whether a backward pass is running, and is not being recorded. The recorder replaces methods that a snapshot
    watches, which would look like a change."""
    modes = map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))
    return _C._current_graph_task_id() >= 0 and not any(isinstance(each, Recorder) for each in modes)


class Values:
    """What one replay has saved. It is either `packed` in one buffer, or resident in the graph's own memory."""

    def __init__(self, layout: Layout, graph: GraphedTape, visible: Sequence[Tensor], buffer: Tensor, position: object):
        """`visible` ends with the returned tensors. `buffer` has the packed values, or else the weights' backups.
        `position` is that of the random stream before the replay."""
        self.layout, self.graph, self._position = layout, graph, position
        self.packed: Tensor = None if layout.backups else buffer
        self._backup: Tensor = buffer if layout.backups else None
        self.given = [visible[place] if is_itself else visible[place].detach() for place, is_itself in layout.given]
        self._versions = self._current_versions()
        self.is_resident, self.freed = layout.backups is not None, 0
        self._copies: dict[int, Tensor] = {}
        self._recomputation: Recomputation | None = None
        self._is_stale = False  # its checkpoints would recompute something else
        self._unsaved_versions = sum(map(_version, layout.unsaved)) if layout.checkpoints else 0
        self._uncopied_versions = self._current_uncopied_versions()
        self._has_missed_a_write = False  # to a weight that has no backup
        if self.is_resident or layout.checkpoints:
            self._watch_weights()
        if layout.swappable and hidden_writes.start("graphs"):  # holding those tensors themselves would make a cycle
            self._swappable = [(place, weakref.ref(visible[layout.given[place][0]])) for place in layout.swappable]
            hidden_writes.followers.add(self)

    def after_swap(self, tensor: Tensor) -> None:
        for place, reference in self._swappable:
            if id(reference()) == id(tensor) and self.given[place] is not None:
                self.given[place] = tensor.detach()

    def _watch_weights(self) -> None:
        """If the graph's memory is lost after a large weight has changed, the values cannot be computed again. So they
        are copied out before such a change, or at once where one has been seen before."""
        layout = self.layout
        if not hidden_writes.start("graphs") or layout.has_seen_changes:
            self._copy(layout.outside_checkpoints)
        _main_threads_pauses()  # now, since making them would be an obstacle to a call that is being followed
        hidden_writes.listen(self)

    @property
    def recomputation(self) -> Recomputation | None:
        return self._recomputation

    @recomputation.setter
    def recomputation(self, recomputation: Recomputation) -> None:
        if self.layout.checkpoints:
            self._recomputation, recomputation.owner = recomputation, weakref.ref(self)

    def before_write(self, storages: Collection[int] | None) -> None:
        is_read = storages is None or not self.layout.storages.isdisjoint(storages)
        if recomputation := self._recomputation:
            own = (*recomputation.storages(), *(key_or_id(each) for each in self.given if each is not None))
            self._is_stale |= is_read or any(each in storages for each in own)  # type: ignore[operator]
        if not (is_read and self.is_resident and (backups := self.layout.backups)):
            return
        try:
            if _is_in_order():
                with _outside_the_programs_call():
                    self._copy(self.layout.outside_checkpoints)
                return
        except Exception as error:  # the values are still in the graph's memory
            if not process_state.is_ours(error):
                raise
        uncopied = backups.uncopied_storages
        self._has_missed_a_write |= bool(uncopied) if storages is None else not uncopied.isdisjoint(storages)

    def _current_versions(self) -> list[int | None]:
        return [*(None if each is None else each._version for each in self.given), *map(_version, self.layout.held)]

    def has_same_versions(self) -> bool:
        """Of the saved values that the program can reach."""
        return self._current_versions() == self._versions

    def _current_uncopied_versions(self) -> int:
        return sum(map(_version, self.layout.backups.uncopied)) if self.layout.backups else 0

    def _can_compute_again(self) -> bool:
        return not self._has_missed_a_write and self._current_uncopied_versions() == self._uncopied_versions

    def _check_checkpoints(self) -> None:
        """Notes whether they would now recompute something else."""
        if self._recomputation and self.layout.checkpoints and not self._is_stale:
            self._is_stale = (
                not self.has_same_versions()
                or sum(map(_version, self.layout.unsaved)) != self._unsaved_versions
                or self._recomputation.has_other_state(self.layout.checkpoints)
            )

    def is_unchanged(self, used: int = -1) -> bool:
        """Whether the values with these bits are still what PyTorch would use. Ask for each stage, since the program's
        hooks run between them."""
        if self._recomputation and used & self.layout.dropped_bits:
            self._check_checkpoints()
            return not self._is_stale
        return self.has_same_versions()

    def set_up_if_stale(self) -> None:
        self._check_checkpoints()
        if self._is_stale:
            self._set_up_checkpoints()

    def _set_up_checkpoints(self) -> None:
        layout, recomputation = self.layout, self._recomputation
        if recomputation and recomputation.values is None and layout.checkpoints and layout.dropped_bits & ~self.freed:
            self._copy(layout.outside_checkpoints)
            inputs = (saved and self._tensor(saved) for saved in layout.checkpoint_inputs)
            recomputation.in_context(recomputation.set_up_checkpoints, layout.checkpoints, inputs)

    def _needed(self) -> list[int]:
        return [place for place in range(len(self.layout.internal)) if self.layout.masks[INTERNAL, place] & ~self.freed]

    def copy_out(self) -> None:
        """Copies the values out of the graph's memory, before that is used again or is read by anything but a graph."""
        if self._recomputation and _is_the_programs_pass() and not self.is_unchanged():
            self._is_stale = True
        self._copy(self.layout.outside_checkpoints if self._is_stale else range(len(self.layout.internal)))

    def _copy(self, places: Collection[int]) -> None:
        if self.is_resident and (missing := [p for p in self._needed() if p in places and p not in self._copies]):
            sources = [self.graph.resident[place] for place in missing]
            with torch.inference_mode(False):
                fresh = list(map(torch.empty_like, sources))
                if not self.graph.pool.is_lost:
                    torch._foreach_copy_(fresh, sources)
                elif self.layout.backups and self._can_compute_again():
                    del fresh
                    again = self.graph.recompute(self._position, self.layout.backups.earlier_weights(self._backup))
                    fresh = [again[place] for place in missing]
                else:
                    return  # `storage` raises, if the backward pass comes to need them
            self._copies.update(zip(missing, fresh))

    def copy_in(self) -> None:
        needed = [place for place in self._needed() if place in self._copies]  # the others will be recomputed
        torch._foreach_copy_(
            [self.graph.resident[place] for place in needed], [self._copies[place] for place in needed]
        )
        self.is_resident = True

    def storage(self, place: int) -> Tensor:
        if self.packed is None:
            if place not in self._copies:
                raise torch.OutOfMemoryError(VALUES_ARE_GONE)
            return self._copies[place]
        return self.packed.view(torch.uint8)[self.layout.offsets[place] :][: self.layout.sizes[place]]

    def value(self, saved: Saved) -> Tensor:
        """Raises what PyTorch would. The values must have been copied out."""
        if saved.bit & self.freed:
            raise_freed()
        if saved.dropped and self._is_stale and self._recomputation:
            self._set_up_checkpoints()
            number, place = saved.dropped
            for each in self.layout.checkpoint_inputs:
                if each and number in (each.checked_by or ()):
                    self._checked(each)
            return self._recomputation.values[number][place]()  # type: ignore[index]
        return self._checked(saved)

    def _base(self, saved: Saved) -> Tensor:
        if saved.kind != INTERNAL:
            return (self.given if saved.kind == GIVEN else self.layout.held)[saved.place]
        raw = self.storage(saved.place)
        return raw[: len(raw) - len(raw) % saved.dtype.itemsize].view(saved.dtype)

    def _tensor(self, saved: Saved) -> Tensor:
        if saved.kind == CONSTANT:
            return saved.tensor
        base = self._base(saved)
        view = base if saved.geometry is None else op_tape.relative_view(base, *saved.geometry)
        view = view.conj() if saved.is_conj else view
        return torch._neg_view(view) if saved.is_neg else view

    def _checked(self, saved: Saved) -> Tensor:
        tensor = self._tensor(saved)
        if saved.kind in (GIVEN, HELD) and saved.is_versioned:
            now = self._base(saved)._version
            if now != (expected := self._versions[saved.place + (saved.kind == HELD) * len(self.given)]):
                raise_changed(saved, tensor, now, expected or 0)
        return tensor

    def free(self, bits: int) -> None:
        if self.is_resident and not (self.freed or self.layout.has_seen_changes):
            self.layout.has_seen_changes = not self._can_compute_again()
        self.freed |= bits
        masks = self.layout.masks
        for place in range(len(self.given)):
            if not masks[GIVEN, place] & ~self.freed:
                self.given[place] = self._versions[place] = None
        if not self.layout.internal_bits & ~self.freed:
            self.packed, self._backup, self._copies, self.is_resident = None, None, {}, False
        if not self.layout.dropped_bits & ~self.freed:
            self._recomputation = None
        if not (self.is_resident or self._recomputation):
            hidden_writes.forget(self)
