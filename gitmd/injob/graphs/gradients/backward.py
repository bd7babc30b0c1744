"""A replayed call's nodes in the program's autograd graph, and what they do when gradients reach them.

Each pattern of incoming gradients gets a graph when it first comes. Any other pass runs the recorded nodes themselves.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...torchutil import process_state, random_state, torch_settings
from ...torchutil.tensor_compare import Tensor
from .. import variants
from ..context import Context
from . import stages, tensor_hooks
from .backward_graphs import BackwardGraphs
from .failed_pass import FailingPass
from .saved_values import Values
from .saver import Saved, Saver
from .stages import Edge, Progress, Stage

MAX_SLOW_PASSES = 8  # that no graph fits, and one more for each four passes
_C = torch._C


class Call:
    """One replay whose backward pass may still come."""

    def __init__(self, owner: Backward, values: Values, first_node: int, weights: list[Tensor]) -> None:
        """`first_node` is autograd's number for the first node that the replay has made."""
        self.owner, self.values, self.first_node, self.weights = owner, values, first_node, weights
        self.numbers: dict[Stage, int] = {}  # for each stage, a place in autograd's order just after it
        self.task = -1  # the latest backward pass
        self.failing: FailingPass | None = None
        self._pending: dict[int, dict[Edge, Tensor]] = {}

    def pending(self) -> dict[Edge, Tensor]:
        """The gradients that second derivatives have sent to recorded nodes, in the pass that is running."""
        return self._pending.setdefault(_C._current_graph_task_id(), {})

    def has_pending(self) -> bool:
        return bool(self._pending and self.pending())


class _Failure(NamedTuple):
    """Of a run of a stage's nodes that has raised."""

    progress: Progress
    used: int  # the bits of the saved values of those nodes that had finished


def _forward(context: Any, work: tuple[Any, list[Tensor]], *_: Tensor) -> tuple[Tensor, ...]:
    """The last output is only a link: the nodes of second derivatives depend on it, and so run before this one."""
    context.run, outputs = work
    context.set_materialize_grads(False)
    context.save_for_backward(outputs[-1])
    return tuple(outputs)


def _backward(context: Any, *seeds: Tensor) -> tuple[Tensor, ...]:
    return None, *context.run(context, seeds[:-1])


def _register_hook_dict(context: Any, output: Tensor) -> None:
    """PyTorch calls it at a tensor's first hook. The hooks of one operator's several results get None from it too."""
    stage = context.run.args[1] if type(context.run) is functools.partial else None
    if stage:
        vars(context)["hooked"] = count = vars(context).get("hooked", 0) + 1
        owner = context.run.args[0].owner
        owner.obstacle = owner.obstacle or ("has hooks on outputs that share a node" if count > 1 else "")
    if stage and len(stage.entries[output.output_nr][0]._input_metadata) == 1:
        tensor_hooks.shield_output(output)
    _C._FunctionBase._register_hook_dict(context, output)


@functools.cache
def _node_maker(name: str) -> Callable[..., tuple[Tensor, ...]]:
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    function: Any = type("Replay", (torch.autograd.Function,), methods)
    function._backward_cls.__name__ = name  # it shows when a loss is printed
    function._backward_cls._register_hook_dict = _register_hook_dict
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def _will_run(node: Any) -> int:
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:
        return stages.RETURNED


def _in_a_whole_pass(action: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Runs `action` inside a backward pass of its own. A node computes only the gradients that the running pass wants,
    and the program's pass with `inputs` wants none of a recorded node."""
    found, is_tracked = list[Tensor](), torch.is_grad_enabled()

    def run(_: Any) -> tuple[None]:
        with torch.set_grad_enabled(is_tracked), process_state.more_batching(levels):
            found.extend(action())
        return (None,)

    with _C._DisableFuncTorch(), _C._DisableTorchDispatch(), torch.enable_grad():
        tip = torch.zeros((), device="cpu", requires_grad=True).view(())
        seed = tip.detach()
    tip.grad_fn.register_prehook(run)
    levels = process_state.batching_levels()  # the engine will not start under them
    with process_state.more_batching(-levels), torch.autograd.set_multithreading_enabled(False):
        torch.autograd.Variable._execution_engine.run_backward((tip,), (seed,), False, False, (), True, True)
    return found


class Backward:
    """The backward passes of one recorded call."""

    def __init__(self, context: Context, saver: Saver, cut: Sequence[Stage], names: frozenset[str]) -> None:
        self._context, self._saver, self._names = context, saver, names
        self._anchor = torch.zeros((), device=context.card.device, requires_grad=True)
        self._anchor_node = stages.edge_of(self._anchor)[0]  # only a pass without `inputs` runs it
        self._graphs = {stage: BackwardGraphs(context, names) for stage in cut}
        self._resident: Callable[[], Values | None] = lambda: None
        self._stages_overlap = any(one.positions[-1] > other.positions[0] for one, other in zip(cut, cut[1:]))
        self._failure: _Failure | None = None
        self.obstacle, self._passes, self._slow_passes = "", 0, 0

    def placeholder(self, edge: Edge | None = None) -> Tensor:
        """An output that nobody reads, whose gradient has the shape and type of that edge's."""
        expected = edge and edge[0]._input_metadata[edge[1]]
        return self._anchor.detach().to(expected.dtype).expand(expected.shape) if expected else self._anchor.detach()

    def reserve_number(self) -> int:
        """Takes one of autograd's numbers, so that a node can later be placed just below the next one made."""
        return int(self._anchor.view(()).grad_fn._sequence_nr())

    def attach(self, call: Call, stage: Stage, outputs: list[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        work = functools.partial(self._pass, call, stage), [*outputs, self._anchor.detach()]
        call.numbers[stage] = self.reserve_number() if self._stages_overlap else _C._autograd._get_sequence_nr()
        own = self._anchor.view(())  # a node that only this stage leads to, for `FailingPass`
        return _node_maker(type(stage.entries[0][0]).__name__)(work, own, *inputs)[:-1]

    def vacate(self, successor: Values | None = None) -> None:
        """Lets the call whose values are in the graph's memory take them out."""
        if (values := self._resident()) is not None and values is not successor:
            values.copy_out()
            values.is_resident = False

    def occupy(self, values: Values) -> None:
        self._resident = weakref.ref(values)

    def _pass(self, call: Call, stage: Stage, context: Any, seeds: Sequence[Tensor]) -> Sequence[Tensor]:
        """The gradients of the anchor, and then of each use."""
        wanted = None
        if not _will_run(self._anchor_node):
            wanted = tuple(_will_run(node) for node, _ in context.next_functions[1:])
        values, failing = call.values, self._failing_pass(call) if self._stages_overlap else None
        limit = stage.nodes_before(failing.position) if failing and failing.position is not None else None
        if failing and limit == 0:
            failing.raise_now()
        is_empty = all(seed is None for seed in seeds)
        if is_empty and not (stage.python_classes or call.has_pending() or failing):
            tensor_hooks.shield_leaves(context, [None] * len(stage.uses))
            return [None] * (1 + len(stage.uses))
        is_reached = is_empty and bool(stage.python_classes or call.has_pending())
        arrived = {edge: seed for edge, seed in zip(stage.entries, seeds) if seed is not None or is_reached}
        self._passes += 1
        is_first_order = not (torch.is_grad_enabled() or call.has_pending())
        earlier_work = self._context.card.mark() if values.layout.dropped_bits and values.graph.waits else None
        try:
            if not is_first_order:
                found, used = self._differentiated(call, stage, context, arrived, wanted)
            elif not arrived:
                found, used = [None] * len(stage.uses), 0
            elif limit is not None:
                found, used = self._run_nodes(values, stage, arrived, wanted, limit=limit)
            else:
                found, used = self._first_order(values, stage, seeds, arrived, wanted)
        except Exception as error:
            if not (is_first_order and self._failure):
                raise
            failing = call.failing = failing or FailingPass(call.first_node, call.numbers)
            failing.note_error(error, stage.positions[self._failure.progress.nodes_done])
            found, used = self._failure.progress.found, self._failure.used
        finally:
            self._failure = None
        if earlier_work is not None:  # a checkpoint's recomputation may have waited for it
            earlier_work.synchronize()
        if used & values.layout.reseeding_bits:
            random_state.reseed([self._context.card.device])
        if not _C._autograd._get_current_graph_task_keep_graph():
            values.free(used)
        if tensor_hooks.are_on_any(call.weights):  # they have come since the forward pass
            self.obstacle = self.obstacle or tensor_hooks.OBSTACLE
            tensor_hooks.order_leaves(context)
        if any(seed is None for seed in seeds):
            tensor_hooks.shield_leaves(context, found)
        if failing:
            failing.after_stage(stage, arrived, context)
        if not failing or failing.position is None:
            return None, *found
        return self._anchor.detach(), *found  # with None, the anchor's node could run on another of autograd's threads

    def _failing_pass(self, call: Call) -> FailingPass | None:
        """PyTorch raises an error for a saved value that has been freed or changed."""
        if call.task != (task := _C._current_graph_task_id()):
            is_likely = call.values.freed or not call.values.has_same_versions()
            call.task, call.failing = task, FailingPass(call.first_node, call.numbers) if is_likely else None
        return call.failing

    def _first_order(
        self, values: Values, stage: Stage, seeds: Sequence[Tensor], arrived: dict[Edge, Tensor], wanted: Any
    ) -> tuple[Sequence[Tensor], int]:
        graphs, key = self._graphs[stage], None
        try:
            is_usual = process_state.is_plain() and self._context.card.is_current() and not self.obstacle
            present = [seed for seed in seeds if seed is not None]
            if is_usual and all(map(_is_ordinary, present)):
                pattern = tuple([seed is None for seed in seeds])
                key = pattern, graphs.seed_layouts.of(present), wanted, torch_settings.of_calls()
                if (graph := graphs.find(key, values)) is not None:
                    if graph.needs_resident and not values.is_resident:
                        self.vacate(values)
                        if not graph.is_lost:
                            values.copy_in()
                            self.occupy(values)
                    if (found := graph.run(values, seeds)) is not None:
                        return found, graph.used
        except Exception as error:
            if not process_state.is_ours(error):
                raise
            self.obstacle, key = process_state.describe(error), None
        self._slow_passes += key is None or key in graphs.tried
        if self._slow_passes > MAX_SLOW_PASSES + self._passes // 4:
            self.obstacle = self.obstacle or "keeps getting backward passes that no graph fits"

        def run(given: Sequence[Tensor], note: Any = None) -> tuple[list[Tensor], int]:
            entering = {edge: seed for edge, seed in zip(stage.entries, given) if edge in arrived}
            return self._run_nodes(values, stage, entering, wanted, note)

        found, used, obstacle = graphs.learn(key, run, values, stage, seeds)
        self.obstacle = self.obstacle or obstacle
        return found, used

    def _run_nodes(
        self,
        values: Values,
        stage: Stage,
        arrived: dict[Edge, Tensor],
        wanted: Any,
        note: Any = None,
        limit: int | None = None,
    ) -> tuple[list[Tensor], int]:
        """Also returns the bits of the saved values that they used. `note` is told of each one that is moved. With a
        `limit`, only so many nodes run."""
        progress, bits = Progress(limit), dict[int, int]()  # by the number of their node

        def used(nodes: int) -> int:
            return functools.reduce(operator.or_, (each for number, each in bits.items() if number < nodes), 0)

        def source(saved: Saved) -> Tensor:
            bits[progress.nodes_done] = bits.get(progress.nodes_done, 0) | saved.bit
            with torch.no_grad():
                value = values.value(saved)
                return (note or _to_host)(value) if saved.was_on_host else value

        values.copy_out()
        outer, self._saver.source = self._saver.source, source
        try:
            with variants.switches(self._names):
                action = functools.partial(stage.run, arrived, wanted, progress)
                return action() if wanted is None else _in_a_whole_pass(action), used(len(stage.nodes))
        except Exception:
            self._failure = _Failure(progress, used(progress.nodes_done)) if progress.found else None
            raise
        finally:
            self._saver.source = outer

    def _differentiated(
        self, call: Call, stage: Stage, context: Any, arrived: dict[Edge, Tensor], wanted: Any
    ) -> tuple[Sequence[Tensor], int]:
        """A pass that makes a graph of itself, or that such a graph has sent gradients into."""
        self.obstacle, pending = "is differentiated twice", call.pending()
        for edge in [edge for edge in pending if edge[0] in stage.nodes]:
            arrived[edge] = stages.add(pending.pop(edge), arrived.get(edge))
        used = 0

        def run(given: dict[Edge, Tensor]) -> list[Tensor]:
            nonlocal used
            found, used = self._run_nodes(call.values, stage, given, wanted)
            return found

        found = self._as_one_node(call, context, arrived, run) if torch.is_grad_enabled() else run(arrived)
        for use, edge in enumerate(stage.uses):
            found[use] = stages.add(pending.pop(edge, None), found[use])
        return found, used

    def _as_one_node(
        self, call: Call, context: Any, arrived: dict[Edge, Tensor], run: Callable[[dict[Edge, Tensor]], list[Tensor]]
    ) -> list[Tensor]:
        """The nodes that `run` makes lead into the recorded ones, which all replays share. So they too are hidden in
        one node, which leaves what it has for those in `pending`, and runs before them through the link."""
        first = _C._autograd._get_sequence_nr()
        given = {
            edge: each if each is None else each.detach().requires_grad_(each.requires_grad)
            for edge, each in arrived.items()
        }
        leaves = {
            stages.edge_of(each): arrived[edge]
            for edge, each in given.items()
            if each is not None and each.requires_grad
        }
        found = run(given)
        tracked = [use for use, each in enumerate(found) if each is not None and each.requires_grad]
        tips = [stages.edge_of(found[use]) for use in tracked]
        recorded = {node for each in self._graphs for node in (*each.nodes, *(edge[0] for edge in each.uses))}

        def is_older(edge: Edge) -> bool:
            return edge[0] in recorded or hasattr(edge[0], "variable") or edge[0]._sequence_nr() < first

        second = Stage(stages.in_order(tips, is_older))
        second.owners = [stages.owner_of(found[use]) for use in tracked]
        exits = [*(edge for edge in tips if edge[0] not in second.nodes), *second.uses]

        def backward(own_context: Any, seeds: Sequence[Tensor]) -> Sequence[Tensor]:
            def through(gradients: dict[Edge, Tensor]) -> list[Tensor]:
                direct = [
                    gradients.pop((None, place)) for place, edge in enumerate(tips) if edge[0] not in second.nodes
                ]
                return [*direct, *_in_a_whole_pass(functools.partial(second.run, gradients))]

            sums, pending = dict[Edge, Tensor](), call.pending()
            for edge in [edge for edge in pending if edge[0] in second.nodes]:
                sums[edge] = pending.pop(edge)
            for place, (edge, seed) in enumerate(zip(tips, seeds)):
                edge = edge if edge[0] in second.nodes else (None, place)
                sums[edge] = stages.add(sums.get(edge), seed)
            results = self._as_one_node(call, own_context, sums, through) if torch.is_grad_enabled() else through(sums)
            for edge, gradient in zip(exits, results):
                if edge not in leaves and gradient is not None:
                    pending[edge] = stages.add(pending.get(edge), gradient)
            return [None, *(gradient for edge, gradient in zip(exits, results) if edge in leaves)]

        work = backward, [*(found[use].detach() for use in tracked), self._anchor.detach()]
        inputs = [leaves[edge] for edge in exits if edge in leaves]
        for use, each in zip(tracked, _node_maker("ReplayBackward")(work, context.saved_tensors[0], *inputs)):
            found[use] = each
        return found


def _is_ordinary(seed: Tensor) -> bool:
    """A batched gradient, as in a vectorized Jacobian, has no storage."""
    return process_state.is_ordinary(seed) and bool(_C._has_storage(seed))


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.cpu()
