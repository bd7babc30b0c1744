"""Copies to the GPU go through a pinned buffer, which all of the job's threads fill, and overlap earlier kernels.

A copy still returns only when the stream is idle, since programs rely on that without knowing it.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from . import hooks, tensors
from .live import LiveGate

MIN_BYTES = 1 << 19
MAX_BYTES = 1 << 26


def _destination(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The device of a call that only moves the tensor and waits for that, or None."""
    devices = [*args, *(value for key, value in kwargs.items() if key == "device")]
    if len(devices) > 1 or kwargs.keys() - {"device", "non_blocking"} or kwargs.get("non_blocking"):
        return None
    device = devices[0] if devices else "cuda" if name == "cuda" else None
    here = torch.cuda.current_device()
    names = ("cuda", f"cuda:{here}", str(here))
    return torch.device("cuda", here) if type(device) in (str, int, torch.device) and str(device) in names else None


class Lever:
    def __init__(self, gate: LiveGate) -> None:
        self._gate = gate
        self._pinned: Any = None
        self._landing: Any = None
        self._side: Any = None
        self.patches = [
            hooks.Patch(torch.Tensor, name, [gate], functools.partial(self._copy, name)) for name in ("cuda", "to")
        ]

    def close(self) -> None:
        self._pinned = self._landing = None

    def _copy(self, name: str, original: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (tensor.is_cpu and hooks.is_ordinary(tensor) and MIN_BYTES <= tensor.nbytes <= MAX_BYTES):
            return hooks.PASS
        device = _destination(name, args, kwargs) if hooks.DEVICE == "cuda" else None
        if not device or tensor.requires_grad or not tensor.is_contiguous() or not hooks.is_plain():
            return hooks.PASS
        gate, kind = self._gate, (device, tensor.nbytes.bit_length())
        if not gate.is_on(tensor.nbytes) or tensor.is_pinned():
            return hooks.PASS
        if gate.is_due(kind):
            theirs = hooks.as_program(original, tensor, *args, **kwargs)
            with gate.one_off():
                self._grow(device, 1 << kind[1])
                ours = self._staged(tensor, device)
                gate.checked(kind, None if ours is hooks.PASS else tensors.deviation([ours], [theirs]))
            return theirs
        return self._staged(tensor, device)

    def _grow(self, device: Any, size: int) -> None:
        if (self._pinned is None or len(self._pinned) < size) and tensors.has_room(device, 16 * size):
            with torch.inference_mode(False):
                self._landing = torch.empty(size, dtype=torch.uint8, device=device)
                self._pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
            self._side = torch.cuda.Stream(device)
            hooks.wait()  # the landing buffer's memory may still be in use

    def _staged(self, tensor: Any, device: Any) -> Any:
        pinned, landing, size = self._pinned, self._landing, tensor.nbytes
        if pinned is None or landing is None or len(pinned) < size or landing.device != device:
            return hooks.PASS
        stream, result = torch.cuda.current_stream(), torch.empty_like(tensor, device=device)
        source = pinned[:size].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        try:
            if not stream.query():
                with self._side:
                    source = landing[:size].view(tensor.dtype).view(tensor.shape).copy_(source)
            result.copy_(source, non_blocking=True)
        finally:
            stream.synchronize()
        self._gate.applied()
        return result
