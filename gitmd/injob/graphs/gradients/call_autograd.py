"""Where a recorded call sits in autograd, and how a replay takes that place among the next call's tensors."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch

from ...torchutil.process_state import Unfit
from ...torchutil.tensor_compare import Tensor
from . import second_order, stages
from .backward import Backward, Call
from .stages import Edge, Node


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


class Autograd:
    """`tips` are the outputs' edges, with their places. `sources` are the older tensors that get gradients."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        casts: Sequence[Tensor],
        reachable: Mapping[int, Tensor],
        first_node: int,
    ) -> None:
        """`first_node` is autograd's number for the first node of the call."""
        given = [*inputs, *casts]
        self.tips = {stages.edge_of(each): place for place, each in enumerate(outputs) if each.requires_grad}
        older = {stages.edge_of(each): each for each in (*given, *reachable.values()) if each.grad_fn is not None}
        self.nodes = stages.in_order(self.tips, lambda edge: edge in older or hasattr(edge[0], "variable"))
        if not older.keys().isdisjoint(self.tips) or any(each._sequence_nr() < first_node for each in self.nodes):
            raise Unfit("passes gradients to a tensor from a place that cannot be watched")
        places, cast_ids = {id(each): place for place, each in enumerate(given)}, set(map(id, casts))
        self.sources: dict[Edge, Tensor] = {}
        last_use: dict[Edge, int] = {}
        for index, node in enumerate(self.nodes):
            for edge in node.next_functions:
                source = older[edge] if edge in older else getattr(edge[0], "variable", None)
                is_watched = source is not None and (id(source) in places or source._cdata in reachable)
                if is_watched:  # any other leaf is the call's own, and nobody can see its gradient
                    self.sources[edge], last_use[edge] = source, index
        # A cast's own node runs right after its last use. That matters if its weight has other uses still to come.
        late = {
            edge: self.nodes[index]
            for edge, index in last_use.items()
            if id(self.sources[edge]) in cast_ids and last_use.get(edge[0].next_functions[0], -1) > index
        }
        # A pass that reaches a weight with no gradient goes unnoticed, except by DistributedDataParallel.
        distinct = [
            edge for edge, each in self.sources.items() if each.grad_fn is not None and id(each) not in cast_ids
        ]
        distinct = list(self.sources) if _is_distributed() else distinct
        # PyTorch crashes if a node's second output retains its gradient and is then changed in place.
        apart = len(self.tips) > 1 and second_order.may_retain_gradients()
        self.may_share_nodes = len(self.tips) > 1 and not apart
        self.stages = stages.cut(self.nodes, list(self.tips), self.sources, distinct, set(late.values()), apart)
        owners = [stages.owner_of(outputs[place]) for place in self.tips.values()]
        for stage in self.stages:
            stage.owners = owners
        self.weights = [each for each in self.sources.values() if id(each) not in places]
        self._wire(places, late)

    def _wire(self, places: dict[int, int], late: Mapping[Edge, Node]) -> None:
        """Numbers each edge by its tensor's place among the given ones, the weights, and the stages' outputs."""
        numbers = {id(each): len(places) + place for place, each in enumerate(self.weights)} | places
        order = {edge: numbers[id(each)] for edge, each in self.sources.items()}
        entries = [edge for stage in reversed(self.stages) for edge in stage.entries]
        order.update(zip(entries, itertools.count(len(numbers))))
        self._placeholders: dict[Edge, Tensor] = {}
        self._wiring = []
        for stage in reversed(self.stages):
            late_casts = [order[edge] for edge, node in late.items() if node in stage.nodes]
            self._wiring.append((stage, [order[edge] for edge in stage.uses], late_casts))

    def attach(self, backward: Backward, call: Call, given: list[Tensor], outputs: list[Tensor]) -> None:
        """Gives the `outputs` their nodes, in place."""
        tensors = [*given, *self.weights]
        for stage, uses, late_casts in self._wiring:
            for node in (tensors[place].grad_fn for place in late_casts):
                if node._sequence_nr() >= call.first_node:  # as if it had been made just now, before its first use
                    node._set_sequence_nr(backward.reserve_number())
            places = list(map(self.tips.get, stage.entries))
            bare = [self._placeholder(backward, e) if p is None else outputs[p] for e, p in zip(stage.entries, places)]
            attached = backward.attach(call, stage, bare, [tensors[place] for place in uses])
            tensors += attached
            for place, output in zip(places, attached):
                if place is not None:
                    outputs[place] = output

    def _placeholder(self, backward: Backward, edge: Edge) -> Tensor:
        if edge not in self._placeholders:
            self._placeholders[edge] = backward.placeholder(edge)
        return self._placeholders[edge].detach()
