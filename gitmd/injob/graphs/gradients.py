"""A call's gradients, one for each use of each source, in the order in which autograd would add them up.

Floating-point sums depend on their order, so handing autograd a total would change bytes wherever a tensor is used both
inside the call and outside it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ..torchutil import process_state, tensor_compare
from ..torchutil.process_state import Unfit

_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def are_hooked(weights: Sequence[Any]) -> bool:
    """A graph delivers all gradients at once, so the program's hooks would run in another order."""
    return any(itertools.chain.from_iterable(map(_HOOKS, weights)))


class Seeds:
    """The gradients that reach a call's outputs in the program's own backward pass. Their layout chooses kernels."""

    def __init__(self, outputs: Sequence[Any], weights: Sequence[Any]) -> None:
        self.found: dict[int, Any] = {}
        self._weights = [each for each in weights if not each.is_inference()]
        self._versions, self._passes = [each._version for each in self._weights], set[int]()
        self._obstacle: str | None = None
        for index, output in enumerate(outputs):
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(functools.partial(self._note, index, output.output_nr))

    def _note(self, index: int, place: int, gradients: Sequence[Any]) -> None:
        self._passes.add(torch._C._current_graph_task_id())
        if torch.is_grad_enabled():
            self._obstacle = "is differentiated twice"
        elif any(each._version != was for each, was in zip(self._weights, self._versions) if each.is_floating_point()):
            self._obstacle = "has its weights changed before its backward pass"
        elif (gradient := gradients[place]) is not None and process_state.is_ordinary(gradient):
            with contextlib.suppress(RuntimeError, Unfit):
                self.found[index] = tensor_compare.Static(gradient).tensor

    def whole(self, tracked: Sequence[int]) -> dict[int, Any]:
        """Empty if no backward pass has come."""
        self._weights = []
        if self._obstacle:
            raise Unfit(self._obstacle)
        if self.found and (set(tracked) != self.found.keys() or min(len(tracked), len(self._passes)) > 1):
            raise Unfit("has outputs that get no gradient, or get them in separate passes")
        return self.found


def per_use(
    outputs: Sequence[Any], seeds: Sequence[Any], sources: Sequence[Any], is_whole: bool, create_graph: bool = False
) -> list[tuple[int, Any]]:
    """Pairs of a source's index and a gradient. `is_whole` demands that every use gets one."""
    edges = map(torch.autograd.graph.get_gradient_edge, sources)
    ends = {(edge.node, edge.output_nr): index for index, edge in enumerate(edges)}
    found: list[tuple[int, Any]] = []

    def collect(uses: list[tuple[int, int]], gradients: Any, _: Any) -> None:
        found.extend((index, gradients[place]) for place, index in uses if gradients[place] is not None)

    pending = [output.grad_fn for output in outputs if output.requires_grad]
    nodes, handles, used = set(), [], list[int]()
    tips = {(output.grad_fn, output.output_nr) for output in outputs if output.requires_grad}
    while pending:
        node = pending.pop()
        if node is None or node in nodes:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction) or hasattr(node, "variable"):
            raise Unfit("has a backward pass in Python, or a gradient for a tensor of its own")
        nodes.add(node)
        following = node.next_functions
        if not tips.isdisjoint(following):  # the program may ask for that output's gradient, or hook it
            raise Unfit("returns a tensor that another of its outputs is made from")
        pending += [edge[0] for edge in following if edge not in ends]
        if uses := [(place, ends[edge]) for place, edge in enumerate(following) if edge in ends]:
            handles.append(node.register_hook(functools.partial(collect, uses)))
            used += [index for _, index in uses]
    seeded = [(output, seed) for output, seed in zip(outputs, seeds) if seed is not None]
    wanted = [sources[index] for index in sorted(set(used))]
    try:
        # Not `torch.autograd.grad`, whose check of the seeds imports SymPy.
        torch.autograd.graph._engine_run_backward(
            *zip(*seeded), create_graph, create_graph, tuple(wanted), True, accumulate_grad=False
        )
    finally:
        for handle in handles:
            handle.remove()
    if is_whole and len(used) != len(found):
        raise Unfit("has inputs or weights that get no gradient")
    return found
