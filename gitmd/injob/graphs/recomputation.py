"""A checkpoint recomputes its function with the state of the backward pass, while a replay has saved that of the
forward pass. Where the program has changed it in between, the real checkpoints are set up after all."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks as _step_hooks

from ..purity.arguments import Arguments
from ..purity.effects import Before
from ..purity.snapshot import Snapshot
from ..torchutil import process_state, tensor_compare
from ..torchutil.tensor_compare import Tensor
from .capture_pool import Card
from .random_streams import RandomStreams

HAS_EFFECTS = "has effects that a checkpoint's recomputation would repeat"


@contextlib.contextmanager
def _noting(found: list[Callable[[], Tensor]]) -> Iterator[None]:
    """Meanwhile, adds a function for each value that a checkpoint drops, which has PyTorch recompute it."""

    def hooks_of(frame: Any) -> Any:
        hooks = original(frame)
        pack, unpack = hooks.pack_hook, hooks.unpack_hook

        def note(tensor: Tensor) -> Any:
            found.append(functools.partial(unpack, holder := pack(tensor)))
            return holder

        hooks.pack_hook = note
        return hooks

    module: Any = sys.modules["torch.utils.checkpoint"]
    original, module._checkpoint_hook = module._checkpoint_hook, hooks_of
    try:
        yield
    finally:
        module._checkpoint_hook = original


class EffectWatch:
    """Made before a call with real checkpoints. A recorded call has none, and may have to stand as the program's own,
    so one whose recomputation would show must never be recorded."""

    def __init__(self, snapshot: Snapshot, arguments: Arguments) -> None:
        self._before = Before(arguments)
        self._tensors = [each for each in (*arguments.tensors, *snapshot.tensors) if not each.is_inference()]
        self._versions = [each._version for each in self._tensors]
        # Batch norm changes its statistics without moving their versions.
        self._vectors = [each for each in self._tensors if each.ndim == 1 and not each.requires_grad]
        self._copies = [each.clone() for each in self._vectors]

    def has_seen_any(self) -> bool:
        return not (
            self._before.can_restore()
            and Before(self._before.arguments).is_like(self._before)
            and [each._version for each in self._tensors] == self._versions
            and tensor_compare.are_all_identical(self._vectors, self._copies)
        )


class Recomputation:
    """Of one replayed call, which has no effects. `values` has the checkpoints' values, once they are needed."""

    def __init__(self, card: Card, snapshot: Snapshot, arguments: Arguments, run: Callable[[], Any]) -> None:
        """Before the replay."""
        self._card, self._snapshot, self._before, self._run = card, snapshot, Before(arguments), run
        self._streams = RandomStreams(card)
        device = card.device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self.values: list[Callable[[], Tensor]] | None = None

    def has_other_state(self) -> bool:
        return not (self._snapshot.are_entries_same() and Before(self._before.arguments).is_like(self._before))

    def set_up_checkpoints(self) -> None:
        """Makes the call again, unseen, in the state that it had."""
        now, streams = Before(self._before.arguments), RandomStreams(self._card)
        found: list[Callable[[], Tensor]] = []
        with process_state.undisturbed(), self._snapshot.as_it_was(), _noting(found):
            try:
                self._before.restore()
                self._streams.restore()
                with torch.enable_grad(), torch.autocast(*self._autocast):
                    self._run()
            finally:
                now.restore()
                streams.restore()
        self.values = found


class Awaiting:
    """The calls whose backward pass is still to come. Optimizers are hooked only while there may be one."""

    def __init__(self) -> None:
        self._calls: weakref.WeakSet[Recomputation] = weakref.WeakSet()

    def add(self, call: Recomputation) -> None:
        self._calls.add(call)
        _step_hooks[id(self)] = self._before_step  # a handle would move a counter that models read

    def _without_checkpoints(self) -> list[Recomputation]:
        return [call for call in self._calls if call.values is None]

    def _before_step(self, *_: object) -> None:
        """Afterwards, the checkpoints' inputs could no longer be computed."""
        try:
            for call in self._without_checkpoints():
                call.set_up_checkpoints()
        except Exception as error:
            if process_state.is_from_a_handler(error):
                raise

    def before_backward(self) -> None:
        for call in filter(Recomputation.has_other_state, self._without_checkpoints()):
            call.set_up_checkpoints()

    def after_backward(self) -> None:
        if id(self) in _step_hooks and not self._without_checkpoints():
            del _step_hooks[id(self)]
