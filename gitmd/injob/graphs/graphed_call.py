"""One call as CUDA graphs: its forward pass, and under autograd its backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ..torchutil import process_state, tensor_compare
from ..torchutil.process_state import Unfit
from . import gradients, op_tape, recording, torch_settings, variants
from .recording import Call, Recording

MAX_SURPRISES = 4


class _Pass:
    """A forward pass whose backward pass may still come. Until then, the graphs' memory is its own."""

    def __init__(self, plan: Plan, inputs: list[Any], outputs: list[Any]) -> None:
        self.plan, self.inputs, self.outputs = plan, inputs, outputs
        self.random_state = plan.card.generator.get_state() if plan.is_random else None
        self.is_spent = False


def _forward(context: Any, step: _Pass, *_: Any) -> tuple[Any, ...]:
    plan, outputs = step.plan, tuple(step.plan.replay(step.inputs, step.outputs))
    context.step = step
    context.set_materialize_grads(False)
    context.mark_non_differentiable(*(each for each, tracks in zip(outputs, plan.tracked) if not tracks))
    context.save_for_backward(*(each if each.requires_grad else None for each in step.inputs))
    step.inputs = step.outputs = []
    return outputs


def _backward(context: Any, *seeds: Any) -> tuple[Any, ...]:
    step = context.step
    saved = context.saved_tensors if step.is_spent or torch.is_grad_enabled() else ()  # may raise, as PyTorch would
    found = step.plan.replay_backward(seeds)
    step.is_spent = found is not None and not torch._C._autograd._get_current_graph_task_keep_graph()
    return None, *(step.plan.recompute(seeds, step.random_state, saved) if found is None else found)


def _keys(seeds: Sequence[Any]) -> list[Any]:
    return [None if seed is None else tensor_compare.key(seed) for seed in seeds]


class Plan:
    def __init__(self, card: Any, call: Call, recorded: Recording, names: Collection[str]) -> None:
        self.card, self._recorded = card, recorded
        self.tracked = [output.requires_grad for output in call.outputs]
        self.is_random = op_tape.is_random(recorded.forward)
        self.writes, self.replays, self._surprises = bool(recorded.written), 0, 0
        self.obstacle: str | None = None
        self._seeds = [tensor_compare.Static(seed) for seed in call.seeds if seed is not None]
        self.pinned_bytes = sum(each.tensor.untyped_storage().nbytes() for each in (*self._seeds, *recorded.statics))
        self._seed_keys, self._flags = _keys(call.seeds), torch_settings.of_kernels()
        self._weights = list(recorded.externals.values())
        self._addresses = list(map(torch.Tensor.data_ptr, self._weights))
        self._written = {each.untyped_storage().data_ptr() for each in recorded.written}
        self._waiting: Callable[[], _Pass | None] = lambda: None
        with variants.switches(names):
            self._capture(call)
        if call.seeds:
            if self._outputs.shares:
                raise Unfit("returns tensors that share their memory")
            methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
            function: Any = type("Replay", (torch.autograd.Function,), methods)
            node = next(output.grad_fn for output in call.outputs if output.requires_grad)
            function._backward_cls.__name__ = type(node).__name__  # it shows when a loss is printed
            self._function = function

    def _capture(self, call: Call) -> None:
        recorded = self._recorded
        values = {**recorded.externals, **{slot: each.tensor for slot, each in zip(recorded.inputs, recorded.statics)}}
        saved = {*values, *recorded.saved}

        def forward() -> list[Any]:
            op_tape.run(recorded.forward, values, saved)
            return [values[slot] for slot in recorded.outputs]

        def backward() -> list[Any]:
            values.update(zip(filter(None, recorded.seeds), (each.tensor for each in self._seeds)))
            op_tape.run(recorded.backward, values, {*values, *recorded.gradients})
            return [values[slot] for slot in recorded.gradients]

        self._marker, self.bytes, captured = self.card.capture([forward, backward] if call.seeds else [forward])
        self._graphs = [graph for graph, _ in captured]
        self._outputs = tensor_compare.Copier(captured[0][1])
        self._gradients = tensor_compare.Copier(captured[-1][1], apart=True)

    @property
    def is_lost(self) -> bool:
        return not self.card.holds(self._marker)

    @property
    def is_busy(self) -> bool:
        step = self._waiting()
        return step is not None and not step.is_spent

    def _with_casts(self, inputs: Sequence[Any]) -> list[Any]:
        return [*inputs, *map(recording.cached_cast, self._recorded.cast_weights)]

    def _sources(self, inputs: Sequence[Any]) -> dict[op_tape.Slot, Any]:
        return {**self._recorded.externals, **dict(zip(self._recorded.inputs, inputs))}

    def __call__(self, inputs: Sequence[Any]) -> Any:
        """The outputs, or None. They are allocated first, since that may take the graphs' memory away."""
        if self._written and any(each.untyped_storage().data_ptr() in self._written for each in inputs):
            return None
        if self._seed_keys and gradients.are_hooked(self._weights):
            raise Unfit("has hooks on its weights")
        inputs, outputs = self._with_casts(inputs), self._outputs.allocate()
        if self.is_lost:
            return None
        if not self._seed_keys:
            return self.replay(inputs, outputs)
        step, sources = _Pass(self, inputs, outputs), self._sources(inputs)
        self._waiting = weakref.ref(step)
        return self._function.apply(step, *map(sources.__getitem__, self._recorded.uses))

    def replay(self, inputs: Sequence[Any], outputs: list[Any]) -> list[Any]:
        tensor_compare.fill(self._recorded.statics, inputs)
        self._graphs[0].replay()
        self.replays += 1
        if self._recorded.versioned:
            torch._C._increment_version(self._recorded.versioned)
        return self._outputs.fill(outputs)

    def replay_backward(self, seeds: Sequence[Any]) -> list[Any] | None:
        is_foreseen = (
            not (torch.is_grad_enabled() or torch.is_autocast_enabled(process_state.DEVICE))
            and all(seed is None or process_state.is_ordinary(seed) for seed in seeds)
            and process_state.is_plain()
            and (_keys(seeds), torch_settings.of_kernels()) == (self._seed_keys, self._flags)
            and list(map(torch.Tensor.data_ptr, self._weights)) == self._addresses
        )
        found = self._gradients.allocate() if is_foreseen else None
        if found is None or self.is_lost:
            return None
        tensor_compare.fill(self._seeds, [seed for seed in seeds if seed is not None])
        self._graphs[1].replay()
        return self._gradients.fill(found)

    def recompute(self, seeds: Sequence[Any], random_state: Any, saved: Sequence[Any]) -> list[Any]:
        """Any other backward pass: the forward tape runs again, under autograd."""
        recorded, create_graph = self._recorded, torch.is_grad_enabled()
        self._surprises += 1
        if create_graph or (self._surprises > MAX_SURPRISES + self.replays // 100 and not self.is_lost):
            self.obstacle = "is differentiated twice" if create_graph else "keeps getting other gradients"
        inputs = [each.tensor.clone() for each in recorded.statics]
        values, real, slots = self._sources(inputs), self._sources(saved), sorted(set(recorded.uses))
        with torch.enable_grad(), recording.unseen(self.card, {}):
            for slot in slots:
                values[slot] = (
                    real[slot].view_as(real[slot]) if create_graph else values[slot].detach().requires_grad_()
                )
            for slot, each in recorded.externals.items():
                if each.untyped_storage().data_ptr() in self._written:
                    values[slot] = each.clone()
            if random_state is not None:
                self.card.generator.set_state(random_state)
            op_tape.run(recorded.forward, values, {*values, *recorded.outputs}, autograd=True)
        outputs, found = [values[slot] for slot in recorded.outputs], [None] * len(recorded.uses)
        if any(seed is not None for seed in seeds):
            places = {slot: iter([i for i, use in enumerate(recorded.uses) if use == slot]) for slot in slots}
            for index, each in gradients.per_use(outputs, seeds, [values[s] for s in slots], False, create_graph):
                found[next(places[slots[index]])] = each
        return found

    def _unseen(self, produce: Callable[[], list[list[Any]]]) -> list[list[Any]]:
        """Groups of tensors to compare: what `produce` gives, what it wrote, and the random stream."""
        recorded, before = self._recorded, {}
        for index, each in enumerate(recorded.written):
            version = each._version if any(each is other for other in recorded.versioned) else None
            before[index] = each, each.untyped_storage().clone(), version
        with recording.unseen(self.card, before):
            groups = produce()
            return [*groups, [each.detach().clone() for each in recorded.written], [self.card.generator.get_state()]]

    def baseline(self, run: Callable[[Sequence[Any]], list[Any]], given: Sequence[Any]) -> list[list[Any]]:
        """What the program's own code gives from the present state."""

        def produce() -> list[list[Any]]:
            statics = self._recorded.statics[: len(given)]
            tensor_compare.fill(statics, given)
            inputs = recording.leaves([each.tensor for each in statics], given)
            outputs, found = run(inputs), []
            if self._seed_keys:
                values, slots = self._sources(self._with_casts(inputs)), sorted(set(self._recorded.uses))
                with torch._C._DisableAutocast():
                    uses = gradients.per_use(outputs, self.seeds(), [values[slot] for slot in slots], True)
                if [slots[index] for index, _ in uses] != self._recorded.uses:
                    raise Unfit("has another backward pass when it is recorded")
                found = [each for _, each in uses]
            return [*([output.detach()] for output in outputs), found]

        return self._unseen(produce)

    def seeds(self) -> list[Any]:
        seeds = (each.tensor for each in self._seeds)
        return [key and next(seeds) for key in self._seed_keys]

    def result(self, given: Sequence[Any]) -> list[list[Any]] | None:
        """The same groups from the graphs, or None if their memory is gone."""
        inputs, outputs = self._with_casts(given), self._outputs.allocate()
        found = self._gradients.allocate() if self._seed_keys else []

        def produce() -> list[list[Any]]:
            if self.is_lost:
                raise LookupError
            groups = [[output] for output in self.replay(inputs, outputs)]
            if self._seed_keys:
                self._graphs[1].replay()
            return [*groups, self._gradients.fill(found) if self._seed_keys else []]

        try:
            return self._unseen(produce)
        except LookupError:
            return None
