"""Indexing by a mask gives a size that depends on values, which a graph cannot wait for.

A tape assumes that the mask selects as many elements as it did, and compares that like any value that the call reads.
`a[mask] = b[mask]` needs no assumption, since no Python sees the size: the tape selects in place.
"""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...torchutil import process_state
from ...torchutil.tensor_compare import Tensor
from . import assumed_reads, op_tape
from .op_tape import Placement, Slot, Slots, Step, Tape

INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_NO_EFFECT = ("LOAD_", "CACHE", "EXTENDED_ARG", "NOP")
aten = torch.ops.aten


class _Selection(NamedTuple):
    """`source[mask]`, which the program's code has asked for at `place`."""

    source: Slot
    mask: Slot
    shape: Any  # of the source
    place: tuple[int, types.CodeType, int]
    steps: range  # that it takes on the tape
    mismatch: Slot | None  # the tape's, before those


def place() -> tuple[int, types.CodeType, int]:
    """The frame, code and instruction that have asked for the operator which is being recorded."""
    frame: Any = sys._getframe()
    while process_state.is_gitm(frame.f_globals):
        frame = frame.f_back
    return id(frame), frame.f_code, frame.f_lasti


@functools.lru_cache(1024)
def _goes_straight_to_a_store(code: types.CodeType, first: int, last: int) -> bool:
    run = [each for each in dis.get_instructions(code) if first <= each.offset <= last]
    is_subscript = len(run) > 2 and (run[0].opname == "BINARY_SUBSCR" or run[0].argrepr == "[]")
    return is_subscript and run[-1].opname == "STORE_SUBSCR" and all(i.opname.startswith(_NO_EFFECT) for i in run[1:-1])


def _copy_where(target: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return target.copy_(torch.where(mask[(..., *[None] * (source.dim() - mask.dim()))], source, target))


def _positions(mask: Tensor, count: int, stride: Sequence[int]) -> Tensor:
    """As `nonzero`. They are in range whatever the mask holds."""
    found = torch.nonzero_static(mask, size=count, fill_value=0)
    return found if found.stride() == stride else found.new_empty_strided(found.shape, stride).copy_(found)


def is_mask(index: Tensor, device: Any) -> bool:
    return bool(index is not None and index.dtype is torch.bool and index.device == device and index.dim())


class Masks:
    def __init__(self, tape: Tape, placements: dict[Slot, Placement], integers: set[Slot], device: Any) -> None:
        """It adds to the recorder's `tape`, `placements` and `integers`."""
        self._tape, self._placements, self._integers = tape, placements, integers
        self._is_mask = functools.partial(is_mask, device=device)
        self._selection: _Selection | None = None

    def add_nonzero(self, mask: Slot, example: Tensor, result: Slot) -> None:
        tape = self._tape
        tape.steps.append(op_tape.step(torch.count_nonzero, [mask], count := tape.new_slot()))
        assumed_reads.assume(tape, count, len(example), torch.int64)
        tape.steps.append(op_tape.step(_positions, [mask, len(example), example.stride()], result))

    def without_masks(self, step: Step, args: Any) -> Step | None:
        """Before an operator of `INDEXING` runs. None if it is on the tape already."""
        tape, first, mismatch = self._tape, len(self._tape.steps), self._tape.mismatch
        if not any(map(self._is_mask, args[1])):
            return step
        if step.operator is aten.index_put_.default and self._add_masked_copy(step, args):
            return None
        if len(args) > 2 and args[2].is_cpu and args[2].numel() == 1 and not any(args[3:4]):
            return step  # PyTorch fills these without a look at the mask
        indices = Slots()
        for slot, index in zip(step.args[1], args[1]):
            indices += self._columns(slot, index) if self._is_mask(index) else [slot]
        if len(args) == 2 and len(args[1]) == 1 and not args[0].requires_grad:
            steps = range(first, len(tape.steps) + 1)
            self._selection = _Selection(step.args[0], step.args[1][0], args[0].shape, place(), steps, mismatch)
        reads = [*step.reads, *(each for each in indices if each is not None)]
        return step._replace(args=[step.args[0], indices, *step.args[2:]], reads=reads)

    def _columns(self, slot: Slot, mask: Tensor) -> list[Slot]:
        """The indices that PyTorch would make of it."""
        tape = self._tape
        self.add_nonzero(slot, mask.nonzero(), positions := tape.new_slot())
        columns = [tape.new_slot() for _ in mask.shape]
        tape.steps.append(Step(torch.unbind, [positions, 1], {}, [positions], columns))
        self._integers.update(columns)
        self._placements.update((each, self._placements[slot]._replace(root=each, storage=-each)) for each in columns)
        return columns

    def _add_masked_copy(self, step: Step, args: Any) -> bool:
        """In place of the last selection, if this puts it under the same mask into a tensor like its source."""
        found, tape, (frame, code, last) = self._selection, self._tape, place()
        if found is None or (frame, code) != found.place[:2] or len(tape.steps) < found.steps.stop:
            return False
        selecting, *later = tape.steps[found.steps.stop - 1 :]
        is_copy = (
            _goes_straight_to_a_store(code, found.place[2], last)
            and all(each.operator is aten.view.default for each in later)  # PyTorch's own, of a single row
            and (step.args[1], [self._placements[step.args[2]].root]) == ([found.mask], selecting.results)
            and (args[0].shape, args[0].requires_grad) == (found.shape, False)
        )
        if is_copy:
            slots = [step.args[0], found.mask, found.source]
            tape.steps[found.steps.start :] = [
                Step(_copy_where, slots, {}, slots, slots[:1], True, step.outside_writes)
            ]
            tape.mismatch, tape.has_waited, self._selection = found.mismatch, True, None
        return is_copy
