"""The autograd nodes of a recorded call, cut into stages that each become one node of the program's own graph.

Most calls are one stage. There are more where one output is made from another, or where outputs lead to different
tensors outside: the program can then hook any output, ask for its gradient, or pass back through some and not others.
A stage hands on one gradient for each use of a tensor, in autograd's order, because a sum's rounding depends on that.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...purity.arguments import ATOMS
from ...torchutil.process_state import Unfit
from ...torchutil.tensor_compare import Tensor
from . import adoption

Node = Any
Edge = tuple[Node, int]  # where a gradient goes: a node, and which of its forward results it belongs to
MAX_STAGES = 40
RETURNED = 2  # in place of True, for a leaf whose gradient `autograd.grad` returns


def edge_of(tensor: Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.enable_grad():
        return tensor.view_as(tensor).grad_fn.next_functions[0]  # type: ignore[no-any-return]


def owner_of(tensor: Tensor) -> Node:
    """Keeps the tensor's node alive, which the Python object of an autograd function does not."""
    with torch.enable_grad():
        return tensor.view_as(tensor).grad_fn


def is_python(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def in_order(tips: Iterable[Edge], is_end: Callable[[Edge], bool]) -> list[Node]:
    """The nodes between the tips and the ends, as the engine would run them: of those that are ready, the newest."""
    waiting: collections.Counter[Node] = collections.Counter()
    starts = list(dict.fromkeys(edge[0] for edge in tips if not is_end(edge)))
    following: dict[Node, list[Node]] = {}
    pending = list(starts)
    while pending:
        if (node := pending.pop()) not in following:
            following[node] = [edge[0] for edge in node.next_functions if edge[0] is not None and not is_end(edge)]
            waiting.update(following[node])
            pending += following[node]
    ready, found = [(-node._sequence_nr(), id(node), node) for node in starts if not waiting[node]], []
    heapq.heapify(ready)
    while ready:
        found.append(node := heapq.heappop(ready)[2])
        for each in following[node]:
            waiting[each] -= 1
            if not waiting[each]:
                heapq.heappush(ready, (-each._sequence_nr(), id(each), each))
    return found


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, slice):
        return all(map(_is_constant, (value.start, value.stop, value.step) if type(value) is slice else value))
    return type(value) in ATOMS or type(value) is float


class _Link(NamedTuple):
    edge: Edge
    use: int | None  # its number, if it leaves the stage
    shape: Any
    dtype: Any
    leaf_strides: adoption.Strides | None


class Progress:
    """How far one run of a stage has come."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit  # of the nodes to run
        self.found: list[Tensor] = []  # for each use
        self.nodes_done = 0


class Stage:
    """`uses` are the edges that leave it, and `entries` those through which gradients come in."""

    def __init__(self, nodes: Sequence[Node], is_dropped: Callable[[Edge], bool] = lambda _: False) -> None:
        self.uses: list[Edge] = []
        self.entries: list[Edge] = []
        self.nodes = set(nodes)
        self.positions: list[int] = []  # of its nodes, in the order in which PyTorch runs all of the call's
        self.owners: list[Node] = []
        self._watch: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._steps = [(node, len(node._input_metadata), self._links(node, is_dropped)) for node in nodes]
        self._contexts = {node: dict(vars(node)) for node in nodes if is_python(node)}
        self.python_classes = [node._forward_cls for node in self._contexts]

    def _links(self, node: Node, is_dropped: Callable[[Edge], bool]) -> list[_Link | None]:
        links: list[_Link | None] = []
        for edge in node.next_functions:
            if edge[0] is None or is_dropped(edge):
                links.append(None)
                continue
            expected, use = edge[0]._input_metadata[edge[1]], None if edge[0] in self.nodes else len(self.uses)
            links.append(_Link(edge, use, tuple(expected.shape), expected.dtype, adoption.leaf_strides(edge[0])))
            self.uses += [] if use is None else [edge]
        return links

    def check_contexts(self) -> None:
        """A recorded node runs again for each later call, so its context must be the same for all of them."""
        for node, attributes in self._contexts.items():
            results = node._input_metadata
            if not all(map(_is_constant, attributes.values())) or (
                len(results) > 1 and not all(each.shape for each in results)
            ):
                raise Unfit("has an autograd function that keeps objects, or gives results without gradients")

    @contextlib.contextmanager
    def watched_by(self, watch: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
        """Meanwhile, each backward function that is written in Python runs inside `watch()`."""
        self._watch = watch
        try:
            yield
        finally:
            self._watch = contextlib.nullcontext

    def _call(self, node: Node, gradients: list[Tensor]) -> Sequence[Tensor]:
        if node not in self._contexts:
            found = node(*gradients) if any(each is not None for each in gradients) else ()
            return found if type(found) is tuple else (found,)
        node.__dict__.clear()
        node.__dict__.update(self._contexts[node])
        for index, expected in enumerate(node._input_metadata):
            if gradients[index] is None:
                gradients[index] = torch.zeros(expected.shape, dtype=expected.dtype, device=expected.device)
        with self._watch():
            found = node.apply(*gradients)
        needed = iter(
            [
                each
                for each, is_needed in zip(found if type(found) is tuple else (found,), node.needs_input_grad)
                if is_needed
            ]
        )
        return [None if edge[0] is None else next(needed) for edge in node.next_functions]

    def _needed(self, wanted: Sequence[int] | None) -> set[Node]:
        found: set[Node] = set()
        for node, _, links in reversed(self._steps):
            for link in filter(None, links):
                if link.edge[0] in found if link.use is None else wanted is None or wanted[link.use]:
                    found.add(node)
        return found

    def nodes_before(self, position: int) -> int:
        return bisect.bisect_left(self.positions, position)

    def unfinished(self, arrived: Iterable[Edge], nodes_done: int) -> set[int]:
        """The uses that a run would still have reached after so many nodes."""
        reached, found = {node for node, _ in arrived}, set[int]()
        for index, (node, _, links) in enumerate(self._steps):
            for link in filter(None, links) if node in reached else ():
                reached.add(link.edge[0])
                found.update([link.use] if link.use is not None and index >= nodes_done else [])
        return found

    def run(
        self, arrived: dict[Edge, Tensor], wanted: Sequence[int] | None = None, progress: Progress | None = None
    ) -> list[Tensor]:
        """Does what the engine would. Returns a gradient, or None, for each use that is `wanted`."""
        found, needed = [None] * len(self.uses), self._needed(wanted)
        reached, sums = {node for node, _ in arrived}, dict(arrived)
        progress = progress or Progress()
        looks_for_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        progress.found, held_outside = found, set[int]()
        for index, (node, count, links) in enumerate(self._steps[: progress.limit]):
            progress.nodes_done = index
            if node not in reached or node not in needed:
                continue
            reached.update(link.edge[0] for link in links if link)
            gradients = self._call(node, [sums.pop((node, i), None) for i in range(count)])
            if looks_for_nan:
                _raise_on_nan(node, gradients)
            leaves = []
            for link, gradient in zip(links, gradients):
                if link is None or gradient is None:
                    continue
                if gradient.shape != link.shape:
                    gradient = gradient.sum_to_size(link.shape)
                if link.use is None:
                    sums[link.edge] = add(sums.get(link.edge), gradient.to(link.dtype))
                elif want := wanted is None or wanted[link.use]:
                    found[link.use] = gradient
                    if link.leaf_strides is None or want == RETURNED or torch.is_grad_enabled():
                        held_outside |= adoption.held_by([gradient])
                    else:
                        leaves.append((link.use, link.leaf_strides))
            for place, (use, strides) in enumerate(leaves, 1):
                waiting = adoption.held_by([*sums.values(), *(found[later] for later, _ in leaves[place:])])
                found[use] = adoption.for_leaf(found[use], strides, waiting, held_outside)
        return found


def _raise_on_nan(node: Node, gradients: Sequence[Tensor]) -> None:
    """As the engine does in anomaly mode."""
    for index, gradient in enumerate(gradients):
        if gradient is not None and gradient.isnan().any():
            raise RuntimeError(f"Function '{node.name()}' returned nan values in its {index}th output.")


def add(total: Tensor, gradient: Tensor) -> Tensor:
    return gradient if total is None else total if gradient is None else total + gradient


def _groups(nodes: Sequence[Node], tips: Sequence[Edge], distinct: Collection[Edge], apart: bool) -> dict[Node, int]:
    """For each node, which groups of outputs lead to it, as bits. Outputs are in one group if they lead to the same
    outputs and `distinct` sources. A scalar is often printed, which shows the name of its node, so that counts too.
    With `apart`, only the outputs of one recorded node are in one group."""
    bits = {edge: 1 << index for index, edge in enumerate({*tips, *distinct})}
    below: dict[Node, int] = {}
    for node in reversed(nodes):
        below[node] = 0
        for edge in node.next_functions:
            below[node] |= bits.get(edge, 0) | below.get(edge[0], 0)
    groups: dict[Hashable, int] = {}
    above: dict[Node, int] = collections.defaultdict(int)
    for node, number in tips:
        name = None if node._input_metadata[number].shape else type(node).__name__
        above[node] |= groups.setdefault(node if apart else (below[node], name), 1 << len(groups))
    for node in nodes:
        for following, _ in node.next_functions:
            above[following] |= above[node]
    return above


def cut(
    nodes: Sequence[Node],
    tips: Sequence[Edge],
    sources: Collection[Edge],
    distinct: Collection[Edge],
    last: Collection[Node],
    apart: bool,
) -> list[Stage]:
    """In the order in which they run. No node that runs after one of `last` joins its stage, or an earlier one."""
    groups, members = _groups(nodes, tips, distinct, apart), list[list[Node]]()
    newest: dict[int, int] = {}  # the stage of each group
    touched: dict[Node | Edge, int] = {}  # the last stage that has sent a gradient there
    for node in nodes:
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        place = newest.get(groups[node], -1)
        if place < max(0, touched.get(node, 0), *(touched.get(edge, 0) for edge in edges)):
            place = newest[groups[node]] = len(members)
            members.append([])
        members[place].append(node)
        for each in (*edges, *(edge[0] for edge in edges)):
            touched[each] = max(place, touched.get(each, 0))
        if node in last:
            newest.clear()
    if len(members) > MAX_STAGES:
        raise Unfit("returns too many tensors that are made from each other")
    inner = {node: position for position, node in enumerate(nodes)}
    stages = [Stage(each, lambda edge: edge[0] not in inner and edge not in sources) for each in members]
    for stage in stages:
        stage.check_contexts()
        stage.positions = sorted(map(inner.__getitem__, stage.nodes))
        arriving = dict.fromkeys([*tips, *(edge for other in stages for edge in other.uses)])
        stage.entries = [edge for edge in arriving if edge[0] in stage.nodes]
    return stages


def totals(stages: Sequence[Stage], seeds: dict[Edge, Tensor]) -> dict[Edge, Tensor]:
    """The gradients of the sources, after a pass through all stages."""
    sums = dict(seeds)
    for stage in stages:
        for edge, gradient in zip(stage.uses, stage.run({each: sums.pop(each, None) for each in stage.entries})):
            sums[edge] = add(sums.get(edge), gradient)
    return sums
