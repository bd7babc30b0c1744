"""The calls of one function for one model: learns whether they can be replayed, and replays them."""

from __future__ import annotations

import collections
import functools
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch

from ..purity import call_tracer
from ..purity.arguments import Arguments
from ..torchutil import process_state, tensor_compare, torch_settings
from ..torchutil.process_state import PASS, Unfit
from . import autocast_casts, builder, known_path, recording, variants
from .context import Context
from .graphed_call import LastingUnfit, Plan
from .graphed_tape import Lost
from .recomputation import HAS_EFFECTS, EffectWatch, Recomputation
from .recording import Reads, Recording
from .state import State, States

MISSED = object()
"""The program's code must run, and the regions inside it may be replayed."""
MAX_SETBACKS = 3
MAX_WASTED = 16  # calls that were followed or recorded in vain, and one for each 20 replays
MAX_PLANS = 1024
EARLY_KINDS = 8  # that get a plan when they first come
MAX_VISITED = 8192
MAX_NOVEL, MAX_NOVEL_WHOLE_NUMBERS = 5, 400  # calls in a row with values that never came before
WINDOW_CALLS, MIN_HIT_SHARE = 1000, 0.2
MIN_READS, MAX_MISS_SHARE = 24, 0.35
MAX_READS_IN_A_CALL = 30
LONG_CALL_S, MAX_LONG_CALLS = 0.25, 8  # that run as written before its first replay, while those inside it must wait
MAX_INVESTMENT_S = 20.0
REPAID_REPLAYS = 50
MIN_BACKWARD_PASSES = 6  # to see whether the program differentiates twice


class Region:
    def __init__(self, context: Context, name: str, staged: Collection[int]) -> None:
        self._context, self.name, self._staged = context, name, staged
        self.states = States()
        self.seen: Reads | None = None
        self.group: tuple[Any, ...] = ()  # its function, its model's class and its mode
        self.refusal = ""  # why it is not replayed, for now or for good
        self.is_refused = self.has_plans = self._runs_ahead = False
        self.rest = 0  # calls to let pass before trying again
        self.eager_s = self.first_s = 0.0  # of all calls that ran as written, and of the first one
        self.replays = self.misses = self._wasted = self._setbacks = self._novel = self._losses = 0
        self._window = [0, 0]  # calls, and those of them that a plan served or was made in
        self._visits: collections.Counter[int] = collections.Counter()
        self._repeats: dict[int, list[int]] = {}  # for each outline: kinds of call, and those that came again
        self._idle: set[str] = set()  # variants that change nothing here
        self._grad_calls = self._replays_before = 0

    def refuse(self, reason: str, is_final: bool = True) -> None:
        self.refusal, self._setbacks = reason, self._setbacks + 1
        self.is_refused = is_final or self._setbacks >= MAX_SETBACKS
        self.rest, self.has_plans = 4**self._setbacks, False
        self.states, self._replays_before = States(), self._context.replays

    def pass_a_call(self) -> None:
        """It is not tried again if the functions that it calls have done well meanwhile."""
        self.rest -= 1
        if not self.rest and self.refusal and not self.has_plans and self._context.replays > self._replays_before:
            self.is_refused = True

    def _waste(self, reason: str) -> None:
        self._wasted += 1
        if self._wasted > MAX_WASTED + self.replays // 20:
            self.refuse(reason)

    def _fail(self, unfit: Unfit) -> None:
        """One call has shown an obstacle, which may be a rare one."""
        if self.has_plans and not isinstance(unfit, LastingUnfit):
            self._waste(str(unfit))
        else:
            self.refuse(str(unfit), isinstance(unfit, LastingUnfit) or str(unfit) == call_tracer.TOO_LONG)

    def _variants(self) -> frozenset[str] | None:
        """None if no lever that is on has anything to do here."""
        on, graphs = self._context.on, self._context.graphs
        if on[-1] is graphs:
            return frozenset()
        names = frozenset(
            gate.lever
            for gate in on
            if gate is not graphs and gate.is_wanted and gate.tolerance is not None
            if gate.lever not in self._idle and variants.permitted(gate.lever)
        )
        return names if names or on[0] is graphs else None

    def may_gain(self) -> bool:
        return bool(self._context.on) and self._variants() is not None

    def call(self, original: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The call's result; or PASS or MISSED, if the program's code has not run."""
        if (names := self._variants()) is None:
            return PASS
        run = functools.partial(process_state.as_program, original, *args, **kwargs)
        if self.seen is None:
            return self._follow(run, None) if self._may_spend() else PASS
        try:
            arguments = self._arguments(original, args, kwargs)
            if self._runs_ahead and (result := self._run_ahead(arguments, names)) is not PASS:
                return result
            state = self.states.find(arguments)
            if state is None and self.states.have_served(arguments):
                self._context.graphs.was_reset()
            if state is None or state.seen is not self.seen:
                if not self._may_spend():
                    return PASS
                arguments, state = self._new_state(original, args, kwargs, arguments, state)
                if self.is_refused:
                    return MISSED
            plan = state.plans.get(key := self._key(state, arguments, names))
            if plan is not None and not self._context.gate.is_due((id(self), names)):
                skipped = (
                    Recomputation(self._context.card, state.snapshot, arguments, run)
                    if plan.skips_recomputation
                    else None
                )
                return self._replay(state, key, plan, arguments, None, skipped)
            self._count_call()
            if plan is None and (key in state.plans or not self._is_worth_a_plan(state, key, arguments)):
                return MISSED if key in state.plans or self.is_refused or self._novel > MAX_NOVEL else PASS
        except Exception as error:
            self._fail(builder.describe(error))
            return MISSED
        if plan is not None:
            return self._checked(state, key, plan, arguments, run, None)
        if state.is_vetted:
            return self._build(state, key, arguments, run, names)
        recomputes = self.seen.has_checkpoint and torch.is_grad_enabled()
        return self._follow(run, state, key, EffectWatch(state.snapshot, arguments) if recomputes else None)

    def _key(self, state: State, arguments: Arguments, names: frozenset[str]) -> tuple[Hashable, Hashable]:
        """Of a kind of call: all but the tensors' layouts, and then those."""
        state.idle_sweeps = 0
        shared = arguments.places.keys() & state.snapshot.containers
        aliases = frozenset((address, arguments.places[address]) for address in shared) if shared else None
        settings = torch_settings.of_calls(), autocast_casts.is_nested(), tuple(warnings.filters)
        return (tuple(arguments.outline), aliases, settings, names), tuple(arguments.layouts)

    def _run_ahead(self, arguments: Arguments, names: frozenset[str]) -> Any:
        """Starts a harmless graph first, and compares the snapshot while the GPU is busy. PASS if that is not on."""
        self._runs_ahead, state = False, self.states.latest(arguments)
        plan = state and state.seen is self.seen and state.plans.get(key := self._key(state, arguments, names))
        if state and plan and plan.can_run_ahead and not self._context.gate.is_due((id(self), names)):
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
        with process_state.undisturbed(), self._context.gate.one_off():
            if earlier is None and self.states.learn_from_program(arguments, self.seen.counters):
                arguments = self._arguments(original, args, kwargs)
            is_first = not any(each.is_vetted for each in self.states)
            state = self.states.add(arguments, self.seen, earlier)
            state.is_vetted = (is_first or earlier is not None) and not self.seen.has_checkpoint
            if earlier is None:
                self._waste("reads state that keeps changing")
        return arguments, state

    def _count_call(self) -> None:
        if self._context.calls is not None:
            self._context.calls.append(id(self))
        self._window[0] += 1
        is_long = self.eager_s > LONG_CALL_S * self._window[0] > LONG_CALL_S * MAX_LONG_CALLS
        if is_long and not self.replays and not self._context.gate.is_timing:
            raise LastingUnfit("keeps getting new kinds of input")
        if self._window[0] >= WINDOW_CALLS:
            (calls, served), self._window = self._window, [0, 0]
            if served < MIN_HIT_SHARE * calls and not self._context.gate.is_timing:
                raise LastingUnfit("keeps getting new kinds of input")

    def _may_spend(self) -> bool:
        """A region that is called often may cost more before it has paid."""
        gate = self._context.gate
        gate.hopes()
        if gate.is_timing and gate is self._context.graphs:
            return False
        credit_s = MAX_INVESTMENT_S if gate.is_kept else min(MAX_INVESTMENT_S, 1 + 2 * self.eager_s)
        return gate.can_invest(credit_s) and Reads.can_follow()

    def _is_worth_a_plan(self, state: State, key: tuple[Any, ...], arguments: Arguments) -> bool:
        """The first kinds of call are; then a kind that comes again, or any kind where most of them do."""
        if len(self._visits) > MAX_VISITED:
            self._visits.clear()
            self._repeats.clear()
        outline, kind = hash(key[0]), hash(key)
        self._novel = 0 if outline in self._repeats else self._novel + 1
        variables = self.states.variables
        is_unbounded = arguments.has_floats or variables.entries or variables.lists
        if self._novel > (MAX_NOVEL if is_unbounded else MAX_NOVEL_WHOLE_NUMBERS):
            raise LastingUnfit("takes values, or keeps state, that change at every call")
        counts = self._repeats.setdefault(outline, [0, 0])
        self._visits[kind] += 1
        if self._visits[kind] <= 2:
            counts[self._visits[kind] - 1] += 1
        is_proved = self._context.gate.is_kept
        is_early = counts[0] <= EARLY_KINDS and self._novel <= 2
        is_promising = self._visits[kind] > 1 or is_early or 16 <= counts[0] <= 2 * counts[1]
        if torch.is_grad_enabled() and self._context.backward_passes < MIN_BACKWARD_PASSES // (1 + 5 * is_proved):
            self._grad_calls += 1
            is_promising &= self._grad_calls > 2000 or (not self._context.backward_passes and self.eager_s > 1)
        return self._may_spend() and is_promising and len(state.plans) < MAX_PLANS and self._context.has_room()

    def _replay(
        self,
        state: State,
        key: Hashable,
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
        plan.hits, self.replays, self._window[1] = plan.hits + 1, self.replays + 1, self._window[1] + 1
        self._context.replays += 1
        for gate in self._context.on:
            if gate is self._context.graphs or gate.lever in plan.names:
                gate.applied()
        return result[0]

    def _miss(self, state: State, key: Hashable, plan: Plan) -> Any:
        plan.misses, self.misses = plan.misses + 1, self.misses + 1
        if plan.misses > plan.hits + 2:  # it has assumed the rarer values
            del state.plans[key]
        if self.misses + self.replays >= MIN_READS and self.misses > MAX_MISS_SHARE * (self.misses + self.replays):
            raise LastingUnfit("reads values that vary")
        return MISSED

    def _follow(
        self, run: builder.Run, state: State | None, key: Hashable = None, effects: EffectWatch | None = None
    ) -> Any:
        seen, started = Reads(), time.perf_counter()
        with self._context.gate.one_off() as stop_charging, recording.observing(seen, stop_charging):
            result = run()
        self.first_s = self.first_s or time.perf_counter() - started
        self._learn(seen, state, key, effects)
        return result

    def _learn(self, seen: Reads, state: State | None, key: Hashable, effects: EffectWatch | None = None) -> None:
        """From a call that stands as the program's own."""
        try:
            if not seen.obstacle and effects and effects.has_seen_any():
                seen.obstacle = HAS_EFFECTS
            if seen.obstacle:
                if state:
                    state.plans[key] = None
                raise Unfit(seen.obstacle)
            is_new = self.seen is None or not self.seen.covers(seen)
            if is_new:
                self.seen = self.seen.joined(seen) if self.seen else seen  # type: ignore[assignment]
            if seen.has_checkpoint and not self._context.may_skip_recomputation:
                raise LastingUnfit("recomputes its activations")
            if state and state.snapshot.holds():
                state.is_vetted = True
            elif state:
                self.states.learn_from_call(state)
            if is_new or not (state and state.is_vetted and state.snapshot.holds()):
                self._waste("keeps running new lines, or changing state")
        except Exception as error:
            self._fail(builder.describe(error))

    def _build(self, state: State, key: Hashable, arguments: Arguments, run: builder.Run, names: frozenset[str]) -> Any:
        context, self._window[1] = self._context, self._window[1] + 1
        with context.gate.one_off():
            try:
                is_cheap = not (names or torch.is_grad_enabled()) and known_path.can_watch()
                first = Recording(
                    context.card, arguments, state.reachable, state.seen, state.path if is_cheap else None
                )
            except Unfit as unfit:
                self._fail(unfit)
                return MISSED
            first.run(run)
            was_interrupted = first.error is not None and process_state.is_from_a_handler(first.error)
            with process_state.undisturbed(), process_state.unheard():
                if was_interrupted or not (first.can_undo() and state.snapshot.holds()):
                    state.path = None
                    self._waste("does what cannot be undone")
                    if not isinstance(first.seen, recording.KnownReads):
                        self._learn(first.seen, state, key)
                    is_final, plan, moved = True, None, None
                else:
                    if first.path:
                        state.whole_path.add(first.path)
                        state.path = state.whole_path
                    is_final, plan, moved = self._plan(state, key, first, run, names)
        if len(first.recorder.values_read) > MAX_READS_IN_A_CALL:
            self.refuse("reads a value in each round of a loop")
            plan = None
        if is_final:
            return first.finish()
        del first
        return self._checked(state, key, plan, arguments, run, moved) if plan else PASS

    def _plan(
        self, state: State, key: Hashable, first: Recording, run: builder.Run, names: frozenset[str]
    ) -> tuple[bool, Plan | None, float | None]:
        """Whether the recorded call stands, or has been undone; the plan still to check; how far gradients moved."""
        context, recorded, moved, is_undone = self._context, first, None, False
        newest = next((gate for gate in reversed(context.on) if gate.lever in names), None)
        try:
            if first.error:
                raise Unfit("raises an exception")
            plan = builder.plan_of(context, state, first)
            signature = builder.signature(first)
            if not (names or plan.autograd) and signature in state.signatures:
                plan.capture(first)
                state.plans[key] = plan
                return True, None, None
            first.undo()
            is_undone = True
            if newest:
                try:
                    plan, recorded, moved = builder.variant_of(context, state, plan, first, run, names, newest.lever)
                except Exception as error:
                    self._idle.add(newest.lever)
                    newest.excuse = f"the model {builder.describe(error)}"
                    return False, None, None
            plan.capture(recorded)
            plan.signature = signature
            return False, plan, moved
        except Exception as error:
            state.plans[key] = None
            self._fail(builder.describe(error))
            if not is_undone:
                first.undo()
            return False, None, None
        finally:
            for each in (first, recorded):
                each.saver.break_cycles()

    def _checked(
        self, state: State, key: Hashable, plan: Plan, arguments: Arguments, run: builder.Run, moved: float | None
    ) -> Any:
        """Runs the plan unseen, and then the program's code, whose result it returns."""
        context, is_new = self._context, state.plans.pop(key, None) is None
        with process_state.undisturbed(), context.gate.one_off():
            try:
                with process_state.unheard():
                    check = builder.Check(context, state, plan, arguments)
            except Exception as error:
                self._fail(builder.describe(error))
                return MISSED
            result = run()
            try:  # the program has its result, whatever comes now
                with process_state.unheard():
                    deviation, is_own = check.deviation(result)
                if is_own:
                    context.gate.kernels_vary()
                elif deviation is not None and is_new and context.gate.tolerance is None:
                    raise Unfit("gives other bytes as a graph")
                deviation = None if is_own else tensor_compare.worst(deviation, moved)
                if context.gate.checked((id(self), plan.names), deviation):
                    state.plans[key], self.has_plans, self._setbacks = plan, True, 0
                    state.signatures.update([] if plan.names else [plan.signature])
                    for gate in context.on:
                        gate.checked((id(self), plan.names), None)
            except Lost:
                if is_new:
                    self._waste("reads values that vary")
                else:
                    state.plans[key] = plan
            except Exception as error:
                state.plans[key] = None
                self._fail(builder.describe(error))
        return result
