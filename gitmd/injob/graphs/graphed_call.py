"""One kind of call as a graph, with the stores that it makes and the nodes that it adds to autograd."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..purity.arguments import Arguments
from ..purity.call_tracer import RNNS
from ..purity.effects import Effects
from ..torchutil import hidden_writes, process_state
from ..torchutil.process_state import Unfit
from ..torchutil.tensor_compare import Tensor
from . import thread_rules, variants
from .call_outputs import Outputs
from .call_writes import Writes
from .capture import autocast_casts, copies, unseen_casts
from .capture.autocast_casts import Mirrors
from .capture.graphed_tape import GraphedTape, Lost
from .context import Context
from .gradients import second_order, tensor_hooks
from .gradients.backward import Backward, Call
from .gradients.call_autograd import Autograd
from .gradients.recomputation import HAS_EFFECTS, Recomputation
from .gradients.saved_layout import Layout
from .gradients.saved_values import Values
from .gradients.weight_backups import WeightBackups
from .recording import Recording
from .tape import assumed_reads, op_tape
from .tape.op_tape import Slot
from .tape.recorder import Recorder

MAX_PACKED_BYTES = 16 << 20  # of saved values that are copied out at once; more stay in the graph's memory
MIN_OPERATORS = 10  # guards and copies cost a replay about as much as so many operators, and each stage as much again
SLOW_SNAPSHOT = 1500  # objects, from which on a graph may start before they have all been compared
_COSTLY = {"rnn": 30, "convolution": 3, "batch_norm": 2, "attention": 3}
# These look at values to choose a formula, but take one that rounds differently while they are recorded.
_CHOOSE_BY_VALUES = {"ProdBackward0", "ProdBackward1", "CumprodBackward0", "MaskedFillBackward1"}
ON_THE_HOST = "computes with values on the host"


class LastingUnfit(Unfit):
    """An obstacle that later calls will have too."""


def _launches(tape: op_tape.Tape) -> int:
    """Roughly, in simple operators. A call into cuDNN costs the host far more."""
    if len(tape.steps) > 20 * MIN_OPERATORS:
        return len(tape.steps)
    names = [op_tape.traits(step.operator).name for step in tape.steps if op_tape.is_operator(step)]
    return len(tape.steps) + sum(extra for name in names for part, extra in _COSTLY.items() if part in name)


def _host_sources(recorder: Recorder, reachable: Mapping[int, Tensor]) -> list[Tensor]:
    """All from which a value on the host may come that differs in the next call. A generator's state counts too."""
    drawn = [torch.default_generator.get_state()] if op_tape.is_random(recorder.tape.host_steps) else []
    return [*(each for each in (*recorder.outside.values(), *reachable.values()) if each.is_cpu), *drawn]


def _statistics(recorder: Recorder) -> list[Tensor]:
    """The running means and variances that batch norm reads, if they are older than the call."""
    roots = {recorder.placements[slot].root for slot in op_tape.statistics(recorder.tape)}
    if not roots.isdisjoint(recorder.tape.inputs):
        raise Unfit("has a checkpoint, and is given batch norm's statistics")
    return [each for slot, each in recorder.tape.externals.items() if slot in roots]


class Plan:
    def __init__(
        self,
        context: Context,
        recording: Recording,
        effects: Effects,
        reachable: Mapping[int, Tensor],
        mirrors: dict[object, Mirrors],
        names: frozenset[str],
        guarded: int,
    ) -> None:
        """Takes a recording apart, and captures nothing yet. `mirrors` are shared by all plans under one snapshot.
        `names` are the variants that were recorded, and `guarded` is the snapshot's size."""
        self._context, self.effects, self.names, self._shared_mirrors = context, effects, names, mirrors
        recorder = recording.recorder
        casts = autocast_casts.find(context.card, recorder, reachable.values(), mirrors.values())
        if recorder.obstacle or recorder.unguarded:
            raise Unfit(recorder.obstacle or "uses a tensor from a place that cannot be watched")
        self._warnings = recording.seen.warnings
        self._needs_one_thread = thread_rules.check(recording, effects)
        self._thread = thread_rules.bound_thread(recorder.tape)
        sources = _host_sources(recorder, reachable)
        self._varies_on_host = bool(sources)
        may_be_packed = any(each.dtype is torch.int64 and each.dim() == 1 for each in sources)
        if sources and (recording.seen.reads_places_on_the_host or (may_be_packed and recording.seen.has_called(RNNS))):
            raise Unfit(ON_THE_HOST)
        self._casts = dict(sorted(casts.items(), key=lambda item: id(item[1][0])))
        self._outputs, self.writes = Outputs(recorder, effects.tensors), Writes(recorder, casts)
        self._mirrors: Mirrors | None = None
        self.backward: Backward | None = None
        self.autograd = self._trace(recording, reachable) if any(t.requires_grad for t in effects.tensors) else None
        self.skips_recomputation = recording.seen.has_checkpoint and self.autograd is not None
        self.statistics = _statistics(recorder) if self.skips_recomputation else []
        self.hits = self.misses = self.pinned_bytes = self.signature = 0
        self.can_run_ahead, self._is_slow_to_guard = False, guarded > SLOW_SNAPSHOT
        nodes, stages = (self.autograd.nodes, self.autograd.stages) if self.autograd else ([], [])
        copied = len(self._outputs.roots) + sum(len(each.uses) for each in stages)
        cost = 1 + len(stages) + copied / 20 + len(recording.before.arguments.objects) / 15 + guarded / 1000
        if _launches(recorder.tape) + 2 * len(nodes) < MIN_OPERATORS * cost:
            raise LastingUnfit("runs too few operators")

    def _trace(self, recording: Recording, reachable: Mapping[int, Tensor]) -> Autograd:
        if not torch.is_grad_enabled():
            raise Unfit("switches autograd on")
        self._refuse_second_derivatives()
        if recording.seen.has_checkpoint and (self.writes.is_any or self.effects.changes_state):
            raise Unfit(HAS_EFFECTS)
        if recording.checkpoints.redraws and op_tape.is_random(recording.recorder.tape.steps):
            raise Unfit("draws anew in a checkpoint's recomputation")
        if recording.seen.has_checkpoint and op_tape.draws_by_values(recording.recorder.tape):
            raise Unfit("has a checkpoint, and could not find its place in the random stream again")
        recording.saver.check_versions()
        inputs, casts = recording.before.arguments.tensors, [cast for _, cast in self._casts.values()]
        autograd = Autograd(self.effects.tensors, inputs, casts, reachable, recording.saver.first_node)
        if node := next((name for each in autograd.nodes if (name := type(each).__name__) in _CHOOSE_BY_VALUES), None):
            raise LastingUnfit(f"has a backward pass that chooses its formula by values ({node})")
        self._hookable = [*autograd.weights, *(weight for weight, _ in self._casts.values())]
        self._weight_inputs = [place for place, each in enumerate(inputs) if type(each) is torch.nn.Parameter]
        self._refuse_hooks(inputs)
        self._shapes = self._context.accumulators.hold([*autograd.sources.values(), *self._hookable])
        return autograd

    def _refuse_second_derivatives(self) -> None:
        """At first, and again after the program has imported a module."""
        self._module_count = len(sys.modules)
        if self._context.differentiates_twice or second_order.is_foreseen():
            raise LastingUnfit("is part of a program that differentiates twice")

    def _weights(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._hookable + [inputs[place] for place in self._weight_inputs]

    def _refuse_hooks(self, inputs: Sequence[Tensor]) -> None:
        """A stage delivers its gradients at once, so the program's hooks would run in another order."""
        if tensor_hooks.are_on_any(self._weights(inputs)):
            raise LastingUnfit(tensor_hooks.OBSTACLE)
        if self._context.has_hooks_on_nodes:
            raise LastingUnfit("is part of a program that uses `register_backward_hook`")

    def capture(self, recording: Recording) -> None:
        outputs = list(self._outputs.roots)
        bound, resident = self._mirror_casts(), self._keep_saved(recording, outputs) if self.autograd else []
        tape, outputs[: len(self._outputs.copied)] = recording.recorder.tape, self._outputs.copied
        has_effects = self.autograd or self._casts or self.writes.is_any or tape.host_steps
        if self._is_slow_to_guard and not has_effects:
            self.can_run_ahead = assumed_reads.make_harmless(tape, recording.recorder.integers)
        with variants.switches(self.names):
            self.graph = GraphedTape(self._context.card, recording.recorder, outputs, resident, bound)
        self.graph.is_random &= not process_state.State.is_threaded  # it drew nothing, and other threads may draw
        if self._varies_on_host and self.autograd and self._layout.uses_host:
            raise Unfit(ON_THE_HOST)
        self._written_storages = frozenset(map(hidden_writes.key, self.graph.written))
        self.pinned_bytes += self.graph.pinned_bytes
        self._context.pinning.add(self)
        self._casts, self._outputs.owners, self.effects.tensors = {}, {}, []

    def _mirror_casts(self) -> dict[Slot, Tensor]:
        if not self._casts:
            return {}
        weights, casts = zip(*self._casts.values())
        key = tuple(map(id, weights)), tuple(each.requires_grad for each in casts)
        if key not in self._shared_mirrors:
            self._shared_mirrors[key] = Mirrors(self._context.card, weights, casts)
            self.pinned_bytes += sum(each.nbytes for each in casts)
        self._mirrors = self._shared_mirrors[key]
        self._mirrors.refresh()
        return dict(zip(self._casts, self._mirrors.tensors))

    def _keep_saved(self, recording: Recording, outputs: list[Slot]) -> list[Slot]:
        """Returns the saved values that stay in the graph's memory, and adds the weights' backups to `outputs`; or
        adds one buffer of the saved values there."""
        assert self.autograd
        recorder, tape = recording.recorder, recording.recorder.tape
        visible = {slot: recorder.outside[slot] for slot in (*tape.inputs, *self._casts)} | self._outputs.owners
        self._layout = layout = Layout(recorder, recording.saver, visible, outputs, self.effects.tensors)
        self.backward = Backward(self._context, recording.saver, self.autograd.stages, self.names)
        self.autograd.sources = {}
        self._is_packed = bool(layout.internal) and (
            layout.offsets[-1] <= MAX_PACKED_BYTES or not self.writes.can_repeat
        )
        if self._is_packed:
            outputs.append(tape.new_slot())
            packing = [op_tape.Slots(layout.internal), layout.sizes, recorder.device]
            tape.steps.append(op_tape.step(copies.pack, packing, outputs[-1]))
        elif layout.internal:
            layout.backups = WeightBackups(recorder, layout.held_storages)
            outputs += [] if layout.backups.slot is None else [layout.backups.slot]
        self._gives_a_buffer = self._is_packed or bool(layout.backups and layout.backups.slot is not None)
        return [] if self._is_packed else layout.internal

    def written(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [*self.graph.written, *(inputs[place] for place in self.graph.changed_inputs)]

    def compute(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]] | None:
        """The outputs, the graph's results, and the casts; or None if the call is not of this kind after all."""
        if self._thread is not None and self._thread is not process_state.thread_token():
            raise Lost
        casts = self._mirrors.refresh() if self._mirrors else list[Tensor]()
        if casts is None or (self.writes.is_any and self.writes.overlap(inputs)):
            return None
        if self.writes.is_any:
            hidden_writes.announce(self._written_storages)
            for place in self.graph.changed_inputs:
                hidden_writes.announce((hidden_writes.key(inputs[place]),))
        if self.backward:
            self.backward.vacate()
        if (results := self.graph.run(inputs)) is None:
            return None
        if self.writes.is_any:
            torch._C._increment_version(self.writes.versioned(inputs))
        return self._outputs.make(results[: len(self._outputs.roots)], inputs), results, casts

    def replay(
        self,
        arguments: Arguments,
        confirm: Callable[[], bool] | None = None,
        recomputation: Recomputation | None = None,
    ) -> tuple[Any] | None:
        """The call's result, or None if its own code must run. Raises Lost if the graph is no longer good. A plan that
        `can_run_ahead` may be given the rest of its guards to `confirm` while the GPU is busy."""
        if self._needs_one_thread and arguments.is_shared:
            raise Lost
        inputs, backward = arguments.tensors, self.backward
        if backward is None or self.autograd is None:
            position = self._context.card.random_position() if confirm and self.graph.is_random else None
            if (computed := self.compute(inputs)) is None:
                return None
            if confirm and not confirm():
                if position is not None:
                    self._context.card.rewind(position)
                return None
            return self._finish(arguments, computed[0])
        self._refuse_hooks(inputs)
        if len(sys.modules) != self._module_count:
            if self.autograd.may_share_nodes and second_order.may_retain_gradients():
                raise LastingUnfit("is part of a program that has imported code which uses `retain_grad`")
            self._refuse_second_derivatives()
        if backward.obstacle or self._context.differentiates_twice:
            raise LastingUnfit(backward.obstacle or "is differentiated twice")
        first_node = torch._C._autograd._get_sequence_nr()
        position = self._context.card.random_position() if self.graph.resident else None
        computed = None
        try:
            computed = self.compute(inputs)
        finally:
            if computed is None and self._mirrors:  # the program's code will run
                unseen_casts.renumber(self._mirrors.casts or (), first_node)
        if computed is None:
            return None
        outputs, results, casts = computed
        buffer = results.pop() if self._gives_a_buffer else None
        values = Values(self._layout, self.graph, [*inputs, *casts, *results, *outputs], buffer, position)
        if recomputation:
            values.recomputation = recomputation
            self._context.recomputations.add(recomputation)
        if values.is_resident:
            backward.occupy(values)
        call = Call(backward, values, first_node, self._weights(inputs))
        self.autograd.attach(backward, call, [*inputs, *casts], outputs)
        return self._finish(arguments, outputs)

    def _finish(self, arguments: Arguments, outputs: list[Tensor]) -> tuple[Any]:
        result = self.effects.repeat(arguments, outputs)
        for warning, table in self._warnings:
            process_state.as_program(warning.repeat, table)
        return (result,)
