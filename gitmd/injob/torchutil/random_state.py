"""Saves and restores where PyTorch's random numbers stand, on a GPU and on the host.

Setting a GPU's generator, even to the state that it has, is a reseeding: cuDNN's next RNN then draws a new state for
its dropout. So gitm moves a generator through a twin that shares its state, and reseeds only where PyTorch would.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


class RandomState:
    def __init__(self, device: Any) -> None:
        is_gpu = device.type == "cuda"
        self._twin = torch.cuda.default_generators[device.index].graphsafe_get_state() if is_gpu else None
        self.position, self.host_state = self._position(), torch.default_generator.get_state()

    def _position(self) -> int:
        return 0 if self._twin is None else int(self._twin.get_offset())

    def has_moved(self) -> bool:
        return self._position() != self.position or not torch.default_generator.get_state().equal(self.host_state)

    def restore(self) -> None:
        if self._twin is not None:
            self._twin.set_offset(self.position)
        torch.default_generator.set_state(self.host_state)


def reseeded_by_checkpoint(args: Any, preserves_draws: bool) -> set[Any]:
    """The devices whose generators a checkpoint with these positional arguments sets when it recomputes."""
    return {each.device for each in tree_leaves(args) if isinstance(each, torch.Tensor)} if preserves_draws else set()


def reseed(devices: Iterable[Any]) -> None:
    """In place of a recomputation that is skipped."""
    for device in devices:
        if device.type == "cuda":
            torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)


@contextlib.contextmanager
def without_reseeding() -> Iterator[None]:
    """For a recomputation that the program has not asked for."""
    own = torch.cuda.default_generators
    torch.cuda.default_generators = tuple(each.graphsafe_get_state() for each in own)
    try:
        yield
    finally:
        torch.cuda.default_generators = own
