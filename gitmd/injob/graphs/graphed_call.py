"""One kind of call as a graph, with the stores that it makes and the nodes that it adds to autograd."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..purity.arguments import Arguments
from ..purity.effects import Effects
from ..torchutil.process_state import Unfit
from ..torchutil.tensor_compare import Tensor
from . import autocast_casts, copies, op_tape, stages, variants
from .backward import Backward, Call
from .call_outputs import Outputs
from .context import Context
from .graphed_tape import GraphedTape
from .op_tape import Slot
from .recording import Recording
from .saved_values import Layout, Values
from .stages import Edge

MAX_PACKED_BYTES = 16 << 20  # of saved values that are copied out at once; more stay in the graph's memory
MIN_OPERATORS = 10  # guards and copies cost a replay about as much as so many operators, and each stage as much again
_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_STATISTICS = ("batch_norm", "instance_norm")
_READ_ON_THE_HOST = {"batch_sizes", "_pack_padded_sequence", "tensor_split", "ctc_loss"}  # with no operator to show it


class TooSmall(Unfit):
    pass


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


class Autograd:
    """The stages of a recorded call, and which tensors of a later call take the places of their edges."""

    def __init__(
        self, recording: Recording, outputs: Sequence[Tensor], given: Sequence[Tensor], casts: int, reachable: Any
    ):
        """`given` are the call's inputs, and then that many `casts`."""
        self.tips = {stages.edge_of(each): place for place, each in enumerate(outputs) if each.requires_grad}
        older = [each for each in (*given, *reachable.values()) if each.requires_grad and each.grad_fn is not None]
        ends = {stages.edge_of(each): each for each in older}
        self.nodes = stages.in_order(self.tips, lambda edge: edge in ends or hasattr(edge[0], "variable"))
        if not ends.keys().isdisjoint(self.tips) or any(
            each._sequence_nr() < recording.first_node for each in self.nodes
        ):
            raise Unfit("passes gradients to a tensor from a place that cannot be watched")
        places = {id(each): place for place, each in enumerate(given)}
        self.sources: dict[Edge, Tensor] = {}
        last_user: dict[Edge, int] = {}
        for index, node in enumerate(self.nodes):
            for edge in node.next_functions:
                source = ends.get(edge) if edge in ends else getattr(edge[0], "variable", None)
                if source is not None and (
                    id(source) in places or source._cdata in reachable
                ):  # or the call's own leaf
                    self.sources[edge], last_user[edge] = source, index
        # A cast's own node runs right after its last user. That matters if its weight has other uses still to come.
        late = {
            edge: self.nodes[index]
            for edge, index in last_user.items()
            if places.get(id(self.sources[edge]), -1) >= len(given) - casts
            and last_user.get(edge[0].next_functions[0], -1) > index
        }
        is_distributed = (
            "torch.distributed" in sys.modules
            and torch.distributed.is_available()
            and torch.distributed.is_initialized()
        )
        distinct = [
            edge for edge, each in self.sources.items() if is_distributed or _matters(each, edge, places, given, casts)
        ]
        self.stages = stages.cut(self.nodes, list(self.tips), self.sources, distinct, set(late.values()))
        owners = [stages.owner_of(outputs[place]) for place in self.tips.values()]
        for stage in self.stages:
            stage.owners = owners
        self.weights = [each for each in self.sources.values() if id(each) not in places]
        numbers = {id(each): len(given) + place for place, each in enumerate(self.weights)} | places
        order = {edge: numbers[id(each)] for edge, each in self.sources.items()}
        first = len(given) + len(self.weights)
        order.update(zip((edge for stage in reversed(self.stages) for edge in stage.entries), itertools.count(first)))
        self.plan = [
            (
                stage,
                [order[edge] for edge in stage.uses],
                [order[edge] for edge, node in late.items() if node in stage.nodes],
            )
            for stage in reversed(self.stages)
        ]


def _matters(source: Tensor, edge: Edge, places: Mapping[int, int], given: Sequence[Tensor], casts: int) -> bool:
    """Whether the program could notice a pass that reaches this source with no gradient."""
    return source.grad_fn is not None and places.get(id(source), -1) < len(given) - casts


class Plan:
    def __init__(
        self,
        context: Context,
        recording: Recording,
        effects: Effects,
        reachable: Mapping[int, Tensor],
        mirrors: dict[object, autocast_casts.Mirrors],
        names: frozenset[str],
    ) -> None:
        """Takes a recording apart. Nothing is captured yet. `mirrors` are shared by all plans under one snapshot."""
        self._context, self.effects, self.names = context, effects, names
        recorder, inputs = recording.recorder, recording.before.arguments.tensors
        casts = autocast_casts.find(context.card, recorder, reachable.values())
        if recorder.obstacle or recorder.strangers:
            raise Unfit(recorder.obstacle or "uses a tensor from a place that cannot be watched")
        self._outputs = Outputs(recorder, effects.tensors)
        self._casts = dict(sorted(casts.items(), key=lambda item: id(item[1][0])))
        self._mirrors, self._shared_mirrors = None, mirrors
        self._note_writes(recording, inputs)
        self.autograd: Autograd | None = None
        if any(each.requires_grad for each in effects.tensors):
            if not torch.is_grad_enabled():
                raise Unfit("switches autograd on")
            if context.differentiates_twice:
                raise Unfit("is part of a program that differentiates twice")
            given = [*inputs, *(cast for _, cast in self._casts.values())]
            self.autograd = Autograd(recording, effects.tensors, given, len(casts), reachable)
            self._hookable = [*self.autograd.weights, *(weight for weight, _ in casts.values())]
            self._refuse_hooks()
            if recording.seen.has_checkpoint and (recorder.written or effects.changes_state):
                raise Unfit("has effects that a checkpoint's recomputation would repeat")
            if recording.redraws and op_tape.is_random(recorder.tape.steps):
                raise Unfit("draws anew in a checkpoint's recomputation")
        self._refuse_small(recording)
        self.skips_recomputation = recording.seen.has_checkpoint and self.autograd is not None
        self.backward: Backward | None = None
        self.hits = self.misses = self.pinned_bytes = self.signature = 0

    def _note_writes(self, recording: Recording, inputs: Sequence[Tensor]) -> None:
        recorder = recording.recorder
        written = {recorder.placements[slot].root for slot in recorder.written}
        if not written.isdisjoint(self._casts) or any(
            each.requires_grad and each.grad_fn is not None for each in map(recorder.outside.get, written)
        ):
            raise Unfit("changes a tensor that is part of a backward pass")
        moved = {root: recorder.outside[root]._version - was for root, was in recorder.versions.items()}
        places = {slot: place for place, slot in enumerate(recorder.tape.inputs)}
        self._moved_inputs = [places[root] for root, count in moved.items() if root in places for _ in range(count)]
        self._moved = [
            recorder.outside[root] for root, count in moved.items() if root not in places for _ in range(count)
        ]
        self._written_storages = {_storage(recorder.outside[root]) for root in written if root not in places}
        self._written_inputs = [places[root] for root in written if root in places]
        self._storages = set(map(_storage, recorder.tape.externals.values())) if self._written_inputs else set()
        if self._overlaps(inputs):
            raise Unfit("changes a tensor that shares its memory with an input")

    def _overlaps(self, inputs: Sequence[Tensor]) -> bool:
        """The graph works on copies of the inputs, which would not see each other's changes."""
        if not (self._written_storages or self._written_inputs):
            return False
        storages = list(map(_storage, inputs))
        return not self._written_storages.isdisjoint(storages) or any(
            storages[place] in self._storages or storages.count(storages[place]) > 1 for place in self._written_inputs
        )

    def _refuse_hooks(self) -> None:
        """A stage delivers its gradients at once, so the program's hooks would run in another order."""
        if any(itertools.chain.from_iterable(map(_HOOKS, self._hookable))):
            raise Unfit("has hooks on its weights")

    def _refuse_small(self, recording: Recording) -> None:
        tape, autograd = recording.recorder.tape, self.autograd
        count = len(tape.steps) + (2 * len(autograd.nodes) if autograd else 0)
        copied = (
            len(tape.inputs) + len(self._outputs.roots) + sum(len(each.uses) for each in autograd.stages if autograd)
            if autograd
            else len(self._outputs.roots)
        )
        if count < MIN_OPERATORS * (1 + (len(autograd.stages) if autograd else 0) + copied / 20):
            raise TooSmall("runs too few operators")

    def capture(self, recording: Recording) -> None:
        recorder, card, outputs = recording.recorder, self._context.card, list(self._outputs.roots)
        bound, resident = {}, list[Slot]()
        if self._casts:
            weights, casts = zip(*self._casts.values())
            key = tuple(map(id, weights)), tuple(each.requires_grad for each in casts)
            if key not in self._shared_mirrors:
                self._shared_mirrors[key] = autocast_casts.Mirrors(card, weights, casts)
                self.pinned_bytes += sum(each.nbytes for each in casts)
            self._mirrors = self._shared_mirrors[key]
            self._mirrors.refresh()
            bound = dict(zip(self._casts, self._mirrors.tensors))
        if self.autograd:
            visible = {slot: recorder.outside[slot] for slot in (*recorder.tape.inputs, *self._casts)}
            self._layout = layout = Layout(recorder, recording.saver, visible | self._outputs.owners, outputs)
            if layout.offsets[-1] > MAX_PACKED_BYTES and self._can_recompute(recording):
                resident = layout.internal
            elif layout.internal:
                outputs.append(recorder.tape.new_slot())
                packing = [op_tape.Slots(layout.internal), layout.sizes, card.device]
                recorder.tape.steps.append(op_tape.step(copies.pack, packing, outputs[-1]))
            self._is_packed = len(outputs) > len(self._outputs.roots)
            self.backward = backward = Backward(self._context, recording.saver, self.autograd.stages, self.names)
            self._placeholders = {
                e: backward.placeholder(e)
                for s in self.autograd.stages
                for e in s.entries
                if e not in self.autograd.tips
            }
            self.autograd.sources = {}
        with variants.switches(self.names):
            self.graph = GraphedTape(card, recorder, outputs, resident, bound)
        if self.graph.varies_on_host and (
            (self.autograd and self._layout.uses_host) or recording.seen.names & _READ_ON_THE_HOST
        ):
            raise Unfit("computes with values on the host")
        self.pinned_bytes += self.graph.pinned_bytes
        self._context.pinning.add(self)
        self._casts, self._outputs.owners, self.effects.tensors = {}, {}, []

    def _can_recompute(self, recording: Recording) -> bool:
        """Whether its saved values would be the same if it ran again after its own writes."""
        steps, placements = recording.recorder.tape.steps, recording.recorder.placements
        written = {placements[slot].root for slot in recording.recorder.written}
        for step in steps if written else ():
            if any(slot in placements and placements[slot].root in written for slot in step.reads):
                name = op_tape.traits(step.operator).name if op_tape.is_operator(step) else ""
                if not (step.outside_writes and (any(map(name.__contains__, _STATISTICS)) or name == "add_")):
                    return False
        return True

    def written(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [*self.graph.written, *(inputs[place] for place in self.graph.changed_inputs)]

    def versioned(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each as often as the call moves its version."""
        return [*self._moved, *(inputs[place] for place in self._moved_inputs)]

    def compute(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]] | None:
        """The outputs, the graph's results, and the casts; or None if the call is not of this kind after all."""
        casts = self._mirrors.refresh() if self._mirrors else []
        if casts is None or self._overlaps(inputs):
            return None
        if self.backward:
            self.backward.vacate()
        if (results := self.graph.run(inputs)) is None:
            return None
        if self._moved or self._moved_inputs:
            torch._C._increment_version(self.versioned(inputs))
        return self._outputs.make(results[: len(self._outputs.roots)], inputs), results, casts

    def replay(self, arguments: Arguments) -> tuple[Any] | None:
        """The call's result, or None if its own code must run. Raises Lost if the graph is no longer good."""
        inputs, backward = arguments.tensors, self.backward
        if backward:
            self._refuse_hooks()
            if backward.obstacle or self._context.differentiates_twice:
                raise Unfit(backward.obstacle or "is differentiated twice")
            first_node = torch._C._autograd._get_sequence_nr()
            position = self._context.card.random_position() if self.graph.resident else None
        if (computed := self.compute(inputs)) is None:
            return None
        outputs, results, casts = computed
        if backward:
            packed = results.pop() if self._is_packed else None
            values = Values(self._layout, self.graph, [*inputs, *casts, *results], packed, position)
            if values.is_resident:
                backward.occupy(values)
            self._attach(backward, Call(backward, values), [*inputs, *casts], outputs, first_node)
        return (self.effects.repeat(arguments, outputs),)

    def _attach(
        self, backward: Backward, call: Call, ends: list[Tensor], outputs: list[Tensor], first_node: int
    ) -> None:
        autograd = self.autograd
        assert autograd
        ends += autograd.weights
        for stage, uses, late in autograd.plan:
            for node in (ends[place].grad_fn for place in late):
                if node._sequence_nr() >= first_node:  # as if it had been made just now, before its first use
                    node._set_sequence_nr(backward.spare_number())
            places = list(map(autograd.tips.get, stage.entries))
            given = [self._placeholders[e].detach() if p is None else outputs[p] for e, p in zip(stage.entries, places)]
            attached = backward.attach(call, stage, given, [ends[place] for place in uses])
            ends += attached
            for place, output in zip(places, attached):
                if place is not None:
                    outputs[place] = output
