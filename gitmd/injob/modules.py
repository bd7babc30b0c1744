"""Replays a module's calls as CUDA graphs, or else its submodules' calls, with the variants that are switched on."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import card, gradients, hooks, reads, sites, structure, tensors, variants
from .hooks import Unfit
from .live import LiveGate
from .plan import Plan
from .recording import Call, Recording, TooSmall
from .sites import Case, Site

MAX_UNANSWERED = 3
MAX_VISITED_KINDS = 512
MAX_FAILURES = 3  # of one class, before its other instances are not looked at


class Lever:
    def __init__(self, graphs: LiveGate, *others: LiveGate) -> None:
        graphs.patience = 120
        self._graphs, self._gates = graphs, (graphs, *others)
        self._patch = hooks.Patch(torch.nn.Module, "_call_impl", list(self._gates), self._call)
        self.patches = [self._patch]
        self._sites: dict[int, tuple[Any, dict[Any, Site]]] = {}  # with a weak reference, whose death removes them
        self._failures: collections.Counter[Any] = collections.Counter()
        self._card: Any = None
        self._on: list[LiveGate] = []
        self._is_nested = False

    def close(self) -> None:
        self._sites.clear()

    def _call(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_leaf = not module._modules and type(module).__module__.startswith("torch.nn.")
        if is_leaf or not (self._is_nested or module._modules or module._parameters or module._buffers):
            return hooks.PASS
        call = functools.partial(hooks.as_program, original, module, *args, **kwargs)
        if not self._is_nested:
            if not hooks.is_plain() or torch._C._current_graph_task_id() >= 0:
                return self._plainly(call)
            work = 1 + sum(each.numel() for each in (*args, *kwargs.values()) if type(each) is torch.Tensor)
            self._on = [gate for gate in self._gates if gate.is_on(work)]
        if not self._on:
            return self._plainly(call)
        site = self._site(module)
        if not (site.is_open or site.is_shut):
            try:
                parts = structure.Parts((args, kwargs))
                if not parts.tensors or any(each.device.type != hooks.DEVICE for each in parts.tensors):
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
            self._patch.is_paused = False

    def _opened(self, call: Callable[[], Any]) -> Any:
        was_nested, self._is_nested = self._is_nested, True
        try:
            return call()
        finally:
            self._is_nested = was_nested

    def _suits(self, inputs: Sequence[Any]) -> bool:
        self._card = self._card or card.Card()
        return bool(
            all(each.device == self._card.device for each in inputs)
            and self._card.is_current()
            and (not self._is_nested or hooks.is_plain())
            and hooks.State.is_alone()
            and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
        )

    def _rerun(self, original: Any, module: Any, outline: Any, case: Case, inputs: Sequence[Any]) -> list[Any]:
        args, kwargs = structure.join(outline, inputs)
        parts = structure.Parts(original(module, *args, **kwargs), case.snapshot.containers)
        return parts.tensors if parts.outline == case.outline else []

    def _serve(self, site: Site, module: Any, parts: structure.Parts, run: Any, call: Any, arguments: Any) -> Any:
        kind = sites.kind_of(module, parts)
        case, gate = site.find(kind), self._on[-1]
        is_known = case is not None and case.seen is None
        if case and is_known:
            names = self._variants(case)
            if names is None or ((plan := case.plans.get(names)) and plan.is_busy):
                return self._plainly(call)
            if plan and plan.has_failed:
                raise Unfit("is differentiated twice")
            if plan and not gate.is_due(id(plan)) and (outputs := plan(parts.tensors)) is not None:
                for each in self._on:
                    if each is self._graphs or each.lever in names:
                        each.applied()
                return structure.join(case.outline, outputs)
        if not (gate.can_afford and (case or self._is_worth_a_look(site, kind, gate))):
            return self._plainly(call)
        with hooks.undisturbed():
            if is_known:
                result, seen = call(), None
            else:
                result, seen = site.observe(self._card, call)
            try:  # the program has its result, whatever comes now
                with hooks.unheard(), gate.one_off():
                    after = structure.Parts(arguments)
                    if after.outline != parts.outline or list(map(id, after.tensors)) != list(map(id, parts.tensors)):
                        raise Unfit("changes its arguments")
                    learnt = site.learn(self._card, module, kind, case, seen) if seen else case
                    self._prepare(site.cases[kind][0], learnt is not None, run, parts.tensors, result)
            except Exception as error:
                self._give_up(site, module, error if isinstance(error, Unfit) else Unfit(hooks.describe(error)))
        return result

    def _is_worth_a_look(self, site: Site, kind: Any, gate: LiveGate) -> bool:
        """A kind of input that comes again, or the first of a job that is known to gain."""
        site.visits[kind] += 1
        if len(site.visits) > MAX_VISITED_KINDS:
            site.visits.clear()
        is_promising = site.visits[kind] > 1 or (gate.is_kept and not site.cases)
        has_place = kind in site.cases or len(site.cases) < sites.MAX_KINDS
        return is_promising and has_place and reads.Reads.can_follow() and self._has_room()

    def _has_room(self) -> bool:
        if not (has_room := self._card.has_room()):
            for gate in self._gates:
                gate.excuse = "the job leaves too little GPU memory"
        return bool(has_room)

    def _variants(self, case: Case) -> frozenset[str] | None:
        """None if no lever that is on has anything to do here."""
        names = frozenset(
            gate.lever
            for gate in self._on
            if gate is not self._graphs and gate.is_wanted and gate.tolerance is not None
            if gate.lever not in case.idle and variants.permitted(gate.lever)
        )
        return names if names or (self._on[0] is self._graphs and self._graphs.is_wanted) else None

    def _prepare(self, case: Case, is_pure: bool, run: Any, inputs: Sequence[Any], result: Any) -> None:
        """After a call of the program's own: makes and checks the plan that the next one wants."""
        parts = structure.Parts(result, case.snapshot.containers)
        case.outline, outputs = parts.outline, parts.tensors
        seeds = []
        if any(output.requires_grad for output in outputs):
            if gradients.are_hooked(case.snapshot.tensors):
                raise Unfit("has hooks on its weights")
            if -1 in case.seeds:
                raise Unfit("is differentiated twice")
            if not case.seeds and case.unanswered < MAX_UNANSWERED:
                case.unanswered += 1
                return case.await_seeds(outputs)
            guess = {index: torch.ones_like(each) for index, each in enumerate(outputs) if each.requires_grad}
            seeds = [(case.seeds or guess).get(index) for index in range(len(outputs))]
        call = Call(functools.partial(run, case), inputs, case.snapshot.tensors, outputs, seeds)
        while is_pure and (names := self._variants(case)) is not None:
            gate = next(each for each in reversed(self._on) if each.lever in names or each is self._graphs)
            try:
                return self._make(case, call, names, gate)
            except Exception as error:
                if not names or isinstance(error, TooSmall):
                    raise
                case.idle.add(gate.lever)
                gate.excuse = f"the model {hooks.describe(error)}"
        return None

    def _make(self, case: Case, call: Call, names: frozenset[str], gate: LiveGate) -> None:
        plan = case.plans.pop(names, None)
        if plan is None or plan.is_lost:
            self._drop_plans()
            if not self._has_room():
                return
            recorded = Recording(self._card, call, names)
            if names and not variants.matters(gate.lever, recorded.forward, recorded.externals.values()):
                raise Unfit(f"has no {variants.NEEDS[gate.lever]}")
            plan = Plan(self._card, call, recorded, names)
        ours = plan.result(call.inputs)
        if ours is None:
            return
        is_same_state = not (call.seeds or plan.is_random or plan.writes)
        theirs = [[each] for each in call.outputs] if is_same_state else plan.baseline(call.run, call.inputs)
        deviation = tensors.worst(*map(tensors.deviation, ours, theirs))
        if deviation is not None and gate.tolerance is None:
            again = plan.baseline(call.run, call.inputs)
            if tensors.worst(*map(tensors.deviation, again, theirs)) is not None:
                raise Unfit("gives other bytes from one call to the next by itself")
        if gate.checked(id(plan), deviation):
            case.plans[names] = plan
            for each in self._on:
                each.checked(id(plan), None)

    def _drop_plans(self) -> None:
        """Those that no pair of arms can want any more."""
        kept = {gate.lever for gate in self._gates[1:] if gate.is_wanted and gate.is_kept}
        wanted, used_bytes = {gate.lever for gate in self._gates if gate.is_wanted}, 0
        known = [site for _, modes in list(self._sites.values()) for site in modes.values()]
        for case in (case for site in known for cases in site.cases.values() for case in cases):
            case.plans = {
                names: plan
                for names, plan in case.plans.items()
                if kept - case.idle <= names <= wanted and not plan.is_lost
            }
            used_bytes += sum(plan.bytes for plan in case.plans.values())
        self._card.reclaim(used_bytes)
