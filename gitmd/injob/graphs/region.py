"""The calls of one function for one model: learns whether they can be replayed, and replays them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch

from ..purity.arguments import Arguments
from ..threads import hold
from ..torchutil import process_state, torch_settings
from ..torchutil.layout_keys import LayoutKeys
from ..torchutil.process_state import PASS
from . import builder, learning
from .capture import autocast_casts
from .capture.graphed_tape import Lost
from .context import MISSED, Context
from .gradients.recomputation import Recomputation
from .graphed_call import LastingUnfit, Plan
from .recording import Reads
from .region_status import RegionStatus
from .state import State

MAX_PLANS = 1024
MAX_NOVEL, MAX_NOVEL_WHOLE_NUMBERS = 5, 400  # calls in a row with values that never came before
WINDOW_CALLS, MIN_HIT_SHARE = 1000, 0.2
SPARE_MISSES, MAX_MISS_SHARE = 4, 0.3
LONG_CALL_S, MAX_LONG_CALLS = 0.25, 8  # that run as written before its first replay, while those inside it must wait
REPAID_REPLAYS = 50
BACKWARD_PASSES, BACKWARD_PASSES_IF_PROVED = 6, 1  # before the first plan with gradients
MAX_WAITING_CALLS, MAX_WAITING_S = 2000, 1.0
FULL_BUILDS = 4  # without autograd, only the first plans are followed in full and checked


class Region(RegionStatus):
    def __init__(self, context: Context, name: str, staged: Collection[int]) -> None:
        super().__init__(context, name)
        self._staged, self._layouts = staged, LayoutKeys()
        self.group: tuple[Any, ...] = ()  # its function, its model's class and its mode
        self._runs_ahead = False  # the last replay's graph may start before the snapshot has been compared
        self.misses = 0  # replays whose assumed values did not hold
        self._losses = 0  # graphs whose memory the allocator took before they had repaid their making
        self._window = [0, 0]  # calls, and those of them that a plan served, was made in, or soon will serve
        self._waiting_calls = 0  # before the program's first backward passes

    def _variants(self) -> frozenset[str] | None:
        """None if no lever that is on has anything to do here."""
        on, graphs = self.context.on, self.context.graphs
        if on[-1] is graphs:
            return frozenset()
        names = frozenset(
            gate.lever
            for gate in on
            if gate is not graphs and gate.is_wanted and gate.tolerance is not None
            if gate.lever not in self.idle_variants and torch_settings.permits(gate.lever)
        )
        return names if on[0] is graphs or "fused-attention" in names else None

    def may_gain(self) -> bool:
        return bool(self.context.on) and self._variants() is not None

    def call(self, original: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The call's result; or PASS or MISSED, if the program's code has not run."""
        if (names := self._variants()) is None:
            return PASS
        if not self.has_plans and self.context.replays and not self._may_spend():
            return MISSED  # while it waits, it must not stand in the way of the graphs inside it
        run = functools.partial(process_state.as_program, original, *args, **kwargs)
        if self.seen is None:
            return learning.follow(self, run, None) if self._may_spend() else PASS
        try:
            arguments = self._arguments(original, args, kwargs)
            if self._runs_ahead and (result := self._run_ahead(arguments, names)) is not PASS:
                return result
            state = self.states.find(arguments)
            if state is None and self.states.have_served(arguments):
                self.context.graphs.was_reset()
            if state is None or state.seen is not self.seen:
                if not self._may_spend():
                    return PASS
                if hold.is_needed():
                    return self.call(original, args, kwargs) if self.context.hold_others(arguments) else PASS
                arguments, state = self._new_state(original, args, kwargs, arguments, state)
                hold.end()  # the arguments may now include more variables
                if self.is_refused:
                    return MISSED
            plan = state.plans.get(key := self._key(state, arguments, names))
            if plan is not None and not self.context.gate.is_due((id(self), names)):
                skipped = (
                    Recomputation(self.context.card, state.snapshot, arguments, run, plan.statistics)
                    if plan.skips_recomputation
                    else None
                )
                return self._replay(state, key, plan, arguments, None, skipped)
            self._count_call()
            if plan is None and (key in state.plans or not self._is_worth_a_plan(state, key, arguments)):
                is_hopeless = key in state.plans or self.is_refused or self.payback.new_outlines > MAX_NOVEL
                return MISSED if is_hopeless else PASS
            if hold.is_needed():  # until they are held, other threads may change what has been compared
                if not self.context.hold_others(arguments):
                    return PASS
                arguments = self._arguments(original, args, kwargs)
                if self.states.find(arguments) is not state or self._key(state, arguments, names) != key:
                    return PASS
        except Exception:
            self.fail(builder.obstacle())
            return MISSED
        if plan is not None:
            return learning.checked(self, state, key, plan, arguments, run, None)
        if state.is_confirmed:
            self._window[1] += 1
            return self._build(state, key, arguments, run, names)
        return learning.follow(self, run, state, key)

    def _build(self, state: State, key: Hashable, arguments: Arguments, run: builder.Run, names: frozenset[str]) -> Any:
        is_like_later_ones = torch.is_grad_enabled() or len(state.plans) >= FULL_BUILDS
        started = time.perf_counter()
        with process_state.rare_collections():
            result = learning.build(self, state, key, arguments, run, names)
        if state.plans.get(key) and is_like_later_ones:
            self.payback.note_build(time.perf_counter() - started)
        return result

    def _key(self, state: State, arguments: Arguments, names: frozenset[str]) -> tuple[Hashable, Hashable]:
        """Names a kind of call, in two parts: everything but the tensors' layouts, and the layouts."""
        state.idle_sweeps = 0
        shared = arguments.places.keys() & state.snapshot.containers
        aliases = frozenset((address, arguments.places[address]) for address in shared) if shared else None
        settings = torch_settings.of_calls(), autocast_casts.is_nested(), torch_settings.warning_filters()
        return (tuple(arguments.outline), aliases, settings, names), self._layouts.of(arguments.tensors)

    def _run_ahead(self, arguments: Arguments, names: frozenset[str]) -> Any:
        """Starts a harmless graph first, and compares the snapshot while the GPU is busy. PASS if no graph can."""
        self._runs_ahead, state = False, self.states.latest(arguments)
        plan = state and state.seen is self.seen and state.plans.get(key := self._key(state, arguments, names))
        if state and plan and plan.can_run_ahead and not self.context.gate.is_due((id(self), names)):
            return self._replay(state, key, plan, arguments, state.snapshot.holds)
        return PASS

    def _arguments(self, original: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        assert self.seen
        arguments = Arguments(self.seen, args, kwargs, self._staged)
        arguments.add_closure(original)
        arguments.add_variables(self.states.variables)
        return arguments

    def _new_state(
        self, original: Any, args: Any, kwargs: Any, arguments: Arguments, earlier: State | None
    ) -> tuple[Arguments, State]:
        assert self.seen
        with process_state.undisturbed(), self.context.one_off():
            if earlier is None and self.states.learn_from_program(arguments, self.seen.counters):
                arguments = self._arguments(original, args, kwargs)
            is_first = not any(each.is_confirmed for each in self.states)
            state = self.states.add(arguments, self.seen, earlier)
            state.is_confirmed = is_first or earlier is not None
            if earlier is None:
                self.waste("reads state that keeps changing")
        return arguments, state

    def _count_call(self) -> None:
        if self.context.calls is not None:
            self.context.calls.append(id(self))
        self._window[0] += 1
        self.payback.calls += 1
        is_long = self.payback.eager_s > LONG_CALL_S * self._window[0] > LONG_CALL_S * MAX_LONG_CALLS
        if is_long and not self.replays and not self.context.gate.is_timing:
            raise LastingUnfit("keeps getting new kinds of input")
        if self._window[0] >= WINDOW_CALLS:
            (calls, served), self._window = self._window, [0, 0]
            if served < MIN_HIT_SHARE * calls and not self.context.gate.is_timing:
                raise LastingUnfit("keeps getting new kinds of input")

    def _may_spend(self) -> bool:
        gate = self.context.gate
        gate.keep_warming()
        if gate.is_timing and gate is self.context.graphs:
            return False
        return gate.can_invest(self.payback.credit_s(self.replays, gate.is_kept)) and Reads.can_follow()

    def _is_worth_a_plan(self, state: State, key: tuple[Any, ...], arguments: Arguments) -> bool:
        is_promising = self.payback.visit(hash(key[0]), hash(key), torch.is_grad_enabled())
        variables = self.states.variables
        is_unbounded = arguments.has_floats or variables.entries or variables.lists
        if self.payback.new_outlines > (MAX_NOVEL if is_unbounded else MAX_NOVEL_WHOLE_NUMBERS):
            raise LastingUnfit("takes values, or keeps state, that change at every call")
        if torch.is_grad_enabled() and self._awaits_backward_passes():
            is_promising = False
        is_waiting = not is_promising and self.payback.will_soon_build(hash(key))
        if not (self._may_spend() and (is_promising or is_waiting) and len(state.plans) < MAX_PLANS):
            return False
        has_room = self.context.has_room()
        self._window[1] += is_waiting and has_room
        return is_promising and has_room

    def _awaits_backward_passes(self) -> bool:
        """Whether to wait with plans. The first backward passes show whether the program differentiates twice, but some
        programs never run one."""
        passes = self.context.backward_passes
        if passes >= (BACKWARD_PASSES_IF_PROVED if self.context.gate.is_kept else BACKWARD_PASSES):
            return False
        self._waiting_calls += 1
        return self._waiting_calls <= MAX_WAITING_CALLS and bool(passes or self.payback.eager_s <= MAX_WAITING_S)

    def _replay(
        self,
        state: State,
        key: tuple[Hashable, Hashable],
        plan: Plan,
        arguments: Arguments,
        confirm: Callable[[], bool] | None,
        skipped: Recomputation | None = None,
    ) -> Any:
        self._count_call()
        try:
            result = plan.replay(arguments, confirm, skipped)
        except Lost:
            del state.plans[key]
            if plan.hits < REPAID_REPLAYS:  # the program may empty the cache at every step
                self._losses += 1
                self.rest = 2**self._losses - 2
            return PASS
        if result is None:
            return PASS if confirm else self._miss(state, key, plan)
        self._runs_ahead = plan.can_run_ahead
        if not plan.hits:
            self.payback.note_visit(hash(key[0]), hash(key))
        plan.hits, self.replays, self._window[1] = plan.hits + 1, self.replays + 1, self._window[1] + 1
        self.context.replays += 1
        for gate in self.context.on:
            if gate is self.context.graphs or gate.lever in plan.names:
                gate.applied()
        return result[0]

    def _miss(self, state: State, key: Hashable, plan: Plan) -> Any:
        plan.misses, self.misses = plan.misses + 1, self.misses + 1
        if plan.misses > plan.hits + 2:  # it has assumed the rarer values
            del state.plans[key]
        if self.misses > MAX_MISS_SHARE * (self.misses + self.replays) + SPARE_MISSES:
            raise LastingUnfit("reads values that vary")
        return MISSED
