"""Makes a plan from a recorded call, and checks it against the program's own code."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..purity.arguments import Arguments
from ..purity.effects import Before, Effects
from ..torchutil import process_state, releases, tensor_compare
from ..torchutil.memory_spans import is_on_the_host, overlap, span
from ..torchutil.process_state import Unfit
from ..torchutil.random_state import RandomState
from ..torchutil.tensor_compare import Tensor
from ..torchutil.value_kinds import is_library
from . import variants
from .capture import spread
from .capture.graphed_tape import Lost
from .context import Context
from .gradients import stages
from .graphed_call import Plan
from .recording import Reads, Recording
from .state import State
from .tape.inner_operators import FUSED_LAYERS

Run = Callable[[], Any]


def signature(recording: Recording) -> int:
    """Of the operators on its tape. Calls that differ only in their sizes have the same."""
    return hash(tuple([id(step.operator) for step in recording.recorder.tape.steps]))


def may_differ_by_size(recording: Recording) -> bool:
    """Whether a call with an earlier one's signature still needs a check. While it is recorded, `matmul` squeezes a
    batch of one away, and so runs another kernel, which gives the same bytes for some sizes only. A fused layer
    chooses its kernels out of sight."""
    return any(
        id(step.operator) in FUSED_LAYERS or (step.operator is torch.ops.aten.squeeze.dim and step.args[1] == 0)
        for step in recording.recorder.tape.steps
    )


def effects_of(state: State, before: Before, result: Any) -> Effects:
    return Effects(before, result, state.snapshot.containers, state.seen.counters)


def _may_mistake_an_array(state: State, recording: Recording) -> bool:
    """The recorder knows an input's array by its address, so nothing else may lead to that memory."""
    if not (wrapped := recording.recorder.wrapped_inputs):
        return False
    found = recording.before.arguments.objects, state.snapshot.arrays
    spans = [span(each) for each in itertools.chain(*found) if is_on_the_host(each)]
    return any(sum(overlap([span(each)], [other]) for other in spans) > 1 for each in wrapped)


def plan_of(context: Context, state: State, recording: Recording, names: frozenset[str] = frozenset()) -> Plan:
    effects = effects_of(state, recording.before, recording.result)
    if _may_mistake_an_array(state, recording):
        raise Unfit("takes an array that it can also reach in another way")
    return Plan(context, recording, effects, state.reachable, state.mirrors, names, state.snapshot.size)


class _ProgramReads(Reads):
    """Leaves out PyTorch's and Python's own lines, of which a variant runs others than the exact call."""

    def _on_call(self, frame: Any, event: str, detail: object) -> Any:
        return None if is_library(frame.f_globals.get("__name__")) else super()._on_call(frame, event, detail)


def variant_of(
    context: Context, state: State, exact: Plan, first: Recording, run: Run, names: frozenset[str], newest: str
) -> tuple[Plan, Recording, float | None]:
    """Records the undone call again with other kernels, and undoes that. Also returns how far its gradients moved."""
    recording = Recording(context.card, first.before.arguments, state.reachable, state.seen)
    recorder, recording.seen = recording.recorder, _ProgramReads()
    recorder.forced_reads = list(first.recorder.values_read)  # so that it takes the same path
    try:
        with variants.switches(names):
            recording.run(run, names)
        if recording.error or not recording.can_undo():  # which wants PyTorch's settings back as they were
            raise Unfit("takes another path with other kernels")
        recording.seen = first.seen
        effects = effects_of(state, recording.before, recording.result)
        if not effects.is_like(exact.effects):
            raise Unfit("gives another result with other kernels")
        with recorder.recording():
            effects.tensors = list(map(_as_theirs, effects.tensors, exact.effects.tensors))
        plan = Plan(context, recording, effects, state.reachable, state.mirrors, names, state.snapshot.size)
        if not variants.matters(newest, recorder.tape, recording.fusion.count):
            raise Unfit(f"has no {variants.NEEDS[newest]}")
        moved = None
        if plan.autograd and exact.autograd:
            for each in (recording, first):
                each.saver.source = lambda saved: saved.tensor
            seeds = _random_like(effects.tensors)
            with variants.switches(names):
                ours = _gradients(plan, seeds)
            moved = spread.deviation([ours], [_gradients(exact, seeds)])
        return plan, recording, moved
    finally:
        recording.undo()


def _as_theirs(ours: Tensor, theirs: Tensor) -> Tensor:
    if tensor_compare.layout(ours) == tensor_compare.layout(theirs):
        return ours
    return ours.new_empty_strided(theirs.shape, theirs.stride(), dtype=theirs.dtype).copy_(ours)


def _random_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator(tensors[0].device).manual_seed(0)
    return [torch.empty_like(each).normal_(generator=generator) if each.requires_grad else None for each in tensors]


def _gradients(plan: Plan, seeds: Sequence[Tensor]) -> list[Tensor]:
    assert plan.autograd
    with torch.no_grad(), torch._C._DisableAutocast():
        sums = stages.totals(plan.autograd.stages, {edge: seeds[place] for edge, place in plan.autograd.tips.items()})
    ordered = sorted(plan.autograd.sources.items(), key=lambda item: id(item[1]))
    return [sums[edge] for edge, _ in ordered if sums.get(edge) is not None]


class Check:
    """Runs a plan unseen, to compare it with the program's own call from the same state."""

    def __init__(self, context: Context, state: State, plan: Plan, arguments: Arguments) -> None:
        self._card, self._state, self._plan, self._inputs = context.card, state, plan, arguments.tensors
        self._before, self._written = Before(arguments), plan.written(arguments.tensors)
        self._start = self._mark()
        self._ours = self._replay()
        self._first_node = torch._C._autograd._get_sequence_nr()

    def _mark(self) -> tuple[Any, ...]:
        versioned = tuple(self._plan.writes.versioned(self._inputs))
        return (
            [each.detach().clone() for each in self._written],
            RandomState(self._card.device),
            versioned,
            tuple(t._version for t in versioned),
        )

    def _go_to(self, mark: tuple[Any, ...]) -> None:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for part, values in zip(self._written, mark[0]):
                part.copy_(values)
        mark[1].restore()
        releases.set_versions(*mark[2:])

    def _observed(self, outputs: Sequence[Tensor]) -> spread.Groups:
        written, streams, *_ = self._mark()
        drawn = [torch.as_tensor(streams.position, device="cpu"), streams.host_state]
        return [*([each.detach()] for each in outputs), written, drawn]

    def _replay(self) -> spread.Groups | None:
        """From the state before the call, and back to the present one."""
        now = self._mark()
        try:
            self._go_to(self._start)
            computed = self._plan.compute(self._inputs)
            return computed and self._observed(computed[0])
        except Lost:
            return None
        finally:
            self._go_to(now)

    def deviation(self, result: Any) -> tuple[float | None, bool]:
        """After the program's call: how far the plan's results were from its, and whether the kernels' own spread
        explains that. Raises Lost if nothing could be compared."""
        if self._ours is None:
            raise Lost
        effects = effects_of(self._state, self._before, result)
        theirs, plan = self._observed(effects.tensors), self._plan
        layouts = [[tensor_compare.layout(each) for [each] in arm[:-2]] for arm in (self._ours, theirs)]
        if not effects.is_like(plan.effects) or layouts[0] != layouts[1]:
            raise Unfit("gives another result when it is recorded")
        if not plan.names and self._node_names(effects.tensors) != _names(plan.autograd.nodes if plan.autograd else ()):
            raise Unfit("has another backward pass when it is recorded")
        if (moved := spread.deviation(self._ours, theirs)) is None or plan.names:
            return moved, False
        return moved, spread.explains(moved, self._ours, lambda: self._replay() or self._ours or ())

    def _node_names(self, outputs: Sequence[Tensor]) -> collections.Counter[str]:
        def is_end(edge: stages.Edge) -> bool:
            return hasattr(edge[0], "variable") or edge[0]._sequence_nr() < self._first_node or edge in older

        older = {stages.edge_of(each) for each in self._inputs if each.grad_fn is not None}
        return _names(stages.in_order([stages.edge_of(each) for each in outputs if each.grad_fn is not None], is_end))


def _names(nodes: Sequence[stages.Node]) -> collections.Counter[str]:
    """A cast may be autocast's own, which one call makes and another finds. A recorded `reshape` goes by way of `view`,
    whose node does the same."""
    names = (type(node).__name__.replace("ReshapeAlias", "View") for node in nodes)
    return collections.Counter(name for name in names if not name.startswith("ToCopy"))


def obstacle() -> Unfit:
    """In an `except` block. An error that is not gitm's own is raised again."""
    error = process_state.own_error()
    return error if isinstance(error, Unfit) else Unfit(process_state.describe(error))
