"""What is known of one module's calls: for each kind of input and state, whether the call is pure, and its plans."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..purity import call_tracer, snapshot
from ..torchutil import flatten, tensor_compare
from ..torchutil.process_state import Unfit
from . import gradients, torch_settings

MAX_KINDS = 24
MAX_STATES = 3
MAX_STRIKES = 3
MAX_VISITED_KINDS = 512


class Case:
    """Calls with one kind of input, in one state of all that they can read."""

    def __init__(self, seen: call_tracer.Reads, snapshot: snapshot.Snapshot) -> None:
        self.snapshot = snapshot
        self.seen: call_tracer.Reads | None = seen  # until a second call has left the snapshot as it was
        self.outline: Any = None
        self.versioned: list[Any] = []
        self.seeds = gradients.Seeds((), ())
        self.unanswered = 0  # calls since then with no backward pass
        self.plans: dict[frozenset[str], Any] = {}
        self.idle: set[str] = set()  # variants that change nothing here
        self.losses = self.pause = 0
        self.is_recent = True

    def await_seeds(self, outputs: Sequence[Any]) -> None:
        self.seeds = gradients.Seeds(outputs, self.snapshot.tensors)

    def is_paused(self) -> bool:
        self.pause = max(0, self.pause - 1)
        return self.pause > 0


class Site:
    """A module in one mode: training or not, and with or without autograd."""

    def __init__(self, group: Any) -> None:
        self.group = group  # its class and mode
        self.is_open = False  # unfit as a whole, so that its submodules are tried
        self.is_shut = False  # too small, and so are they
        self.cases: dict[Any, list[Case]] = {}
        self._visits = collections.Counter[Any]()
        self._strikes = 0

    def find(self, kind: Any) -> Case | None:
        cases = self.cases.get(kind, [])
        for index, case in enumerate(cases):
            if case.snapshot.holds():
                cases.insert(0, cases.pop(index))
                case.is_recent = True
                return case
        return None

    def observe(self, card: Any, case: Case | None, call: Callable[[], Any]) -> Any:
        """Makes the program's call, and follows it. Returns its result, and what was seen."""
        seen, obstacles, before = (
            call_tracer.Reads(),
            list[str](),
            (torch_settings.of_calls(), torch.default_generator.get_state()),
        )
        versions = [(each, each._version) for each in case.snapshot.tensors if not each.is_inference()] if case else []
        with card.never_waiting(obstacles), seen.following():
            result = call()
        if case:
            case.versioned = [each for each, was in versions if each._version != was]
        if card.device.type != "cpu" and not torch.equal(before[1], torch.default_generator.get_state()):
            obstacles.append("draws random numbers on the host")
        seen.is_repeatable = before[0] == torch_settings.of_calls()  # a first call may settle some
        obstacles += [f"uses .{name}" for name in sorted(seen.names & call_tracer.UNSEEN)]
        seen.obstacle = seen.obstacle or next(iter(obstacles), None)
        return result, seen

    def learn(self, module: Any, kind: Any, case: Case | None, seen: call_tracer.Reads) -> None:
        """A case is pure once a call has changed nothing. A first call may still be setting things up."""
        is_fit = seen.is_repeatable and not seen.obstacle
        if is_fit and case and case.seen and case.seen.covers(seen) and case.snapshot.holds():
            case.seen, self._strikes = None, 0
            return
        self._strikes += 1
        cases = [each for each in self.cases.pop(kind, []) if each.seen is None]
        if seen.obstacle or self._strikes > MAX_STRIKES + len(self.cases):
            raise Unfit(seen.obstacle or "changes its own state, or has it changed between calls")
        self.cases[kind] = [Case(seen, snapshot.Snapshot(module, seen)), *cases[: MAX_STATES - 1]]

    def is_worth_a_look(self, kind: Any, is_proved: bool) -> bool:
        """A kind of input that comes again, or the first of a job that is known to gain."""
        if len(self._visits) > MAX_VISITED_KINDS:
            self._visits.clear()
        self._visits[kind] += 1
        is_promising = self._visits[kind] > 1 or (is_proved and not self.cases)
        return is_promising and (kind in self.cases or len(self.cases) < MAX_KINDS)

    def sweep(self) -> None:
        for cases in self.cases.values():
            cases[:] = [
                each for each in cases if each.is_recent or (not each.snapshot.is_cyclic and each.snapshot.holds())
            ]
            for each in cases:
                each.is_recent = False
        self.cases = {kind: cases for kind, cases in self.cases.items() if cases}


def kind_of(module: Any, parts: flatten.Parts) -> Any:
    inputs = tuple((*tensor_compare.key(each), each.requires_grad, each.is_leaf, type(each)) for each in parts.tensors)
    return type(module), id(module.__dict__), parts.outline, inputs, torch_settings.of_calls()
