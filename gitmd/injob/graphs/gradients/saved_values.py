"""What a call saves for its backward pass: where each value lies on the tape, and where it lies after a replay."""

from __future__ import annotations

import _thread
import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn

import torch

from ...purity import call_tracer
from ...torchutil import hidden_writes, process_state, released_memory, releases
from ...torchutil.process_state import Unfit
from ...torchutil.shared_storages import key
from ...torchutil.tensor_compare import Tensor
from ..capture.graphed_tape import GraphedTape
from ..tape import op_tape
from ..tape.op_tape import Slot
from ..tape.recorder import Recorder
from .recomputation import CheckpointFacts, Recomputation
from .weight_backups import WeightBackups

INTERNAL, GIVEN, HELD, CONSTANT = range(4)
"""A value lies in the graph's memory, in an input or output of the call, in a weight or buffer, or on the host."""
_C, _version = torch._C, operator.attrgetter("_version")
VALUES_ARE_GONE = (
    "gitm: PyTorch has taken back the memory of a forward pass's saved values, and they cannot be computed again "
    "because a large weight has since been changed in place; run this job with --gitm=off"
)


class Saved:
    """Stands for one tensor that a recorded node has saved, and says where a replay has that tensor."""

    kind: int
    place: int  # among those of its kind
    bit: int  # its own, in the sets of saved values that are kept as integers
    geometry: tuple[Any, ...] | None = None  # None: it is that tensor itself, even if its `.data` has been swapped
    is_versioned = was_on_host = False
    dropped: tuple[int, int] | None = None  # the checkpoint that would not keep it, and its number there
    reseeds = False  # that checkpoint's recomputation would set the card's generator
    recompute: Callable[[], Tensor] | None = None  # by that checkpoint, in the recorded call itself
    checked_by: list[int] | None = None  # for a checkpoint's input: the checkpoints that test its version
    origin = ""  # as PyTorch's errors name it

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype
        self.is_conj, self.is_neg = tensor.is_conj(), tensor.is_neg()
        self.version = 0 if tensor.is_inference() else tensor._version
        # A node keeps a copy of its own result, and any other tensor itself. It is the newest node as it does so.
        is_own_result = tensor.grad_fn and tensor.grad_fn._sequence_nr() + 1 == _C._autograd._get_sequence_nr()
        self.itself = None if is_own_result else tensor._cdata

    def detached(self) -> Tensor:
        self.origin = self.origin or _origin(self.tensor)
        return self.tensor.detach()


def _origin(tensor: Tensor) -> str:
    return "" if tensor.grad_fn is None else f", which is output {tensor.output_nr} of {tensor.grad_fn.name()},"


def _hint() -> str:
    """From an error of PyTorch's own, since releases word it differently."""
    try:
        with torch.enable_grad():
            (result := torch.ones((), device="cpu", requires_grad=True).exp()).detach().add_(1)
        result.grad_fn._saved_result  # noqa: B018
    except RuntimeError as error:
        return str(error).partition("Hint:")[2]
    return ""


def raise_changed(saved: Saved, tensor: Tensor, now: int, expected: int) -> NoReturn:
    """As PyTorch words it."""
    origin = _origin(tensor) or saved.origin
    kind = f"{tensor.device.type.upper()}BFloat16Type" if tensor.dtype is torch.bfloat16 else tensor.type()
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"[{kind} {list(tensor.shape)}]{origin} is at version {now}; expected version {expected} instead. "
        f"Hint:{_hint()}"
    )


def raise_freed() -> NoReturn:
    """PyTorch's own error, from a graph that has been freed."""
    with torch.enable_grad():
        square = torch.ones((), device="cpu", requires_grad=True).square()
    square.backward()
    square.grad_fn(square)
    raise AssertionError


class Saver:
    """The saved-tensor hooks of a recorded call. Its nodes get the tensors that they saved, or, while `source` is
    set, those of a replay."""

    def __init__(self, reachable: Sequence[Tensor]) -> None:
        self.reachable = reachable
        self.source: Callable[[Saved], Tensor] | None = None
        self._saved: list[weakref.ref[Saved]] = []
        self.first_node = torch._C._autograd._get_sequence_nr()
        self.checkpoints: CheckpointFacts | None = None
        self.checkpoint_inputs: list[Saved | None] = []

    def pack(self, tensor: Tensor) -> Saved:
        self._saved.append(weakref.ref(saved := Saved(tensor)))
        return saved

    def unpack(self, saved: Saved) -> Tensor:
        if self.source:
            return self.source(saved)
        if saved.recompute:
            return saved.recompute()
        if not saved.tensor.is_inference() and saved.tensor._version != saved.version:
            raise_changed(saved, saved.tensor, saved.tensor._version, saved.version)
        return saved.tensor

    def alive(self) -> list[Saved]:
        return [saved for each in self._saved if (saved := each()) is not None]

    def check_versions(self) -> None:
        if any(saved.tensor._version != saved.version for saved in self.alive()):
            raise Unfit("changes a tensor that its backward pass needs")

    def let_stand(self) -> None:
        """The recorded call counts as the program's own after all, so its checkpoints drop their values as usual."""
        self.checkpoint_inputs = []
        for saved in self.alive():
            saved.tensor = None if saved.recompute else saved.tensor
        self.break_cycles()

    def break_cycles(self) -> None:
        """A node that saves its own result would otherwise never be freed. An older tensor stays itself."""
        for saved in self.alive():
            node = None if saved.tensor is None else saved.tensor.grad_fn
            if node is not None and node._sequence_nr() >= self.first_node:
                saved.tensor = saved.detached()


def _storage(tensor: Tensor) -> int:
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
        self.outside_checkpoints: set[int] = (
            set()
        )  # the internal places that are needed even if the checkpoints recompute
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
        written = {_storage(part) for part, _ in recorder.written.values()}
        read = {_storage(each) for each in reachable if not each.is_inference()} - written
        self.held_storages = set(map(_storage, self.held))
        unsaved = read - self.held_storages
        self.storages, self.unsaved = frozenset(read), [each for each in reachable if _storage(each) in unsaved]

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
            own = (*recomputation.storages(), *(_storage(each) for each in self.given if each is not None))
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
