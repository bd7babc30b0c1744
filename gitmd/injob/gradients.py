"""A call's gradients, one for each use of each source, in the order in which autograd would add them up.

Floating-point sums depend on their order, so handing autograd a total would change bytes wherever a tensor is used both
inside the call and outside it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .hooks import Unfit

_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def are_hooked(weights: Sequence[Any]) -> bool:
    """A graph delivers all gradients at once, so the program's hooks would run in another order."""
    return any(itertools.chain.from_iterable(map(_HOOKS, weights)))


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
    nodes, handles, used = set(), [], set[int]()
    while pending:
        node = pending.pop()
        if node is None or node in nodes:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction) or hasattr(node, "variable"):
            raise Unfit("has a backward pass in Python, or a gradient for a tensor of its own")
        nodes.add(node)
        following = node.next_functions
        pending += [edge[0] for edge in following if edge not in ends]
        if uses := [(place, ends[edge]) for place, edge in enumerate(following) if edge in ends]:
            handles.append(node.register_hook(functools.partial(collect, uses)))
            used.update(index for _, index in uses)
    seeded = [(output, seed) for output, seed in zip(outputs, seeds) if seed is not None]
    wanted = [sources[index] for index in sorted(used)]
    try:
        # Not `torch.autograd.grad`, whose check of the seeds imports SymPy.
        torch.autograd.graph._engine_run_backward(
            *zip(*seeded), create_graph, create_graph, tuple(wanted), True, accumulate_grad=False
        )
    finally:
        for handle in handles:
            handle.remove()
    if is_whole and used != {index for index, _ in found}:
        raise Unfit("has weights that get no gradient")
    return found
