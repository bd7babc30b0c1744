"""What is known of one module's calls: for each kind of input and state, whether the call is pure, and its plans."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import flags, hooks, reads, state, structure, tensors
from .hooks import Unfit

MAX_KINDS = 24
MAX_STATES = 3
MAX_STRIKES = 3
MAX_CYCLIC_SHARE = 0.02  # of the card: such a module lives as long as its snapshot


class Case:
    """Calls with one kind of input, in one state of all that they can read."""

    def __init__(self, seen: reads.Reads, snapshot: state.Snapshot) -> None:
        self.snapshot = snapshot
        self.seen: reads.Reads | None = seen  # until a second call has left the snapshot as it was
        self.outline: Any = None
        self.seeds: dict[int, Any] = {}
        self.unanswered = 0  # calls since then with no backward pass
        self.plans: dict[frozenset[str], Any] = {}
        self.idle: set[str] = set()  # variants that change nothing here

    def await_seeds(self, outputs: Sequence[Any]) -> None:
        """Notes the gradients that reach the outputs from outside, whose layout chooses the backward kernels."""
        seeds = self.seeds = {}
        nodes = {output.grad_fn for output in outputs if output.requires_grad}
        inner = {(edge[0], edge[1]) for node in _below(nodes) for edge in node.next_functions}

        def note(index: int, place: int, is_inner: bool, gradients: Sequence[Any]) -> None:
            gradient = gradients[place]
            if torch.is_grad_enabled():
                seeds[-1] = None
            elif gradient is not None and hooks.is_ordinary(gradient) and not (is_inner and seeds):
                with contextlib.suppress(RuntimeError):
                    seeds[index] = tensors.Static(gradient).tensor

        for index, output in enumerate(outputs):
            if output.grad_fn is not None:
                where = index, output.output_nr, (output.grad_fn, output.output_nr) in inner
                output.grad_fn.register_prehook(functools.partial(note, *where))


def _below(nodes: set[Any]) -> set[Any]:
    found, pending = set(), list(nodes) if len(nodes) > 1 else []
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [edge[0] for edge in node.next_functions]
    return found


class Site:
    """A module in one mode: training or not, and with or without autograd."""

    def __init__(self, group: Any) -> None:
        self.group = group  # its class and mode
        self.is_open = False  # unfit as a whole, so that its submodules are tried
        self.is_shut = False  # too small, and so are they
        self.cases: dict[Any, list[Case]] = {}
        self.visits = collections.Counter[Any]()
        self._strikes = 0

    def find(self, kind: Any) -> Case | None:
        cases = self.cases.get(kind, [])
        for index, case in enumerate(cases):
            if case.snapshot.holds():
                cases.insert(0, cases.pop(index))
                return case
        return None

    def observe(self, card: Any, call: Callable[[], Any]) -> Any:
        """Makes the program's call, and follows it. Returns its result, and what was seen."""
        seen, obstacles, before = reads.Reads(), list[str](), (flags.of_calls(), torch.default_generator.get_state())
        with card.never_waiting(obstacles), seen.following():
            result = call()
        if card.device.type != "cpu" and not torch.equal(before[1], torch.default_generator.get_state()):
            obstacles.append("draws random numbers on the host")
        seen.is_repeatable = before[0] == flags.of_calls()  # a first call may settle some
        obstacles += [f"uses .{name}" for name in sorted(seen.names & reads.UNSEEN)]
        seen.obstacle = seen.obstacle or next(iter(obstacles), None)
        return result, seen

    def learn(self, card: Any, module: Any, kind: Any, case: Case | None, seen: reads.Reads) -> Case | None:
        """The case, once its calls are known to change nothing. A first call may still be setting things up."""
        is_fit = seen.is_repeatable and not seen.obstacle
        if is_fit and case and case.seen and case.seen.covers(seen) and case.snapshot.holds():
            case.seen, self._strikes = None, 0
            return case
        self._strikes += 1
        cases = [each for each in self.cases.pop(kind, []) if each.seen is None]
        if seen.obstacle or self._strikes > MAX_STRIKES + len(self.cases):
            raise Unfit(seen.obstacle or "changes its own state, or has it changed between calls")
        snapshot = state.Snapshot(module, seen)
        if snapshot.is_cyclic and sum(each.nbytes for each in snapshot.tensors) > MAX_CYCLIC_SHARE * card.total_bytes:
            raise Unfit("refers to itself, and is too large to hold on to")
        self.cases[kind] = [Case(seen, snapshot), *cases[: MAX_STATES - 1]]
        return None


def kind_of(module: Any, parts: structure.Parts) -> Any:
    inputs = tuple((*tensors.key(each), each.requires_grad, type(each)) for each in parts.tensors)
    return type(module), id(module.__dict__), parts.outline, inputs, flags.of_calls()
