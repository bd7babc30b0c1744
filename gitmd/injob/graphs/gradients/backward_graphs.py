"""The graphs of one stage's backward pass: one for each pattern of incoming gradients."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ...purity import call_tracer
from ...purity.snapshot import Snapshot
from ...torchutil import process_state, tensor_compare
from ...torchutil.layout_keys import LayoutKeys
from ...torchutil.process_state import Unfit
from ...torchutil.tensor_compare import Tensor
from .. import variants
from ..capture import spread
from ..capture.graphed_tape import GraphedTape, Lost
from ..context import Context
from ..tape import op_tape, sparse_tensors
from ..tape.op_tape import Slot
from ..tape.recorder import Recorder
from .saved_layout import GIVEN, INTERNAL
from .saved_values import Values
from .stages import Stage

MAX_PATTERNS = 16
MAX_SNAPSHOTS = 4
RunNodes = Callable[..., tuple[list[Tensor], int]]  # takes the seeds


class _PassedOn(NamedTuple):
    """A gradient that is a seed, or a view of one. It keeps the seed's memory, which a leaf outside may adopt too."""

    places: list[int]
    seed: int
    geometry: tuple[Any, ...] | None


def _passed_on(recorder: Recorder, found: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[_PassedOn]:
    roots = {recorder.slot(seed): index for index, seed in enumerate(seeds) if seed is not None}
    passed: dict[Slot, _PassedOn] = {}
    for place, each in enumerate(found):
        if each is None or not process_state.is_ordinary(each):
            continue
        index = roots.get(recorder.placements[slot := recorder.slot(each)].root)
        if index is not None and each.dtype is seeds[index].dtype:
            geometry = each.shape, each.stride(), each.storage_offset() - seeds[index].storage_offset()
            passed.setdefault(slot, _PassedOn([], index, None if slot in roots else geometry)).places.append(place)
    return list(passed.values())


class BackwardGraph:
    def __init__(self, context: Context, run: RunNodes, values: Values, seeds: Sequence[Tensor], used: int) -> None:
        """Runs the nodes once more, recorded. `used` has the bits of the saved values that they need."""
        layout, card, self.used = values.layout, context.card, used
        # The tape tells tensors apart, and autograd may have handed one to several outputs.
        seeds = [None if seed is None else seed.detach() for seed in seeds]
        self._given = [place for place in range(len(values.given)) if layout.masks[GIVEN, place] & used]
        internal = [place for place in range(len(layout.internal)) if layout.masks[INTERNAL, place] & used]
        self._is_packed = bool(internal) and values.packed is not None
        self.needs_resident, self._forward_pool = bool(internal) and not self._is_packed, values.graph.pool
        self._layouts = LayoutKeys()
        self._keys, self._held = self._given_keys(values), tensor_compare.whereabouts(layout.held)
        inputs, resident = self._inputs(values, seeds), internal if self.needs_resident else []
        recorder = Recorder(card.device, [*inputs, *map(values.storage, resident)], {t._cdata: t for t in layout.held})

        def to_host(tensor: Tensor) -> Tensor:
            with torch._C._DisableTorchDispatch():
                moved = tensor.cpu()
            recorder.equate(moved, tensor)
            return moved

        with recorder.recording():
            found, _ = run(seeds, to_host)
        self._passed_on = _passed_on(recorder, found, seeds)
        passed = {place for each in self._passed_on for place in each.places}
        self._places = [place for place, each in enumerate(found) if each is not None and place not in passed]
        self._count, outputs = len(found), list[Slot]()
        self._sparse: list[tuple[int, Callable[[Tensor, Tensor], Tensor]]] = []  # places, and what makes them
        for index, gradient in enumerate(found[place] for place in self._places):
            if process_state.is_lazy_view(gradient):
                recorder.refuse("gives a conjugate that is not yet computed")
            if gradient.is_sparse:
                slots, make = sparse_tensors.take_apart(recorder.tape, recorder.slot(gradient), gradient)
                self._sparse.append((index, make))
            outputs += slots if gradient.is_sparse else [recorder.slot(gradient)]
        recorder.undo_writes()
        constants = {slot: each for slot, each in recorder.unguarded.items() if slot in recorder.tape.on_host}
        if recorder.obstacle or recorder.written or recorder.values_read or len(constants) < len(recorder.unguarded):
            raise Unfit(f"has a backward pass that {recorder.obstacle or 'reads values, or uses other tensors'}")
        bound = dict(zip(recorder.tape.inputs[len(inputs) :], (values.graph.resident[place] for place in resident)))
        found = gradient = None  # type: ignore[assignment]
        self.graph = GraphedTape(card, recorder, outputs, bound=bound | constants)

    def _given_keys(self, values: Values) -> Hashable:
        return self._layouts.of([values.given[place] for place in self._given])

    def _inputs(self, values: Values, seeds: Sequence[Tensor]) -> list[Tensor]:
        given = [values.given[place] for place in self._given]
        return [*(each for each in seeds if each is not None), *given, *[values.packed] * self._is_packed]

    @property
    def is_lost(self) -> bool:
        return self.graph.pool.is_lost or (self.needs_resident and self._forward_pool.is_lost)

    def fits(self, values: Values) -> bool:
        return (
            not self.used & values.freed
            and values.is_unchanged(self.used)
            and self._given_keys(values) == self._keys
            and tensor_compare.whereabouts(values.layout.held) == self._held
        )

    def run(self, values: Values, seeds: Sequence[Tensor]) -> list[Tensor] | None:
        try:
            results = self.graph.run(self._inputs(values, seeds), self._forward_pool if self.needs_resident else None)
        except Lost:
            return None
        if results is None:
            return None
        for index, make in self._sparse:
            results[index : index + 2] = [make(*results[index : index + 2])]
        if len(results) == self._count:
            return results
        found = [None] * self._count
        for place, each in zip(self._places, results):
            found[place] = each
        for places, seed, geometry in self._passed_on:
            gradient = op_tape.relative_view(seeds[seed], *geometry).detach() if geometry else seeds[seed]
            for place in places:
                found[place] = gradient
        return found


class BackwardGraphs:
    def __init__(self, context: Context, names: frozenset[str]) -> None:
        self._context, self._names = context, names
        self._graphs: dict[Hashable, BackwardGraph] = {}
        self.tried: set[Hashable] = set()
        self.seed_layouts = LayoutKeys()
        self._seen: call_tracer.Reads | None = None  # in the backward functions that are written in Python
        self._snapshot: Snapshot | None = None
        self._snapshots_taken = 0

    def find(self, key: Hashable, values: Values) -> BackwardGraph | None:
        graph = self._graphs.get(key)
        return graph if graph and graph.fits(values) and (not self._snapshot or self._snapshot.holds()) else None

    def learn(
        self, key: Hashable | None, run: RunNodes, values: Values, stage: Stage, seeds: Sequence[Tensor]
    ) -> tuple[list[Tensor], int, str]:
        """Runs the nodes for the program, and makes a graph for `key` if that is worth it. Returns the gradients, the
        bits of the saved values that were used, and the obstacle, if there is one."""
        context, known = self._context, self._graphs.get(key)
        is_new = key not in self.tried and len(self.tried) < MAX_PATTERNS
        is_stale = known is not None and (known.is_lost or bool(self._snapshot and not self._snapshot.holds()))
        is_wanted = key is not None and (is_new or is_stale) and values.is_unchanged()
        if not is_wanted or (values.is_resident and values.graph.pool.is_lost) or not context.has_room():
            return *run(seeds), ""
        if stage.python_classes and not call_tracer.Reads.can_follow():
            return *run(seeds), ""
        position, seen = context.card.random_position(), call_tracer.Reads()
        with process_state.undisturbed(), context.one_off():
            was_held = self._snapshot is not None and self._snapshot.holds()
            with stage.watched_by(seen.following):
                found, used = run(seeds)
            try:
                with process_state.unheard():
                    if not stage.python_classes or self._is_pure(stage, seen, was_held):
                        self.tried.add(key)
                        self._build(key, run, values, seeds, found, used, position)
            except Exception as error:
                return found, used, process_state.describe(error)
        return found, used, ""

    def _is_pure(self, stage: Stage, seen: call_tracer.Reads, was_held: bool) -> bool:
        """True once a pass has run no new line and changed nothing."""
        if seen.obstacle or seen.unseen_names() - {"grad"}:
            raise Unfit(f"has a backward pass that {seen.obstacle or 'looks at autograd'}")
        if seen.reads_places_on_the_host:
            raise Unfit("has a backward pass that computes with values on the host")
        if was_held and self._seen and self._snapshot and self._seen.covers(seen) and self._snapshot.holds():
            return True
        self._snapshots_taken += 1
        if self._snapshots_taken > MAX_SNAPSHOTS:
            raise Unfit("has a backward pass that changes state, or reads state that keeps changing")
        self._graphs.clear()
        self.tried.clear()
        self._seen = self._seen.joined(seen) if self._seen else seen
        self._snapshot = Snapshot(None, self._seen, stage.python_classes)
        return False

    def _build(
        self, key: Hashable, run: RunNodes, values: Values, seeds: Any, found: list[Tensor], used: int, position: object
    ) -> None:
        card, theirs = self._context.card, [sparse_tensors.parts(each for each in found if each is not None)]
        now = card.random_position()

        def rerun(action: Callable[[], Any]) -> Any:
            card.rewind(position)
            try:
                return action()
            finally:
                card.rewind(now)

        def gradients(action: Callable[[], Any]) -> list[list[Tensor]]:
            return [sparse_tensors.parts(each for each in rerun(action) or () if each is not None)]

        with variants.switches(self._names):
            graph = rerun(lambda: BackwardGraph(self._context, run, values, seeds, used))
        if values.is_resident or not graph.needs_resident:  # else another call's values are in the graph's memory
            ours = gradients(lambda: graph.run(values, seeds))
            if graph.is_lost:
                return self.tried.discard(key)
            if (moved := spread.deviation(ours, theirs)) is not None:
                is_own = spread.explains(moved, theirs, lambda: gradients(lambda: run(seeds)[0]))
                if not (is_own or spread.explains(moved, ours, lambda: gradients(lambda: graph.run(values, seeds)))):
                    raise Unfit("gets other gradients from a graph")
                self._context.gate.kernels_vary()
            self._graphs[key] = graph
        else:
            self.tried.discard(key)
        return None
