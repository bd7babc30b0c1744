"""A sort of the same values as last time is answered with a copy of last time's result.

The values themselves are compared: a version counter misses writes through `.data`, DLPack and other libraries.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from . import hooks, structure, tensors
from .hooks import Unfit
from .live import LiveGate
from .patch import Patch

OPERATIONS = ("sort", "argsort", "median", "kthvalue")
MIN_ELEMENTS = 1 << 18
MAX_BYTES = 128 << 20  # of an input
MEMORY_FACTOR = 32  # room that must be free, in units of the input


class Lever:
    def __init__(self, gate: LiveGate) -> None:
        self._gate = gate
        self._last: tuple[Any, Any, Any, tensors.Copier] | None = None  # the call, its input, and its result
        self.patches = [
            Patch(owner, name, [gate], functools.partial(self._call, name), lambda x: x.numel() >= MIN_ELEMENTS)
            for name in OPERATIONS
            for owner in (torch, torch.Tensor)
        ]

    def close(self) -> None:
        self._last = None

    def _call(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensor = args[0]
        try:
            parts = structure.Parts((args, kwargs))
        except Unfit:
            return hooks.PASS
        suits = len(parts.tensors) == 1 and tensor.device.type == hooks.DEVICE and tensor.nbytes <= MAX_BYTES
        if not suits or "out" in kwargs or tensor.requires_grad or not hooks.is_plain():
            return hooks.PASS
        if not self._gate.is_on(tensor.numel()):
            return hooks.PASS
        kind = name, parts.outline, tensors.layout(tensor), tensor.device, hooks.stream()
        last = self._last
        if last and last[0] == kind and tensors.are_identical(last[1], tensor):
            ours = last[3].fill(last[3].allocate())
            if not self._gate.is_due(kind):
                self._gate.applied()
                return structure.join(last[2], ours)
            result = hooks.as_program(original, *args, **kwargs)
            with self._gate.one_off():
                self._gate.checked(kind, tensors.deviation(ours, structure.Parts(result).tensors))
            return result
        is_roomy = (last and last[0] == kind) or tensors.has_room(tensor.device, MEMORY_FACTOR * tensor.nbytes)
        self._last = last = None
        self._gate.excuse = "the job repeats no large sort"
        result = hooks.as_program(original, *args, **kwargs)
        if is_roomy:
            theirs = structure.Parts(result)
            copier = tensors.Copier(theirs.tensors)
            self._last = kind, tensor.clone(), theirs.outline, tensors.Copier(copier.fill(copier.allocate()))
        return result
