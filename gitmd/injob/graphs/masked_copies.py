"""`a[mask] = b[mask]` makes a tensor whose size depends on values, but no Python sees it. A tape selects in place."""

from __future__ import annotations

import dis
import functools
import sys
import types
from typing import Any, NamedTuple

import torch

from ..torchutil import process_state
from ..torchutil.tensor_compare import Tensor

OBSTACLE = "runs index, which gives a size that depends on values"
_NO_EFFECT = ("LOAD_", "CACHE", "EXTENDED_ARG", "NOP")


class Selection(NamedTuple):
    """`result` is `source[mask]`, which the program's code at `place` has asked for after so many `steps`."""

    source: Tensor
    mask: Tensor
    result: Tensor
    place: tuple[int, types.CodeType, int]
    steps: int


def _place() -> tuple[int, types.CodeType, int]:
    frame: Any = sys._getframe()
    while process_state.is_gitm(frame.f_globals):
        frame = frame.f_back
    return id(frame), frame.f_code, frame.f_lasti


def selection(args: Any, result: Tensor, steps: int) -> Selection | None:
    """From the operands of `index`."""
    source, [mask, *others] = args
    is_plain = not others and mask.dtype is torch.bool and mask.device == source.device and not source.requires_grad
    return Selection(source, mask, result, _place(), steps) if is_plain else None


@functools.lru_cache(1024)
def _goes_straight_to_a_store(code: types.CodeType, first: int, last: int) -> bool:
    run = [each for each in dis.get_instructions(code) if first <= each.offset <= last]
    is_subscript = len(run) > 2 and (run[0].opname == "BINARY_SUBSCR" or run[0].argrepr == "[]")
    return is_subscript and run[-1].opname == "STORE_SUBSCR" and all(i.opname.startswith(_NO_EFFECT) for i in run[1:-1])


def is_stored(found: Selection, args: Any, steps: int) -> bool:
    """Whether these operands of `index_put_` put it under the same mask into a tensor like its source."""
    (target, masks, values), (frame, code, last) = args[:3], _place()
    return (
        [each is not None and each._cdata for each in (values, *masks)] == [found.result._cdata, found.mask._cdata]
        and (target.shape, target.device, target.requires_grad) == (found.source.shape, found.source.device, False)
        and (frame, code, steps) == (*found.place[:2], found.steps)
        and _goes_straight_to_a_store(code, found.place[2], last)
    )


def copy_where(target: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return target.copy_(torch.where(mask[(..., *[None] * (source.dim() - mask.dim()))], source, target))
