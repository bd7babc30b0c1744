"""Replays a module's calls as CUDA graphs, or else its submodules' calls, with the variants that are switched on."""

from __future__ import annotations

import collections
import functools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..gate.lever import LeverProtocol
from ..gate.live_gate import LiveGate
from ..gate.patch import CallPatch
from ..purity import call_tracer
from ..torchutil import flatten, process_state
from ..torchutil.process_state import Unfit
from . import call_cache
from .builder import Planner
from .call_cache import Case, Site
from .recording import TooSmall

SWEEP_S = 10.0
MAX_FAILURES = 3  # of one class, before its other instances are not looked at


class Lever(LeverProtocol):
    def __init__(self, graphs: LiveGate, *others: LiveGate) -> None:
        self._gates = (graphs, *others)
        self._patch = CallPatch(torch.nn.Module, "_call_impl", list(self._gates), self._call)
        self.patches = [self._patch]
        self._sites: dict[int, tuple[Any, dict[Any, Site]]] = {}  # with a weak reference, whose death removes them
        self._failures: collections.Counter[Any] = collections.Counter()
        self._planner = Planner(self._gates, self._cases)
        self._is_nested, self._swept_at = False, 0.0

    def close(self) -> None:
        self._sites.clear()

    def _call(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_leaf = not module._modules and type(module).__module__.startswith("torch.nn.")
        if is_leaf or not (self._is_nested or module._modules or module._parameters or module._buffers):
            return process_state.PASS
        call = functools.partial(process_state.as_program, original, module, *args, **kwargs)
        if not self._is_nested:
            if not process_state.is_plain() or torch._C._current_graph_task_id() >= 0:
                return self._plainly(call)
            work = 1 + sum(each.numel() for each in (*args, *kwargs.values()) if type(each) is torch.Tensor)
            self._planner.on = [gate for gate in self._gates if gate.is_on(work)]
            self._sweep()
        if not self._planner.on:
            return self._plainly(call)
        site = self._site(module)
        if not (site.is_open or site.is_shut):
            try:
                parts = flatten.Parts((args, kwargs))
                if not parts.tensors or any(each.device.type != process_state.DEVICE for each in parts.tensors):
                    raise Unfit("takes no tensors, or some on the host")
                if self._suits(parts.tensors):
                    run = functools.partial(self._rerun, original, module, parts.outline)
                    return self._serve(site, module, parts, run, call, (args, kwargs))
            except Unfit as unfit:
                self._give_up(site, module, unfit)
        return self._opened(call) if site.is_open else self._plainly(call)

    def _site(self, module: Any) -> Site:
        if id(module) not in self._sites:  # the callback is in C: a signal handler's exception would be lost in it
            self._sites[id(module)] = weakref.ref(module, functools.partial(self._sites.pop, id(module))), {}
        modes, group = self._sites[id(module)][1], (type(module), module.training, torch.is_grad_enabled())
        if group not in modes:
            site = modes[group] = Site(group)
            site.is_shut, site.is_open = (self._failures[group, is_shut] >= MAX_FAILURES for is_shut in (True, False))
        return modes[group]

    def _give_up(self, site: Site, module: Any, unfit: Unfit) -> None:
        site.cases.clear()
        site.is_shut = isinstance(unfit, TooSmall)
        site.is_open = not site.is_shut
        if not isinstance(module, torch.nn.Sequential):
            self._failures[site.group, site.is_shut] += 1
        if not self._is_nested:
            for gate in self._gates:
                gate.excuse = f"the model {unfit}, and none of its submodules will do"

    def _plainly(self, call: Callable[[], Any]) -> Any:
        self._patch.is_paused = True
        try:
            return call()
        finally:
            self._patch.is_paused = not any(gate.is_wanted for gate in self._gates)

    def _opened(self, call: Callable[[], Any]) -> Any:
        was_nested, self._is_nested = self._is_nested, True
        try:
            return call()
        finally:
            self._is_nested = was_nested

    def _suits(self, inputs: Sequence[Any]) -> bool:
        card = self._planner.card
        return bool(
            all(each.device == card.device for each in inputs)
            and card.is_current()
            and (not self._is_nested or process_state.is_plain())
            and process_state.State.is_alone()
            and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
        )

    def _rerun(self, original: Any, module: Any, outline: Any, case: Case, inputs: Sequence[Any]) -> list[Any]:
        args, kwargs = flatten.join(outline, inputs)
        parts = flatten.Parts(original(module, *args, **kwargs), case.snapshot.containers)
        return parts.tensors if parts.outline == case.outline else []

    def _serve(self, site: Site, module: Any, parts: flatten.Parts, run: Any, call: Any, arguments: Any) -> Any:
        planner, kind = self._planner, call_cache.kind_of(module, parts)
        case, gate = site.find(kind), planner.on[-1]
        self._gates[0].hopes()
        is_known = case is not None and case.seen is None
        if case and is_known:
            names = planner.variants(case)
            if names is None or case.is_paused() or ((plan := case.plans.get(names)) and plan.is_busy):
                return self._plainly(call)
            if plan and (outputs := planner.replay(plan, names, parts.tensors)) is not None:
                return flatten.join(case.outline, outputs)
        is_wanted = gate.can_afford and (case or site.is_worth_a_look(kind, gate.is_kept))
        if not (is_wanted and call_tracer.Reads.can_follow() and planner.has_room()):
            return self._plainly(call)
        before = _observable(parts)
        with process_state.undisturbed():
            result, seen = (call(), None) if is_known else site.observe(planner.card, case, call)
            try:  # the program has its result, whatever comes now
                with process_state.unheard(), gate.one_off():
                    if _observable(flatten.Parts(arguments)) != before:
                        raise Unfit("changes its arguments")
                    if seen:
                        site.learn(module, kind, case, seen)
                    planner.prepare(site.cases[kind][0], run, parts.tensors, result)
            except Exception as error:
                self._give_up(site, module, error if isinstance(error, Unfit) else Unfit(process_state.describe(error)))
        return result

    def _cases(self) -> Iterator[Case]:
        return (case for site in self._all_sites() for cases in site.cases.values() for case in cases)

    def _all_sites(self) -> list[Site]:
        return [site for _, modes in list(self._sites.values()) for site in modes.values()]

    def _sweep(self) -> None:
        """A snapshot keeps alive what the program has since let go."""
        if (now := time.monotonic()) > self._swept_at + SWEEP_S:
            self._swept_at = now
            for site in self._all_sites():
                site.sweep()


def _observable(parts: flatten.Parts) -> Any:
    return parts.outline, [(id(each), each.requires_grad, each.data_ptr()) for each in parts.tensors]
