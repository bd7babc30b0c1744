"""Makes, checks and drops the plans of pure calls, for whichever of graphs and their variants are switched on."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..gate.live_gate import LiveGate
from ..torchutil import flatten, process_state, tensor_compare
from ..torchutil.process_state import Unfit
from . import capture_pool, fused_attention, gradients, variants
from .call_cache import Case
from .graphed_call import Plan
from .recording import Call, Recording, TooSmall

MAX_UNANSWERED = 3
REPAID_REPLAYS = 50
FULL_S = 1.0  # before asking a full card again, which would otherwise be done at every call
MAX_PINNED_SHARE = 0.02  # of the card, for what the allocator cannot take back


class Planner:
    def __init__(self, gates: Sequence[LiveGate], cases: Callable[[], Iterable[Case]]) -> None:
        self._gates, self._graphs, self._cases = gates, gates[0], cases
        self.on: list[LiveGate] = []
        self._full_until = 0.0

    @functools.cached_property
    def card(self) -> capture_pool.Card:
        found = capture_pool.Card()
        if any(gate.lever == "fused-attention" and gate.is_wanted for gate in self._gates):
            fused_attention.settle(found.device)
        return found

    def has_room(self) -> bool:
        """Inputs are copied, and a module that refers to itself lives as long as its snapshot."""
        if time.monotonic() < self._full_until:
            return False
        cases = list(self._cases())
        held = {id(each): each for case in cases if case.snapshot.is_cyclic for each in case.snapshot.tensors}
        pinned = sum(each.nbytes for each in held.values())
        pinned += sum(plan.pinned_bytes for case in cases for plan in case.plans.values())
        if not (has_room := pinned < MAX_PINNED_SHARE * self.card.total_bytes and self.card.has_room()):
            self._full_until = time.monotonic() + FULL_S
            for gate in self._gates:
                gate.lacks_memory()
        return has_room

    def variants(self, case: Case) -> frozenset[str] | None:
        """None if no lever that is on has anything to do here."""
        names = frozenset(
            gate.lever
            for gate in self.on
            if gate is not self._graphs and gate.is_wanted and gate.tolerance is not None
            if gate.lever not in case.idle and variants.permitted(gate.lever)
        )
        return names if names or (self.on[0] is self._graphs and self._graphs.is_wanted) else None

    def replay(self, plan: Plan, names: frozenset[str], inputs: Sequence[Any]) -> Any:
        """The outputs, or None."""
        if plan.obstacle:
            raise Unfit(plan.obstacle)
        outputs = None if self.on[-1].is_due(id(plan)) else plan(inputs)
        for gate in self.on if outputs is not None else ():
            if gate is self._graphs or gate.lever in names:
                gate.applied()
        return outputs

    def prepare(self, case: Case, run: Any, inputs: Sequence[Any], result: Any) -> None:
        """After a call of the program's own: makes and checks the plan that the next one wants."""
        parts = flatten.Parts(result, case.snapshot.containers)
        case.outline, outputs = parts.outline, parts.tensors
        tracked, seeds = [index for index, output in enumerate(outputs) if output.requires_grad], []
        if tracked:
            if gradients.are_hooked(case.snapshot.tensors):
                raise Unfit("has hooks on its weights")
            if not case.seeds.found and case.unanswered < MAX_UNANSWERED:
                case.unanswered += 1
                return case.await_seeds(outputs)
            found = case.seeds.whole(tracked) or {index: torch.ones_like(outputs[index]) for index in tracked}
            seeds = [found.get(index) for index in range(len(outputs))]
        call = Call(functools.partial(run, case), inputs, case.snapshot.tensors, case.versioned, outputs, seeds)
        while case.seen is None and (names := self.variants(case)) is not None:
            gate = next(each for each in reversed(self.on) if each.lever in names or each is self._graphs)
            try:
                return self._make(case, call, names, gate)
            except Exception as error:
                if not names or isinstance(error, TooSmall):
                    raise
                case.idle.add(gate.lever)
                gate.excuse = f"the model {process_state.describe(error)}"
        return None

    def _make(self, case: Case, call: Call, names: frozenset[str], gate: LiveGate) -> None:
        plan = case.plans.pop(names, None)
        if plan and plan.is_lost and plan.replays < REPAID_REPLAYS:  # the program may empty the cache at every step
            case.losses += 1
            case.pause = 2**case.losses - 2
        if plan is None or plan.is_lost:
            self._drop_plans()
            if case.pause or not self.has_room():
                return
            recorded = Recording(self.card, call, names)
            weights = recorded.externals.values()
            if names and not variants.matters(gate.lever, recorded.forward, weights, recorded.fusions):
                raise Unfit(f"has no {variants.NEEDS[gate.lever]}")
            plan = Plan(self.card, call, recorded, names)
            case.seeds.found = {index: seed for index, seed in enumerate(plan.seeds()) if seed is not None}
        ours = plan.result(call.inputs)
        if ours is None:
            return
        is_same_state = not (call.seeds or plan.is_random or plan.writes)
        theirs = [[each] for each in call.outputs] if is_same_state else plan.baseline(call.run, call.inputs)
        deviation = tensor_compare.worst(*map(tensor_compare.deviation, ours, theirs))
        if deviation is not None and gate.tolerance is None:
            again = plan.baseline(call.run, call.inputs)
            if tensor_compare.worst(*map(tensor_compare.deviation, again, theirs)) is not None:
                raise Unfit("gives other bytes from one call to the next by itself")
        if gate.checked(id(plan), deviation):
            case.plans[names] = plan
            for each in self.on:
                each.checked(id(plan), None)

    def _drop_plans(self) -> None:
        """Those that no pair of arms can want any more."""
        kept = {gate.lever for gate in self._gates[1:] if gate.is_wanted and gate.is_kept}
        wanted, used_bytes = {gate.lever for gate in self._gates if gate.is_wanted}, 0
        for case in self._cases():
            case.plans = {names: plan for names, plan in case.plans.items() if kept - case.idle <= names <= wanted}
            used_bytes += sum(plan.bytes for plan in case.plans.values() if not plan.is_lost)
        self.card.reclaim(used_bytes)
