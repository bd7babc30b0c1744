"""A checkpoint recomputes its function with the state of the backward pass, while a replay has saved that of the
forward pass. Where the program has changed it in between, the real checkpoints are set up after all."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..purity.arguments import Arguments
from ..purity.effects import Before
from ..purity.snapshot import Snapshot
from ..torchutil import process_state
from ..torchutil.tensor_compare import Tensor
from .capture_pool import Card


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


class Recomputation:
    """Of one replayed call, which has no effects. `values` has the checkpoints' values, once they are needed."""

    def __init__(self, card: Card, snapshot: Snapshot, arguments: Arguments, run: Callable[[], Any]) -> None:
        """Before the replay."""
        self._card, self._snapshot, self._before, self._run = card, snapshot, Before(arguments), run
        self._position, self._host_state = card.random_position(), torch.default_generator.get_state()
        device = card.device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self.values: list[Callable[[], Tensor]] | None = None

    def prepare(self) -> None:
        """Before a backward pass. If need be, makes the call again, unseen, in the state that it had."""
        now = Before(self._before.arguments)
        if self.values is not None or (self._snapshot.are_entries_same() and now.is_like(self._before)):
            return
        position, host_state, self.values = self._card.random_position(), torch.default_generator.get_state(), []
        with process_state.undisturbed(), self._snapshot.as_it_was(), _noting(self.values):
            try:
                self._before.restore()
                self._card.rewind(self._position)
                torch.default_generator.set_state(self._host_state)
                with torch.enable_grad(), torch.autocast(*self._autocast):
                    self._run()
            finally:
                now.restore()
                self._card.rewind(position)
                torch.default_generator.set_state(host_state)
