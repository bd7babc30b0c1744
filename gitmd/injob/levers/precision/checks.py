"""Decides whether a form may compute an operator's call: it must be permitted, have room, and suit its kind."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...gate.live_gate import LiveGate
from ...torchutil import process_state, tensor_compare
from ...torchutil.process_state import PASS
from ...torchutil.random_state import RandomState
from .forms import Call
from .operators import PIECE, Form, Operator

ROOM_S = 0.25  # before the card is asked again
_COMPARING_BYTES = 16  # for each element of a piece


@contextlib.contextmanager
def _rewound_on_failure(call: Call) -> Iterator[None]:
    """PyTorch's kernel must then draw what it would have drawn."""
    before = RandomState(call.args[0].device) if call.given.get("dropout_p") else None
    try:
        yield
    except Exception:
        if before:
            before.restore()
        raise


@dataclass
class Permit:
    """What may act in a model's call: the forms that did when such a call was measured."""

    gates: Sequence[LiveGate]
    is_measuring: bool = False
    forms: set[tuple[int, tuple[str, ...]]] = field(default_factory=set)  # an operator's address, and a form's levers
    left_out: set[Hashable] = field(default_factory=set)  # the kinds of operator call that had no room then


class Checks:
    def __init__(self) -> None:
        self._kinds: dict[int, set[Hashable]] = {}  # of calls, each with a form, by the address of their operator
        self._suits: dict[Hashable, bool] = {}  # by the kinds that have been checked
        self._passed: set[str] = set()  # the levers with which some call has kept the tolerance
        self._room: dict[tuple[Any, int], tuple[bool, float]] = {}

    def compute(self, operator: Operator, form: Form, call: Call, gates: Sequence[LiveGate], permit: Permit) -> Any:
        """The call's result, or PASS if this form cannot give it. `gates` begins with the form's own, and goes on with
        those of the slower forms that it stands in for."""
        own, name = gates[: len(form.levers)], (id(operator), form.levers)
        if not (permit.is_measuring or name in permit.forms):
            return PASS
        known, kind = self._kinds.setdefault(id(operator), set()), (name, operator.kind(call))
        if len(known) < operator.max_kinds:
            known.add(kind)
        if kind not in known or kind in permit.left_out or not self._suits.get(kind, True):
            return PASS
        if not self._has_room(operator, form, call, kind not in self._suits):
            permit.left_out.update([kind] if permit.is_measuring else [])
            for gate in own:
                gate.lacks_memory()
            return PASS
        if kind not in self._suits:
            theirs = self._check(operator, form, call, kind, own, permit.is_measuring)
            return self.compute(operator, form, call, gates, permit) if theirs is PASS else theirs
        try:
            with _rewound_on_failure(call):
                result = form.run(call)
        except Exception:
            self._fail(kind, own)
            return PASS
        permit.forms.add(name)
        for gate in () if permit.is_measuring else gates:
            gate.applied()
        return result

    def _has_room(self, operator: Operator, form: Form, call: Call, is_new: bool) -> bool:
        results, device = operator.size(call).results, call.args[0].device
        needed = 4 * results + _COMPARING_BYTES * min(results, PIECE) if is_new else 0
        if form.copies:
            needed += 4 * (results + sum(each.numel() for each in call.args if isinstance(each, torch.Tensor)))
        if not needed:
            return True
        key, now = (device, needed.bit_length()), time.monotonic()
        if key not in self._room or now > self._room[key][1]:
            self._room[key] = tensor_compare.has_room(device, 1 << key[1]), now + ROOM_S
        return self._room[key][0]

    def _check(
        self, operator: Operator, form: Form, call: Call, kind: Hashable, own: Sequence[LiveGate], is_measuring: bool
    ) -> Any:
        """Returns PyTorch's result. In a measurement it returns PASS, and the call has still to be made."""
        before = RandomState(device := call.args[0].device)
        theirs = process_state.as_program(call.run, *call.args, **call.kwargs)
        timing = contextlib.nullcontext() if is_measuring else newest(own).one_off()
        with process_state.undisturbed(), process_state.unheard(), timing:
            after = RandomState(device)
            try:
                before.restore()
                deviation = operator.deviation(call, form.run, theirs)
                self._judge(math.inf if after.has_moved() else deviation, kind, own)
            except Exception:
                self._fail(kind, own)
            finally:
                (before if is_measuring else after).restore()
        return PASS if is_measuring else theirs

    def _judge(self, deviation: float | None, kind: Hashable, own: Sequence[LiveGate]) -> None:
        """One kind over the tolerance is left to the next form. A lever whose first check is over it is rolled back."""
        self._suits[kind] = deviation != math.inf and all((deviation or 0) <= (gate.tolerance or 0) for gate in own)
        if self._suits[kind]:
            self._passed.update(gate.lever for gate in own)
        elif deviation == math.inf:
            newest(own).excuse = "gives another layout, other random numbers or other infinities"
        else:
            newest(own).excuse = f"moved results by {deviation:.2%} on the job's own inputs"
            if len(own) == 1 and own[0].lever not in self._passed:
                own[0].checked(kind, deviation)

    def _fail(self, kind: Hashable, own: Sequence[LiveGate]) -> None:
        error = process_state.own_error()
        self._suits[kind] = False
        if isinstance(error, torch.OutOfMemoryError):
            self._room.clear()
            newest(own).lacks_memory()
        else:
            newest(own).excuse = process_state.describe(error)


def newest(gates: Sequence[LiveGate]) -> LiveGate:
    """The one on trial, if any is, and otherwise the last to have been tried."""
    return min(reversed(gates), key=lambda gate: gate.is_kept)
