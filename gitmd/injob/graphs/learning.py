"""The calls from which a region learns: it follows one, records one for a plan, and checks the plan against one."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import Any

import torch

from ..purity import addresses
from ..purity.arguments import Arguments
from ..threads import hold
from ..torchutil import process_state, tensor_compare
from ..torchutil.process_state import PASS, Unfit
from . import builder, known_path, recording
from .capture import unseen_casts
from .capture.graphed_tape import Lost
from .context import MISSED
from .graphed_call import LastingUnfit, Plan
from .recording import Reads, Recording
from .region_status import RegionStatus
from .state import State

MAX_READS_IN_A_CALL = 30


def follow(region: RegionStatus, run: builder.Run, state: State | None, key: Hashable = None) -> Any:
    seen, started = Reads(), time.perf_counter()
    with region.context.one_off() as stop_charging, recording.observing(seen, stop_charging):
        result = run()
    region.payback.first_s = region.payback.first_s or time.perf_counter() - started
    _learn(region, seen, state, key)
    return result


def _learn(region: RegionStatus, seen: Reads, state: State | None, key: Hashable) -> None:
    """Learns from a followed call whose result the program keeps."""
    try:
        if seen.obstacle:
            if state:
                state.plans[key] = None
            raise Unfit(seen.obstacle)
        is_new = region.seen is None or not region.seen.covers(seen)
        if is_new:
            region.seen = region.seen.joined(seen) if region.seen else seen  # type: ignore[assignment]
        if seen.has_checkpoint and not region.context.may_skip_recomputation:
            raise LastingUnfit("recomputes its activations")
        if state and state.snapshot.holds():
            state.is_confirmed = True
        elif state:
            region.states.learn_from_call(state)
        if is_new or not (state and state.is_confirmed and state.snapshot.holds()):
            region.waste("keeps running new lines, or changing state")
    except Exception:
        region.fail(builder.obstacle())


def build(
    region: RegionStatus, state: State, key: Hashable, arguments: Arguments, run: builder.Run, names: frozenset[str]
) -> Any:
    context, outline = region.context, hash(tuple(arguments.outline))
    with context.one_off():
        try:
            is_cheap = not names and known_path.can_watch() and outline not in state.off_the_path
            is_cheap = is_cheap and not addresses.has_unwatched(arguments)
            first = Recording(context.card, arguments, state.reachable, state.seen, state.path if is_cheap else None)
        except Unfit as unfit:
            region.fail(unfit)
            return MISSED
        first.run(run)
        was_interrupted = first.error is not None and process_state.is_from_a_handler(first.error)
        with process_state.undisturbed(), process_state.unheard():
            if was_interrupted or not (first.can_undo() and state.snapshot.holds()):
                state.path = None
                state.off_the_path.add(outline)
                region.waste("does what cannot be undone")
                if not isinstance(first.seen, recording.KnownReads):
                    _learn(region, first.seen, state, key)
                is_final, plan, moved = True, None, None
            else:
                if first.path:
                    state.whole_path.add(first.path)
                    state.path = state.whole_path
                    state.off_the_path.discard(outline)
                is_final, plan, moved = _plan(region, state, key, first, run, names)
    if len(first.recorder.values_read) > MAX_READS_IN_A_CALL:
        region.refuse("reads a value in each round of a loop")
        plan = None
    if is_final:
        return first.finish()
    del first
    return checked(region, state, key, plan, arguments, run, moved) if plan else PASS


def _plan(
    region: RegionStatus, state: State, key: Hashable, first: Recording, run: builder.Run, names: frozenset[str]
) -> tuple[bool, Plan | None, float | None]:
    """Returns whether the program keeps the recorded call, which is otherwise undone; the plan, if it has yet to be
    checked; and how far a variant has moved the gradients."""
    context, recorded, moved, is_undone = region.context, first, None, False
    newest = next((gate for gate in reversed(context.on) if gate.lever in names), None)
    try:
        first.prepare()
        if first.error:
            raise Unfit("raises an exception")
        plan = builder.plan_of(context, state, first)
        signature = builder.signature(first)
        if not (names or plan.autograd) and signature in state.signatures and not builder.may_differ_by_size(first):
            plan.capture(first)
            state.plans[key] = plan
            return True, None, None
        if plan.skips_recomputation and signature not in state.signatures:
            first.checkpoints.check_recomputation(state.reachable)
        first.undo()
        is_undone = True
        if newest:
            try:
                plan, recorded, moved = builder.variant_of(context, state, plan, first, run, names, newest.lever)
            except Exception:
                region.idle_variants.add(newest.lever)
                newest.excuse = f"the model {builder.obstacle()}"
                return False, None, None
        plan.capture(recorded)
        plan.signature = signature
        return False, plan, moved
    except Exception:
        state.plans[key] = None
        region.fail(builder.obstacle())
        if not is_undone:
            first.undo()
        return False, None, None
    finally:
        for each in (first, recorded):
            each.saver.break_cycles()


def checked(
    region: RegionStatus,
    state: State,
    key: Hashable,
    plan: Plan,
    arguments: Arguments,
    run: builder.Run,
    moved: float | None,
) -> Any:
    """Runs the plan unseen, and then the program's code, whose result it returns."""
    context, is_new = region.context, state.plans.pop(key, None) is None
    with process_state.undisturbed(), context.one_off():
        first_node = torch._C._autograd._get_sequence_nr()
        try:
            with process_state.unheard():
                check = builder.Check(context, state, plan, arguments)
        except Exception:
            region.fail(builder.obstacle())
            return MISSED
        finally:
            unseen_casts.renumber((cast for each in state.mirrors.values() for cast in each.casts or ()), first_node)
        result = run()
        try:  # the program has its result, whatever comes now
            if not hold.is_intact():
                raise Lost
            with process_state.unheard():
                deviation, is_own = check.deviation(result)
            tape = plan.signature, *(each.shape for each in arguments.tensors)
            if is_own:
                context.gate.kernels_vary()
            elif (deviation is not None or tape in region.disproved) and is_new and context.gate.tolerance is None:
                region.disproved.add(tape)
                raise Unfit("gives other bytes as a graph")
            deviation = None if is_own else tensor_compare.worst(deviation, moved)
            if context.gate.checked((id(region), plan.names), deviation):
                state.plans[key], region.has_plans, region.setbacks = plan, True, 0
                state.signatures.update([] if plan.names else [plan.signature])
                for gate in context.on:
                    gate.checked((id(region), plan.names), None)
        except Lost:
            if is_new:
                region.waste("reads values that vary")
            else:
                state.plans[key] = plan
        except Exception:
            state.plans[key] = None
            region.fail(builder.obstacle())
    return result
