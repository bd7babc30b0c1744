"""Finds the program's regions, and sends each call to the outermost one that can be replayed."""

from __future__ import annotations

import _thread
import atexit
import collections
import functools
import itertools
import time
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..gate import patch
from ..gate.lever import LeverProtocol
from ..gate.live_gate import LiveGate
from ..gate.patch import Patch
from ..purity.arguments import is_model
from ..shared import function_names
from ..threads import hold, role, stacks, trap
from ..torchutil import process_state, releases
from ..torchutil.process_state import MAIN, PASS, State
from . import survey, variants
from .capture import capture_pool
from .context import MAX_PINNED_SHARE, MISSED, Context
from .other_threads import OtherThreads
from .region import Region
from .trampoline import NOT_RUN, Site

MAX_FRUITLESS_SURVEYS = 2
MAX_SITES, MAX_SITES_OF_ONE_CODE = 2000, 32
MAX_COVERED = 64  # calls in a row inside a region that has graphs, after which a function is left alone
MAX_FAILURES = 3  # of one class of model, before its other instances are not looked at
SWEEP_S = 1.0
MAX_CALL_S = 3.0  # after which a call that has no graph counts as a loop, and the functions in it are tried
MAX_SWEEP_SHARE = 0.05  # of the program's time, which sweeps of over a second would otherwise take whole
TRAP_S = 0.05  # for which a busy thread is awaited, to begin a survey on it


class Lever(LeverProtocol):
    def __init__(self, graphs: LiveGate, *others: LiveGate) -> None:
        self._context = Context((graphs, *others))
        gates = list(self._context.gates)
        self.patches = [Patch(torch.autograd, "_engine_run_backward", gates, self._backward)]
        self.patches.append(Patch(torch.nn.Module, "_get_backward_hooks", gates, self._note_hooks, on_any_thread=True))
        self._context.accumulators.drop_plans = self._drop_regions
        if hasattr(torch._C, "_cuda_emptyCache"):
            self.patches.append(Patch(torch._C, "_cuda_emptyCache", gates, self._empty_cache, on_any_thread=True))
        self._sites: dict[int, Site] = {}  # by the address of their function
        self._codes: collections.Counter[int] = collections.Counter()
        self._failures: collections.Counter[Any] = collections.Counter()
        self._outer: Region | None = None  # whose call is running as the program wrote it, with no regions inside
        self._entered: tuple[Region, float] | None = None  # the outermost region whose call is running, and since when
        self._is_nested = self._is_closed = self._wants_survey = False
        self._survey, self._wake_main = survey.Survey(self._add_sites, self._context), trap.on_main_thread(self._upkeep)
        self._surveyed: int | None = MAIN  # the thread for the next survey
        self._others = OtherThreads(self._context, self._enter, self._drop_graphs)
        self._has_stood_back = False  # on the main thread, without autograd, because another thread uses PyTorch
        self._schedule, self._has_replayed = survey.Schedule(), False
        self._replays = 0  # before the last backward pass
        self._calls = self._fruitless = 0  # of regions since the last survey, and surveys in a row with none
        self._swept_at = self._next_sweep_at = 0.0
        self._longest_refused_s = 0.0  # of a model's call; its refusal is the gate's excuse
        self._remembered = list(graphs.order.functions if graphs.order else ())  # names that an earlier run replayed
        self._awaits_first_call = False  # of a remembered function
        graphs.functions = self._replayed_functions
        graphs.promises_most()
        atexit.register(self._give_up_if_fruitless, True)

    def close(self) -> None:
        self._is_closed = True
        atexit.unregister(self._give_up_if_fruitless)
        self._context.recomputations.close()
        with patch.no_compiling():
            for site in list(self._sites.values()):
                site.uninstall()
                site.regions.clear()
        role.run_if_free(self._sweep)
        self._wake_main()

    def _regions(self) -> Iterator[Region]:
        return (region for site in list(self._sites.values()) for region, _ in list(site.regions.values()))

    def _replayed_functions(self) -> list[str]:
        sites = list(self._sites.values())
        used = (site for site in sites if any(region.is_replaying for region, _ in list(site.regions.values())))
        return function_names.of_all([function for site in used if (function := site.function())])

    def _add_remembered_sites(self) -> None:
        """All or none, since an inner function would be replayed for nothing while its caller is not yet defined."""
        found = list(map(function_names.find, self._remembered))
        if all(found):
            self._survey.reserve_frames()
            self._add_named_sites(list(itertools.chain.from_iterable(found)))

    def _add_named_sites(self, functions: list[types.FunctionType]) -> None:
        self._remembered, self._awaits_first_call = [], True
        self._add_sites(functions)

    def _add_sites(self, functions: list[types.FunctionType]) -> None:
        """If they include all that an earlier run replayed, the others were tried in vain then."""
        named = [each for each in functions if function_names.of(each) in self._remembered]
        if named and set(map(function_names.of, named)) == set(self._remembered):
            self._add_named_sites(named)
        else:
            for function in functions:
                self._add_site(function)

    def poll(self) -> None:
        if patch.has_compiled():
            raise process_state.Unfit("the program uses torch.compile")
        now, gates = time.monotonic(), self._context.gates
        must_wait = any(gate.is_timing for gate in (*gates, *variants.Shared.gates)) or all(g.must_wait for g in gates)
        self._wants_survey |= self._schedule.is_due(now, capture_pool.activity(), must_wait)
        if self._wants_survey:
            self._surveyed = stacks.at_work() if len(stacks.of_others()) > 1 and self._others.are_welcome else MAIN
            if self._surveyed and self._surveyed != MAIN:
                trap.run_on(self._surveyed, self._upkeep, TRAP_S)
        if is_sweep_due := bool(self._sites) and now > self._swept_at + SWEEP_S:
            self._swept_at = now
            if State.is_threaded:  # the main thread may be asleep for good
                role.run_if_free(self._sweep)
        if self._wants_survey or self._remembered or is_sweep_due:
            self._wake_main()

    def _upkeep(self) -> None:
        """On the main thread or the surveyed one, between two instructions of the program's."""
        try:
            if self._is_closed:
                self._survey.stop()
            if not State.is_threaded:
                role.run_if_free(self._sweep)
            if State.is_inside or State.has_left or self._is_closed:
                return
            if _thread.get_ident() == MAIN:
                self._follow_threads()
            if self._remembered:
                self._add_remembered_sites()
            if self._wants_survey and self._surveyed == _thread.get_ident():
                self._wants_survey = False
                self._begin_survey()
        except Exception:
            self._end_if_ours()

    def _follow_threads(self) -> None:
        """The rules for a threaded program are stricter, so the main thread is under them only while it gains by it."""
        has_stood_back, self._has_stood_back = self._has_stood_back, False
        if not State.is_threaded:
            if has_stood_back and not self._has_replayed:
                self._others.admit_for_main()
        elif self._others.have_gone():
            self._failures.clear()
            for site in list(self._sites.values()):
                site.install()

    def _sweep(self) -> None:
        """With the role. Lets go of what the program has let go of, and of memory that it may need."""
        context, started = self._context, time.monotonic()
        if self._is_closed and "card" in vars(context):
            context.card.drop_shared() if State.is_threaded else context.card.release_shared()
        if self._is_closed or State.is_inside or State.has_left or self._is_nested or started < self._next_sweep_at:
            return
        for region in self._regions():
            region.states.sweep(is_urgent=False)
        self._drop_unused_pool()
        self._next_sweep_at = started + (time.monotonic() - started) / MAX_SWEEP_SHARE

    def _drop_regions(self) -> None:
        for site in list(self._sites.values()):
            site.regions.clear()

    def _drop_graphs(self) -> None:
        self._drop_regions()
        if "card" in vars(self._context):
            self._context.card.drop_shared()

    def _begin_survey(self) -> None:
        self._give_up_if_fruitless(self._schedule.is_steady)
        self._survey.start()

    def _give_up_if_fruitless(self, is_past_start_up: bool) -> None:
        was_called = self._calls > 0
        self._fruitless, self._calls = 0 if was_called or self._has_replayed else self._fruitless + 1, 0
        if self._fruitless > MAX_FRUITLESS_SURVEYS and is_past_start_up and not State.has_left:
            for gate in self._context.gates:
                if gate.is_wanted and not (gate.is_kept or (gate.order and gate.order.proved)):
                    gate.refuse("skipped", gate.excuse)

    def _end_if_ours(self) -> None:
        error = process_state.own_error()
        for gate in self._context.gates:
            if gate.is_wanted:
                gate.refuse("failed", process_state.describe(error))

    def _add_site(self, function: types.FunctionType) -> None:
        site, code = self._sites.get(id(function)), function.__code__
        if site is None and len(self._sites) < MAX_SITES and self._codes[id(code)] < MAX_SITES_OF_ONE_CODE:
            self._codes[id(code)] += 1
            site = Site(function, self._enter, functools.partial(self._sites.pop, id(function)))
            self._sites[id(function)] = site
        is_refused = site and site.regions and all(each.is_refused for each, _ in site.regions.values())
        if site and not (is_refused or self._is_closed):
            site.install()

    def _region(self, site: Site, args: Sequence[Any]) -> Region:
        model = next(filter(is_model, args), None)
        key = id(model), torch.is_grad_enabled()
        if key not in site.regions:
            region = Region(self._context, site.name, site.staged)
            region.group = id(site), type(model), key[1]
            region.is_refused = self._failures[region.group] >= MAX_FAILURES and type(model) is not torch.nn.Sequential
            # The callback is in C: a signal handler's exception would be lost in one written in Python.
            site.regions[key] = (
                region,
                model is not None and weakref.ref(model, functools.partial(site.regions.pop, key)),
            )
        return site.regions[key][0]  # type: ignore[no-any-return]

    def _enter_without_role(self, site: Site, *call: Any) -> Any:
        if not self._others.may_call():
            return NOT_RUN
        try:
            self._others.admit()
        except Exception:
            self._end_if_ours()
        try:
            return self._others.call(site, *call)
        finally:
            if self._is_closed:  # while this thread had the role
                role.run_if_free(self._sweep)

    @role.uses_it
    def _enter(self, site: Site, original: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _thread.get_ident() != role.thread:
            return self._enter_without_role(site, original, args, kwargs)
        if self._entered and time.perf_counter() - self._entered[1] > MAX_CALL_S:
            try:
                self._leave_loop(self._entered[0])
            except Exception:
                self._end_if_ours()
        outer, was_nested, entered, result = self._outer, self._is_nested, self._entered, MISSED
        try:
            if outer is not None:
                site.covered += outer.has_plans and not outer.misses
                if site.covered > MAX_COVERED:
                    site.uninstall()
                    site.regions.clear()
                return original(*args, **kwargs)
            try:
                site.covered, region = 0, self._region(site, args)
                result = self._serve(site, region, original, args, kwargs)
            except Exception:
                self._end_if_ours()
            if result is MISSED:  # outside any region, it runs without the role: it may wait for a thread that needs it
                return original(*args, **kwargs) if self._entered else NOT_RUN
            if result is not PASS:
                return result
            self._outer, started = region, time.perf_counter()
            result = original(*args, **kwargs)
            region.payback.note_eager_call(seconds := time.perf_counter() - started)
            if region.may_gain():
                self._context.gate.unsettled(seconds)
            return result
        finally:
            if entered is None or self._entered is entered:
                self._outer, self._is_nested, self._entered = outer, was_nested, entered

    def _leave_loop(self, region: Region) -> None:
        """The gate is asked only outside regions, and would not hear of the iterations in this call."""
        self._outer, self._is_nested, self._entered = None, False, None
        if not region.has_plans:
            region.refuse("takes too long", is_final=False)

    def _serve(self, site: Site, region: Region, original: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        context = self._context
        if region.is_refused:
            site.refused += 1
            if site.refused > MAX_COVERED:
                site.uninstall()
            return MISSED
        site.refused = 0
        if region.rest:
            region.pass_a_call()
            return MISSED
        self._calls += 1
        if self._awaits_first_call:
            self._awaits_first_call = self._wants_survey = False
            self._survey.abandon()
            self._schedule.not_before = time.monotonic() + survey.STEADY_PAUSE_S
        if not self._is_plain():
            return MISSED
        if not self._is_nested:
            context.on = variants.switched_on(context.gates)
            self._entered = region, time.perf_counter()
        if not context.on:
            return PASS
        if not (context.card.is_current() and (State.is_threaded or State.is_alone())):
            self._has_stood_back = State.shares_torch and not torch.is_grad_enabled()
            self._entered = self._entered if self._is_nested else None
            return MISSED
        self._is_nested, had_refusal = True, (region.is_refused, region.rest)
        try:
            result = region.call(original, args, kwargs)
        finally:
            if hold.current:
                self._end_hold(region)
        if region.has_plans and not self._has_replayed:
            self._has_replayed, self._remembered = True, []
            self._schedule.relax(time.monotonic())
        if region.refusal and (region.is_refused, region.rest) != had_refusal:
            self._note_refusal(region)
        return result

    def _end_hold(self, region: Region) -> None:
        hold.end()
        if State.is_threaded and self._context.pinned_share() > MAX_PINNED_SHARE:
            region.refuse("needs more memory than graphs may keep beside other threads")
            self._failures[region.group] = MAX_FAILURES
            self._drop_graphs()

    def _is_plain(self) -> bool:
        return (
            process_state.is_plain()
            and torch._C._current_graph_task_id() < 0
            and releases.saved_tensor_hooks() is None
            and not patch.is_compiled()
        )

    def _note_refusal(self, region: Region) -> None:
        """Brings the next survey forward, since the functions that the region calls may do instead."""
        self._failures[region.group] += region.is_refused
        self._schedule.not_before = 0.0
        if region.replays:
            self._schedule.hurry()
        if region.group[1] is not type(None) and region.payback.first_s > self._longest_refused_s:
            self._longest_refused_s = region.payback.first_s
            for gate in self._context.gates:
                gate.excuse = f"{region.name} {region.refusal}, and no function that it calls will do"

    @role.uses_it
    def _backward(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        context = self._context
        if (State.is_threaded or role.thread != MAIN) and not role.give_to_main():
            return PASS
        context.differentiates_twice |= bool(args[3] if len(args) > 3 else kwargs.get("create_graph"))
        context.recomputations.before_backward()
        # Handing a short pass to autograd's own thread takes longer than the pass. The order of nodes is the same.
        is_short = context.replays > self._replays and context.on and not context.differentiates_twice
        self._replays, was_threaded = context.replays, torch._C._is_multithreading_enabled()
        torch._C._set_multithreading_enabled(was_threaded and not (is_short and process_state.uses_one_device()))
        try:
            result = process_state.as_program(original, *args, **kwargs)
        finally:
            torch._C._set_multithreading_enabled(was_threaded)
        context.backward_passes += 1
        context.recomputations.after_backward()
        if not (self._is_nested or self._outer) and torch._C._current_graph_task_id() < 0:
            for gate in (*context.gates, *variants.Shared.gates):
                gate.after_backward()
        return result

    def _note_hooks(self, original: Any, /, module: Any) -> Any:
        """Before a module's forward. Hooks of the older kind go onto its last node, and must get its gradients."""
        hooks = original(module)
        self._context.has_hooks_on_nodes |= bool(hooks[1])
        return hooks

    def _empty_cache(self, original: Any, /) -> Any:
        role.run_if_free(self._give_memory_back)
        return PASS

    def _give_memory_back(self) -> None:
        """Calls that await their backward pass take their values out first, and no snapshot keeps a model alive."""
        for plan in list(self._context.pinning):
            if backward := getattr(plan, "backward", None):
                backward.vacate()
        for region in self._regions():
            region.states.sweep(is_urgent=True)
        self._drop_unused_pool()

    def _drop_unused_pool(self) -> None:
        """In a threaded program, where the allocator cannot take it: once it has no graph, or the card is filling."""
        context = self._context
        if State.is_threaded and not self._is_nested and "card" in vars(context) and context.card.shared_bytes:
            is_used = any(any(state.plans.values()) for region in self._regions() for state in region.states)
            if not (is_used and context.card.has_room()):
                context.card.drop_shared()
