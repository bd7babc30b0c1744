"""One call of a model, which runs once, as the program's own, and leaves all that it takes to repeat its operators.

The record holds none of the GPU's memory but the model's weights and buffers. Inputs, and the gradients that the
program's backward pass brings to the outputs, are copied to the host.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...graphs import recording
from ...graphs.gradients import stages
from ...graphs.tape.op_tape import Slot
from ...graphs.tape.recorder import Recorder
from ...shared import resource_limits
from ...torchutil import process_state, releases, shared_storages
from ...torchutil.process_state import Unfit
from ...torchutil.random_state import RandomState
from ...torchutil.tensor_compare import Tensor

MAX_OBJECTS = 50_000  # that are searched for outputs
SMALL_BYTES = 1 << 22  # which the host is not asked for
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType, str, int, float, type(None))
_next_node = torch._C._autograd._get_sequence_nr


def tensors_in(values: Sequence[Any], max_objects: int) -> list[Tensor]:
    """In containers and attributes, the nearest first. It runs no code of the program's."""
    pending, visited, found = collections.deque(values), set[int](), []
    while pending and len(visited) < max_objects:
        value = pending.popleft()
        if id(value) not in visited and not issubclass(type(value), _OPAQUE):
            visited.add(id(value))
            if issubclass(type(value), torch.Tensor):
                found.append(value)
            else:
                pending += gc.get_referents(value)[:max_objects]
    return found


def _on_host(tensor: Tensor) -> Tensor:
    size = tensor.nbytes
    if size > SMALL_BYTES and 2 * size > min(resource_limits.free_bytes(), resource_limits.resident_room()):
        raise Unfit("leaves too little of the host's memory for a check")
    return tensor.detach().to("cpu", copy=True)


class Source(NamedTuple):
    """A tensor that is older than the call."""

    values: Tensor  # itself, if it is a weight or a buffer of floats. Indices must stay as the call found them.
    shape: Any
    device: Any
    requires_grad: bool


class _Recorder(Recorder):
    """The call is never undone, so nothing is copied on the GPU, and no input is kept alive there."""

    def __init__(self, device: Any, weights: Sequence[Tensor]) -> None:
        super().__init__(device, (), {each._cdata: each for each in weights})
        self.sources: dict[Slot, Source] = {}
        self.changed: set[Slot] = set()  # the sources that the call writes to
        self.checkpoints: dict[int, int] = {}  # a number for the checkpoint that a step is in, by the step's place
        self.last_hook: Any = None
        self._storages, self._checkpoint = set(map(shared_storages.key, weights)), 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = len(self.tape.steps)
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if hooks := releases.saved_tensor_hooks():
            if hooks[0] is not self.last_hook:
                self.last_hook, self._checkpoint = hooks[0], self._checkpoint + 1
            self.checkpoints.update(dict.fromkeys(range(first, len(self.tape.steps)), self._checkpoint))
        return result

    def slot(self, tensor: Any) -> Slot:
        known = self.known_slot(tensor)
        return self._add_outside(tensor) if known is None else known

    def _add_outside(self, tensor: Any) -> Slot:
        slot = super()._add_outside(tensor)
        del self.outside[slot]
        is_weight = shared_storages.key(tensor) in self._storages and tensor.is_leaf and tensor.is_floating_point()
        values = tensor if is_weight else _on_host(tensor)
        self.sources[slot] = Source(values, tensor.shape, tensor.device, tensor.requires_grad)
        return slot

    def _note_write(self, tensor: Any) -> None:
        slot = self.slot(tensor)
        if (root := self.placements[slot].root) in self.sources:
            self.changed.add(root)


class RecordedCall:
    """`outputs` are the tensors that it returns, or stores on the model or an argument. With an `obstacle`, it cannot
    be repeated."""

    def __init__(self, model: Any, device: Any, one_off: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        weights = torch.nn.Module.parameters(model), torch.nn.Module.buffers(model)
        self._recorder = _Recorder(
            device, [each for part in weights for each in part if process_state.is_ordinary(each)]
        )
        self.tape, self.sources, self.changed = self._recorder.tape, self._recorder.sources, self._recorder.changed
        self.checkpoints, self.device, self.random = self._recorder.checkpoints, device, RandomState(device)
        self.is_inference = torch.is_inference_mode_enabled()
        self.outputs: dict[Slot, bool] = {}  # whether each has a gradient
        self.seeds: dict[Slot, Tensor] = {}  # the gradients that have come to them
        self.obstacle = ""
        self._one_off, self._first_node = one_off, _next_node()
        self._behind_seeds: set[int] = set()  # the nodes that a seed reaches

    @property
    def awaits_backward(self) -> bool:
        return any(self.outputs.values()) and not (self.seeds or self.obstacle)

    def run(self, call: Callable[[], Any], holders: Sequence[Any]) -> Any:
        """Returns the call's result. Its Python is followed, since a kernel that it starts by itself is on no tape."""
        recorder, seen = self._recorder, recording.Reads()
        with self._one_off():
            with recording.observing(seen, set_up=lambda parts: parts.enter_context(recorder.recording())):
                result = call()
            recorder.last_hook, self.obstacle = None, seen.obstacle or recorder.obstacle
            if not self.obstacle:
                self._attempt(self._find_outputs, [result, *holders])
        return result

    def _attempt(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            if not process_state.is_ours(error):
                raise
            self.obstacle = process_state.describe(error)

    def _nodes(self, tips: Sequence[stages.Edge]) -> list[stages.Node]:
        return stages.in_order(
            tips, lambda edge: hasattr(edge[0], "variable") or edge[0]._sequence_nr() < self._first_node
        )

    def _find_outputs(self, holders: Sequence[Any]) -> None:
        found = {self._recorder.known_slot(each): each for held in holders for each in tensors_in([held], MAX_OBJECTS)}
        outputs = {slot: each for slot, each in found.items() if slot is not None and slot not in self.sources}
        if not outputs:
            raise Unfit("gives no tensor")
        tips = {slot: stages.edge_of(each) for slot, each in outputs.items() if each.grad_fn is not None}
        if any(map(stages.is_python, self._nodes(list(tips.values())))):
            raise Unfit("has an autograd function that is written in Python")
        self.outputs = {slot: slot in tips for slot in outputs}
        for slot, (node, place) in tips.items():
            node.register_prehook(functools.partial(self._attempt, self._note_seed, slot, place))

    def _note_seed(self, slot: Slot, place: int, gradients: Sequence[Tensor]) -> None:
        """An output that another is made from, as logits beside a loss, gets its gradient by way of that one."""
        node = torch._C._current_autograd_node()
        if gradients[place] is None or slot in self.seeds or node._sequence_nr() in self._behind_seeds:
            return
        with self._one_off():
            self.seeds[slot] = _on_host(gradients[place])
            self._behind_seeds.update(each._sequence_nr() for each in self._nodes([(node, place)])[1:])
