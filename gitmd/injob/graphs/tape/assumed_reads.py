"""A value that the call read from a tensor is assumed to come again, and compared on the GPU.

The operators after a wrong assumption still run until the host looks at the flag. They must neither hit an assertion on
the device, which would end the job, nor change anything that cannot be put back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...torchutil import tensor_compare
from ...torchutil.process_state import Unfit
from . import op_tape
from .op_tape import Slot, Slots, Step, Tape

MIN_TAIL = 24  # operators after the last read, for a second graph that the host need not wait for
_CHECK_FLOATS = ("binary_cross_entropy", "multinomial", "bernoulli", "poisson", "normal", "binomial", "_standard_gamma")
_TAKE_ANY_INTEGER = {"_to_copy", "copy_", "clone", "cat", "stack", "sum", "cumsum", "any", "all", "max", "min", "fill_"}
_TAKE_ANY_INTEGER |= {"_unsafe_view"}
_aten = torch.ops.aten
_RISKS: dict[int, tuple[bool, bool]] = {}


class Mismatch(Exception):
    """A value on the host is not the one that was assumed."""


def bits(value: Any, dtype: Any) -> int:
    """Which tell -0.0 from 0.0, and make NaN equal to itself."""
    return int(tensor_compare.bits(torch.tensor(value, dtype=dtype, device="cpu")).item())


def differs(earlier: Any, tensor: Any, expected: int) -> Any:
    flag = tensor_compare.bits(tensor).reshape(()) != expected
    return flag if earlier is None else flag | earlier


def assume(tape: Tape, slot: Slot, value: Any, dtype: Any) -> None:
    """Adds the step that compares this one-element tensor with `value`."""
    earlier, tape.mismatch = tape.mismatch, tape.new_slot()
    tape.steps.append(op_tape.step(differs, [earlier, slot, bits(value, dtype)], tape.mismatch))


def expect_on_host(tensor: Any, expected: Any) -> None:
    if not tensor_compare.are_identical(tensor, expected):
        raise Mismatch


def _harmless(operand: Any, is_wrong: Any, name: str) -> Any:
    """As it is if all assumptions hold, and otherwise a value that passes every check."""
    if operand.is_floating_point():
        return torch.where(is_wrong, 0.5, operand) if name.startswith(_CHECK_FLOATS) else operand
    if name == "_assert_async":
        return operand.bool() | is_wrong
    is_index = operand.dtype in (torch.int32, torch.int64) and operand.device == is_wrong.device
    return torch.where(is_wrong, 0, operand) if is_index else operand


def _may_assert(each: Step, integers: set[Slot]) -> bool:
    if id(each.operator) not in _RISKS:  # by address, since an operator hashes slowly
        _RISKS[id(each.operator)] = _risks(each.operator) if op_tape.is_operator(each) else (False, False)
    checks_floats, checks_integers = _RISKS[id(each.operator)]
    return checks_floats or (checks_integers and not integers.isdisjoint(each.reads))


def _risks(operator: Any) -> tuple[bool, bool]:
    name = op_tape.traits(operator).name
    is_safe = operator.is_view or torch.Tag.pointwise in operator.tags or name in _TAKE_ANY_INTEGER
    return name.startswith((*_CHECK_FLOATS, "_assert_async")), not is_safe


def _defused(tape: Tape, each: Step, flag: Slot, integers: set[Slot]) -> list[Step]:
    traits, added = op_tape.traits(each.operator), list[Step]()
    if traits.name == "repeat_interleave":
        raise Unfit("repeats elements between two reads")
    takes_any = traits.name.startswith((*_CHECK_FLOATS, "_assert_async"))

    def replace(argument: Any) -> Any:
        if type(argument) is Slots:
            return Slots(map(replace, argument))
        if type(argument) is not Slot or not (takes_any or argument in integers):
            return argument
        added.append(op_tape.step(_harmless, [argument, flag, traits.name], slot := tape.new_slot()))
        return slot

    args = [value if name in traits.written else replace(value) for name, value in zip(traits.arguments, each.args)]
    reads = [*each.reads, *(slot for step in added for slot in step.results if slot is not None)]
    return [*added, each._replace(args=args, reads=reads)]


def _is_out_of_range(earlier: Any, indices: Any, source: Any, dimension: int) -> Any:
    flag = (indices.clamp(0, (source.shape or (1,))[dimension] - 1) != indices).any()
    return flag if earlier is None else flag | earlier


def _look_up(each: Step) -> list[Any] | None:
    """The indices, source and dimension of a step that only looks values up."""
    if each.operator is _aten.embedding.default:
        return [each.args[1], each.args[0], 0]
    if each.operator in (_aten.gather.default, _aten.index_select.default) and len(each.args) == 3:
        return [each.args[2], each.args[0], each.args[1]]
    return None


def make_harmless(tape: Tape, integers: set[Slot]) -> bool:
    """Whether the tape can run on any inputs without an assertion on the device. For that, the indices of its look-ups
    are assumed to be in range."""
    look_ups = {id(each): _look_up(each) for each in tape.steps if _may_assert(each, integers)}
    if not all(look_ups.values()):
        return False
    steps = list[Step]()
    flag: Slot | None = None
    for each in tape.steps:
        if look_up := look_ups.get(id(each)):
            args, flag = [flag, *look_up], tape.new_slot()
            steps.append(op_tape.step(_is_out_of_range, args, flag))
        elif each.operator is differs:
            each = each._replace(args=[flag, *each.args[1:]], reads=[*([] if flag is None else [flag]), each.args[1]])
            flag = each.results[0]
        steps.append(each)
    tape.steps, tape.mismatch = steps, flag
    return True


_CHECKS = (differs, _is_out_of_range)


def split(tape: Tape, steps: Sequence[Step], integers: set[Slot]) -> tuple[list[list[Step]], list[tuple[Slot, Any]]]:
    """The steps of one or two graphs, with the flag set by the first; and the copies that undo that one's writes."""
    if tape.mismatch is None:
        return [list(steps)], []
    end = 1 + max(index for index, each in enumerate(steps) if each.operator in _CHECKS)
    end = end if len(steps) - end >= MIN_TAIL else len(steps)
    head: list[Step] = []
    backups: list[tuple[Slot, Any]] = []
    flag = None
    for each in steps[:end]:
        for slot, part in each.outside_writes:
            head.append(op_tape.step(torch.clone, [slot], copy := tape.new_slot()))
            backups.append((copy, part))
        head += _defused(tape, each, flag, integers) if flag is not None and _may_assert(each, integers) else [each]
        flag = each.results[0] if each.operator in _CHECKS else flag
    return [part for part in (head, list(steps[end:])) if part], backups
