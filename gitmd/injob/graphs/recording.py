"""Runs a call that is known to be pure once more, unseen, and keeps its tapes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..torchutil import process_state, tensor_compare
from ..torchutil.process_state import Unfit
from . import gradients, op_tape, variants
from .op_tape import Slot

MIN_KERNELS = 24  # guards and copies cost a replay about as much as so many launches
MAX_USES = 4  # of a weight, on average: each has a gradient of its own


class TooSmall(Unfit):
    pass


@dataclass
class Call:
    """The program's call, on other tensors."""

    run: Callable[[Sequence[Any]], list[Any]]
    inputs: Sequence[Any]
    reachable: Sequence[Any]
    versioned: Sequence[Any]  # those whose version it moves, which a write through `.data` does not
    outputs: Sequence[Any]  # as the program got them
    seeds: Sequence[Any]  # the outputs' gradients, or None for each; empty without autograd


def cached_cast(weight: Any) -> Any:
    """The very tensor that autocast gives every use of this weight until the region ends."""
    cast = torch.einsum("...->...", weight)
    return cast if cast._base is None else cast._base


def _weight_of(cast: Any, reachable: Sequence[Any]) -> Any:
    if torch.is_autocast_enabled(process_state.DEVICE) and torch.is_autocast_cache_enabled():
        for weight in reachable:
            is_cached = weight.requires_grad and weight.is_leaf and weight.dtype is torch.float32
            if is_cached and weight.shape == cast.shape and cached_cast(weight)._cdata == cast._cdata:
                return weight
    raise Unfit("uses a tensor from a place that cannot be watched")


@contextlib.contextmanager
def unseen(card: Any, before: dict[int, tuple[Any, Any, int | None]]) -> Iterator[None]:
    """Afterwards the random stream is where it was, and each tensor in `before` has its bytes and version again."""
    random_state = card.generator.get_state()
    try:
        yield
    finally:
        card.generator.set_state(random_state)
        for owner, saved, version in before.values():
            owner.untyped_storage().copy_(saved)
            if version is not None:
                torch._C._autograd._unsafe_set_version_counter((owner,), (version,))


def leaves(inputs: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """Stand-ins for the program's inputs. Autocast casts a leaf once for all of its uses, and a view each time."""
    fresh = [ours.detach().requires_grad_(theirs.requires_grad) for ours, theirs in zip(inputs, like)]
    return [each.view_as(each) if each.requires_grad else each for each in fresh]


class Recording:
    def __init__(self, card: Any, call: Call, names: Collection[str]) -> None:
        self.forward: list[op_tape.Step] = []
        if torch.is_autocast_enabled(process_state.DEVICE) and any(
            each.requires_grad and each.is_leaf for each in call.inputs
        ):
            raise Unfit("takes a weight under autocast")
        self.statics = [tensor_compare.Static(each) for each in call.inputs]
        inputs = leaves([each.tensor for each in self.statics], call.inputs)
        recorder = op_tape.Recorder(card.device, inputs, call.reachable)
        with unseen(card, recorder.before), card.never_waiting(recorder.obstacles), variants.switches(names):
            with recorder:
                with variants.recording(names, recorder) as fusion:
                    outputs = call.run(inputs)
                self.fusions = fusion.count
                outputs = list(map(_as_theirs, outputs, call.outputs)) if names else outputs
            self.outputs = list(map(recorder.slot, outputs))
            self._take_forward(recorder, outputs, call)
            self.backward: list[op_tape.Step] = []
            self.uses: list[Slot] = []
            self.gradients: list[Slot] = []
            if call.seeds and not recorder.obstacles:
                known = {**dict(zip(recorder.inputs, inputs)), **recorder.strangers, **recorder.externals}
                self._take_backward(recorder, outputs, call.seeds, known)
        if recorder.obstacles:
            raise Unfit(recorder.obstacles[0])
        self.saved = {*self.outputs, *self.gradients, *(slot for step in self.backward for slot in step.reads)}
        self.forward = op_tape.pruned(self.forward, self.saved)
        self.versioned = call.versioned
        self.written = [owner for owner, _, _ in recorder.before.values()]
        if sum(not step.operator.is_view for step in (*self.forward, *self.backward)) < MIN_KERNELS:
            raise TooSmall("launches too few kernels")

    def _take_forward(self, recorder: op_tape.Recorder, outputs: list[Any], call: Call) -> None:
        if list(map(tensor_compare.layout, outputs)) != list(map(tensor_compare.layout, call.outputs)):
            recorder.obstacles.append("gives other shapes when it is recorded")
        if any(recorder.is_outside(each) or each.device != call.inputs[0].device for each in outputs):
            recorder.obstacles.append("returns its input, a weight or a tensor on the host")
        self.forward, recorder.steps = recorder.steps, []
        self.externals, self.inputs = dict(recorder.externals), list(recorder.inputs)
        self.cast_weights = []
        for slot, cast in recorder.strangers.items() if not recorder.obstacles else ():
            self.cast_weights.append(_weight_of(cast, call.reachable))
            self.statics.append(tensor_compare.Static(cast))
            self.inputs.append(slot)

    def _take_backward(self, recorder: op_tape.Recorder, outputs: Any, seeds: Any, known: dict[Slot, Any]) -> None:
        self._refuse_what_cannot_be_recomputed(recorder)
        sources = {slot: tensor for slot, tensor in known.items() if tensor.requires_grad}
        if any(tensor.grad_fn for slot, tensor in sources.items() if slot in self.externals):
            raise Unfit("holds a tensor that is part of a backward pass")
        if sum(each.requires_grad for each in outputs) > 1 and any(
            known[slot].requires_grad for slot in recorder.inputs
        ):
            raise Unfit("has several outputs, and inputs with gradients")  # a pass from one would free the others'
        self.seeds = [None if seed is None else recorder.slot(seed) for seed in seeds]
        count = len(recorder.strangers) + len(recorder.externals)
        with torch._C._DisableAutocast(), torch.autograd.set_multithreading_enabled(False), recorder:
            uses = gradients.per_use(outputs, seeds, list(sources.values()), is_whole=True)
        slots = list(sources)
        self.uses = [slots[index] for index, _ in uses]
        if any(weight is sources[slot] for weight in self.cast_weights for slot in set(self.uses)):
            raise Unfit("uses a weight both as it is and as autocast gives it")
        if sum(each.nbytes for _, each in uses) > MAX_USES * sum(each.nbytes for each in sources.values()):
            raise Unfit("uses its weights too often")
        self.gradients = [recorder.slot(gradient) for _, gradient in uses]
        self.backward = op_tape.pruned(recorder.steps, self.gradients)
        if count != len(recorder.strangers) + len(recorder.externals):
            raise Unfit("uses a tensor in its backward pass that no operator made")

    def _refuse_what_cannot_be_recomputed(self, recorder: op_tape.Recorder) -> None:
        """A backward pass that was not foreseen runs the forward tape again, after its writes have been made."""
        written = {slot for slot, each in self.externals.items() if each.untyped_storage()._cdata in recorder.before}
        for step in self.forward:
            is_update = "norm" in step.operator.__name__ or step.results == step.reads[:1]
            if written.intersection(step.reads) and not (step.has_effects and is_update):
                raise Unfit("reads a buffer that it also changes")


def _as_theirs(ours: Any, theirs: Any) -> Any:
    if tensor_compare.layout(ours) == tensor_compare.layout(theirs):
        return ours
    return ours.new_empty_strided(theirs.shape, theirs.stride(), dtype=theirs.dtype).copy_(ours)
