"""A tape as one or two CUDA graphs, with the copies into them and out of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...torchutil import tensor_compare
from ...torchutil.process_state import Unfit
from ...torchutil.tensor_compare import Tensor
from ..tape import assumed_reads, op_tape
from ..tape.op_tape import Slot
from ..tape.recorder import Recorder
from . import copies, rnn_dropout
from .capture_pool import Card, Pool

_unseen = torch._C._AutoDispatchBelowADInplaceOrView


class Lost(Exception):
    """The graph's memory is gone, or out of date. All is as it was before the call."""


class GraphedTape:
    """`run` takes tensors like the recorder's inputs, and gives fresh copies of the `outputs`.

    The values of the `resident` slots stay in the graph's own memory until its next run. Such a graph also keeps its
    inputs where the allocator cannot take them, so that those values can be computed again.
    """

    def __init__(
        self,
        card: Card,
        recorder: Recorder,
        outputs: Sequence[Slot],
        resident: Sequence[Slot] = (),
        bound: Mapping[Slot, Tensor] | None = None,
    ) -> None:
        """`bound` replaces inputs or unguarded by tensors that are used where they are."""
        tape, self._card, bound = recorder.tape, card, bound or {}
        self._externals = {slot: each.detach() for slot, each in tape.externals.items()} | dict(bound)
        self._outputs, self._resident = [slot for slot in outputs if slot not in tape.on_host], list(resident)
        self._host_outputs = [(place, slot) for place, slot in enumerate(outputs) if slot in tape.on_host]
        self._steps = op_tape.pruned(tape.steps, [*self._outputs, *resident, tape.mismatch])
        used = {*self._outputs, *resident, *(slot for step in self._steps for slot in step.reads)}
        self._staged = [slot for slot in tape.staged if slot in used]
        examples = self._plan_host(recorder, bound)
        self._fed = [place for place, slot in enumerate(tape.inputs) if slot in used and slot not in bound]
        self._slots = [*(tape.inputs[place] for place in self._fed), *self._staged]
        examples = [*(recorder.outside[tape.inputs[place]] for place in self._fed), *examples]
        written = {recorder.placements[slot].root for slot in recorder.written}
        self._changed = [(index, place) for index, place in enumerate(self._fed) if tape.inputs[place] in written]
        self.changed_inputs = [place for _, place in self._changed]
        self.written = [part for step in self._steps for _, part in step.outside_writes]
        self.is_random = op_tape.is_random(self._steps)
        self._rnn_watch = next((rnn_dropout.Watch(card, each) for each in rnn_dropout.states(self._steps)), None)
        self._capture(recorder, examples)
        self.waits = tape.has_waited or self._flag is not None
        self._constants = tape.constants  # which the graph reads where they are
        self.pinned_bytes += sum(each.nbytes for each in tape.constants)
        self._steps = self._steps if resident else []  # hundreds of tapes would slow the garbage collector down

    def _plan_host(self, recorder: Recorder, bound: Mapping[Slot, Tensor]) -> list[Tensor]:
        """Host steps that give the same each time run only now. Returns examples of what the others copy to the GPU."""
        tape = recorder.tape
        self._host_steps = op_tape.pruned(tape.host_steps, [*self._staged, *(slot for _, slot in self._host_outputs)])
        used = {slot for step in self._host_steps for slot in step.reads}
        self._host_inputs = [(place, slot) for place, slot in enumerate(tape.inputs) if slot in used]
        self._draws_on_host = op_tape.is_random(self._host_steps)
        if not self._host_steps:
            return []
        state = torch.default_generator.get_state()
        try:
            values = self._run_host([recorder.outside[slot] for slot in tape.inputs], is_checked=False)
        finally:
            torch.default_generator.set_state(state)
        examples = [values[slot] for slot in self._staged]
        if self._host_inputs or self._draws_on_host or used & tape.externals.keys() or self._host_outputs:
            return examples
        self._externals.update(zip(self._staged, examples))
        self._host_steps, self._staged = [], []
        return []

    def _run_host(self, inputs: Sequence[Tensor], is_checked: bool = True) -> dict[Slot, Any]:
        values = {**self._externals, **{slot: inputs[place] for place, slot in self._host_inputs}}
        steps = [each for each in self._host_steps if is_checked or each.operator is not assumed_reads.expect_on_host]
        op_tape.run(steps, values, [*self._staged, *(slot for _, slot in self._host_outputs)])
        return values

    def _capture(self, recorder: Recorder, examples: list[Tensor]) -> None:
        card, flag = self._card, [] if recorder.tape.mismatch is None else [recorder.tape.mismatch]
        parts, backups = assumed_reads.split(recorder.tape, self._steps, recorder.integers)
        shown = [[*flag, *(slot for slot, _ in backups)], *[[]] * (len(parts) - 1)]
        shown[-1] = [*shown[-1], *self._outputs, *self._resident]
        values = dict(self._externals)
        kept = {*values, *self._slots, *shown[0], *shown[-1]}

        def allocate() -> list[Tensor]:
            statics = [copies.static_like(each, card.device) for each in examples]
            here = [index for index, each in enumerate(examples) if each.device == card.device]
            copies.Mover([statics[i] for i in here]).copy([statics[i] for i in here], [examples[i] for i in here])
            values.update(zip(self._slots, statics))
            return statics

        def runner(index: int) -> Any:
            later = {slot for part in parts[index + 1 :] for step in part for slot in step.reads}

            def run() -> list[Tensor]:
                op_tape.run(parts[index], values, kept | later)
                return [values[slot] for slot in shown[index]]

            return run

        with _unseen():
            pinned = allocate() if self._resident else []
            self.pinned_bytes = sum(each.untyped_storage().nbytes() for each in pinned)
            runs = list(map(runner, range(len(parts))))
            captured = card.capture(list if self._resident else allocate, runs, bool(self._resident))
            self.pool, self._statics, self._graphs = captured.pool, pinned or captured.statics, captured.graphs
            self._mover, results = copies.Mover(self._statics), captured.results[-1]
            self._flag = captured.results[0][0] if flag else None
            self._backups = [(part, copy) for (_, part), copy in zip(backups, captured.results[0][1:])]
            first = len(results) - len(self._resident) - len(self._outputs)
            self.examples = results[first : first + len(self._outputs)]
            self._results = copies.Results(self.examples, self._outputs)
            self.resident = [
                tensor_compare.raw(each.untyped_storage()) for each in results[first + len(self._outputs) :]
            ]
        if any(each.device != card.device for each in self.examples):
            raise Unfit("gives a result on another device")
        self._has_effects = bool(self.written or self._host_steps)  # other than on the card's random stream

    def run(self, inputs: Sequence[Tensor], other: Pool | None = None) -> list[Tensor] | None:
        """None if an assumed value did not hold; all is then as it was. `other` is a pool that the graph reads."""
        self._other = other
        if self._rnn_watch and not self._rnn_watch.is_current():
            raise Lost
        with _unseen():
            host_state = torch.default_generator.get_state() if self._draws_on_host else None
            fresh = None
            try:
                fresh = self._run(inputs)
            except assumed_reads.Mismatch:
                pass
            finally:
                if fresh is None and host_state is not None:
                    torch.default_generator.set_state(host_state)
            return fresh

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        sources = [inputs[place] for place in self._fed]
        if self._host_steps:
            if self.waits:  # a copy to one of the host's tensors may be under way
                self._card.mark().synchronize()
            host = self._run_host(inputs)
            sources += [host[slot] for slot in self._staged]
        # With no effects, it may as well allocate while the GPU is busy.
        fresh = self._results.allocate() if self._has_effects else None
        if self.pool.is_lost or (self._other is not None and self._other.is_lost):
            raise Lost
        position = self._card.random_position() if self.is_random else None
        self._mover.copy(self._statics, sources)
        earlier_work = self._card.mark() if self.waits and self._flag is None else None
        self._graphs[0].replay()
        if len(self._graphs) > 1:
            if self._has_missed(position):
                return None
            self._graphs[1].replay()
        if fresh is None:
            fresh = self._results.allocate()
            if self.pool.is_lost:
                self._rewind(position)
                raise Lost
        fresh = self._results.fill(fresh)
        if self._flag is not None and len(self._graphs) == 1 and self._has_missed(position):
            return None
        if earlier_work is not None:
            earlier_work.synchronize()
        for index, place in self._changed:
            inputs[place].copy_(self._statics[index])
        for place, slot in self._host_outputs:
            fresh.insert(place, host[slot])
        return fresh

    def _has_missed(self, position: object) -> bool:
        """Waits for the GPU, so it comes as late as it can. If an assumed value did not hold, all is put back."""
        if not (self._flag is not None and self._flag.item()):
            return False
        for part, copy in reversed(self._backups):
            part.copy_(copy)
        self._rewind(position)
        return True

    def _rewind(self, position: object) -> None:
        if position is not None:
            self._card.rewind(position)

    def recompute(self, position: object, weights: Mapping[Slot, Tensor]) -> list[Tensor]:
        """The storages of the resident values, as the last run left them. It reads `weights` in place of the
        program's, and leaves the program's buffers as they are."""
        values = {**self._externals, **weights, **dict(zip(self._slots, self._statics))}
        with _unseen():
            now, copies_before = self._card.random_position(), [part.clone() for part in self.written]
            try:
                self._card.rewind(position)
                op_tape.run(self._steps, values, {*values, *self._resident})
            finally:
                self._card.rewind(now)
                for part, copy in zip(self.written, copies_before):
                    part.copy_(copy)
            return [tensor_compare.raw(values[slot].untyped_storage()) for slot in self._resident]
